"""SOAP, which is Adam in the eigenbasis of Shampoo's preconditioner."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fstep.core import Number, Selector, Transform, factory
from fstep.core.checks import check_fraction, check_non_negative, check_whole
from fstep.core.history import keeps_history
from fstep.core.internals import is_differentiated
from fstep.core.numerics import lerp, root
from fstep.core.operations import define
from fstep.transforms.common import beta_pair

from .base import Hyperparams, UpdateRule, decay_rule, optimizer, require_real, zeros
from .layerwise_decay import Rate

_MOST_DIMS = 5  # As many as the weight of a Conv3d has. Any further ones are not rotated.


@factory
def soap(
    lr: Rate = 3e-3,
    *,
    betas: tuple[Number, Number] = (0.95, 0.95),
    shampoo_beta: Number | None = None,
    eps: Number = 1e-8,
    weight_decay: Number = 0.01,
    weight_decay_on: Selector | None = None,
    precondition_frequency: int = 10,
    max_precond_dim: int = 10000,
    precondition_1d: bool = False,
    maximize: bool = False,
    name: str = "soap",
) -> Transform:
    """SOAP (Vyas et al., 2024). Reports `lr`. At the t-th update of a matrix, from 0:

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * (QL.T @ g @ QR)**2
        u = QL @ ((QL.T @ m @ QR) / (sqrt(v) + eps)) @ QR.T
        p = (p - lr * sqrt(1 - beta2**t) / (1 - beta1**t) * u) * (1 - lr * weight_decay)
        L = shampoo_beta * L + (1 - shampoo_beta) * g @ g.T               (R likewise, of g.T @ g)
        QL = qr(L @ QL).Q, and QR likewise            (if t is a multiple of the frequency)

    Update 0 only starts L and R, and takes their eigenvectors as QL and QR. A tensor with more
    dimensions has such a pair for each. On a CPU, only the updates that need a decomposition pay
    for it. An accelerator computes it in each, so that the host never waits, and starts from one
    QR decomposition in place of exact eigenvectors.

    Args:
        lr: The learning rate: a number, a `hyper`, a schedule, a `layerwise_decay` or a dict.
        betas: The decay rates of the first and the second moment.
        shampoo_beta: The decay rate of L and R. By default, that of the second moment.
        eps: A small number that is added to the denominator.
        weight_decay: The strength of the weight decay.
        weight_decay_on: A selector of the parameters that decay. By default all do.
        precondition_frequency: The number of updates from one decomposition to the next.
        max_precond_dim: A dimension that is longer than this is not rotated.
        precondition_1d: Whether vectors are rotated too. If not, they get plain Adam.
        maximize: Whether to go up the gradient instead of down.
        name: The transform's key in `state.opt_state`.

    Returns:
        The optimizer, as a transform.

    Raises:
        ValueError: A number is outside its range. `make_step` also refuses complex parameters,
            and the step refuses a gradient through its decompositions.
        TypeError: An option is not a number, a `hyper` or a schedule.

    >>> import fstep
    >>> optimizer = soap(0.1, weight_decay=0.0)
    >>> step = fstep.make_step({"w": torch.eye(2)}, lambda m, _: m["w"].trace(), optimizer)
    >>> fstep.fit(step, step.init(), [None], epochs=2).params["w"].diag()
    tensor([0.9000, 0.9000])
    """
    numbers = {**beta_pair(name, betas), "eps": eps}
    numbers["shampoo_beta"] = betas[1] if shampoo_beta is None else shampoo_beta
    check_non_negative(name, eps=eps)
    check_fraction(name, shampoo_beta=numbers["shampoo_beta"])
    check_whole(name, 1, precondition_frequency=precondition_frequency)
    check_whole(name, 0, max_precond_dim=max_precond_dim)

    def rotated_dims(p: Tensor) -> list[int]:
        if not p.numel() or (p.ndim == 1 and not precondition_1d):
            return []
        return [dim for dim, size in enumerate(p.shape[:_MOST_DIMS]) if 1 < size <= max_precond_dim]

    def square(fill: Any, dim: int, p: Tensor) -> Tensor | None:
        if dim not in rotated_dims(p):
            return None
        return fill(p.shape[dim], p.shape[dim], dtype=p.dtype, device=p.device)

    def prepare(hp: Hyperparams, t: Tensor) -> UpdateRule:
        beta1, beta2, decayed = hp["beta1"], hp["beta2"], decay_rule(hp, decoupled=True)

        def rule(p: Tensor, g: Tensor, old: Sequence[Tensor], *coefficients: Tensor) -> Any:
            size, is_first, is_due = coefficients
            dims, grams, bases = rotated_dims(p), old[2::2], old[3::2]
            if dims and keeps_history() and is_differentiated(g):
                raise ValueError(
                    f"No gradient goes through {name}, whose eigenvectors have none where "
                    "eigenvalues are equal. Give the inner step another optimizer."
                )
            m = lerp(old[0], g, 1 - beta1)
            v = lerp(old[1], _rotated(g, dims, bases).square(), 1 - beta2)
            u = _rotated(m, dims, bases) / (root(v) + hp["eps"])
            moved, _ = decayed(p - size * _rotated(u, dims, [q.T for q in bases]), g)
            p, m, v = (torch.where(is_first, *x) for x in ((p, moved), (old[0], m), (old[1], v)))
            squares: list[Tensor] = []
            for dim, gram, basis in zip(dims, grams, bases, strict=True):
                rows = g.movedim(dim, 0).reshape(g.shape[dim], -1)
                gram = lerp(gram, rows @ rows.T, 1 - hp["shampoo_beta"])
                basis, v = _refreshed(gram, basis, v, is_first, is_due, dim)
                squares += [gram, basis]
            return p, (m, v, *squares)

        n = (t - 1).clamp_min(1)
        size = hp["lr"] * (1 - beta2**n) ** 0.5 / (1 - beta1**n)
        is_due = (t - 1) % precondition_frequency == 0
        return UpdateRule(rule, [size, t == 1, is_due], is_elementwise=False)

    moments = zeros("exp_avg", "exp_avg_sq")
    for dim in range(_MOST_DIMS):
        moments[f"gram_{dim}"] = partial(square, torch.zeros, dim)
        moments[f"basis_{dim}"] = partial(square, torch.eye, dim)
    check = partial(require_real, name)
    return optimizer(
        name, prepare, lr, weight_decay, weight_decay_on, maximize, numbers, moments, check=check
    )


def _rotated(x: Tensor, dims: Sequence[int], bases: Sequence[Tensor]) -> Tensor:
    for dim, basis in zip(dims, bases, strict=True):
        x = (x.movedim(dim, -1) @ basis).movedim(-1, dim)
    return x


def _refresh(
    gram: Tensor, basis: Tensor, v: Tensor, is_first: Tensor, is_due: Tensor, dim: int
) -> tuple[Tensor, Tensor]:
    """The next basis, and `v` in its order. As one operation, it can branch inside a graph."""
    if not gram.is_cpu:
        new, order = _power_iteration(_normalized(gram), basis)
        basis, v = new.where(is_due, basis), v.index_select(dim, order).where(is_due, v)
    elif is_first:
        basis = _eigenvectors(_normalized(gram))
    elif is_due:
        basis, order = _power_iteration(_normalized(gram), basis)
        v = v.index_select(dim, order)
    return _copy(basis), _copy(v)


def _traced(gram: Tensor, basis: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return basis.new_empty(basis.shape), v.new_empty(v.shape)


def _mapped(info: Any, dims: Any, *args: Any) -> tuple[tuple[Tensor, ...], tuple[int, int]]:
    def member(index: int) -> tuple[Tensor, Tensor]:
        pairs = zip(args, dims, strict=True)
        return _refreshed(*(x if dim is None else x.select(dim, index) for x, dim in pairs))

    return tuple(map(torch.stack, zip(*map(member, range(info.batch_size)), strict=True))), (0, 0)


_refreshed = define(
    "refreshed_basis(Tensor gram, Tensor basis, Tensor v, Tensor is_first, Tensor is_due, int dim)"
    " -> (Tensor, Tensor)",
    _refresh,
    _traced,
)
torch.library.register_vmap(_refreshed, _mapped)


def _copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def _normalized(gram: Tensor) -> Tensor:
    """With a trace of 1. A NaN is for a guard to refuse, and must not make `eigh` raise."""
    return (gram / gram.trace()).nan_to_num(0, 0, 0)


# Most Gram matrices lack rank, and rounding alone would then choose the rest of a basis. Compiled
# and eager runs would part at once. So both functions add a small diagonal, which chooses instead.


def _eigenvectors(gram: Tensor) -> Tensor:
    """As columns, from the largest eigenvalue down."""
    ramp = torch.linspace(2, 1, len(gram), dtype=torch.float64, device=gram.device)
    small = torch.finfo(gram.dtype).eps ** (1 / 3)
    vectors = torch.linalg.eigh(gram + (small * ramp).diag()).eigenvectors.flip(1)
    return vectors.where(ramp.log() @ vectors >= 0, -vectors).to(gram.dtype)


def _power_iteration(gram: Tensor, basis: Tensor) -> tuple[Tensor, Tensor]:
    """A better basis, from the largest eigenvalue down, and the old place of each vector."""
    small = max(100 * torch.finfo(gram.dtype).eps, 1e-7)
    product = gram @ basis
    order = (basis * product).sum(0).clamp_min(small).argsort(descending=True, stable=True)
    q, r = torch.linalg.qr((product + small * basis).index_select(1, order))
    return q.where(r.diagonal() >= 0, -q), order
