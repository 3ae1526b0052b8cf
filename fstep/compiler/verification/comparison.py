"""Telling a fault from rounding.

Two results agree if half of their digits do. Rounding alone can take them further apart: a ReLU
whose input is nearly zero, a tie, or a sum that cancels. So eager code then runs again, with its
inputs moved by a few units in the last place. If its own results move as far, all is well.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fstep.compiler.verification.result import NOT_FINITE, Difference, Verification
from fstep.core.numerics import is_inexact

_PERTURBED_RUNS = 8
_MARGIN = 4  # How many times as far as a perturbed run the compiled one may be.


@dataclass(frozen=True)
class Values:
    """The tensors of one run, by the names that messages give them.

    Attributes:
        before: For each of the results that is a leaf of the state, its value before the run.
    """

    gradients: Mapping[str, Tensor]
    results: Mapping[str, Tensor]
    before: Mapping[str, Tensor] = field(default_factory=dict)

    def __getitem__(self, name: str) -> Tensor:
        return self.gradients[name] if name in self.gradients else self.results[name]


@dataclass(frozen=True)
class Precision:
    """The machine epsilon of the coarsest arithmetic behind the gradients, and behind the rest."""

    gradients: float
    results: float


class Perturbation:
    """A function that moves each entry of a tensor by a few rounding errors.

    Runs 0 and 1 move in opposite directions, and so on, so that one crosses a threshold nearby.
    """

    def __init__(self, run: int) -> None:
        self._seed, self._sign = 1000 * (run // 2), (-1) ** run

    def __call__(self, tensor: Tensor, eps: float, *, is_data: bool = False) -> Tensor:
        """Data stays between the same two integers, so a label or a probability remains one."""
        if type(tensor) is not Tensor or tensor.layout != torch.strided or not is_inexact(tensor):
            return tensor
        self._seed += 1
        generator = torch.Generator(tensor.device).manual_seed(self._seed)
        value = _widened(tensor.detach())
        noise = torch.empty_like(value.real).uniform_(-1, 1, generator=generator)
        moved = value * noise.mul_(self._sign * eps**0.8).add_(1)
        if is_data and not value.is_complex():
            moved = moved.clamp(value.floor(), value.ceil())
        return moved.to(tensor.dtype).requires_grad_(tensor.requires_grad)


def compare(
    actual: Values, eager: Callable[[Perturbation | None], Values], precision: Precision
) -> Verification:
    """Compare a compiled run with what `eager` gives, on the same or on perturbed inputs."""
    expected = eager(None)
    if not _are_finite(actual.gradients.values()) and not _are_finite(expected.gradients.values()):
        return NOT_FINITE  # The two need not pass a NaN on to the same entries.
    largest = max(
        (_norm(g) / math.sqrt(g.numel() or 1) for g in expected.gradients.values()), default=0
    )
    excess, errors = {}, {}
    for name in [*actual.gradients, *actual.results]:
        if name not in expected.gradients and name not in expected.results:
            continue
        value, eps = (
            expected[name],
            precision.gradients if name in actual.gradients else precision.results,
        )
        if (distance := _distance(actual[name], value)) == 0:
            continue
        size = _norm(_change(expected, name))
        # A value that is zero but for rounding has no digits of its own to agree on.
        scale = largest if name in actual.gradients else float(not _is_learned(name))
        rounding = eps * scale * math.sqrt(value.numel())
        if name in expected.before and is_inexact(value):
            rounding += 2 * torch.finfo(value.dtype).eps * _norm(value)
        if distance > (allowed := math.sqrt(eps) * size + rounding):
            excess[name], errors[name] = distance - allowed, distance / size if size else math.inf

    if excess and not _computes(expected[next(iter(excess))].device):
        return Verification()
    changes = {name: _change(expected, name) for name in excess}
    del expected
    for run in range(_PERTURBED_RUNS):
        if excess:
            excess = _unexplained(excess, changes, eager(Perturbation(run)))
    return Verification([Difference(name, errors[name]) for name in excess])


def relative_error(actual: Tensor, expected: Tensor) -> float:
    distance = _distance(actual, expected)
    return distance and distance / max(_norm(expected), 1e-30)


def _unexplained(
    excess: Mapping[str, float], changes: Mapping[str, Tensor], perturbed: Values
) -> dict[str, float]:
    return {
        name: distance
        for name, distance in excess.items()
        if distance > _MARGIN * _distance(_change(perturbed, name), changes[name])
    }


def _is_learned(name: str) -> bool:
    """Whether it is a leaf that may be tiny and still matter, such as Adam's second moment."""
    return name.startswith(("state.params", "state.opt_state"))


def _change(values: Values, name: str) -> Tensor:
    value, before = values[name], values.before.get(name)
    if before is None or before.shape != value.shape:
        return value
    return _widened(value) - _widened(before).nan_to_num(0, 0, 0)


def _distance(a: Tensor, b: Tensor) -> float:
    """Infinite if the shapes differ, or the places of NaNs and infinities."""
    if a.shape != b.shape:
        return math.inf
    a, b = _widened(a), _widened(b.to(a.device))
    difference = torch.where((a == b) | (a.isnan() & b.isnan()), 0, a - b)
    return _norm(difference) if _are_finite([difference]) else math.inf


def _norm(tensor: Tensor) -> float:
    """That of the finite entries."""
    entries = _widened(tensor).abs().nan_to_num_(0, 0, 0)
    largest = float(entries.max()) if entries.numel() else 0
    return largest and largest * float(torch.linalg.vector_norm(entries.div_(largest)))


def _are_finite(tensors: Iterable[Tensor]) -> bool:
    return all(_widened(tensor).isfinite().all() for tensor in tensors)


def _widened(tensor: Tensor) -> Tensor:
    tensor = tensor if tensor.layout == torch.strided else tensor.to_dense()
    return tensor if is_inexact(tensor) and tensor.element_size() >= 4 else tensor.float()


def _computes(device: torch.device) -> bool:
    """A mock of a device launches kernels that do nothing, and its memory holds anything."""
    return torch.arange(5, device=device).square().tolist() == [0, 1, 4, 9, 16]
