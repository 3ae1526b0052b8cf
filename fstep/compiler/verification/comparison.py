"""Telling a fault from rounding.

Two results agree if half of their digits do. Rounding alone can take them further apart: a ReLU
whose input is nearly zero, a tie, or a sum that cancels. So eager code then runs again, with its
inputs moved by a few units in the last place. If its own results move as far, all is well.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from fstep.compiler.verification.result import NOT_FINITE, Difference, Verification
from fstep.core.numerics import is_inexact

FP32 = torch.finfo(torch.float32).eps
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
    devices = {x.device for x in [*expected.gradients.values(), *expected.results.values()]}
    if not all(map(computes, devices)):
        return Verification()
    if not _are_finite(actual.gradients.values()) and not _are_finite(expected.gradients.values()):
        return NOT_FINITE  # The two need not pass a NaN on to the same entries.
    doubts = dict(_doubts(actual, expected, precision))
    del expected
    for run in range(_PERTURBED_RUNS):
        if doubts:
            perturbed = eager(Perturbation(run))
            doubts = {
                name: doubt
                for name, doubt in doubts.items()
                if doubt.excess > _MARGIN * _distance(_change(perturbed, name), doubt.change)
            }
            del perturbed
    return Verification([Difference(name, doubt.error) for name, doubt in doubts.items()])


class _Doubt(NamedTuple):
    """A value on which the two runs disagree.

    Attributes:
        change: Eager code's value, less the value before the run if it had one.
        excess: The distance that rounding must still explain.
    """

    change: Tensor
    excess: float
    error: float


def _doubts(actual: Values, expected: Values, precision: Precision) -> Iterator[tuple[str, _Doubt]]:
    sizes = (_norm(grad) / math.sqrt(grad.numel() or 1) for grad in expected.gradients.values())
    largest = max(sizes, default=0)
    for name in [*actual.gradients, *actual.results]:
        is_known = name in expected.gradients or name in expected.results
        if not is_known:
            continue
        found, value = actual[name], expected[name]
        if value.dtype == torch.int8 and _is_learned(name) and found.shape == value.shape:
            # The least difference in a moment can round it to the next of its 8-bit codes.
            found = found.to(value.device)
            found = torch.where((found.short() - value).abs() == 1, value, found)
        if (distance := _distance(found, value)) == 0:
            continue
        if name in actual.gradients:
            eps, typical = precision.gradients, largest
        else:
            eps, typical = precision.results, float(not _is_learned(name))
        typical *= math.sqrt(value.numel())
        size = _norm(change := _change(expected, name))
        excess = distance - math.sqrt(eps) * size - FP32 * typical
        if name in expected.before and is_inexact(value):
            # Under autocast, a buffer's old value may pass through half precision too.
            stored = max(torch.finfo(value.dtype).eps, 0 if _is_learned(name) else eps)
            excess -= 2 * stored * _norm(value)
        # A value that is zero but for rounding, as is the gradient of a bias before a BatchNorm,
        # has no digits to agree on. If it is small in both runs, it is enough to show that.
        if distance <= math.sqrt(eps) * typical:
            excess = min(excess, size)
        if excess > 0:
            yield name, _Doubt(change, excess, distance / size if size else math.inf)


def relative_error(actual: Tensor, expected: Tensor) -> float:
    distance = _distance(actual, expected)
    return distance and distance / max(_norm(expected), 1e-30)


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


def computes(device: torch.device) -> bool:
    """A mock of a device launches kernels that do nothing, and its memory holds anything."""
    return torch.arange(5, device=device).square().tolist() == [0, 1, 4, 9, 16]
