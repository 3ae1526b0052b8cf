"""RNG functionalization: following torch's generators through a trace.

Traced as they are, random operations would draw in whatever order Inductor runs them, and
activation checkpointing, which rewinds the generator, would get a second dropout mask. So each
becomes a pure function of the generator's state, and a graph draws exactly what eager code does.
"""

import functools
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
from fstep.core.contexts import set_variable
from fstep.step.rng import Key, Seeding, seeding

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


Members = tuple[int, ...]  # Empty for the generators that all share, or else their number.


class _Seeds:
    """The generators' states for a key. They are recorded when first asked for."""

    def __init__(self, key: Key, devices: Sequence[torch.device], members: Members) -> None:
        self.key = key.of_members(*members) if members else key.shared()
        self._devices = devices

    @functools.cached_property
    def states(self) -> dict[torch.device, Tensor]:
        return dict(zip(self._devices, opaque.traced_states(self.key, self._devices), strict=True))


@dataclass(frozen=True)
class _Position:
    """Where a generator is: `skip` words after `moved`, or after its seeding if that is `None`."""

    seeds: _Seeds
    device: torch.device
    moved: Tensor | None = None
    skip: int = 0
    twister: mersenne.Twister | None = None

    @property
    def state(self) -> Tensor:
        return self.seeds.states[self.device] if self.moved is None else self.moved

    def as_twister(self) -> mersenne.Twister:
        origin = opaque.traced_key(self.seeds.key) if self.moved is None else [self.moved]
        return self.twister or mersenne.Twister(origin)


Positions = dict[torch.device, _Position]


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
        self._positions: dict[int, tuple[Key, dict[Members, Positions]]] = {}
        self._on_device: dict[int, tuple[Tensor, Tensor]] = {}  # By the id of a state.

    @contextmanager
    def seeded(self, key: Key) -> Iterator[None]:
        before = torch.default_generator.get_state()
        self._depth += 1
        try:
            self._bookmark(key, {})
            with set_variable(seeding, _TracedSeeding(key, self)):
                yield
        finally:
            self._depth -= 1
            torch.default_generator.set_state(before)

    def draw(self, op: Any, args: Any, kwargs: Any, members: Members = ()) -> Any:
        """Record a random operation. With `members`, its tensors have a row for each."""
        positions, device = self._now(members), _device_of(args, kwargs)
        is_torchs = op.namespace == "aten"
        self.has_drawn_outside_steps |= is_torchs and self._depth == 1
        if self._inline and is_torchs and device in positions:
            if device == _CPU and (
                drawn := mersenne.traced(op, args, kwargs, positions[_CPU].as_twister(), members)
            ):
                position = replace(positions[_CPU], moved=drawn[0].state, twister=drawn[0])
                self._move({_CPU: position}, members)
                return drawn[1]
            if _is_nvidias(device) and (rule := distributions.on_cuda(op, args, kwargs, members)):
                return rule(_Philox(self, device, members))
        devices = [_CPU] if is_torchs and device == _CPU else self._devices
        before = [positions[device] for device in devices]
        states, result = opaque.traced_call(
            op, args, kwargs, [p.state for p in before], [p.skip for p in before], devices
        )
        moved = {
            p.device: _Position(p.seeds, p.device, s) for p, s in zip(before, states, strict=True)
        }
        if is_torchs and device in moved:
            moved = {device: moved[device]}  # So a later draw on the host need not wait for a GPU.
        self._move(moved, members)
        return result

    def take(
        self, device: torch.device, words: int, members: Members
    ) -> tuple[Tensor, Tensor, int]:
        """A GPU's seed, offset and skip, of which the first two are on it. Then it moves on."""
        position = self._now(members)[device]
        seeded, state = position.seeds.states[device], position.state
        if id(seeded) not in self._on_device:
            self._on_device[id(seeded)] = seeded.view(torch.int64).to(device).unbind(-1)  # type: ignore[assignment]
        if id(state) not in self._on_device:
            seed = self._on_device[id(seeded)][0]
            self._on_device[id(state)] = seed, opaque.offset_of(state, device)
        self._move({device: replace(position, skip=position.skip + words)}, members)
        return *self._on_device[id(state)], position.skip

    def _now(self, members: Members) -> Positions:
        bookmark = torch.default_generator.initial_seed()
        if bookmark not in self._positions:
            raise Untraceable("the loss seeds torch's generator itself", TORCHS_GENERATOR)
        key, positions = self._positions[bookmark]
        if members not in positions:
            seeds = _Seeds(key, self._devices, members)
            positions[members] = {device: _Position(seeds, device) for device in self._devices}
        return positions[members]

    def _move(self, moved: Positions, members: Members) -> None:
        key, positions = self._positions[torch.default_generator.initial_seed()]
        self._bookmark(key, positions | {members: positions[members] | moved})

    def _bookmark(self, key: Key, positions: dict[Members, Positions]) -> None:
        bookmark = next(self._bookmarks)
        self._positions[bookmark] = key, positions
        torch.default_generator.manual_seed(bookmark)


class _TracedSeeding(Seeding):
    def __init__(self, key: Key, rng: FunctionalRng) -> None:
        super().__init__(key, ())
        self._rng = rng

    def draw_for_members(self, op: Any, args: Any, kwargs: Any, size: int) -> Any:
        return self._rng.draw(op, args, kwargs, (size,))


@dataclass
class _Philox:
    """A GPU's generator, as a `distributions.Source`."""

    rng: FunctionalRng
    device: torch.device
    members: Members = ()

    def uniform(self, like: Tensor, run: int = 1) -> Tensor:
        return self._draw(like, run, is_normal=False)

    def normal(self, like: Tensor) -> Tensor:
        return self._draw(like, 1, is_normal=True)

    def _draw(self, like: Tensor, run: int, *, is_normal: bool) -> Tensor:
        threads, ahead = philox.threads_for(like.numel(), self.device), len(self.members)
        words = philox.words_used(like.numel(), threads)
        seed, offset, skip = self.rng.take(self.device, words, self.members)
        order = sorted(range(like.ndim), key=lambda dim: -like.stride()[dim])
        size = [like.shape[dim] for dim in order]
        draw = philox.computed if self.members else philox.draw  # That takes a single seed.
        values = draw(seed, offset, size, skip, threads, run, is_normal)
        return values.permute([*range(ahead), *(ahead + order.index(d) for d in range(like.ndim))])


def _device_of(args: Any, kwargs: Any) -> torch.device:
    """Where an operation runs."""
    tensors = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
    device = kwargs.get("device") or next((x.device for x in tensors if not x.is_cpu), _CPU)
    return torch.empty(0, device=device).device if device.index is None else device


def _is_nvidias(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.hip is None
