"""Random draws as a function of the state, with torch's own generators left as they were."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor

from fstep.core import TrainState
from fstep.core.contexts import exclusive

# Microbatches are streams 0, 1, 2 and so on.
TRANSFORMS, EVALUATION, INIT, AROUND_STEPS, NOISE, NEW_WEIGHTS = -1, -2, -3, -4, -5, -6
STREAMS_OF_A_RANK = 2**32

_CPU = torch.device("cpu")


class Key(NamedTuple):
    """The three numbers that a sequence of random draws depends on."""

    rng: Tensor | int
    step: Tensor | int
    stream: Tensor | int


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
    return _seeded(seed_for(*map(_read, key)), devices)


@contextmanager
def _seeded(seed: int, devices: Sequence[torch.device]) -> Iterator[None]:
    with generators_restored(devices):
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
    seed = seed_for(*map(_read, key))
    return [_state_for(seed, device) for device in devices]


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


def _read(number: Tensor | int) -> int:
    if not isinstance(number, Tensor):
        return number
    # Under vmap, the first member's key serves all. `randomness="different"` tells them apart.
    value = 0 if number.is_meta else torch.func.debug_unwrap(number).tolist()
    while isinstance(value, list):
        value = value[0]
    return value


def _scramble(x: int) -> int:
    """The SplitMix64 finalizer."""
    x = (x + 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31
