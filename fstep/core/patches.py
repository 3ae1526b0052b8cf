"""Every change that fstep makes to other libraries' internals, each with its reason.

None of these has an option or a hook. Those for the compiler last only while it traces or compiles.
Those for checkpoints are made by the first `Checkpointer`. If a name that one of them relies on
goes away, the nuisance comes back and a test fails, but checkpoints still work.
"""

import asyncio
import builtins
import concurrent.futures.thread as pools
import inspect
import logging
import random
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.distributions import Distribution

Patch = AbstractContextManager[None]


@contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = inspect.getattr_static(owner, name, None)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def rnn_weights_left_in_place() -> Patch:
    """cuDNN's layers compare the addresses of their weights, and fake tensors have none."""
    return _replaced(nn.RNNBase, "flatten_parameters", lambda self: None)


@contextmanager
def recurrent_layers_wrapped(
    applies: Callable[[], bool], forward: Any, pack: Any, pad: Any
) -> Iterator[None]:
    """They read the values of a packed sequence's lengths. `forward` gets torch's own first."""

    def either(new: Any, old: Any) -> Any:  # Another thread may be packing a real batch.
        return lambda *args, **kwargs: (new if applies() else old)(*args, **kwargs)

    rnn = import_module("torch.nn.utils.rnn")
    functions = SimpleNamespace(
        _pack_padded_sequence=either(pack, rnn._VF._pack_padded_sequence),
        _pad_packed_sequence=either(pad, rnn._VF._pad_packed_sequence),
    )
    with ExitStack() as stack:
        stack.enter_context(_replaced(rnn, "_VF", functions))
        for kind in (nn.RNN, nn.GRU, nn.LSTM):
            wrapped = either(partial(forward, kind.forward), kind.forward)
            stack.enter_context(_replaced(kind, "forward", wrapped))
        yield


def fakes_subclassed(fake_tensor: type, as_subclass: Callable[..., Any]) -> Patch:
    """A subclass of `Tensor` wraps its results with `as_subclass`, which fails on a fake one."""
    return _replaced(fake_tensor, "as_subclass", as_subclass)


def lengths_symbolic(*kinds: type) -> Patch:
    """Python turns what `__len__` gives into an `int`, which would fix a symbolic size."""
    usual = len

    def length(sized: Any, /) -> int:
        return sized.__len__() if type(sized) in kinds else usual(sized)

    return _replaced(builtins, "len", length)


@contextmanager
def extremes_symbolic(largest: Callable[..., Any], smallest: Callable[..., Any]) -> Iterator[None]:
    """Python's `max` and `min` compare sizes, which would fix the order of symbolic ones."""

    def symbolic(usual: Any, of_sizes: Any) -> Any:
        def extreme(*args: Any, **options: Any) -> Any:
            if len(args) == 1:
                args = (list(args[0]),)
            sizes = args[0] if len(args) == 1 else args
            if options or set(map(type, sizes)) - {int} != {torch.SymInt}:
                return usual(*args, **options)
            return of_sizes(sizes)

        return extreme

    with (
        _replaced(builtins, "max", symbolic(max, largest)),
        _replaced(builtins, "min", symbolic(min, smallest)),
    ):
        yield


def transformer_encoder_replaced(forward: Callable[..., Any]) -> Patch:
    """Its result at padded positions depends on whether it is being traced."""
    return _replaced(nn.TransformerEncoder, "forward", forward)


@contextmanager
def checkpoints_as_in_eager_code(
    applies: Callable[[], bool], wrap: Callable[[Any], Any]
) -> Iterator[None]:
    """Under `make_fx`, selective checkpointing saves all and leaves the choice to AOTAutograd. And
    any checkpoint runs its function again outside the function modes, unless `wrap` enters them."""
    checkpoint = import_module("torch.utils.checkpoint")
    frame, reentrant = checkpoint._CheckpointFrame, checkpoint.CheckpointFunction
    is_compiling, init, backward = checkpoint._is_compiling, frame.__init__, reentrant.backward

    def with_wrapped(self: Any, recompute: Any, *args: Any, **kwargs: Any) -> None:
        init(self, wrap(recompute) if applies() else recompute, *args, **kwargs)

    def wrapped_backward(context: Any, *grads: Any) -> Any:
        context.run_function = wrap(context.run_function) if applies() else context.run_function
        return backward(context, *grads)

    with (
        _replaced(checkpoint, "_is_compiling", lambda *args: not applies() and is_compiling(*args)),
        _replaced(frame, "__init__", with_wrapped),
        _replaced(reentrant, "backward", staticmethod(wrapped_backward)),
    ):
        yield


def dtensor_shapes_found_within(context: Callable[[], Patch]) -> Patch:
    """`DTensor` finds a result's shape by running the operation on fakes of the whole tensors."""
    if (module := sys.modules.get("torch.distributed.tensor._sharding_prop")) is None:
        return nullcontext()
    name = "_propagate_tensor_meta_non_cached"
    usual = getattr(module.ShardingPropagator, name)

    def propagate(*args: Any) -> Any:
        with context():
            return usual(*args)

    return _replaced(module.ShardingPropagator, name, propagate)


def keep_transformers_from_reading_mapped_tensors() -> None:
    """Transformers read a mask to see if they can drop it, unless it is fake. Under `vmap` they can
    neither read one, nor tell that it is fake."""
    module = sys.modules.get("transformers.utils.import_utils")
    usual = getattr(module, "is_fake_tensor", None)
    if usual is None or usual.__module__ == __name__:
        return

    def is_unreadable(x: Any) -> bool:
        rows = torch.func.debug_unwrap(x) if isinstance(x, torch.Tensor) else x
        return usual(rows) or (rows is not x and rows.ndim > x.ndim)

    vars(module)["is_fake_tensor"] = is_unreadable


def validation_restored() -> Patch:
    """The first call of `torch.compile` turns off the checks of all distributions, for good."""
    return _replaced(Distribution, "_validate_args", Distribution._validate_args)


def causal_masks_undetected() -> Patch:
    """Transformers read a mask's values to see if it is causal, which only chooses a kernel."""
    transformers = import_module("torch.nn.modules.transformer")

    def as_told(mask: Any, is_causal: bool | None = None, size: int | None = None) -> bool:
        return is_causal is True

    return _replaced(transformers, "_detect_is_causal_mask", as_told)


@contextmanager
def casts_kept(is_on: bool) -> Iterator[None]:
    """torch 2.11 drops a cast to fp16 and back from a CPU kernel, whatever its setting says."""
    kernel = import_module("torch._inductor.codegen.cpp").CppKernel
    usual = getattr(kernel, "cache_dtype_convert", None)
    convert = (lambda *args, **kwargs: None) if is_on else usual
    with (
        import_module("torch._inductor.config").patch(emulate_precision_casts=is_on),
        _replaced(kernel, "cache_dtype_convert", convert),
    ):
        yield


def reductions_tiled_safely() -> Patch:
    """Inductor may vectorize a CPU loop that has another between it and a reduction. It then stores
    a whole vector for the loop's tail, and past the buffer: pytorch/pytorch#196681."""
    tiling_select = import_module("torch._inductor.codegen.cpp").TilingSelect
    select = tiling_select._select_tiling_indices

    def safe(self: Any, functions: Any, sizes: Any, factor: int) -> list[int]:
        kept, reduced = max(sizes, key=lambda groups: len(groups[1]))
        loops = select(self, functions, sizes, factor)
        is_unsafe = reduced and loops[0] < len(kept) - 1 and kept[loops[0]] % factor != 0
        return [len(kept) + len(reduced) - 1] if is_unsafe else loops

    return _replaced(tiling_select, "_select_tiling_indices", safe)


def long_sums_unguarded() -> Patch:
    """Inductor sums more than 4096 entries in stages, and compiles again when a symbolic length
    crosses that. The stages are right for any length, and cost little unless it is short."""
    cpp = import_module("torch._inductor.codegen.cpp")
    usual: Any = getattr(cpp.CppKernel, "need_use_acc_helper", None)

    def in_stages(self: Any, kind: str, dtype: Any, *args: Any) -> bool:
        length = cpp.sympy_product(self.call_ranges[self.reduction_depth :])
        hint = cpp.V.graph.sizevars.shape_env.size_hint(length, allow_none=True)
        is_long = bool(length.free_symbols) and (hint is None or hint >= 128)
        is_plain = kind == "sum" and dtype == torch.float32
        return bool(is_plain and is_long) or usual(self, kind, dtype, *args)

    return _replaced(cpp.CppKernel, "need_use_acc_helper", in_stages)


@contextmanager
def accurate_near_zero() -> Iterator[None]:
    """Inductor's vectorized `expm1` and `atanh` add 1 to their argument or its exponential."""
    vectors = import_module("torch._inductor.codegen.cpp").CppVecOverrides
    expm1, atanh = "{0}.expm1()", "decltype({0})(0.5) * ({0}.log1p() - {0}.neg().log1p())"
    with (
        _replaced(vectors, "expm1", staticmethod(lambda x: expm1.format(x))),
        _replaced(vectors, "atanh", staticmethod(lambda x: atanh.format(x))),
    ):
        yield


@contextmanager
def decompositions_preceded(functions: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
    """Inductor takes a table of one's own, but then uses no cache. So its table is changed."""
    table = import_module("torch._inductor.decomposition").select_decomp_table()
    before = {op: table[op] for op in functions if op in table}

    def decompose(op: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = functions[op](*args, **kwargs)
        return before[op](*args, **kwargs) if result is NotImplemented and op in before else result

    table |= {op: partial(decompose, op) for op in functions}
    try:
        yield
    finally:
        for op in functions:
            table.pop(op, None)
        table |= before


def cpp_compilation_replaced(async_compile: type, function: Callable[..., Any]) -> Patch:
    """Inductor compiles each kernel as it writes it, and the replay compiles them together."""
    return _replaced(async_compile, "cpp_pybinding", function)


def entropy_watched(callback: Callable[[], None]) -> Patch:
    """A generator that a loss makes without a seed shows only by taking its seed from here."""
    urandom = random._urandom  # type: ignore[attr-defined]

    def watched(size: int) -> bytes:
        callback()
        return urandom(size)

    return _replaced(random, "_urandom", watched)


def thread_pools_reopened() -> Patch:
    """Orbax needs thread pools, and Python closes them before it runs `atexit` handlers."""
    return _replaced(pools, "_shutdown", False)


def before_thread_pools_close(function: Callable[[], None]) -> None:
    """A save in the background needs them too, so `atexit` would be too late to wait for it."""
    # Python runs this list last in first out, and importing `pools` has put theirs on it.
    threading._register_atexit(function)  # type: ignore[attr-defined]


def keep_absl_from_configuring_logging() -> None:
    """absl calls `logging.basicConfig` at every message, after which the user's call is ignored."""

    class LoggingWithoutBasicConfig:
        def __getattr__(self, name: str) -> Any:
            return (lambda **options: None) if name == "basicConfig" else getattr(logging, name)

    vars(import_module("absl.logging"))["logging"] = LoggingWithoutBasicConfig()


def silence_jax_fork_warning() -> None:
    """JAX would warn at every fork of a `DataLoader`, though the workers never run it."""
    if bridge := sys.modules.get("jax._src.xla_bridge"):
        vars(bridge)["_at_fork_handler_installed"] = True


def finish_failed_writes(handler: Any) -> None:
    """When one array fails, Orbax closes its event loop under the others, which go on writing."""
    serialize: Any = getattr(handler, "_background_serialize", None)

    async def serialize_to_the_end(*arguments: Any, **options: Any) -> Any:
        try:
            return await serialize(*arguments, **options)
        except Exception:
            others = asyncio.all_tasks() - {asyncio.current_task()}
            await asyncio.gather(*others, return_exceptions=True)
            raise

    handler._background_serialize = serialize_to_the_end
