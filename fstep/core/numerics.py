"""Tensor arithmetic that transforms and the step share."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fstep.core import nest, sparse
from fstep.core.foreach import are_plain, foreach, is_launched
from fstep.core.frozen import as_dict
from fstep.core.history import keeps_history
from fstep.core.internals import is_readable, norm_each
from fstep.core.messages import describe
from fstep.core.tracing import current_tracer


def widen(tensor: Tensor) -> Tensor:
    """Half precision as fp32, in which small increments are not lost. Others as they are."""
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype that `widen` gives."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def is_finite(tensor: Tensor) -> Tensor:
    """`isfinite`, in two launches where that takes four."""
    return tensor.isfinite() if tensor.is_complex() else tensor.abs() < math.inf


def is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor.to(dtype)`, at a tenth of its cost when there is nothing to do."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def laid_out(tensor: Tensor, like: Tensor) -> Tensor:
    """With the strides of `like`, so that a state's layout never drifts."""
    if tensor.stride() == like.stride():
        return tensor
    fresh = torch.empty_strided(like.shape, like.stride(), dtype=tensor.dtype, device=tensor.device)
    return fresh.copy_(tensor)


def without_history(tensor: Tensor) -> Tensor:
    """Cut a tensor off from autograd, unless something is differentiating through the step."""
    return tensor.detach() if tensor.requires_grad and not keeps_history() else tensor


def scalar(value: float | Tensor, device: torch.device) -> Tensor:
    """A number as a 0-d tensor on `device`, with no wait for that device and no digit lost."""
    if isinstance(value, Tensor):
        if type(value) is Tensor and value.device == device:
            return value
        if device.type == "cuda" and is_readable(value):
            value = value.pin_memory()  # From other memory, CUDA may wait before it copies.
        return value.to(device, non_blocking=device.type != "cpu")
    is_float = isinstance(value, float | torch.SymFloat)
    return torch.full((), value, device=device, dtype=finest_float(device) if is_float else None)


def lerp(start: Tensor, end: Tensor, weight: Tensor | float) -> Tensor:
    """`torch.lerp`, which under `vmap` takes no weight of another dtype, as a hyper's is."""
    return torch.lerp(start, end, cast(weight, end.dtype) if isinstance(weight, Tensor) else weight)


def root(x: Tensor) -> Tensor:
    """The square root. Its floor changes no update, but keeps the derivative finite at 0."""
    return x.clamp_min(torch.finfo(x.dtype).tiny).sqrt()


def finest_float(device: torch.device) -> torch.dtype:
    """The dtype of rates and other scalars: that of Python's floats, where the device has it."""
    return torch.float32 if device.type == "mps" else torch.float64


def device_of(tensors: Iterable[Tensor]) -> torch.device:
    """Where the scalars that go with these tensors live."""
    for tensor in tensors:
        return tensor.device
    return torch.device("cpu")


def global_norm(tensors: Iterable[Tensor], order: float, device: torch.device) -> Tensor:
    """The norm of all the tensors' entries as one vector, in at least fp32."""
    filled = [tensor for tensor in tensors if tensor.numel()]
    if not filled:
        return torch.zeros((), device=device)
    return torch.linalg.vector_norm(torch.stack(_norms(filled, order)), order)


def _norms(tensors: list[Tensor], order: float) -> list[Tensor]:
    def norm(tensor: Tensor) -> Tensor:
        return torch.linalg.vector_norm(widen(tensor), order)

    if (tracer := current_tracer()) is not None:
        return tracer.map(norm, [[tensor] for tensor in tensors])
    if not (are_plain(tensors) or all(map(is_launched, tensors))):
        return list(map(norm, tensors))
    norms: list[Tensor] = []
    for dtype in dict.fromkeys([tensor.dtype for tensor in tensors]):
        norms += norm_each([x for x in tensors if x.dtype is dtype], order, wide_dtype(dtype))
    return norms


def can_branch_on(tensor: Tensor) -> bool:
    """Whether Python may read the value to save work: that takes no wait, and cuts no gradient."""
    return is_readable(tensor) and not keeps_history()


def select(condition: Tensor | bool, new: Any, old: Any, name: str) -> Any:
    """`new` where `condition` holds and `old` where not, for two trees called `name`.

    Selection is exact: unlike a product with 0, it lets no NaN through.
    """
    if isinstance(condition, Tensor) and can_branch_on(condition):
        condition = bool(condition)  # Free on a CPU, and it saves a pass over every leaf.
    if condition is True:
        return _map_changes(_new, new, old, name)
    if condition is False:
        # A new object for the old memory: donating one state must not void the other.
        return _map_changes(lambda new, old: old.detach(), new, old, name)
    pairs: list[tuple[Tensor, Tensor]] = []

    def noted(new: Tensor, old: Tensor) -> Tensor:
        pairs.append((new, old))
        return old

    _map_changes(noted, new, old, name)
    chosen = iter(foreach(partial(_choose, condition), dict(enumerate(pairs))).values())
    return _map_changes(lambda *_: next(chosen), new, old, name)


def _choose(condition: Tensor, new: Tensor, old: Tensor) -> Tensor:
    where = sparse.where if sparse.is_sparse(new) or sparse.is_sparse(old) else torch.where
    return where(condition, cast(new, old.dtype), old)


def _new(new: Tensor, old: Tensor) -> Tensor:
    return cast(new, old.dtype)


def _map_changes(choose: Callable[[Tensor, Tensor], Tensor], new: Any, old: Any, name: str) -> Any:
    """`old`, with `choose` of the two leaves wherever `new` has another."""
    if new is old:
        return old
    if isinstance(new, Tensor) and isinstance(old, Tensor):
        same_kind = new.is_floating_point() == old.is_floating_point()
        if new.shape != old.shape or not same_kind:
            raise _changed(name, new, old)
        return choose(new, old)
    new_items, old_items = nest.children(new), nest.children(old)
    if new_items is None or old_items is None or set(new_items) != set(old_items):
        raise _changed(name, new, old)
    chosen, new_items = {}, as_dict(new_items)
    for key, was in old_items.items():
        now = new_items[key]
        takes_new = choose is _new and type(now) is type(was) is Tensor
        if now is was or (takes_new and now.dtype is was.dtype and now.shape == was.shape):
            chosen[key] = now  # Most leaves of an eager step: spare them the rest.
        else:
            chosen[key] = _map_changes(choose, now, was, nest.child_name(name, old, key))
    return nest.rebuild(old, chosen)


def _changed(name: str, new: Any, old: Any) -> ValueError:
    return ValueError(
        f"{name} was {describe(old)} and the step made it {describe(new)}. It must keep its "
        "structure, shape and kind of dtype, or an update could not be rolled back. Give it its "
        "final form from the start: in the transform's `init`, or with make_step(carry=...)."
    )
