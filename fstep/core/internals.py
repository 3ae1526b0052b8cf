"""The private torch APIs that fstep needs outside its compiler."""

import itertools
import re
import textwrap
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar, cast

import optree
import torch
import torch.utils._pytree as torch_pytree
from torch import Tensor, nn
from torch.utils._python_dispatch import (
    TorchDispatchMode as TorchDispatchMode,
    _disable_current_modes,
)

NAMESPACE = "fstep"
_LONGEST_ASSERTION = 254  # Characters, on CUDA.

Function = TypeVar("Function", bound=Callable[..., Any])
Unflatten = Callable[[list[Any]], Any]

_not_from_users: set[type] = {deque}


def register_pytree(
    cls: type,
    flatten: Callable[[Any], tuple[Sequence[Any], tuple[Any, ...]]],
    unflatten: Callable[[tuple[Any, ...], Iterable[Any]], Any],
) -> None:
    """Make `cls` a pytree node for optree and torch. `flatten` gives (children, their keys)."""
    _not_from_users.add(cls)
    key_type = torch_pytree.MappingKey if hasattr(cls, "keys") else torch_pytree.GetAttrKey

    def for_optree(node: Any) -> tuple[Sequence[Any], tuple[Any, ...], tuple[Any, ...]]:
        children, keys = flatten(node)
        return children, keys, keys

    def for_torch(node: Any) -> tuple[list[Any], tuple[Any, ...]]:
        children, keys = flatten(node)
        return list(children), keys

    def with_keys(node: Any) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        children, keys = flatten(node)
        return [(key_type(key), child) for key, child in zip(keys, children, strict=True)], keys

    optree.register_pytree_node(cls, for_optree, unflatten, namespace=NAMESPACE)  # type: ignore[arg-type]
    torch_pytree.register_pytree_node(
        cls,
        for_torch,
        lambda children, keys: unflatten(keys, children),
        serialized_type_name=f"fstep.{cls.__name__}",
        flatten_with_keys_fn=with_keys,
    )


def flatten_registered(node: Any) -> tuple[Sequence[Any], Any, Unflatten] | None:
    """The children and the context of a node whose class the user has registered with torch or
    optree, and a function that makes such a node of other children."""
    kind = type(node)
    if kind in _not_from_users:
        return None
    if (rules := torch_pytree.SUPPORTED_NODES.get(kind)) is not None:
        children, context = rules.flatten_fn(node)
        return list(children), context, lambda new: rules.unflatten_fn(new, context)
    if optree.tree_is_leaf(node, none_is_leaf=True, namespace=NAMESPACE):
        return None
    children, context, _, unflatten = optree.tree_flatten_one_level(node, namespace=NAMESPACE)
    return children, context, lambda new: unflatten(context, new)


def in_func_transform() -> bool:
    """Whether `torch.func.grad`, `vmap` or one of their kind is running."""
    return torch._C._are_functorch_transforms_active()


def is_differentiated(tensor: Tensor) -> bool:
    """Whether autograd follows the tensor, at any level of the `torch.func` transforms."""
    while not tensor.requires_grad and torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch.func.debug_unwrap(tensor, recurse=False)
    return tensor.requires_grad


def varies_by_row(tensor: Tensor) -> bool:
    """Whether the tensor depends on what the innermost transform, a `vmap`, maps over."""
    return torch._C._functorch.maybe_get_level(tensor) == torch._C._functorch.current_level()


def func_transforms() -> list[str]:
    """The running ones, such as "Vmap" and "Grad". The outermost is first, and is level 1."""
    return [each.key().name for each in torch._C._functorch.get_interpreter_stack() or ()]


def unbatched(tensor: Tensor, level: int) -> tuple[Tensor, int | None]:
    """All the rows that the `vmap` of this level maps over, and their dimension if it has one."""
    return torch._C._functorch._unwrap_batched(tensor, level)


def batched(rows: Tensor, level: int) -> Tensor:
    """The tensor that the `vmap` of this level sees, from its rows along dimension 0."""
    return torch._C._functorch._add_batch_dim(rows, 0, level)


def past_random_rules() -> Any:
    """A context for a `vmap` rule of a random operation, whose own draws must pass that `vmap`."""
    key = torch._C._dispatch_key_parse("FuncTorchVmapMode")
    return torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(key))


def outside_func_transforms() -> Any:
    """A context whose operations no `torch.func` transform sees."""
    return torch._C._DisableFuncTorch()


@contextmanager
def saved_tensors_hooks_allowed() -> Iterator[None]:
    """Lift `disable_saved_tensors_hooks`, within which `torch.func` runs a function."""
    autograd = torch._C._autograd
    refusal = autograd._saved_tensors_hooks_get_disabled_error_message()
    autograd._saved_tensors_hooks_enable()
    try:
        yield
    finally:
        if refusal is not None:
            autograd._saved_tensors_hooks_disable(refusal)


@contextmanager
def requires_grad_allowed() -> Iterator[None]:
    """Directly inside `torch.func.vjp`, let `requires_grad_()` turn on that level's autograd."""
    before = torch._C._functorch.get_inplace_requires_grad_allowed()
    torch._C._functorch.set_inplace_requires_grad_allowed(True)
    try:
        yield
    finally:
        torch._C._functorch.set_inplace_requires_grad_allowed(before)


def is_readable(tensor: Tensor) -> bool:
    """Whether Python may branch on this value: it is real, and no accelerator holds it."""
    is_traced = torch.compiler.is_compiling() or type(tensor) is not Tensor
    return not is_traced and tensor.is_cpu and not in_func_transform()


def is_dense(tensor: Tensor) -> bool:
    """Whether its entries fill a stretch of memory, in any order of the dimensions."""
    prims = torch._prims_common
    return tensor.is_contiguous() or prims.is_non_overlapping_and_dense_or_false(tensor)


def is_zero_tensor(tensor: Tensor) -> bool:
    """Whether it is zeros without memory, as some gradients are. So are products with it."""
    return tensor._is_zerotensor()


def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """`copy_` for each pair. On a GPU, one launch serves dozens of a dtype."""
    for dtype in {target.dtype for target in targets}:
        pairs = [pair for pair in zip(targets, sources, strict=True) if pair[0].dtype == dtype]
        torch._foreach_copy_([pair[0] for pair in pairs], [pair[1] for pair in pairs])


def norm_each(tensors: Sequence[Tensor], order: float, dtype: torch.dtype) -> Sequence[Tensor]:
    """`vector_norm` of each. On a GPU, a few launches serve dozens of a dtype."""
    return torch._foreach_norm(list(tensors), order, dtype)


def foreach_operation(name: str) -> Callable[..., Sequence[Tensor]]:
    """torch's function of this name, for lists of tensors. On a CPU it is a loop in C++."""
    return getattr(torch, f"_foreach_{name}")


def write_count(tensor: Tensor) -> int:
    """How often the tensor has been written in place, other than through `.data`."""
    return 0 if tensor.is_inference() else tensor._version


def write_counts(tensors: Iterable[Tensor]) -> Iterator[int]:
    """`write_count` of each, for tensors that were not made in inference mode."""
    return map(attrgetter("_version"), tensors)


def tensor_tables(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The dicts in which a module keeps its own parameters and buffers."""
    return module._parameters, module._buffers


def module_tables(modules: Collection[nn.Module]) -> list[dict[str, Any]]:
    """The `__dict__` of each module, then the dict of each one's parameters, then those of their
    buffers, then those of their children."""
    kinds = ("__dict__", "_parameters", "_buffers", "_modules")
    return list(itertools.chain(*(map(attrgetter(kind), modules) for kind in kinds)))


def transient_buffers(module: nn.Module) -> set[str]:
    """The module's own buffers that its `state_dict` leaves out."""
    return module._non_persistent_buffers_set


def hidden_from_dynamo(function: Function, *, recursive: bool = True) -> Function:
    """`torch.compiler.disable`, without the second that importing Dynamo takes."""
    return cast(Function, torch._disable_dynamo(function, recursive=recursive))


def constant_for_dynamo(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, likewise."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@contextmanager
def dynamo_traces_autograd() -> Iterator[None]:
    """Let Dynamo keep `autograd.grad` in its graph, where it would otherwise break."""
    # In such a graph, recomputing a checkpoint fails on dropout. Keeping its activations does not.
    recomputes = "remat_using_tags_for_fwd_loss_bwd_graph"
    settings = {recomputes: False} if hasattr(torch._functorch.config, recomputes) else {}
    with (
        torch._dynamo.config.patch(trace_autograd_ops=True),
        torch._functorch.config.patch(settings),
    ):
        yield


def gradient_hooks(tensor: Tensor) -> list[tuple[Callable[..., Any], ...]]:
    """What was given to the tensor's `register_hook`, and to its post-accumulate counterpart."""
    tables = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    return [tuple((table or {}).values()) for table in tables]


def hooks_since(module: nn.Module, first_id: int) -> list[tuple[dict[int, Any], int]]:
    """The tables and the keys of the module's hooks whose handles have this id or a later one."""
    is_table = re.compile("_(forward|backward)_.*hooks").match
    tables = [table for name, table in vars(module).items() if is_table(name)]
    return [(table, number) for table in tables for number in table if number >= first_id]


def coo_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and values of a sparse COO tensor, coalesced or not."""
    return tensor._indices(), tensor._values()


def is_dtensor(value: Any) -> bool:
    """Whether the value is a `DTensor`. Importing that class would take a second."""
    return type(value) is not Tensor and isinstance(value, Tensor) and hasattr(value, "placements")


def is_distributed_type(kind: type) -> bool:
    """Whether it is `DTensor`, or the tensor that waits for one of torch's collectives."""
    return kind.__module__.startswith("torch.distributed.")


def dtensor_parts(tensor: Any) -> tuple[Tensor, Any]:
    """A `DTensor`'s values on this rank, and all else about it as something hashable."""
    return tensor._local_tensor, tensor._spec


def dtensor_from_parts(local: Tensor, spec: Any) -> Tensor:
    """Make a `DTensor`. `DTensor.from_local` would leave operations in a trace."""
    from torch.distributed.tensor import DTensor

    return DTensor(local, spec, requires_grad=False)


def dtensor_spec(mesh: Any, placements: Sequence[Any], whole: Tensor) -> Any:
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    return DTensorSpec(
        mesh, tuple(placements), TensorMeta(whole.shape, whole.stride(), whole.dtype)
    )


def process_group(name: str) -> Any:
    return torch.distributed.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


def time_limit(group: Any) -> Any:
    """How long the collectives of a process group wait."""
    device = torch.device("cuda") if uses_nccl(group) else group._device_types[0]
    return group._get_backend(device).options._timeout


def abort_collectives(device: torch.device) -> None:
    """End all of NCCL's work for this device, in every process group. gloo's goes on."""
    groups = torch.distributed.distributed_c10d._world.pg_map
    backends = [g._get_backend(device) for g in list(groups) if uses_nccl(g)]
    # One abort may wait for another's kernels.
    with ThreadPoolExecutor(len(backends) or 1) as threads:
        list(threads.map(lambda backend: backend.abort(), backends))


def uses_nccl(group: Any) -> bool:
    return "nccl" in torch.distributed.get_backend_config(group)


def assert_on_device(condition: Tensor, message: str) -> None:
    """Fail when the device gets there, with no wait for it now."""
    torch._assert_async(condition, textwrap.shorten(message, _LONGEST_ASSERTION))


def hollow_tensor(cls: type, shape: Sequence[int], like: Tensor) -> Any:
    """An instance of a subclass with no memory, for its `__torch_dispatch__` to fill."""
    return Tensor._make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)


def hollow_like(cls: type, form: Tensor, device: torch.device) -> Any:
    """`hollow_tensor`, with the strides and the offset of `form` too."""
    geometry = form.shape, form.stride(), form.storage_offset()
    return Tensor._make_wrapper_subclass(cls, *geometry, dtype=form.dtype, device=device)


@contextmanager
def outside_dispatch_modes() -> Iterator[None]:
    """A context whose operations no trace records, and no mode sees."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


def named_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call of an ATen operation, by name."""
    return dict(zip((a.name for a in op._schema.arguments), args, strict=False)) | kwargs


class AutogradNode(NamedTuple):
    """A node of an autograd graph. They are numbered as the forward pass makes them."""

    name: str
    number: int


def running_node() -> AutogradNode | None:
    """The node whose backward is running now."""
    node = torch._C._current_autograd_node()
    return None if node is None else AutogradNode(node.name(), node._sequence_nr())


def running_backward() -> int:
    """The number of the innermost backward pass that is running now."""
    return torch._C._current_graph_task_id()


def latest_node_number() -> int:
    """Inside a dispatch mode, that of the operation at hand, if it has a node."""
    return torch.autograd._get_sequence_nr() - 1


def mutates(op: Any) -> bool:
    return op._schema.is_mutable
