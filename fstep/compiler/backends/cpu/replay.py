"""Running a script."""

import ctypes
import math
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fstep.compiler.barrier import pass_barrier
from fstep.compiler.memory.lives import peak_of
from fstep.compiler.size_guards import SizeGuards
from fstep.core.operations import IMPLEMENTATIONS

from . import arena
from .script import Script, View

Symbol = tuple[Path, str]


@dataclass(frozen=True)
class Linked:
    """A script, and where the code is that runs its tables and each of its kernels.

    Attributes:
        guards: What the kernels assume about the symbolic sizes among the inputs.
    """

    script: Script
    runner: Symbol
    kernels: Sequence[Symbol]
    guards: SizeGuards


class Replay:
    """A linked script, loaded and ready to call. It uses up the list of inputs that it is given."""

    def __init__(self, linked: Linked) -> None:
        script = linked.script
        helpers: Any = torch._C._dynamo.guards
        libraries = {path: ctypes.PyDLL(str(path)) for path, _ in [linked.runner, *linked.kernels]}
        runner, *kernels = (libraries[p][name] for p, name in [linked.runner, *linked.kernels])
        runner.restype = None
        runner.argtypes = [ctypes.c_void_p, ctypes.py_object, *[ctypes.c_void_p] * 3]
        self._tables = list(map(_words, script.tables))
        self._kernels = (ctypes.c_void_p * len(kernels))(
            *(ctypes.cast(kernel, ctypes.c_void_p) for kernel in kernels)
        )
        scope: dict[str, Any] = {
            "torch": torch,
            "math": math,
            "cpu": torch.device("cpu"),
            "pass_barrier": pass_barrier,
            "custom_ops": IMPLEMENTATIONS,
            "constants": script.constants,
            "empty": helpers._empty_strided_cpu,
            "reinterpret": helpers._reinterpret_tensor,
            "assert_metadata": helpers.assert_size_stride,
            "address_of": helpers._torchinductor_pyobject_tensor_data_ptr,
            "replay": runner,
            "tables": [ctypes.addressof(table) for table in self._tables],
            "kernels": ctypes.addressof(self._kernels),
        }
        exec(compile(script.source, "<fstep replay>", "exec"), scope)
        self._call = scope["call"]
        self._repeat = libraries[linked.runner[0]]["repeat"]
        self._repeat.argtypes = [ctypes.c_void_p] * 5 + [ctypes.c_int64] * 2
        self._repeat.restype, self._script = ctypes.c_int64, script
        if script.loop is not None:
            self._loop_tables = _words(script.loop.table), _words(script.loop.barrier)
        self.calls_products = "mm(" in script.source
        self._views, self._size = script.views, scope["arena_size"]
        self._allocations = compile(script.allocations or "[]", "<fstep allocations>", "eval")
        weakref.finalize(self, arena.idle.clear)  # It may have been the one that needed the most.

    def peak(self, sizes: Mapping[int, int]) -> int:
        """The arena, and the most that is beside it, for symbolic sizes at these inputs."""
        allocations = eval(self._allocations, {"math": math, "values": sizes})
        return self._size(sizes) + peak_of(allocations)

    def __call__(self, values: list[Any]) -> Sequence[Tensor]:
        block = arena.take(self._size(values))
        try:
            if (views := block.views.get(self)) is None:
                views = block.views[self] = [_tensor(block, view) for view in self._views]
            return self._call(values, views, block.address)
        finally:
            arena.idle.append(block)

    def repeat(
        self, values: list[Any], steps: Sequence[int], length: int
    ) -> tuple[list[Tensor], int]:
        """See `Lowered.repeat`. The tensor of an output has room for all the runs."""
        loop: Any = self._script.loop
        kept = {slot for slot, *_ in loop.outputs}
        made = [
            torch.empty(size * (length if slot in kept else 1), dtype=dtype, device="cpu")
            for slot, (size, dtype) in enumerate(loop.made)
        ]
        moves = [loop.made[i][0] * x.itemsize * (i in kept) for i, x in enumerate(made)]
        constants, block = self._script.constants, arena.take(self._size(values))
        try:
            bases = [0, block.address, *(x.data_ptr() for x in (*values, *constants, *made))]
            moving = _words(bases), _words([0, 0, *steps, *[0] * len(constants), *moves])
            done = self._repeat(*self._loop_tables, self._kernels, *moving, len(bases), length)
        finally:
            arena.idle.append(block)
        return [
            made[slot].as_strided((done, *shape), (loop.made[slot][0], *stride), offset)
            for slot, shape, stride, offset in loop.outputs
        ], done


def _words(numbers: Sequence[int]) -> Any:
    return (ctypes.c_int64 * len(numbers))(*numbers)


def _tensor(block: arena.Arena, view: View) -> Tensor:
    """With a storage of its own, since some operations count offsets from its start."""
    start, end, dtype, offset, shape, stride = view
    with torch.inference_mode(False):
        if start == end:
            return torch.empty_strided(shape, stride, dtype=dtype, device="cpu")
        empty = torch.empty(0, dtype=dtype, device="cpu")
        return empty.set_(block.storage[start:end], offset, shape, stride)
