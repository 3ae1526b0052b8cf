"""Random operations as pure functions of a generator's state.

Traced as they are, they would draw in whatever order Inductor runs them, and activation
checkpointing, which rewinds the generator, would get a second dropout mask. So each becomes
`draw(states, ...) -> (states, result)`, and a graph draws exactly what eager code does.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch import Tensor

from fstep.compiler.errors import Untraceable
from fstep.compiler.ops import argument, written_arguments
from fstep.core.operations import define
from fstep.step.randomness import Key, current_states, generators_at, states_for

_DETERMINISTIC_NAMESPACES = ("aten", "prim", "prims", "profiler", "fstep", "_c10d_functional")
_FIRST_BOOKMARK = 0x5EED << 48


def may_draw(op: Any, args: Any, kwargs: Any) -> bool:
    """Nothing says whether a user's own operation draws, so each is taken to."""
    if op.namespace not in _DETERMINISTIC_NAMESPACES:
        return True
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    return argument(op, args, kwargs, "dropout_p") != 0


class Draws:
    """Follows the generators through a trace.

    The real CPU generator's seed serves as a bookmark for the traced state. Code that saves and
    restores the generator thereby goes back to the right one.
    """

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self._devices = ",".join(map(str, devices))
        self._bookmarks = itertools.count(_FIRST_BOOKMARK)
        self._states: dict[int, Key | list[Tensor]] = {}

    @contextmanager
    def seeded(self, key: Key) -> Iterator[None]:
        before = torch.default_generator.get_state()
        try:
            # Under vmap the key has a row for each member, and the first serves all.
            plain = (torch.func.debug_unwrap(n) if isinstance(n, Tensor) else n for n in key)
            self._move_to(Key(*plain))
            yield
        finally:
            torch.default_generator.set_state(before)

    def draw(self, op: Any, args: Any, kwargs: Any) -> Any:
        states = self._states.get(torch.default_generator.initial_seed())
        if states is None:
            raise Untraceable("the loss seeds torch's generator itself")
        if isinstance(states, Key):
            key = [n if isinstance(n, Tensor) else torch.full((), n, device="cpu") for n in states]
            states = seed(key, self._devices)

        leaves, structure = pytree.tree_flatten((args, kwargs))
        if any(isinstance(x, torch.Generator | torch.SymFloat | torch.SymBool) for x in leaves):
            raise Untraceable(f"{op} is given its own generator or a number from a tensor")
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        sizes = [leaf for leaf in leaves if isinstance(leaf, torch.SymInt)]
        holes = [_hole(leaf) for leaf in leaves]
        name = f"{op}{structure.unflatten(holes)!r} on {self._devices}"
        call = _calls[name] = _Call(op, structure, holes, _parse(self._devices))

        values = iter(draw(states, tensors, sizes, name))
        self._move_to([next(values) for _ in states])
        written = [old.copy_(next(values)) for old in written_arguments(op, args, kwargs)]
        results, structure = call.results
        return structure.unflatten(
            written[r.position] if isinstance(r, _Written) else next(values) if r is Tensor else r
            for r in results
        )

    def _move_to(self, states: Key | list[Tensor]) -> None:
        bookmark = next(self._bookmarks)
        self._states[bookmark] = states
        torch.default_generator.manual_seed(bookmark)


@dataclass
class _Written:
    position: int


@dataclass
class _Call:
    """An operation with holes where its tensors and sizes go."""

    op: Any
    structure: Any
    holes: list[Any]
    devices: list[torch.device]
    results: Any = None

    def __call__(self, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
        """What the operation writes, into copies, and then the tensors that it returns."""

        def arguments() -> Any:
            rest = {Tensor: iter(tensors), int: iter(sizes)}
            return self.structure.unflatten(
                next(rest[hole]) if isinstance(hole, type) else hole for hole in self.holes
            )

        args, kwargs = arguments()
        if written := written_arguments(self.op, args, kwargs):
            copies = {id(tensor): tensor.clone() for tensor in written}
            tensors, written = [copies.get(id(t), t) for t in tensors], list(copies.values())
            args, kwargs = arguments()
        results, structure = pytree.tree_flatten(self.op(*args, **kwargs))
        places = {id(tensor): _Written(position) for position, tensor in enumerate(written)}
        fresh = [r for r in results if isinstance(r, Tensor) and id(r) not in places]
        self.results = (
            [places.get(id(r), Tensor) if isinstance(r, Tensor) else r for r in results],
            structure,
        )
        return [*written, *fresh]


# By a name that says all about the call, so that it can be part of the disk cache's key.
_calls: dict[str, _Call] = {}


def _hole(leaf: Any) -> Any:
    return Tensor if isinstance(leaf, Tensor) else int if isinstance(leaf, torch.SymInt) else leaf


@functools.cache
def _parse(devices: str) -> list[torch.device]:
    return [torch.device(name) for name in devices.split(",")]


def _real_draw(
    states: list[Tensor], tensors: list[Tensor], sizes: list[int], name: str
) -> list[Tensor]:
    call = _calls[name]
    with generators_at(states, call.devices):
        results = call(tensors, sizes)
        return [*current_states(call.devices), *results]


def _fake_draw(
    states: list[Tensor], tensors: list[Tensor], sizes: list[int], name: str
) -> list[Tensor]:
    return [*map(torch.empty_like, states), *_calls[name](tensors, sizes)]


def _next(turn: Tensor, tensors: list[Tensor], sizes: list[int], name: str) -> list[Tensor]:
    return [turn.clone(), *_calls[name](tensors, sizes)]


def _fake_seed(key: list[Tensor], devices: str) -> list[Tensor]:
    shapes = [torch.Generator(device).get_state().shape for device in _parse(devices)]
    return [torch.empty(shape, dtype=torch.uint8, device="cpu") for shape in shapes]


seed = define(
    "seed(Tensor[] key, str devices) -> Tensor[]",
    lambda key, devices: states_for(Key(*key), _parse(devices)),
    _fake_seed,
)
draw = define(
    "draw(Tensor[] states, Tensor[] tensors, SymInt[] sizes, str call) -> Tensor[]",
    _real_draw,
    _fake_draw,
)
# From the generators as they are, which is all that a CUDA graph can do. `turn` keeps the order.
draw_next = define(
    "draw_next(Tensor turn, Tensor[] tensors, SymInt[] sizes, str call) -> Tensor[]", _next, _next
)
