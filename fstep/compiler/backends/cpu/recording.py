"""Running Inductor's generated function on placeholders, to learn what it does.

That function allocates buffers, makes views of them, and calls kernels and torch's operations.
It does the same every time, apart from the values of its symbolic sizes.
"""

import ast
import functools
import inspect
import math
import re
import textwrap
import types
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from fstep.compiler.errors import Unsupported

from . import sizes
from .steps import Invoke, Kernel, Launch, Statement, Step, Value, roots_in

_C_TYPES = {
    **{"float": torch.float32, "double": torch.float64, "bool": torch.bool},
    **{"half": torch.float16, "Half": torch.float16},
    **{"bfloat16": torch.bfloat16, "BFloat16": torch.bfloat16},
    **{f"int{bits}_t": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    "uint8_t": torch.uint8,
}
_MOVES_MEMORY = (".set_.", ".resize_.", ".resize_as_.", ".resize_storage_bytes_.")
_READ = re.compile(r"\b(u\d+) = (\w+)\.((?:size|stride|item)\(\d*\))$", re.MULTILINE)
_ASSERTION = re.compile(r"if not \((.*)\):\n\s*raise (.*)")
_UNKNOWN_SIZE = 1024  # The hint of one that depends on data.


class Generated:
    """A kernel that has not been compiled. It still works if code other than ours calls it."""

    def __init__(self, kernel: Kernel, compile_alone: Callable[[], Any]) -> None:
        self.kernel = kernel
        self._compiled = functools.cache(compile_alone)

    def __call__(self, *args: Any) -> Any:
        return self._compiled()(*args)


class Recording:
    """The steps that some generated functions take, in order."""

    def __init__(self, inputs: Sequence[Any], *, is_symbolic: bool = False) -> None:
        self.inputs = [
            _value_like(x)
            if isinstance(x, Tensor)
            else sizes.symbol(f"values[{position}]", x.node.hint, 2, is_given=True)
            for position, x in enumerate(inputs)
        ]
        self._is_symbolic = is_symbolic
        self.constants: dict[Value, Tensor] = {}
        self.steps: list[Step] = []
        self.outputs: Sequence[Value] = ()

    def run(self, generated: Callable[..., Any], args: Sequence[Value | int]) -> Sequence[Value]:
        """Add the steps of one call, and return its results."""
        function = inspect.unwrap(getattr(generated, "__func__", generated))
        code = _with_sizes_recorded(function) if self._is_symbolic else function.__code__
        known = function.__globals__
        scope = {k: self._stand_in(known[k]) for k in code.co_names if k in known} | {
            "torch": _Torch(_Path(self, "torch.ops", torch.ops)),
            "aten": _Path(self, "torch.ops.aten", torch.ops.aten),
            "extern_kernels": _Path(self, "torch", known.get("extern_kernels")),
            "empty_strided_cpu": functools.partial(Value, is_placed=True),
            "reinterpret_tensor": Value.view,
            "assert_size_stride": self._note,
            "assert_size_stride_grouped": lambda *groups: list(map(self._note, *groups[:3])),
            "assert_tensor_metadata": self._note,
            "assert_alignment": lambda *_: None,  # CPU kernels do not rely on it.
            **{"device": torch.device, "math": math, "inf": math.inf, "nan": math.nan},
            **{"max": sizes.maximum, "min": sizes.minimum},
            **{"read_size": self._read_size, "assert_sizes": self._assert_sizes},
        }
        unused_self = [None] * (code.co_argcount - 1)
        try:
            results = types.FunctionType(code, scope)(*unused_self, list(args))
        except (AttributeError, TypeError, ValueError, ZeroDivisionError) as error:
            raise Unsupported(f"it needs more than a placeholder has: {error}") from error
        if not all(isinstance(result, Value | sizes.Size | int) for result in results):
            raise Unsupported("it returns something other than tensors and sizes")
        return results

    def constant(self, tensor: Tensor) -> Value:
        self.constants[value := _value_like(tensor)] = tensor
        return value

    def invoke(self, name: str, real: Any, args: Any, kwargs: Any) -> Value:
        if any(word in f"{name}." for word in _MOVES_MEMORY):
            raise Unsupported(f"it calls {name}")
        step = Invoke(name, args, kwargs)
        schemas = [real._schema] if hasattr(real, "_schema") else getattr(real, "_schemas", {})
        schemas = list(schemas.values() if isinstance(schemas, dict) else schemas)
        if "out" in kwargs or any(r.alias_info for schema in schemas for r in schema.returns):
            step.result.may_view = list(roots_in([args, *kwargs.values()]))
        self.steps.append(step)
        return step.result

    def _note(self, value: Value, shape: Sequence[int], stride: Sequence[int], *_: Any) -> None:
        """The generated function states the form of each input and of each operation's result."""
        if not value.has_metadata:
            value.shape, value.stride, value.has_metadata = tuple(shape), tuple(stride), True
            if not value.is_given:  # Its sizes have only just been read.
                self.steps.append(Statement(f"assert_metadata({{}}, {shape}, {stride})", [value]))
        elif value.shape != tuple(shape) or not (value.size == 0 or value.has_strides(stride)):
            raise Unsupported("a tensor has another form than it expects")

    def _read_size(self, name: str, value: Value, method: str) -> Any:
        self.steps.append(Statement(f"{name} = {{}}.{method}", [value]))
        return sizes.symbol(name, _UNKNOWN_SIZE, None if method == "item()" else 0, is_given=False)

    def _assert_sizes(self, condition: str, error: str, names: dict[str, Any]) -> None:
        condition = re.sub(r"\b[su]\d+\b", lambda name: f"({names[name[0]]})", condition)
        text = f"if not ({condition}): raise {error}"
        self.steps.append(Statement(text.replace("{", "{{").replace("}", "}}")))

    def _stand_in(self, known: Any) -> Any:
        if isinstance(known, Generated):
            return functools.partial(self._launch, known.kernel)
        if type(known) is Tensor:
            return self.constant(known)

        def unknown(*args: Any, **kwargs: Any) -> NoReturn:
            raise NotImplementedError(f"Inductor's code calls {known!r}")

        return unknown

    def _launch(self, kernel: Kernel, *args: Value | int) -> None:
        for parameter, value in zip(kernel.parameters, args, strict=True):
            kind = parameter.removeprefix("const ").removeprefix("at::")
            if isinstance(value, Value):
                dtype = _C_TYPES.get(kind.rstrip("*"))
                if dtype is None or (value.root.dtype or dtype).itemsize != dtype.itemsize:
                    raise Unsupported(f"a kernel takes {parameter}")
                value.root.dtype = value.root.dtype or dtype
            elif kind != "int64_t":
                raise Unsupported(f"a kernel takes {parameter}")
        self.steps.append(Launch(kernel, args))


class _Path:
    """A namespace of operations, or one of them, whose calls are recorded."""

    def __init__(self, recording: Recording, name: str, real: Any) -> None:
        self._recording, self._name, self._real = recording, name, real

    def __getattr__(self, name: str) -> "_Path":
        real = getattr(self._real, name)
        if self._name == "torch" and getattr(torch, name, None) is not real:
            raise Unsupported(f"it calls Inductor's own {name}")
        return _Path(self._recording, f"{self._name}.{name}", real)

    def __call__(self, *args: Any, **kwargs: Any) -> Value:
        return self._recording.invoke(self._name, self._real, args, kwargs)


class _Torch:
    def __init__(self, ops: _Path) -> None:
        self.ops, self.device = ops, torch.device

    def __getattr__(self, name: str) -> Any:
        if not isinstance(getattr(torch, name), torch.dtype | torch.layout | torch.memory_format):
            raise Unsupported(f"it uses torch.{name}")
        return getattr(torch, name)


@functools.lru_cache(maxsize=16)  # A block runs for each layer, and a loop's body for each leaf.
def _with_sizes_recorded(function: Callable[..., Any]) -> types.CodeType:
    """The function's code, with calls in place of its reads and checks of sizes."""
    source = textwrap.dedent(inspect.getsource(function))
    source = _READ.sub(r'\1 = read_size("\1", \2, "\3")', source)
    source = _ASSERTION.sub(lambda line: f"assert_sizes(*{line.groups()!r}, locals())", source)
    tree = ast.parse(source)
    if any(isinstance(node, ast.Compare | ast.If | ast.IfExp) for node in ast.walk(tree)):
        raise Unsupported("it branches on a size")
    module = compile(tree, "<generated>", "exec")
    return next(code for code in module.co_consts if isinstance(code, types.CodeType))


def _value_like(tensor: Tensor) -> Value:
    if type(tensor.numel()) is int:
        return Value(tensor.shape, tensor.stride(), tensor.dtype)
    value = Value()  # The generated function will state its form.
    value.dtype = tensor.dtype
    return value
