"""Running Inductor's generated function on placeholders, to learn what it does.

That function allocates buffers, makes views of them, and calls kernels and torch's operations.
With fixed shapes it does the same every time.
"""

import functools
import inspect
import math
import types
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from fstep.compiler.errors import Unsupported

from .steps import Invoke, Kernel, Launch, Step, Value, roots_in

_C_TYPES = {
    **{"float": torch.float32, "double": torch.float64, "bool": torch.bool},
    **{"half": torch.float16, "Half": torch.float16},
    **{"bfloat16": torch.bfloat16, "BFloat16": torch.bfloat16},
    **{f"int{bits}_t": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    "uint8_t": torch.uint8,
}
_MOVES_MEMORY = (".set_.", ".resize_.", ".resize_as_.", ".resize_storage_bytes_.")


class Generated:
    """A kernel that has not been compiled. It still works if code other than ours calls it."""

    def __init__(self, kernel: Kernel, compile_alone: Callable[[], Any]) -> None:
        self.kernel = kernel
        self._compiled = functools.cache(compile_alone)

    def __call__(self, *args: Any) -> Any:
        return self._compiled()(*args)


class Recording:
    """The steps that some generated functions take, in order."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self.inputs = [_value_like(tensor) for tensor in inputs]
        self.constants: dict[Value, Tensor] = {}
        self.steps: list[Step] = []
        self.outputs: Sequence[Value] = ()

    def run(self, generated: Callable[..., Any], args: Sequence[Value | int]) -> Sequence[Value]:
        """Add the steps of one call, and return its results."""
        function = inspect.unwrap(getattr(generated, "__func__", generated))
        code, known = function.__code__, function.__globals__
        scope = {k: self._stand_in(known[k]) for k in code.co_names if k in known} | {
            "torch": _Torch(_Path(self, "torch.ops", torch.ops)),
            "aten": _Path(self, "torch.ops.aten", torch.ops.aten),
            "extern_kernels": _Path(self, "torch", known.get("extern_kernels")),
            "empty_strided_cpu": functools.partial(Value, is_placed=True),
            "reinterpret_tensor": Value.view,
            "assert_size_stride": _note_metadata,
            "assert_size_stride_grouped": lambda *groups: list(map(_note_metadata, *groups[:3])),
            "assert_tensor_metadata": _note_metadata,
            "assert_alignment": lambda *_: None,  # CPU kernels do not rely on it.
            **{"device": torch.device, "math": math, "inf": math.inf, "nan": math.nan},
        }
        unused_self = [None] * (code.co_argcount - 1)
        try:
            results = types.FunctionType(code, scope)(*unused_self, list(args))
        except (AttributeError, TypeError, ValueError) as error:
            raise Unsupported(f"it needs more than a placeholder has: {error}") from error
        if not all(isinstance(result, Value) for result in results):
            raise Unsupported("it returns something other than tensors")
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


def _note_metadata(value: Value, shape: Sequence[int], stride: Sequence[int], *_: Any) -> None:
    """The generated function states the form of each input and of each operation's result."""
    if not value.has_metadata:
        value.shape, value.stride, value.has_metadata = tuple(shape), tuple(stride), True
    elif value.shape != tuple(shape) or not (value.size == 0 or value.has_strides(stride)):
        raise Unsupported("a tensor has another form than it expects")


def _value_like(tensor: Tensor) -> Value:
    return Value(tensor.shape, tensor.stride(), tensor.dtype)
