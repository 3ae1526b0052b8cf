"""The common draws from torch's CPU generator, as one operation that the replay has a kernel for.

That generator is a Mersenne Twister, which cannot jump to an entry's position. A counter-based
one would give other numbers than eager code does. So each draw is one native loop, and the
arithmetic on it fuses with its neighbours.

The generator's state takes longer to make and to pass on than a few numbers do. So a small draw
starts from the key, and passes over the draws before it. No state is made unless one is needed.
"""

import functools
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fstep.compiler.ops import argument
from fstep.compiler.rng.distributions import is_dense
from fstep.core.operations import define
from fstep.step.member_draws import memory_order
from fstep.step.rng import Key, states_for

aten = torch.ops.aten

STATE_BYTES = 5056  # As `cpu/kernels/draws.h` reads them.
_MOST_PASSED_OVER = 128  # Entries.
_CPU = torch.device("cpu")
_FLOATS = torch.float32, torch.float64
_FILLS = {
    aten.bernoulli_.float: "bernoulli", aten.bernoulli.p: "bernoulli",
    aten.native_dropout.default: "bernoulli", aten.uniform_.default: "uniform",
    aten.rand_like.default: "uniform", aten.normal_.default: "normal",
    aten.randn_like.default: "normal", aten.normal.Tensor_Tensor: "normal",
    aten.exponential_.default: "exponential",
}  # fmt: skip
_FACTORIES = {aten.rand: "uniform", aten.randn: "normal", aten.randint: "integers"}


class Draw(NamedTuple):
    """A distribution, with up to two parameters. `size` is known once it has been drawn."""

    kind: str
    dtype: str
    first: float = 0.0
    second: float = 1.0
    size: int = 0


@dataclass(frozen=True)
class Twister:
    """A generator in a trace, or one for each member: where `earlier` draws lead from `origin`.

    Attributes:
        origin: A key's three numbers, or a state alone.
        state: The state that it is in, if anything has been drawn.
    """

    origin: Sequence[Tensor]
    earlier: tuple[Draw, ...] = ()
    state: Tensor | None = None

    def draw(self, draw: Draw, size: Sequence[Any], weights: Tensor | None = None) -> Any:
        """Record a draw. Returns the next generator, and the numbers."""
        # Layers repeat their draws, and are compiled once only if their calls are the same too.
        if self.state is not None and any(draw == each._replace(size=0) for each in self.earlier):
            return Twister([self.state]).draw(draw, size, weights)
        text = json.dumps([*self.earlier, draw])
        state, values = sample(list(self.origin), weights, list(size), text)
        count = math.prod(size)
        earlier = (*self.earlier, draw._replace(size=count))
        is_small = type(count) is int and sum(each.size for each in earlier) <= _MOST_PASSED_OVER
        if is_small and len(self.origin) > 1:
            return Twister(self.origin, earlier, state), values
        return Twister([state], (), state), values


def traced(
    op: Any, args: Any, kwargs: Any, generator: Twister, members: tuple[int, ...]
) -> tuple[Twister, Any] | None:
    """Record a call, and return the next generator and the result. `None` for any other draw.

    Args:
        members: Their number, if each tensor has a row for each.
    """

    def get(name: str) -> Any:
        return argument(op, args, kwargs, name)

    if get("generator") is not None or get("out") is not None or get("pin_memory"):
        return None
    if op is aten.randperm.default or op is aten.randperm.generator:
        is_plain = kwargs.get("dtype") in (None, torch.int64)
        return generator.draw(Draw("permutation", "int64"), [get("n")]) if is_plain else None
    if kind := _FACTORIES.get(op.overloadpacket):
        usual = torch.int64 if kind == "integers" else torch.get_default_dtype()
        draw = _checked(kind, kwargs.get("dtype") or usual, get)
        return draw and generator.draw(draw, get("size"))
    if op is aten.multinomial.default:
        weights, shape = args[0], args[0].shape[len(members) :]
        if get("num_samples") != 1 or weights.dtype not in _FLOATS or len(shape) not in (1, 2):
            return None
        return generator.draw(Draw("choice", _name(weights.dtype)), shape, weights.contiguous())
    return _filled(op, args, kwargs, generator, members, get) if op in _FILLS else None


def _filled(
    op: Any, args: Any, kwargs: Any, generator: Twister, members: tuple[int, ...], get: Any
) -> tuple[Twister, Any] | None:
    """A draw in the shape of the first argument."""
    x, kind = args[0], _FILLS[op]
    like = x[0] if members else x
    if op.overloadpacket in (aten.rand_like, aten.randn_like):
        like = torch.empty_like(like, **kwargs)
    elif op is aten.bernoulli.p or op is aten.normal.Tensor_Tensor:
        like = like.new_empty(like.shape)
    if not (like.is_contiguous() or (kind != "normal" and is_dense(like))):
        return None
    if op is aten.native_dropout.default:
        p = get("p")
        draw = _checked(kind, x.dtype, lambda _: 1 - p) if get("train") is not False else None
    elif op is aten.normal.Tensor_Tensor:
        is_alike = (x.shape, x.dtype) == (args[1].shape, args[1].dtype)
        draw = _checked(kind, x.dtype, lambda _: None) if is_alike else None
    else:
        draw = _checked(kind, like.dtype, get)
    if draw is None:
        return None
    order, ahead = memory_order(like), len(members)
    generator, values = generator.draw(draw, [like.shape[dim] for dim in order])
    if order != sorted(order):
        values = values.permute([*range(ahead), *(ahead + order.index(d) for d in sorted(order))])
    if op is aten.native_dropout.default:
        return generator, (x * values * (1 / (1 - p)), values)
    if op is aten.normal.Tensor_Tensor:
        return generator, values * args[1].detach() + x.detach()
    return generator, x.copy_(values) if op._schema.is_mutable else values.to(like.dtype)


def _checked(kind: str, dtype: torch.dtype, get: Callable[[str], Any]) -> Draw | None:
    """The draw, unless the kernel has none like it, or torch would refuse its parameters."""
    names = {
        "bernoulli": {"p": None}, "uniform": {"from": 0, "to": 1}, "normal": {"mean": 0, "std": 1},
        "exponential": {"lambd": 1}, "integers": {"low": 0, "high": None},
    }[kind]  # fmt: skip
    numbers = [usual if get(name) is None else get(name) for name, usual in names.items()]  # type: ignore[attr-defined]
    if not all(isinstance(number, int | float) and abs(number) < 2**53 for number in numbers):
        return None
    first, second = numbers[0], numbers[-1]
    if kind == "bernoulli":
        return Draw(kind, "bool", first) if 0 < first < 1 else None
    if kind == "integers":
        is_valid = dtype == torch.int64 and 0 < second - first < 2**28
    else:
        is_valid = dtype in _FLOATS and second > (first if kind == "uniform" else 0)
    return Draw(kind, _name(dtype), first, second) if is_valid else None


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@functools.cache
def draws_in(text: str) -> list[Draw]:
    """Those that a call passes over, and last its own."""
    return [Draw(*fields) for fields in json.loads(text)]


def _by_torch(draw: Draw, size: Sequence[int], weights: Any, generator: torch.Generator) -> Tensor:
    kind, dtype, first, second, _ = draw
    if kind == "permutation":
        return torch.randperm(size[0], generator=generator, device="cpu")
    if kind == "choice" and weights is not None:
        return torch.multinomial(weights, 1, True, generator=generator)
    empty = torch.empty(size, dtype=getattr(torch, dtype), device="cpu")
    if kind == "integers":
        return empty.random_(int(first), int(second), generator=generator)
    if kind == "bernoulli":
        return empty.bernoulli_(first, generator=generator)
    if kind in ("exponential", "choice"):
        return empty.exponential_(second, generator=generator)
    return getattr(empty, f"{kind}_")(first, second, generator=generator)


def _real(origin: list[Tensor], weights: Any, size: list[int], text: str) -> tuple[Tensor, Tensor]:
    states = origin[0] if len(origin) == 1 else states_for(Key(*origin), [_CPU])[0]
    if states.ndim == 2:
        rows = [None] * len(states) if weights is None else weights
        each = [_real([s.clone()], w, size, text) for s, w in zip(states, rows, strict=True)]
        return torch.stack([s for s, _ in each]), torch.stack([v for _, v in each]).contiguous()
    generator, (*earlier, last) = torch.Generator(), draws_in(text)
    generator.set_state(states)
    for draw in earlier:
        _by_torch(draw, [draw.size], None, generator)
    values = _by_torch(last, size, weights, generator)
    return generator.get_state(), values


def result_of(draw: Draw, size: Sequence[Any]) -> tuple[list[Any], torch.dtype]:
    """The shape and the dtype of one member's numbers."""
    if draw.kind == "choice":
        return [*size[:-1], 1], torch.int64
    return list(size), getattr(torch, draw.dtype)


def _fake(origin: list[Tensor], weights: Any, size: list[int], text: str) -> tuple[Tensor, Tensor]:
    first, (shape, dtype) = origin[0], result_of(draws_in(text)[-1], size)
    members = first.shape[:-1] if len(origin) == 1 else first.shape
    state = first.new_empty((*members, STATE_BYTES), dtype=torch.uint8)
    return state, first.new_empty((*members, *shape), dtype=dtype)


sample = define(
    "sample(Tensor[] origin, Tensor? weights, SymInt[] size, str draws) -> (Tensor, Tensor)",
    _real,
    _fake,
)
