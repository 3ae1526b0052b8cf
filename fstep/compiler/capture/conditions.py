"""Python's arithmetic on the numbers in tensors, as operations on tensors.

torch records that arithmetic as SymPy expressions. A graph that has only tensors needs no Python
between its kernels, so the CPU replay can take it.
"""

import functools
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch import Tensor

from fstep.core.operations import define

aten = torch.ops.aten

# Runs an operation, or adds it to a graph.
Call = Callable[..., Any]

# By the name of an expression's class, since torch has classes of its own for some.
_BINARY = {
    **{"Add": aten.add.Tensor, "Mul": aten.mul.Tensor, "FloatTrueDiv": aten.div.Tensor},
    **{"FloorDiv": aten.floor_divide.default, "IntTrueDiv": aten.div.Tensor},
    **{"Mod": aten.remainder.Tensor, "PythonMod": aten.remainder.Tensor},
    **{"Max": aten.maximum.default, "Min": aten.minimum.default},
    **{"Equality": aten.eq.Tensor, "Unequality": aten.ne.Tensor},
    **{"StrictLessThan": aten.lt.Tensor, "LessThan": aten.le.Tensor},
    **{"StrictGreaterThan": aten.gt.Tensor, "GreaterThan": aten.ge.Tensor},
    **{"And": aten.logical_and.default, "Or": aten.logical_or.default},
}
_UNARY = {"Not": aten.logical_not.default, "Abs": aten.abs.default}
_CASTS = {"ToFloat": torch.float64, "IntTrueDiv": torch.float64, "TruncToInt": torch.int64}


def can_evaluate(expression: Any) -> bool:
    is_known = type(expression).__name__ in {*_BINARY, *_UNARY, *_CASTS}
    return expression.is_Atom or (is_known and all(map(can_evaluate, expression.args)))


def evaluate(expression: Any, value_of: Callable[[Any], Any], call: Call) -> Any:
    """The expression as a 0-d tensor. `value_of` gives one for each symbol."""
    if expression.is_Symbol:
        return value_of(expression)
    if expression.is_Atom:
        return scalar(int(expression) if expression.is_Integer else float(expression), call)
    name = type(expression).__name__
    operands = [evaluate(operand, value_of, call) for operand in expression.args]
    if name in _CASTS:
        operands = [call(aten._to_copy.default, x, dtype=_CASTS[name]) for x in operands]
    if name in _UNARY:
        return call(_UNARY[name], *operands)
    return functools.reduce(lambda a, b: call(_BINARY[name], a, b), operands)


def scalar(number: Any, call: Call) -> Any:
    dtype = torch.float64 if isinstance(number, float) else torch.int64
    return call(aten.full.default, [], number, dtype=dtype, device=torch.device("cpu"))


def number_in(tensor: Any, symbol: sympy.Symbol, call: Call) -> Any:
    """A copy of a tensor's one entry, as wide as the Python number that `.item()` gives."""
    dtype = torch.int64 if symbol.is_integer else torch.float64
    copy = call(aten._to_copy.default, tensor, dtype=dtype, device=torch.device("cpu"))
    return call(aten.view.default, copy, [])


def _size(tensor: Tensor, dim: int) -> Tensor:
    return torch.full((), tensor.shape[dim], dtype=torch.int64, device="cpu")


# It looks at the tensor. For a symbol, the compiler would put in what the trace has assumed.
size = define("size(Tensor tensor, int dim) -> Tensor", _size, lambda *_: _size(torch.empty(0), 0))
