"""L-BFGS's estimate H of the inverse Hessian, from past changes s of the parameters and y of the
gradient.

The usual two loops over those pairs are two triangular solves with R, where `R[i, j]` is
`s[i] @ y[j]` unless i is newer than j (Byrd, Nocedal and Schnabel, 1994). With the inverse of R at
hand they are a few products, so the size of a graph does not depend on the number of pairs.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from fstep.core.numerics import cast, finest_float, scalar


class Pairs(NamedTuple):
    """The last s and y, as the rows of two ring buffers.

    Attributes:
        inverse: That of R, with a row and a column of zeros for each pair that does not count.
        diagonal: That of R.
        scale: `s @ y / y @ y` of the newest pair.
        added: The number of pairs since the start, or since they were last cleared.
    """

    s: Tensor
    y: Tensor
    inverse: Tensor
    diagonal: Tensor
    scale: Tensor
    added: Tensor


def empty(size: int, vector: Tensor) -> Pairs:
    s, y = (vector.new_zeros(size, len(vector)) for _ in range(2))
    zeros = partial(vector.new_zeros, dtype=finest_float(vector.device))
    added = zeros((), dtype=torch.int64)
    return Pairs(s, y, zeros((size, size)), zeros(size), scalar(1.0, vector.device), added)


def cleared(pairs: Pairs, condition: Tensor) -> Pairs:
    return pairs._replace(
        inverse=torch.where(condition, 0, pairs.inverse),
        scale=torch.where(condition, 1, pairs.scale),
        added=torch.where(condition, 0, pairs.added),
    )


def add_and_multiply(pairs: Pairs, s: Tensor, y: Tensor, g: Tensor) -> tuple[Pairs, Tensor]:
    """Put a pair in place of the oldest, if it keeps H positive definite. Also gives `H @ g`."""
    fine = pairs.scale.dtype
    curvature, square = cast(s @ y, fine), cast(y @ y, fine)
    counts = (curvature > 0) & (square > 0)
    slots = torch.arange(len(pairs.diagonal), device=s.device)
    is_new = counts & (slots == pairs.added % len(slots))
    all_s, all_y = _Ring(pairs.s, s, is_new), _Ring(pairs.y, y, is_new)

    # Without its oldest row and column, a triangular inverse is still that of the rest.
    kept = torch.where(is_new[:, None] | is_new, 0, pairs.inverse)
    column = torch.where(is_new, 1, -(kept @ cast(pairs.s @ y, fine))) / curvature
    inverse = column[:, None].where(is_new, kept)
    diagonal = curvature.where(is_new, pairs.diagonal)
    scale = (curvature / square).where(counts, pairs.scale)

    alpha = inverse @ cast(all_s.dot(g), fine)
    r = cast(scale, g.dtype) * (g - all_y.weighted_sum(alpha))
    product = r + all_s.weighted_sum((diagonal * alpha - all_y.dot(r)) @ inverse)
    new = Pairs(all_s.rows(), all_y.rows(), inverse, diagonal, scale, pairs.added + counts)
    return new, product


class _Ring(NamedTuple):
    """Rows, of which one may be new. Its products read the old rows, so that a graph needs no
    second copy of them, and writes the new ones straight into a donated state."""

    old: Tensor
    new: Tensor
    is_new: Tensor

    def rows(self) -> Tensor:
        return self.new.where(self.is_new[:, None], self.old)

    def dot(self, vector: Tensor) -> Tensor:
        return (self.new @ vector).where(self.is_new, self.old @ vector)

    def weighted_sum(self, weights: Tensor) -> Tensor:
        weights = cast(weights, self.old.dtype)
        of_new = weights.where(self.is_new, 0).sum()
        return weights.where(~self.is_new, 0) @ self.old + of_new * self.new
