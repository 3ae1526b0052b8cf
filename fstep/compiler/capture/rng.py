"""RNG functionalization: following torch's generators through a trace.

Traced as they are, random operations would draw in whatever order Inductor runs them, and
activation checkpointing, which rewinds the generator, would get a second dropout mask. So each
becomes a pure function of the generator's state, and a graph draws exactly what eager code does.
"""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch import Tensor

from fstep.compiler.errors import TORCHS_GENERATOR, Untraceable
from fstep.compiler.ops import argument
from fstep.compiler.rng import distributions, mersenne, opaque, philox
from fstep.step.rng import Key

_DETERMINISTIC_NAMESPACES = ("aten", "prim", "prims", "profiler", "fstep", "_c10d_functional")
_FIRST_BOOKMARK = 0x5EED << 48
_CPU = torch.device("cpu")


def may_draw(op: Any, args: Any, kwargs: Any) -> bool:
    """Nothing says whether a user's own operation draws, so each is taken to."""
    if op.namespace not in _DETERMINISTIC_NAMESPACES:
        return True
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    return argument(op, args, kwargs, "dropout_p") != 0


@dataclass(frozen=True)
class _Position:
    """Where a generator is: `skip` words after `state`, which has come from `seeded`."""

    seeded: Tensor
    state: Tensor
    skip: int = 0


class FunctionalRng:
    """The tracker that turns each random operation into a pure function of a generator's state.

    The real CPU generator's seed serves as a bookmark for the traced positions. Code that saves and
    restores the generator thereby goes back to the right ones.

    Attributes:
        has_drawn_outside_steps: Whether the function has drawn from the outermost key.

    Args:
        inline: Whether to compute draws in the graph where that is possible. If not, each is a
            call of torch's own kernel.
    """

    def __init__(self, devices: Sequence[torch.device], *, inline: bool) -> None:
        self._devices, self._inline = devices, inline
        self.has_drawn_outside_steps, self._depth = False, 0
        self._bookmarks = itertools.count(_FIRST_BOOKMARK)
        self._positions: dict[int, Key | dict[torch.device, _Position]] = {}
        self._on_device: dict[int, tuple[Tensor, Tensor]] = {}  # By the id of a state.

    @contextmanager
    def seeded(self, key: Key) -> Iterator[None]:
        before = torch.default_generator.get_state()
        self._depth += 1
        try:
            # Under vmap the key has a row for each member, and the first serves all.
            plain = (torch.func.debug_unwrap(n) if isinstance(n, Tensor) else n for n in key)
            self._move_to(Key(*plain))
            yield
        finally:
            self._depth -= 1
            torch.default_generator.set_state(before)

    def draw(self, op: Any, args: Any, kwargs: Any) -> Any:
        positions, device = self._now(), _device_of(args, kwargs)
        is_torchs = op.namespace == "aten"
        self.has_drawn_outside_steps |= is_torchs and self._depth == 1
        if self._inline and is_torchs and device in positions:
            if device == _CPU and (
                drawn := mersenne.traced(op, args, kwargs, positions[_CPU].state)
            ):
                self._move_to(positions | {_CPU: replace(positions[_CPU], state=drawn[0])})
                return drawn[1]
            if _is_nvidias(device) and (rule := distributions.on_cuda(op, args, kwargs)):
                return rule(_Philox(self, device))
        devices = [_CPU] if is_torchs and device == _CPU else self._devices
        before = [positions[device] for device in devices]
        states, result = opaque.traced_call(
            op, args, kwargs, [p.state for p in before], [p.skip for p in before], devices
        )
        moved = {d: _Position(positions[d].seeded, s) for d, s in zip(devices, states, strict=True)}
        if is_torchs and device in moved:
            moved = {device: moved[device]}  # So a later draw on the host need not wait for a GPU.
        self._move_to(positions | moved)
        return result

    def take(self, device: torch.device, words: int) -> tuple[Tensor, Tensor, int]:
        """A GPU's seed, offset and skip, of which the first two are on it. Then it moves on."""
        positions = self._now()
        position = positions[device]
        seeded, state = position.seeded, position.state
        if id(seeded) not in self._on_device:
            self._on_device[id(seeded)] = seeded.view(torch.int64).to(device).unbind()  # type: ignore[assignment]
        if id(state) not in self._on_device:
            seed = self._on_device[id(seeded)][0]
            self._on_device[id(state)] = seed, opaque.offset_of(state, device)
        self._move_to(positions | {device: replace(position, skip=position.skip + words)})
        return *self._on_device[id(state)], position.skip

    def _now(self) -> dict[torch.device, _Position]:
        bookmark = torch.default_generator.initial_seed()
        positions = self._positions.get(bookmark)
        if positions is None:
            raise Untraceable("the loss seeds torch's generator itself", TORCHS_GENERATOR)
        if isinstance(positions, Key):
            states = zip(self._devices, opaque.traced_states(positions, self._devices), strict=True)
            positions = self._positions[bookmark] = {d: _Position(s, s) for d, s in states}
        return positions

    def _move_to(self, positions: Key | dict[torch.device, _Position]) -> None:
        bookmark = next(self._bookmarks)
        self._positions[bookmark] = positions
        torch.default_generator.manual_seed(bookmark)


@dataclass
class _Philox:
    """A GPU's generator, as a `distributions.Source`."""

    rng: FunctionalRng
    device: torch.device

    def uniform(self, like: Tensor, run: int = 1) -> Tensor:
        return self._draw(like, run, is_normal=False)

    def normal(self, like: Tensor) -> Tensor:
        return self._draw(like, 1, is_normal=True)

    def _draw(self, like: Tensor, run: int, *, is_normal: bool) -> Tensor:
        threads = philox.threads_for(like.numel(), self.device)
        seed, offset, skip = self.rng.take(self.device, philox.words_used(like.numel(), threads))
        order = sorted(range(like.ndim), key=lambda dim: -like.stride()[dim])
        size = [like.shape[dim] for dim in order]
        values = philox.draw(seed, offset, size, skip, threads, run, is_normal)
        return values.permute([order.index(dim) for dim in range(like.ndim)])


def _device_of(args: Any, kwargs: Any) -> torch.device:
    """Where an operation runs."""
    tensors = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
    device = kwargs.get("device") or next((x.device for x in tensors if not x.is_cpu), _CPU)
    return torch.empty(0, device=device).device if device.index is None else device


def _is_nvidias(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.hip is None
