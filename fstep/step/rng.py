"""Random draws as a function of the state, with torch's own generators left as they were."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fstep.core import TrainState, nest
from fstep.core.contexts import exclusive, set_variable
from fstep.core.internals import outside_func_transforms

# Microbatches are streams 0, 1, 2 and so on.
TRANSFORMS, EVALUATION, INIT, AROUND_STEPS, NOISE, NEW_WEIGHTS = -1, -2, -3, -4, -5, -6
STREAMS_OF_A_RANK = 2**32
_STREAMS_OF_A_CALL = 2**48  # Sets apart what is drawn around a sweep from what is drawn in it.

_CPU = torch.device("cpu")


class Key(NamedTuple):
    """The three numbers that a sequence of random draws depends on.

    In a sweep, or around one, each may have an entry for each member.
    """

    rng: Tensor | int
    step: Tensor | int
    stream: Tensor | int

    def shared(self) -> "Key":
        """The key of a draw that is not made member by member."""
        rng, step, stream = (_first(number) for number in self)
        is_stacked = isinstance(self.rng, Tensor) and self.rng.ndim > 0
        return Key(rng, step, stream - _STREAMS_OF_A_CALL if is_stacked else stream)

    def of_members(self, size: int) -> "Key":
        """With plain tensors, of which `rng` has an entry for each member."""
        rng, step, stream = (_for_members(number, size) for number in self)
        if not isinstance(rng, Tensor):
            rng = torch.full((), rng, device="cpu")
        return Key(rng.expand(size), step, stream)


class Seeding:
    """A `seeded` context, as a sweep inside it sees it. This one is for eager code.

    The seed that the CPU's generator remembers serves as a bookmark for the members' states. Code
    that saves and restores that generator thereby rewinds theirs too.
    """

    def __init__(self, key: Key, devices: Sequence[torch.device], seed: int = 0) -> None:
        self.key, self._devices, self._seed = key, devices, seed
        self._states: dict[int, list[list[Tensor]]] = {}
        self._loops = itertools.count()

    def has_members(self, size: int) -> bool:
        """Whether its key is that of a stacked state of this size."""
        return isinstance(self.key.rng, Tensor) and self.key.rng.shape == (size,)

    def keys_for_loop(self, size: int) -> list[Key]:
        """One for each member, where they take turns. A second loop gets other keys."""
        rng, step, stream = self.key.of_members(size)
        numbers = rng, step, stream + next(self._loops) * _STREAMS_OF_A_CALL
        return [Key(*(n[i] if getattr(n, "ndim", 0) else n for n in numbers)) for i in range(size)]  # type: ignore[index]

    def draw_for_members(self, op: Any, args: Any, kwargs: Any, size: int) -> Any:
        """A random operation on tensors that have a row for each member, as its results do."""
        results, after = [], []
        with generators_restored(self._devices):
            for index, states in enumerate(self._states_now(size)):
                own, keywords = nest.map_tensors(lambda rows: rows[index], (args, kwargs))  # noqa: B023
                _set_states(states, self._devices)
                results.append(op(*own, **keywords))
                after.append(current_states(self._devices))
        bookmark = _scramble(self._seed + len(self._states)) >> 1
        self._states[bookmark] = after
        with outside_func_transforms():
            state = torch.default_generator.get_state()
            state.view(torch.int64)[0] = bookmark
            torch.default_generator.set_state(state)
        columns = zip(*map(nest.tensors_of, results), strict=True)
        return nest.with_tensors(results[0], [torch.stack(column) for column in columns])

    def _states_now(self, size: int) -> list[list[Tensor]]:
        bookmark = torch.default_generator.initial_seed()
        if bookmark in self._states:
            return self._states[bookmark]
        if bookmark != self._seed:  # The loss has seeded torch's generators itself.
            return [current_states(self._devices)] * size
        with outside_func_transforms():
            seeds = _seeds(self.key.of_members(size))
        return [[_state_for(seed, device) for device in self._devices] for seed in seeds]


seeding: ContextVar[Seeding | None] = ContextVar("seeding", default=None)

# A tracer cannot read a key's value, so it puts its own `seeded` here.
traced_seeding: ContextVar[Callable[[Key], AbstractContextManager[None]] | None] = ContextVar(
    "traced_seeding", default=None
)


def stream_of_rank(stream: Tensor | int, rank: int) -> Tensor | int:
    """The stream that one rank's forward pass draws from."""
    return stream + rank * STREAMS_OF_A_RANK if rank else stream


def seeded(key: Key, state: TrainState) -> AbstractContextManager[None]:
    """A context in which torch's generators for the state's devices draw from `key`."""
    if torch.compiler.is_dynamo_compiling():
        return nullcontext()  # The step has seeded once, outside Dynamo's graph.
    if (replacement := traced_seeding.get()) is not None:
        return replacement(key)
    devices = generator_devices([*state.params.values(), *state.frozen.values()])
    return _seeded(key, devices)


@contextmanager
def _seeded(key: Key, devices: Sequence[torch.device]) -> Iterator[None]:
    seed = seed_for(*map(_read, key.shared()))
    with generators_restored(devices), set_variable(seeding, Seeding(key, devices, seed)):
        torch.default_generator.manual_seed(seed)
        for device in devices[1:]:
            torch.get_device_module(device).set_rng_state(_state_for(seed, device), device)
        yield


def generator_devices(tensors: Iterable[Tensor]) -> list[torch.device]:
    """The CPU, and each accelerator that holds one of the tensors."""
    devices = {tensor.device for tensor in tensors if not tensor.is_cpu}
    accelerators = [device for device in devices if device.type not in ("cpu", "meta")]
    return [_CPU, *sorted(accelerators, key=str)]


def states_for(key: Key, devices: Sequence[torch.device]) -> list[Tensor]:
    """The state of each device's generator. If `rng` has entries, each has a row for each."""
    if getattr(key.rng, "ndim", 0):
        return [torch.stack([_state_for(seed, d) for seed in _seeds(key)]) for d in devices]
    seed = seed_for(*map(_read, key))
    return [_state_for(seed, device) for device in devices]


def _seeds(key: Key) -> list[int]:
    size = len(key.rng)  # type: ignore[arg-type]
    columns = (n if isinstance(n, list) else [n] * size for n in map(_read, key))
    return list(map(seed_for, *columns))


def _state_for(seed: int, device: torch.device) -> Tensor:
    return torch.Generator(device).manual_seed(seed).get_state()


def seed_for(rng: int, step: int, stream: int) -> int:
    """The seed of one stream of draws in one step.

    The CPU generator uses only a seed's low 32 bits. An odd stride in them gives each of 2**32
    steps its own seed, where hashed steps would collide within some 80,000.
    """
    return (_scramble(_scramble(rng) + stream) + step * 0x9E3779B97F4A7C15) % 2**64


@contextmanager
def generators_at(states: Sequence[Tensor], devices: Sequence[torch.device]) -> Iterator[None]:
    """Put the devices' default generators into these states, and back afterwards."""
    with generators_restored(devices):
        _set_states(states, devices)
        yield


@contextmanager
def generators_restored(devices: Sequence[torch.device]) -> Iterator[None]:
    """A context after which the devices' default generators are as they were."""
    with exclusive():
        before = current_states(devices)
        try:
            yield
        finally:
            _set_states(before, devices)


def current_states(devices: Sequence[torch.device]) -> list[Tensor]:
    on_accelerators = [torch.get_device_module(d).get_rng_state(d) for d in devices[1:]]
    return [torch.default_generator.get_state(), *on_accelerators]


def _set_states(states: Sequence[Tensor], devices: Sequence[torch.device]) -> None:
    torch.default_generator.set_state(states[0])
    for state, device in zip(states[1:], devices[1:], strict=True):
        torch.get_device_module(device).set_rng_state(state, device)


def _read(number: Tensor | int) -> Any:
    if not isinstance(number, Tensor):
        return number
    return 0 if number.is_meta else torch.func.debug_unwrap(number).tolist()


def _first(number: Tensor | int) -> Tensor | int:
    """Under a `vmap` that is no sweep's, the first row's key serves all, and `randomness` says
    whether their draws differ."""
    if not isinstance(number, Tensor) or not (number := torch.func.debug_unwrap(number)).ndim:
        return number
    with outside_func_transforms():
        return number[(0,) * number.ndim]


def _for_members(number: Tensor | int, size: int) -> Tensor | int:
    if isinstance(number, Tensor):
        number = torch.func.debug_unwrap(number)
        if number.shape[:1] == (size,):
            return number if number.ndim == 1 else number.flatten(1)[:, 0]
    return _first(number)


def _scramble(x: int) -> int:
    """The SplitMix64 finalizer."""
    x = (x + 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31
