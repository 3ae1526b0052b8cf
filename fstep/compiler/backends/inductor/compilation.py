"""Handing a graph to Inductor, which takes seconds to import."""

import hashlib
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import torch._functorch.config
import torch._inductor.config
from torch import Tensor, fx
from torch._guards import TracingContext, detect_fake_mode, tracing
from torch._inductor.compile_fx import compile_fx
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.virtualized import V

from fstep.compiler.backends.inductor.lowerings import Choices
from fstep.compiler.ops import Kernels
from fstep.compiler.passes import LOWERED_PASSES, chosen
from fstep.compiler.passes.inductor_faults import remedies, replacements
from fstep.compiler.passes.layouts import wants_channels_last
from fstep.compiler.passes.workarounds import must_keep_casts
from fstep.core import patches
from fstep.core.ordering import has_optimization_barriers

_SHORTEST_THREADED_LOOP = 4096  # Shorter loops are done before a second thread has begun.
# Either would choose by timing, and a resumed run might choose otherwise.
_REPEATABLE = {"deterministic": True, "shape_padding": False}
_IN_ORDER = {"reorder_for_locality": False, "reorder_for_peak_memory": False}


def compile_stock(module: fx.GraphModule, off: frozenset[str], threads: int) -> Kernels:
    """The graph as Inductor runs it, from Inductor's disk cache if it is there."""
    # It would try kernels out on made-up inputs, and an index among those may kill the context.
    later = {"triton.autotune_at_compile_time": False}
    with prepared(module, off, threads, **order_settings(module.graph)) as inputs:
        compiled = torch._inductor.standalone_compile(
            module, inputs, dynamic_shapes="from_tracing_context", options={"config_patches": later}
        )
    return lambda arguments: compiled(*arguments)


def order_settings(graph: fx.Graph) -> dict[str, Any]:
    """A graph with optimization barriers runs in its own order, and so does each part of it."""
    return _IN_ORDER if has_optimization_barriers(graph) else {}


def compile_for_dynamo(module: fx.GraphModule, inputs: list[Any]) -> Any:
    """A back end for `torch.compile` that draws, indexes and rounds as eager code does."""
    functions = replacements("function")
    for node in module.graph.nodes:
        node.target = functions.get(node.target, node.target)
    module.recompile()
    settings = {
        "fallback_random": True,
        **_REPEATABLE,
        "layout_optimization": False,  # See `passes/convolutions.py`.
    }
    with (
        _mended([*remedies("lowered"), *remedies("dynamo")], settings, keeps_casts=True),
        torch._functorch.config.patch(force_non_lazy_backward_lowering=True),  # Within the patches.
    ):
        return compile_fx(module, inputs)


@contextmanager
def prepared(
    module: fx.GraphModule, off: frozenset[str], threads: int, **settings: Any
) -> Iterator[list[Any]]:
    """All that must hold while Inductor compiles this graph. Gives its fake inputs."""
    module.graph.set_codegen(fx.graph.CodeGen())
    module.recompile()
    inputs = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    values = [node.meta.get("val") for node in module.graph.nodes]
    tensors = [value for value in values if isinstance(value, Tensor)]
    if not all(tensor.is_cpu for tensor in tensors):
        settings |= _REPEATABLE
    settings |= {"cpp.threads": 1} if threads == 1 else {}
    if "channels_last" in off:
        settings |= {"layout_optimization": False}
    elif any(map(wants_channels_last, module.graph.nodes)):
        # Inductor gives it up where convolutions are few among the nodes, as in a whole step.
        settings |= {"force_layout_optimization": True}
    with (
        _mended(chosen(LOWERED_PASSES, off), settings, keeps_casts=must_keep_casts(module.graph)),
        tracing(TracingContext(detect_fake_mode(values))),
        V.set_choices_handler(Choices()),
        patches.long_sums_unguarded(),
        torch._C._DisableAutocast(),  # The graph has its casts already.
        torch.no_grad(),
    ):
        yield inputs


@contextmanager
def _mended(
    lowered: list[Callable[..., None]], settings: dict[str, Any], *, keeps_casts: bool
) -> Iterator[None]:
    """Inductor with these settings and passes, and the remedies for its faults."""
    users: Any = torch._inductor.config.joint_custom_pre_pass or []
    users = users if isinstance(users, list | tuple) else [users]
    common = {
        "joint_custom_pre_pass": _Passes([*remedies("joint"), *users], is_known=not users),
        "post_grad_custom_pre_pass": _Passes(lowered),
        "cpp.min_chunk_size": _SHORTEST_THREADED_LOOP,
    }
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(torch._inductor.config.patch(common | settings))
        stack.enter_context(patches.decompositions_preceded(replacements("decomposition")))
        for patch in remedies("patch"):
            stack.enter_context(patch(keeps_casts))
        yield


def without_autograd_cache() -> AbstractContextManager[Any]:
    return torch._functorch.config.patch(enable_autograd_cache=False)


class _Passes(CustomGraphPass):
    def __init__(self, rewrites: list[Callable[..., None]], *, is_known: bool = True) -> None:
        self._rewrites, self._is_known = rewrites, is_known

    def __call__(self, graph: fx.Graph) -> None:
        for rewrite in self._rewrites:
            rewrite(graph)

    def uuid(self) -> str | None:
        """Part of the disk cache's key, so that a changed pass is never served stale."""
        if not self._is_known:
            return None
        here = Path(__file__).parents[2]
        sources = [*sorted(here.glob("passes/*.py")), here / "rng/philox.py"]
        sources += [Path(__file__).with_name("lowerings.py"), Path(patches.__file__)]
        names = [rewrite.__name__.encode() for rewrite in self._rewrites]
        return hashlib.sha256(b"".join([*names, *map(Path.read_bytes, sources)])).hexdigest()
