"""Less Python between the kernels of a CPU graph.

Inductor generates a function that allocates buffers, makes views of them and calls kernels. For a
small model that bookkeeping takes as long as the arithmetic. This rewrites the function, so that
small buffers and their views are made once for each thread.
"""

import ast
import inspect
import math
import textwrap
import threading
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from fstep.compiler.ops import IMPLEMENTATIONS

LARGEST_BUFFER, LARGEST_WORKSPACE = 2**20, 2**25  # In bytes.

Kernels = Callable[[list[Any]], Any]


def with_workspace(generated: Any, inputs: int, outputs: int) -> Kernels | None:
    """The rewritten function, or `None` if the generated one is not of the plain kind.

    It is to be called without AOTAutograd's wrappers, so it must take and give just what the
    graph does.
    """
    if not (inspect.ismethod(generated) or inspect.isfunction(generated)):
        return None
    function: Any = ast.parse(textwrap.dedent(inspect.getsource(generated))).body[0]
    body = function.body
    if not (all(isinstance(line, _PLAIN) for line in body) and _has_ends(body, inputs, outputs)):
        return None
    rewriter = _Rewriter(_escaping(body), _names(body[0].targets[0]))
    lines = [line for line in map(rewriter.statement, body) if line]
    source = "\n".join(
        [
            "def make():",
            *(f"    {line}" for line in rewriter.set_up),
            "    def call(args):",
            *(f"        {line}" for line in lines),
            "    return call",
        ]
    )
    scope = inspect.unwrap(generated).__globals__ | {
        f"fstep_{k}": real for k, real in IMPLEMENTATIONS.items()
    }
    exec(compile(source, f"<{generated.__code__.co_filename}>", "exec"), scope)

    class PerThread(threading.local):
        def __init__(self) -> None:
            with torch.inference_mode(False):
                self.call = scope["make"]()

    own = PerThread()
    return lambda arguments: own.call(arguments)


_PLAIN = (ast.Assign, ast.Expr, ast.Delete, ast.Return)


def _has_ends(body: list[Any], inputs: int, outputs: int) -> bool:
    match body[0], body[-1]:
        case ast.Assign([ast.Tuple(taken)], ast.Name("args")), ast.Return(ast.Tuple(given)):
            return (len(taken), len(given)) == (inputs, outputs)
    return False


def _names(node: ast.AST) -> set[str]:
    return {name.id for name in ast.walk(node) if isinstance(name, ast.Name)}


def _escaping(body: list[Any]) -> set[str]:
    """The names whose memory may be returned. Any value may be a view of what it was made from."""
    sources: dict[str, set[str]] = defaultdict(set)
    for line in body:
        for target in line.targets if isinstance(line, ast.Assign) else ():
            for name in _names(target):
                sources[name] |= _names(line.value)
    escaping, waiting = set(), list(_names(body[-1]))
    while waiting:
        if (name := waiting.pop()) not in escaping:
            escaping.add(name)
            waiting += sources[name]
    return escaping


class _Rewriter(ast.NodeTransformer):
    def __init__(self, escaping: set[str], inputs: set[str]) -> None:
        self.set_up: list[str] = []
        self._escaping = escaping
        self._inputs = inputs
        self._kept: dict[str, str] = {}  # A generated name, and that of the lasting tensor.
        self._size = 0

    def statement(self, line: ast.stmt) -> str | None:
        """What is left of a line for each call to do."""
        match line:
            case ast.Delete(targets):
                names = [name for name in map(ast.unparse, targets) if name not in self._kept]
                return f"del {', '.join(names)}" if names else None
            case ast.Expr(ast.Call(ast.Name("assert_size_stride"), [ast.Name(name), *_])):
                if name in self._inputs:  # Their forms are what the graph was looked up by.
                    return None
            case ast.Assign([ast.Name(name)], value):
                if name not in self._escaping and self._is_small_allocation(value):
                    self._kept[name] = self._keep(value).id
                    return None
                line.value = self.visit(value)
                if isinstance(line.value, ast.Name) and line.value.id.startswith("kept"):
                    self._kept[name] = line.value.id
                    return None
                self._kept.pop(name, None)
                return ast.unparse(line)
        return ast.unparse(self.visit(line))

    def visit_Name(self, node: ast.Name) -> ast.Name:
        return (
            ast.Name(self._kept.get(node.id, node.id)) if isinstance(node.ctx, ast.Load) else node
        )

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        match ast.unparse(node.func).split("."), node.args:
            case ["reinterpret_tensor"], [ast.Name(base), *geometry] if base.startswith("kept"):
                return node if any(map(_names, geometry)) else self._keep(node)
            case ["torch", "ops", "fstep", name, "default"], _ if not node.keywords:
                node.func = ast.Name(f"fstep_{name}")  # Spares a trip through the dispatcher.
        return node

    def _is_small_allocation(self, value: ast.expr) -> bool:
        match value:
            case ast.Call(ast.Name("empty_strided_cpu"), [shape, stride, ast.Attribute(_, dtype)]):
                if _names(shape) or _names(stride):
                    return False
                size = math.prod(ast.literal_eval(shape)) * getattr(torch, dtype).itemsize
                if size <= LARGEST_BUFFER and self._size + size <= LARGEST_WORKSPACE:
                    self._size += size
                    return True
        return False

    def _keep(self, value: ast.expr) -> ast.Name:
        name = f"kept{len(self.set_up)}"
        self.set_up.append(f"{name} = {ast.unparse(value)}")
        return ast.Name(name)
