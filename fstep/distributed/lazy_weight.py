"""A weight that has no memory, and asks for its values each time an operation reads them.

Autograd saves it as it is, so the backward pass asks again. Its views and casts are lazy too, since
those are what a layer saves. A model needs no hooks for this, and may read a weight from anywhere.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from fstep.core import nest
from fstep.core.internals import hidden_from_dynamo, hollow_like, mutates, outside_dispatch_modes
from fstep.core.tree import leaves

aten = torch.ops.aten

_DATA: Any = Tensor.data


class LazyStorage:
    """The values that the views of a lazy weight share.

    Attributes:
        kept: The values, once something may have written into them.
        casts: The lazy copies, which must not see such a write.
    """

    def __init__(self, read: Callable[[], Tensor]) -> None:
        self._read = read
        self.kept: Tensor | None = None
        self.casts: WeakSet[LazyStorage] = WeakSet()

    def read(self) -> Tensor:
        return self._read() if self.kept is None else self.kept

    def keep(self) -> None:
        for cast in list(self.casts):
            cast.keep()
        self.kept = self.read()


class LazyWeight(Tensor):
    """A tensor whose values are `lazy_view` of what its `lazy_storage` reads.

    Attributes:
        lazy_form: A tensor of its form on the meta device.
    """

    lazy_storage: LazyStorage
    lazy_view: Callable[[Tensor], Tensor]
    lazy_form: Tensor

    __torch_function__ = torch.nn.Parameter.__torch_function__

    @classmethod
    @hidden_from_dynamo
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0] if args else None
        # Elsewhere, autograd has taken operations such as `to` and `reshape` apart already.
        is_inference = torch.is_inference_mode_enabled()
        if is_inference and (result := op.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        is_view = op.is_view or op is aten._unsafe_view.default
        if type(first) is LazyWeight and not any(map(_is_computed, leaves((args[1:], kwargs)))):
            if is_view:
                return _view(first, lambda x: op(x, *args[1:], **kwargs))
            if op is aten._to_copy.default and _only_casts(first, kwargs):
                return _cast(first, kwargs["dtype"])
        if is_view or mutates(op):  # A real view may be written into later.
            targets = (first, kwargs) if op.namespace == "aten" else (args, kwargs)
            for target in (leaf for leaf in leaves(targets) if type(leaf) is LazyWeight):
                _refuse_new_form(op)
                target.lazy_storage.keep()
        real_args, real_kwargs = with_values((args, kwargs))
        result = op(*real_args, **real_kwargs)
        return first if mutates(op) and result is real_args[0] else result

    @property
    def data(self) -> Tensor:
        return _DATA.__get__(self)

    @data.setter
    def data(self, value: Tensor) -> None:
        if (value.shape, value.dtype, value.device) != (self.shape, self.dtype, self.device):
            _refuse_new_form(aten.set_.default)
        self.data.copy_(value.detach())

    def data_ptr(self) -> int:
        """For a kernel that is launched from Python, as Triton's are."""
        self.lazy_storage.keep()
        return with_values(self).data_ptr()

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return memo.setdefault(id(self), self.detach().clone().requires_grad_(self.requires_grad))

    def numpy(self, *, force: bool = False) -> Any:
        return with_values(self).numpy(force=force)

    def tolist(self) -> Any:
        return with_values(self).tolist()

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        return f"LazyWeight({self.dtype}, shape={list(self.shape)})"


def lazy_weight(storage: LazyStorage, like: Tensor, dtype: torch.dtype) -> Tensor:
    """A weight with the shape, strides and device of `like`."""
    with outside_dispatch_modes():
        form = torch.empty_strided(like.shape, like.stride(), dtype=dtype, device="meta")
    return _lazy(storage, lambda whole: whole, form, like.device)


def with_values(tree: Any) -> Any:
    """The tree with a plain tensor for each `LazyWeight`."""
    return nest.map_tensors(
        lambda x: x.lazy_view(x.lazy_storage.read()) if type(x) is LazyWeight else x, tree
    )


def _view(base: LazyWeight, view: Callable[[Tensor], Any]) -> Any:
    storage, before = base.lazy_storage, base.lazy_view
    with outside_dispatch_modes():
        forms = view(base.lazy_form)
    if isinstance(forms, Tensor):
        return _lazy(storage, lambda x: view(before(x)), forms, base.device)

    def item(index: int) -> Tensor:
        return _lazy(storage, lambda x: view(before(x))[index], forms[index], base.device)

    return list(map(item, range(len(forms))))


def _cast(source: LazyWeight, dtype: torch.dtype) -> Tensor:
    storage, view = source.lazy_storage, source.lazy_view
    copy = LazyStorage(lambda: aten._to_copy.default(view(storage.read()), dtype=dtype))
    storage.casts.add(copy)
    with outside_dispatch_modes():
        form = torch.empty_like(source.lazy_form, dtype=dtype)
    return _lazy(copy, lambda x: x, form, source.device)


def _lazy(
    storage: LazyStorage,
    view: Callable[[Tensor], Tensor],
    form: Tensor,
    device: torch.device,
) -> Tensor:
    """A view of an ordinary tensor is an ordinary one, in inference mode too."""
    with torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext():
        weight = hollow_like(LazyWeight, form, device)
    weight.lazy_storage, weight.lazy_view, weight.lazy_form = storage, view, form
    return weight


def _is_computed(argument: Any) -> bool:
    return isinstance(argument, Tensor | torch.SymInt)


def _only_casts(source: Tensor, options: dict[str, Any]) -> bool:
    return (
        options.get("dtype") is not None
        and options.get("device") in (None, source.device)
        and options.get("memory_format") in (None, torch.preserve_format)
    )


def _refuse_new_form(op: Any) -> None:
    if torch.Tag.inplace_view in op.tags:
        raise ValueError(
            "The model changes the shape, dtype or memory of a weight in place, and "
            'shard="params" has split that weight. Write with `.data.copy_(...)`, or use '
            'shard="optimizer".'
        )
