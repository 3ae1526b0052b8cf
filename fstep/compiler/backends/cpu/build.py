"""Compiling kernels, with Inductor's compiler and flags.

Inductor would start the compiler for each kernel, and spend most of the time on its headers.
Here the kernels share a file for each core.
"""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch._inductor.codecache import CppCodeCache, CppPythonBindingsCodeCache

from fstep.compiler.errors import Unsupported

from .processor import processor
from .replay import Symbol
from .steps import Kernel

_PREFIX = "#include <torch/csrc/inductor/cpp_prefix.h>\n"
_SIGNATURE = re.compile(r'extern "C"\s+void\s+kernel\(')
_C_TYPES = {"float32": "float", "float64": "double"}
_BASIC = ("product", "norm", "add_rows")
_HEADERS = {
    "attention": ("functions", "attention"),
    "convolution": ("convolutions",),
    "recurrence": ("functions", "recurrence"),
}
_SMALLEST_FILE = 40_000  # Characters. Fewer compile in about the time that the headers take.


class _Library(CppCodeCache):
    cache: ClassVar[dict[str, Any]] = {}  # type: ignore[misc]
    cpp_compile_command_flags = CppPythonBindingsCodeCache.cpp_compile_command_flags
    _get_uncompiled_header = CppPythonBindingsCodeCache._get_uncompiled_header


def basic_library(dtype: str) -> Path:
    """The runner of tables, and the kernels that nearly every graph needs."""
    if not processor().has_builtin_kernels:
        return _compile(_header("replay"))
    return _builtin_library(["replay", "products", "norms", "rows", "draws"], _BASIC, dtype)


def builtin_symbol(kernel: Kernel, basic_dtype: str) -> Symbol:
    """The other kernels are compiled only once a graph needs them."""
    name, _, dtype = kernel.name.rpartition("_")
    if name in _BASIC or dtype not in _C_TYPES:
        return basic_library(dtype if name else basic_dtype), kernel.name
    forward = name.removesuffix("_backward")
    names = [forward, f"{forward}_backward"]
    return _builtin_library(["products", *_HEADERS[forward]], names, dtype), kernel.name


def _builtin_library(headers: Sequence[str], names: Sequence[str], dtype: str) -> Path:
    exports = (
        f'extern "C" void {name}_{dtype}(const int64_t* w) {{ {name}<{_C_TYPES[dtype]}>(w); }}\n'
        for name in names
    )
    return _compile("".join([*map(_header, ["common", *headers]), *exports]))


def generated_libraries(kernels: Sequence[Kernel]) -> dict[Kernel, Symbol]:
    total = sum(len(kernel.source) for kernel in kernels)
    count = min(len(kernels), torch.get_num_threads(), 1 + total // _SMALLEST_FILE)
    files: list[list[Kernel]] = [[] for _ in range(count)]
    for kernel in sorted(kernels, key=lambda kernel: -len(kernel.source)):
        min(files, key=lambda unit: sum(len(other.source) for other in unit)).append(kernel)
    sources = ["".join(_exported(f"kernel{i}", k) for i, k in enumerate(unit)) for unit in files]
    sources = [_header("functions") + unit if "inlined::" in unit else unit for unit in sources]
    with ThreadPoolExecutor(max(count, 1)) as pool:
        paths = list(pool.map(_compile, sources))
    return {
        kernel: (path, f"kernel{i}")
        for path, unit in zip(paths, files, strict=True)
        for i, kernel in enumerate(unit)
    }


def _exported(name: str, kernel: Kernel) -> str:
    """The kernel under a name of its own, behind a function that takes an array of words."""
    source, count = _SIGNATURE.subn("static void run(", kernel.source.replace(_PREFIX, ""))
    if count != 1 or "#include" in source:
        raise Unsupported("a kernel is not one plain function")
    words = ", ".join(f"({kind})words[{i}]" for i, kind in enumerate(kernel.parameters))
    return (
        f"namespace in_{name} {{\n{source}\n}}\n"
        f'extern "C" void {name}(const int64_t* words) {{ in_{name}::run({words}); }}\n'
    )


def _header(name: str) -> str:
    return (Path(__file__).parent / "kernels" / f"{name}.h").read_text()


def _compile(source: str) -> Path:
    path = Path(_Library.load(_PREFIX + source)._name)
    if path.exists():
        return path
    _Library.cache.clear()  # The folder that it remembers has been emptied.
    return Path(_Library.load(_PREFIX + source)._name)
