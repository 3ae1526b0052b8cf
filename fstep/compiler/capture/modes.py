"""The two torch modes through which a trace sees what the function does."""

import re
import sys
from collections.abc import Callable, Mapping, Sequence
from types import FrameType
from typing import Any

import torch
import torch.nn.functional as F
import torch.utils._pytree as pytree
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, is_fake
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from fstep.compiler.capture.bounds import Bounds
from fstep.compiler.capture.branches import READS, Branches
from fstep.compiler.capture.control_flow import expansion_of
from fstep.compiler.capture.placeholders import ArrayPlaceholder
from fstep.compiler.capture.ragged import guard_squeezed_sizes, oblivious_version
from fstep.compiler.capture.recomputation import Recomputation
from fstep.compiler.capture.recurrent import RECURRENT, layer_by_layer
from fstep.compiler.capture.rng import FunctionalRng, may_draw
from fstep.compiler.capture.stand_ins import stand_in
from fstep.compiler.capture.unrolling import can_unroll, unrolled
from fstep.compiler.errors import USE_TENSORS, Untraceable
from fstep.compiler.ops import TORCHS_COLLECTIVES
from fstep.compiler.passes.inductor_faults import replacements
from fstep.compiler.passes.logits.flattening import cross_entropy
from fstep.core.internals import is_distributed_type
from fstep.core.numerics import is_inexact
from fstep.core.wrapper_tensors import is_wrapper
from fstep.distributed.lazy_weight import LazyWeight
from fstep.distributed.sharded_tensor import ShardedTensor

_REPLACED = {
    torch._is_all_true: torch.all,
    F.cross_entropy: cross_entropy,
    **replacements("function"),
}
_READS_VALUES = (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__)
_RESIZES = (torch.ops.aten.resize_, torch.ops.aten.resize_as_)
# Their tests of a tensor check a distribution's argument or sample, and are true if it is valid.
_VALIDATORS = ("distribution", "constraints", "continuous_bernoulli", "geometric")
_CONVERTERS = (torch.as_tensor, torch.tensor, torch.asarray)
_IN_PLACE = re.compile(r"[a-z_]*[a-z]_|__i(add|sub|mul|truediv|div|floordiv|mod|pow)__")
_SPARSE_OPTIONS = {F.embedding: "sparse", F.embedding_bag: "sparse", torch.gather: "sparse_grad"}

ClosedOver = dict[int, tuple[Tensor, Tensor]]


class Operations(TorchDispatchMode):
    """A dispatch mode that sees each ATen operation, of the backward pass too, before it is
    recorded.

    Attributes:
        closed_over: Each real tensor that the function used, by its id, with the fake in its place.
    """

    def __init__(
        self, rng: FunctionalRng, bounds: Bounds, branches: Branches, closed_over: ClosedOver
    ) -> None:
        super().__init__()
        self._rng = rng
        self._bounds = bounds
        self._branches = branches
        self._recomputation = Recomputation()
        self.closed_over = closed_over

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if ShardedTensor in types or LazyWeight in types or any(map(is_distributed_type, types)):
            return NotImplemented  # It comes back as operations on plain tensors.
        if any(hasattr(kind, "__tensor_flatten__") for kind in types) and any(
            is_wrapper(x) and is_fake(x) for x in pytree.tree_leaves((args, kwargs))
        ):
            return NotImplemented  # A quantized weight comes back as operations on its parts.
        if op.namespace == "prim" or op is torch.ops.aten.lift_fresh.default:
            return op(*args, **kwargs)  # A question about a tensor, or a literal one.
        self._recomputation.before_operation()
        args, kwargs = pytree.tree_map_only(Tensor, self._fake, (args, kwargs))
        if op.overloadpacket in _RESIZES and not args[0].is_contiguous():
            raise Untraceable("`resize_` shows the memory of a tensor that is not contiguous")
        if op.namespace in TORCHS_COLLECTIVES:
            self._branches.has_collectives = True
            # torch computes with literal tensors while it traces, and the other ranks may not.
            if any(getattr(x, "constant", None) is not None for x in pytree.tree_leaves(args)):
                raise Untraceable("the loss sends a Python number to the other ranks")
        guard_squeezed_sizes(op, args)
        if can_unroll(op):
            return unrolled(op, args, kwargs)
        if may_draw(op, args, kwargs):
            return self._rng.draw(op, args, kwargs)
        if op in READS:  # Without the alias, the read of a closed-over tensor would leave no node.
            is_closed_over = any(args[0] is fake for _, fake in self.closed_over.values())
            tensor = torch.ops.aten.alias.default(args[0]) if is_closed_over else args[0]
            return self._branches.pinned(op(tensor))
        if (result := stand_in(op, args, kwargs)) is not NotImplemented:
            return result
        has_branched = bool(self._branches.taken)
        return op(*self._bounds.made_safe(op, args, kwargs, has_branched=has_branched), **kwargs)

    def _fake(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, FakeTensor):
            return tensor
        if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
            raise Untraceable(f"the loss closes over a {tensor.layout} {type(tensor).__name__}")
        if id(tensor) not in self.closed_over:
            with disable_proxy_modes_tracing():
                self.closed_over[id(tensor)] = tensor, fake_like(tensor)
        return self.closed_over[id(tensor)][1]


def fake_like(tensor: Tensor) -> Tensor:
    """Under a fake mode, a tensor of the same form that is nobody's view."""
    shape, stride = tensor.shape, tensor.stride()
    return torch.empty_strided(shape, stride, dtype=tensor.dtype, device=tensor.device)


class Functions(TorchFunctionMode):
    """A function mode that sees torch's Python functions, some of which run no operation.

    Attributes:
        gradients: What the last backward pass gave.
        has_control_flow: Whether there is a `torch.cond` or another higher-order operator.
        has_rnn_dropout: Whether a recurrent layer drops entries between its layers.
        validates: Whether the graph checks the arguments of a distribution.
    """

    def __init__(self, floats: Sequence[Tensor], bounds: Bounds, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._floats = {id(tensor): tensor for tensor in floats}
        self._bounds = bounds
        self.gradients: list[Tensor] = []
        self.validates = self.has_rnn_dropout = self.has_control_flow = False

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        function = oblivious_version(_REPLACED.get(function, function), args)
        if expansion := expansion_of(function, self._bounds):
            self.has_control_flow = True
            with self:
                return expansion(*args, **kwargs)
        if function is Tensor.__bool__ and _validates(sys._getframe(1)):
            self._bounds.check(args[0].all().to(self._device))  # A CUDA graph cannot on the host.
            self.validates = True
            return True
        if function is Tensor.__bool__:  # torch would ask for the number, and then compare it.
            args = (args[0].bool(),)
        if function in _READS_VALUES and not isinstance(args[0], FakeTensor):
            raise Untraceable("Python needs the value of a tensor", USE_TENSORS)
        if function == Tensor.data.__set__:  # type: ignore[attr-defined]
            raise Untraceable(
                "`tensor.data = ...` cannot be traced", "Write `tensor.data.copy_(...)`."
            )
        if function in _SPARSE_OPTIONS:  # The step would make the gradient dense anyway.
            kwargs = kwargs | {_SPARSE_OPTIONS[function]: False}
        if function in RECURRENT:
            if not isinstance(args[3], bool):
                raise Untraceable(
                    "a packed sequence has lengths that Python needs", "Pad and mask."
                )
            self.has_rnn_dropout |= args[4] > 1 and args[5] > 0 and args[6]
            return layer_by_layer(function, *args)
        if function is F.one_hot:
            classes = args[1] if len(args) > 1 else kwargs.get("num_classes", -1)
            args = args if classes == -1 else (self._bounds.clamp(args[0], classes), *args[1:])
        if function in _CONVERTERS and args:
            if type(args[0]) is ArrayPlaceholder:
                return _converted(args[0].tensor, args[0].tensor.dtype, kwargs)
            if id(args[0]) in self._floats:
                return _converted(args[0], torch.get_default_dtype(), kwargs)
            is_list = isinstance(args[0], list | tuple)
            if is_list and any(map(torch.is_tensor, pytree.tree_leaves(args[0]))):
                stacked = self._stacked(args[0], kwargs.get("dtype") or torch.get_default_dtype())
                return _converted(stacked, stacked.dtype, kwargs)
        if args and id(args[0]) in self._floats and _IN_PLACE.fullmatch(function.__name__):
            args = (self._as_with_floats(Tensor.clone, args[:1], {}), *args[1:])  # `x *= 2`

        result = self._as_with_floats(function, args, kwargs)
        if function is torch.autograd.grad:
            self.gradients = [torch.func.debug_unwrap(g) for g in result if g is not None]
        elif function == Tensor.grad.__get__ and isinstance(result, FakeTensor):  # type: ignore[union-attr]
            self.gradients.append(result)
        return result

    def _stacked(self, nested: Any, float_dtype: torch.dtype) -> Tensor:
        """`torch.tensor` of a list would read the tensors in it, unseen by the trace."""
        if isinstance(nested, list | tuple):
            return torch.stack([self._stacked(item, float_dtype) for item in nested])
        if isinstance(nested, float) or id(nested) in self._floats:
            return torch.as_tensor(nested, dtype=float_dtype, device="cpu")
        return torch.as_tensor(nested).detach().reshape(()).cpu()

    def _as_with_floats(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """A float64 tensor that stands for a Python float must not widen what it meets."""
        if not self._floats:
            return function(*args, **kwargs)
        tensors = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        others = [tensor for tensor in tensors if id(tensor) not in self._floats]
        if len(others) == len(tensors):
            return function(*args, **kwargs)
        if not others:
            result = function(*args, **kwargs)
            if isinstance(result, Tensor) and result.dtype == torch.float64:
                self._floats[id(result)] = result
            return result
        inexact = [tensor for tensor in others if is_inexact(tensor)]
        if any(tensor.ndim for tensor in inexact):
            return function(*args, **kwargs)  # Beside these, a 0-d tensor promotes as a float does.
        dtype = inexact[0].dtype if inexact else torch.get_default_dtype()
        args, kwargs = pytree.tree_map(
            lambda x: x.to(dtype) if id(x) in self._floats else x, (args, kwargs)
        )
        return function(*args, **kwargs)


def _validates(frame: FrameType) -> bool:
    """Such a test is no branch: it also works on a GPU, under `vmap` and among collectives."""
    package, _, module = frame.f_globals.get("__name__", "").rpartition(".")
    return package == "torch.distributions" and module in _VALIDATORS


def _converted(tensor: Tensor, dtype: torch.dtype, options: Mapping[str, Any]) -> Tensor:
    device = options.get("device") or tensor.device
    copy = tensor.to(device, options.get("dtype") or dtype, copy=True)
    return copy.requires_grad_() if options.get("requires_grad") else copy
