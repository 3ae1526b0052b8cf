"""Any of torch's random operations, as a function of the generators' states."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch import Tensor

from fstep.compiler.errors import TORCHS_GENERATOR, Untraceable
from fstep.compiler.ops import written_arguments
from fstep.core.contexts import set_variable
from fstep.core.operations import define
from fstep.step.rng import Key, current_states, generators_at, states_for


def traced_call(
    op: Any,
    args: Any,
    kwargs: Any,
    states: Sequence[Tensor],
    skips: Sequence[int],
    devices: Sequence[torch.device],
) -> tuple[list[Tensor], Any]:
    """Record a call. Returns the generators' next states, and its result.

    Args:
        skips: For each GPU's generator, how far it moves on before the call.

    If the states have a row for each member of a sweep, so do the tensors and the results.
    """
    leaves, structure = pytree.tree_flatten((args, kwargs))
    if any(isinstance(x, torch.Generator | torch.SymFloat | torch.SymBool) for x in leaves):
        raise Untraceable(
            f"{op} is given its own generator or a number from a tensor", TORCHS_GENERATOR
        )
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    sizes = [leaf for leaf in leaves if isinstance(leaf, torch.SymInt)]
    holes = [_hole(leaf) for leaf in leaves]
    name = f"{op}{structure.unflatten(holes)!r} on {_names(devices)}"
    call = _calls[name] = _Call(op, structure, holes, devices)

    values = iter(draw(list(states), list(skips), tensors, sizes, name))
    next_states = [next(values) for _ in states]
    written = [old.copy_(next(values)) for old in written_arguments(op, args, kwargs)]
    results, structure = call.results
    return next_states, structure.unflatten(
        written[r.position] if isinstance(r, _Written) else next(values) if r is Tensor else r
        for r in results
    )


def traced_key(key: Key) -> list[Tensor]:
    return [n.long() if isinstance(n, Tensor) else torch.full((), n, device="cpu") for n in key]


def traced_states(key: Key, devices: Sequence[torch.device]) -> list[Tensor]:
    """Record the seeding of the devices' generators."""
    return seed(traced_key(key), _names(devices))


def seeds_in(state: Tensor) -> list[int]:
    """A CUDA generator's state is two words, for each member: its seed, and its next offset."""
    return state.view(torch.int64).flatten().tolist()[::2]


@contextmanager
def drawing_from(generators: Mapping[int, torch.Generator]) -> Iterator[None]:
    """Inside a CUDA graph's capture: a draw uses the one of these that has its seed.

    A generator cannot be seeded there. But each can be before a replay, and its offset can be set.
    """
    with set_variable(_captured_generators, generators):
        yield
    for generator in generators.values():
        # A replay passes over a generator that ends where it began, as after a rewind.
        generator.set_state(_skipped(generator.get_state(), 4))


_captured_generators: ContextVar[Mapping[int, torch.Generator]] = ContextVar("captured_generators")


@dataclass
class _Written:
    position: int


@dataclass
class _Call:
    """An operation with holes where its tensors and sizes go."""

    op: Any
    structure: Any
    holes: list[Any]
    devices: Sequence[torch.device]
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
        holes = [places.get(id(r), Tensor) if isinstance(r, Tensor) else r for r in results]
        self.results = holes, structure
        return [*written, *fresh]


# By a name that says all about the call, so that it can be part of the disk cache's key.
_calls: dict[str, _Call] = {}


def _hole(leaf: Any) -> Any:
    return Tensor if isinstance(leaf, Tensor) else int if isinstance(leaf, torch.SymInt) else leaf


def _names(devices: Sequence[torch.device]) -> str:
    return ",".join(map(str, devices))


@functools.cache
def _parse(devices: str) -> list[torch.device]:
    return [torch.device(name) for name in devices.split(",")]


def _skipped(state: Tensor, skip: int) -> Tensor:
    if not skip:
        return state
    return (state.view(torch.int64) + torch.tensor([0, skip], device="cpu")).view(torch.uint8)


def _real_draw(
    states: list[Tensor], skips: list[int], tensors: list[Tensor], sizes: list[int], name: str
) -> list[Tensor]:
    if states[0].ndim == 2:
        members = (
            _real_draw([s[i].clone() for s in states], skips, [t[i] for t in tensors], sizes, name)
            for i in range(len(states[0]))
        )
        return [torch.stack(column).contiguous() for column in zip(*members, strict=True)]
    call, states = _calls[name], list(map(_skipped, states, skips))
    generators = _captured_generators.get(None)
    if generators is None:
        with generators_at(states, call.devices):
            results = call(tensors, sizes)
            return [*current_states(call.devices), *results]
    with generators_at(states[:1], call.devices[:1]), _in_place_of_default(generators, states[-1]):
        results, after = call(tensors, sizes), current_states(call.devices)
    if not torch.equal(after[0], states[0]):
        raise RuntimeError("it draws on the host")
    return [*after, *results]


@contextmanager
def _in_place_of_default(generators: Mapping[int, Any], state: Tensor) -> Iterator[None]:
    captured = generators[seeds_in(state)[0]]
    default = torch.cuda.default_generators[captured.device.index]
    before = default.graphsafe_get_state()
    default.graphsafe_set_state(captured)
    try:
        default.set_state(state)
        yield
    finally:
        default.graphsafe_set_state(before)


def _fake_draw(
    states: list[Tensor], skips: list[int], tensors: list[Tensor], sizes: list[int], name: str
) -> list[Tensor]:
    members = states[0].shape[:-1]
    results = _calls[name]([t[0] for t in tensors] if members else tensors, sizes)
    if members:
        results = [result.new_empty((*members, *result.shape)) for result in results]
    return [*map(torch.empty_like, states), *results]


def _fake_seed(key: list[Tensor], devices: str) -> list[Tensor]:
    shapes = [torch.Generator(device).get_state().shape for device in _parse(devices)]
    return [key[0].new_empty(key[0].shape + shape, dtype=torch.uint8) for shape in shapes]


seed = define(
    "seed(Tensor[] key, str devices) -> Tensor[]",
    lambda key, devices: states_for(Key(*key), _parse(devices)),
    _fake_seed,
)
draw = define(
    "draw(Tensor[] states, int[] skips, Tensor[] tensors, SymInt[] sizes, str call) -> Tensor[]",
    _real_draw,
    _fake_draw,
)
# It is the same at every step and for all members, so a CUDA graph may repeat the kernel.
offset_of = define(
    "offset_of(Tensor state, Device device) -> Tensor",
    lambda state, device: torch.full((), int(state.view(torch.int64).flatten()[1]), device=device),
    lambda state, device: torch.empty((), dtype=torch.int64, device=device),
)
