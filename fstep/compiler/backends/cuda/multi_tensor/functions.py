"""Translating an elementwise torch function into a Triton function.

torch's decompositions reduce it to primitives with every promotion and cast spelled out, so only
those primitives need a translation.
"""

import hashlib
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode

from fstep.compiler.ops import argument
from fstep.core.numerics import wide_dtype

aten, prims = torch.ops.aten, torch.ops.prims

TYPES = {
    torch.bool: "tl.int1",
    **{
        getattr(torch, name): f"tl.{name}"
        for name in "uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64".split()  # noqa: SIM905
    },
}

# Each operation that makes a constant, and its value or the argument that has it.
FILLS: dict[Any, float | str] = {
    **dict.fromkeys([aten.zeros, aten.zeros_like, aten.new_zeros], 0),
    **dict.fromkeys([aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty], 0),
    **dict.fromkeys([aten.ones, aten.ones_like, aten.new_ones], 1),
    **dict.fromkeys([aten.full, aten.full_like, aten.new_full], "fill_value"),
    **dict.fromkeys([aten.scalar_tensor, prims.scalar_tensor], "s"),
    prims.fill: "value",
}
# Those that pass the values of their first argument on, perhaps in another dtype.
_COPIES = {
    *(aten._to_copy, aten.clone, aten.alias, aten.detach, aten.expand, aten.view),
    *(prims.convert_element_type, prims.clone, prims.copy_strided, prims.broadcast_in_dim),
}
_DECOMPOSITIONS = decomposition_table | {
    aten.__lshift__.Scalar: torch.bitwise_left_shift,
    aten.__rshift__.Scalar: torch.bitwise_right_shift,
}
_LIBDEVICE = {
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "pow", "fmod", "erf", "rsqrt"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh", "trunc"),
}
_SYMBOLS = {
    **{"add": "+", "sub": "-", "mul": "*", "shift_left": "<<", "shift_right_arithmetic": ">>"},
    **{"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="},
    **{"bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^"},
}
_ANY_DTYPE = {name: f"{{0}} {symbol} {{1}}" for name, symbol in _SYMBOLS.items()} | {
    "where": "tl.where({0}, {1}, {2})",
    "maximum": "tl.where(({0} > {1}) | ({0} != {0}), {0}, {1})",
    "minimum": "tl.where(({0} < {1}) | ({0} != {0}), {0}, {1})",
}
_NUMBERS = _ANY_DTYPE | {
    "abs": "tl.abs({0})",
    "neg": "{0} * -1",
    "signbit": "{0}.to(tl.float64).to(tl.int64, bitcast=True) < 0",
    "sign": "({0} > 0).to({0}.dtype) - ({0} < 0).to({0}.dtype)",
    "remainder": "{0} % {1} + tl.where(({0} % {1} != 0) & (({0} < 0) != ({1} < 0)), {1}, 0)",
}
_INTEGERS = _NUMBERS | {"div": "{0} // {1}", "fmod": "{0} % {1}", "bitwise_not": "~{0}"}
_DOUBLES = (
    _NUMBERS
    | {name: f"libdevice.{name}({{all}})" for name in _LIBDEVICE}
    | {"floor": "tl.floor({0})", "ceil": "tl.ceil({0})", "round": "libdevice.nearbyint({0})"}
    | {"div": "{0} / {1}", "reciprocal": "1 / {0}", "sqrt": "tl.sqrt({0})"}
    | {"remainder": _NUMBERS["remainder"].replace("{0} % {1}", "libdevice.fmod({0}, {1})")}
)
# In single precision, Triton's plain division and square root are approximations.
_FLOATS = _DOUBLES | {
    "div": "tl.div_rn({0}, {1})",
    "reciprocal": "tl.div_rn(tl.full([], 1, tl.float32), {0})",
    "sqrt": "tl.sqrt_rn({0})",
}
_BOOLS = _ANY_DTYPE | {"add": "{0} | {1}", "mul": "{0} & {1}", "bitwise_not": "{0} == 0"}
_FORMULAS = {torch.bool: _BOOLS, torch.float32: _FLOATS, torch.float64: _DOUBLES}


class OperandType(NamedTuple):
    """The properties of a tensor that type promotion looks at."""

    dtype: torch.dtype
    is_0d: bool = False


class Function(NamedTuple):
    """A Triton function. It takes and returns half-precision values as fp32."""

    name: str
    source: str


class _Untranslatable(Exception):
    pass


def translate(
    function: Callable[..., Tensor], operands: Sequence[OperandType], dtype: torch.dtype
) -> Function | None:
    """`function(*tensors).to(dtype)`, or `None` if some primitive in it has no translation."""
    tensors = [torch.empty([] if x.is_0d else [2], dtype=x.dtype, device="meta") for x in operands]
    translator = _Translator(tensors)
    try:
        with translator:
            result = translator.name_of(function(*tensors).to(dtype))
    except (_Untranslatable, RuntimeError, TypeError):
        return None
    parameters = ", ".join(f"v{number}" for number in range(len(tensors)))
    text = "\n    ".join([f"({parameters}):", *translator.lines, f"return {result}\n"])
    name = f"f_{hashlib.sha256(text.encode()).hexdigest()[:10]}"
    return Function(name, f"@triton.jit\ndef {name}{text}")


def literal(value: float, dtype: torch.dtype) -> str:
    """A number as Triton code, rounded as torch would round it."""
    if dtype.is_floating_point:
        value = torch.tensor(value, dtype=torch.float64, device="cpu").to(dtype).item()
        text = repr(value) if math.isfinite(value) else f'float("{value}")'
    else:
        text = str(int(bool(value) if dtype == torch.bool else value))
    return f"tl.full([], {text}, {TYPES[wide_dtype(dtype)]})"


class _Translator(TorchDispatchMode):
    """Writes a line for each primitive that runs."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.lines: list[str] = []
        self._tensors = list(inputs)

    def name_of(self, tensor: Tensor) -> str:
        for number, known in enumerate(self._tensors):
            if known is tensor:
                return f"v{number}"
        raise _Untranslatable

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, family = kwargs or {}, op.overloadpacket
        if op.namespace != "prims" and family not in FILLS and family not in _COPIES:
            with self:
                result = _DECOMPOSITIONS.get(op, op.decompose)(*args, **kwargs)
            if result is NotImplemented:
                raise _Untranslatable
            return result
        result = op(*args, **kwargs)
        if result.dtype not in TYPES:
            raise _Untranslatable
        if family in FILLS:
            text = literal(fill_value(op, args, kwargs), result.dtype)
        elif family in _COPIES:
            text = _converted(self.name_of(args[0]), args[0].dtype, result.dtype)
        else:
            text = self._primitive(family.__name__, args, result.dtype)
        self.lines.append(f"v{len(self._tensors)} = {text}")
        self._tensors.append(result)
        return result

    def _primitive(self, name: str, args: Sequence[Any], result: torch.dtype) -> str:
        values = args[1:] if name == "where" else args
        dtype = next((x.dtype for x in values if isinstance(x, Tensor)), result)
        formulas = _FORMULAS.get(wide_dtype(dtype), _INTEGERS)
        if name not in formulas:
            raise _Untranslatable
        texts = [self.name_of(x) if isinstance(x, Tensor) else literal(x, dtype) for x in args]
        text = formulas[name].format(*texts, all=", ".join(texts))
        return f"({text}).to({TYPES[result]}).to({TYPES[wide_dtype(result)]})"


def fill_value(op: Any, args: Any, kwargs: Any) -> Any:
    value = FILLS[op.overloadpacket]
    return argument(op, args, kwargs, value) if isinstance(value, str) else value


def _converted(name: str, source: torch.dtype, target: torch.dtype) -> str:
    if source == target:
        return name
    if target == torch.bool:
        return f"{name} != 0"
    wide = TYPES[wide_dtype(target)]
    return f"{name}.to({wide}).to({TYPES[target]}).to({wide})"
