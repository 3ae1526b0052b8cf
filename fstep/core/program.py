"""An elementwise function as a list of operations, which eager code runs for many leaves.

On a CPU, a small leaf costs mostly Python's time, so each operation is called once for a list of
them. A large one costs mostly fresh memory, so each operation writes over a temporary tensor that
is no longer needed. Both give the bits that the function itself would.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from fstep.core.internals import foreach_operation, is_zero_tensor

# These would wrap a number in a tensor and convert that, again for each leaf.
_ARITHMETIC = ("add", "sub", "mul", "div")
_NAMES = (*_ARITHMETIC, "abs", "addcmul", "clamp_min", "lerp", "maximum", "neg", "sign", "sqrt")
_FOR_LISTS = {name: foreach_operation(name) for name in _NAMES}
_CPU = torch.device("cpu")


class _Operation(NamedTuple):
    """A call, with the numbers of its operands, its result, and the temporaries that it ends."""

    name: str
    sources: list[int]
    made: int
    ending: set[int]


class Program:
    """What a function does to `arity` tensors of one dtype.

    Values are numbered: first the arguments, then constants and results as they come up.

    Attributes:
        has_temporaries: Whether it makes tensors that it does not return.

    Raises:
        TypeError, AttributeError: The function does more than arithmetic in that dtype.
    """

    def __init__(self, function: Callable[..., Any], arity: int, dtype: torch.dtype) -> None:
        self.dtype, self._arity = dtype, arity
        self._constants: list[Any] = [None] * arity
        self._operations: list[_Operation] = []
        result = function(*[_Symbol(self, number) for number in range(arity)])
        self._is_tuple = type(result) is tuple
        self._results = [x.number for x in (result if self._is_tuple else [result])]
        temporaries = {operation.made for operation in self._operations} - {*self._results}
        self.has_temporaries = bool(temporaries)
        for operation in reversed(self._operations):
            operation.ending.update(temporaries.intersection(operation.sources))
            temporaries -= operation.ending

    def record(self, name: str, operands: Sequence[Any]) -> "_Symbol":
        """Add an operation, and return its result."""
        if name not in _FOR_LISTS:
            raise TypeError(name)
        sources = [x.number if type(x) is _Symbol else self._constant(x, name) for x in operands]
        made = len(self._constants)
        self._constants.append(None)
        self._operations.append(_Operation(name, sources, made, set()))
        return _Symbol(self, made)

    def on_lists(self, rows: Sequence[Sequence[Tensor]]) -> Sequence[Any]:
        """The function's result for each row."""
        values = [[x] * len(rows) if type(x) is Tensor else x for x in self._constants]
        values[: self._arity] = zip(*rows, strict=True)
        for name, sources, made, ending in self._operations:
            values[made] = _FOR_LISTS[name](*[values[source] for source in sources])
            for source in ending:
                values[source] = None
        results = [values[number] for number in self._results]
        return list(zip(*results, strict=True)) if self._is_tuple else results[0]

    def in_place(self, row: Sequence[Tensor]) -> Any:
        """The function's result for a row whose tensors have one layout, or are 0-d."""
        values, spare = [*row, *self._constants[self._arity :]], list[Tensor]()
        for name, sources, made, ending in self._operations:
            operands = [values[source] for source in sources]
            spare += [values[source] for source in ending if values[source].ndim]
            fits = spare and any(type(x) is Tensor and x.ndim for x in operands)
            values[made] = getattr(torch, name)(*operands, out=spare.pop() if fits else None)
        results = tuple(values[number] for number in self._results)
        return results if self._is_tuple else results[0]

    def _constant(self, value: Any, name: str) -> int:
        if type(value) in (int, float):
            if name in _ARITHMETIC:
                value = torch.scalar_tensor(value, dtype=self.dtype, device=_CPU)
        elif type(value) is not Tensor or value.ndim or value.requires_grad or value.is_complex():
            raise TypeError(name)
        else:
            value = value.to(self.dtype, copy=is_zero_tensor(value))
        self._constants.append(value)
        return len(self._constants) - 1


def _method(name: str, *, is_reflected: bool = False) -> Callable[..., "_Symbol"]:
    if is_reflected:
        return lambda self, other: self.program.record(name, (other, self))
    return lambda self, *others: self.program.record(name, (self, *others))


class _Symbol:
    """What the function gets in place of a tensor."""

    __slots__ = ("dtype", "number", "program")

    def __init__(self, program: Program, number: int) -> None:
        self.program, self.number, self.dtype = program, number, program.dtype

    def is_complex(self) -> bool:
        return False

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        programs = [x.program for x in args if type(x) is cls]
        return programs[0].record(function.__name__, args) if not kwargs else NotImplemented

    def _has_no_value(self, *_: Any) -> NoReturn:
        raise TypeError("comparison")

    __eq__ = __ne__ = __bool__ = _has_no_value
    __add__, __sub__, __mul__, __truediv__ = map(_method, _ARITHMETIC)
    __radd__, __rmul__ = _method("add", is_reflected=True), _method("mul", is_reflected=True)
    __neg__, abs, clamp_min, sign, sqrt = map(_method, ("neg", "abs", "clamp_min", "sign", "sqrt"))
