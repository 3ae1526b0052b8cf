"""A short run of one transform, and ways to compare what comes of it."""

import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fstep.api import make_step
from fstep.core import Flow, describe, listing, nest
from fstep.core.state import TrainState, fields_of
from fstep.core.transform import Transform, walk
from fstep.step.grad.losses import LossFunction
from fstep.step.train import Step
from fstep.transforms.combinators import chain

Call = tuple[TrainState, dict[str, Any]]


@dataclass(frozen=True)
class Trial:
    """A transform, and something for it to train."""

    transform: Transform
    model: Any
    loss_fn: LossFunction
    batches: Sequence[Any]

    def step(
        self, *, before: Sequence[Transform] = (), just_before: Sequence[Transform] = ()
    ) -> Step:
        """`before` comes first, and `just_before` sees the flow that the transform gets."""
        parts = [*before, *just_before, self.transform]
        if not any(part.stage == "optimizer" for part in walk(self.transform)):
            # A clip shows only in a descent after it, and an average only in one before it.
            parts = [*before, stateless("early", _descend), *just_before, self.transform]
            parts.append(stateless("late", _descend))
        return make_step(self.model, self.loss_fn, chain(*parts))

    @functools.cached_property
    def calls(self) -> list[Call]:
        """Copies of the first state, and of what each call of a plain eager run returned."""
        step = self.step()
        state = step.init()
        calls: list[Call] = [(copied(state), {})]
        for batch in self.batches:
            state, metrics = step(state, batch)
            calls.append((copied(state), copied(metrics)))
        return calls

    def state(self, number: int) -> TrainState:
        """A copy of the state after so many calls."""
        return copied(self.calls[number][0])

    def to(self, where: torch.dtype | str) -> "Trial":
        """The same on another device, or in another floating-point dtype."""

        def move(tensor: Tensor) -> Tensor:
            stays = isinstance(where, torch.dtype) and not tensor.is_floating_point()
            return tensor if stays else tensor.to(where)

        if isinstance(self.model, nn.Module):
            model = copy.deepcopy(self.model).to(where)
        else:
            model = nest.map_tensors(move, self.model)
        return replace(self, model=model, batches=nest.map_tensors(move, list(self.batches)))


def default_problem() -> tuple[nn.Module, LossFunction, list[Any]]:
    """A model with matrices, vectors and buffers, a loss and six batches, all in float64."""
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.BatchNorm1d(8), nn.Linear(8, 3))
        batches = [(torch.randn(6, 4).double(), torch.randint(3, (6,))) for _ in range(6)]
    return model.double(), lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]), batches


def stateless(name: str, change: Callable[[Flow], Flow]) -> Transform:
    return Transform(
        f"contract_{name}", lambda p, b: None, lambda flow, opt_state: (change(flow), opt_state)
    )


def _descend(flow: Flow) -> Flow:
    moved = {key: (flow.params[key] - 0.05 * g) for key, g in flow.grads.items()}
    return flow.replace(params=flow.params | moved)


def copied(tree: Any) -> Any:
    if isinstance(tree, TrainState):
        return tree.replace(**copied(fields_of(tree)))
    return nest.map_tensors(torch.clone, tree)


def named(tree: Any, name: str = "state") -> dict[str, Tensor]:
    """The tensors of a state, of what a call returned, or of another tree called `name`."""
    if isinstance(tree, TrainState):
        fields = fields_of(tree).items()
        return {k: v for key, value in fields for k, v in named(value, f"{name}.{key}").items()}
    if isinstance(tree, tuple) and tree and isinstance(tree[0], TrainState):
        return named(tree[0]) | named(tree[1], "metrics")
    return {key: leaf for key, leaf in nest.named_leaves(tree, name) if isinstance(leaf, Tensor)}


def require_equal(
    found: Any, wanted: Any, problem: str, *, exact: bool = True, name: str = "state"
) -> None:
    """Raise with `problem` and the leaves that differ: at all, or by more than rounding."""
    found, wanted = named(found, name), named(wanted, name)
    wrong = [f"{key} is in one only" for key in sorted(found.keys() ^ wanted.keys())]
    for key in (key for key in wanted if key in found):
        new, old = found[key], wanted[key]
        tolerance = 0.0 if exact else _rounding(old.dtype)
        if describe(new) != describe(old):
            wrong.append(f"{key} is {describe(new)} and not {describe(old)}")
        elif not torch.allclose(new, old, tolerance, tolerance / 100, equal_nan=True):
            wrong.append(f"{key} differs by {(new * 1.0 - old * 1.0).abs().max():.2g}")
    if wrong:
        raise AssertionError(f"{problem}: {listing(wrong, 3)}.")


def _rounding(dtype: torch.dtype) -> float:
    is_inexact = dtype.is_floating_point or dtype.is_complex
    return torch.finfo(dtype).eps ** 0.4 if is_inexact else 0.0
