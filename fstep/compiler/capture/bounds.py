"""Indices out of range as exceptions.

Inductor's CPU kernels check an index inside a parallel loop, where a failure aborts the process,
and they wrap negative ones that eager code refuses. So a traced operation gets clamped indices,
and the graph notes whether any needed it.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from fstep.compiler.ops import argument
from fstep.compiler.passes.nodes import hint_of

aten = torch.ops.aten

_ALONG_DIM = {
    *(aten.gather, aten.index_select, aten.index_add, aten.index_add_),
    *(aten.index_copy, aten.index_copy_, aten.index_reduce, aten.index_reduce_),
    *(aten.scatter, aten.scatter_, aten.scatter_add, aten.scatter_add_),
    *(aten.scatter_reduce, aten.scatter_reduce_),
}
_ALONG_DIM_WRAPPING = {aten.index_fill, aten.index_fill_}
_FLAT = {aten.take, aten.put, aten.put_}
_ADVANCED = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_LABELS = {
    *(aten.nll_loss_forward, aten.nll_loss_backward),
    *(aten.nll_loss2d_forward, aten.nll_loss2d_backward, aten.multi_margin_loss),
}
_DIVISIONS = {aten.div, aten.floor_divide, aten.remainder, aten.fmod}
_FAILED = "index out of range, or a distribution's argument invalid"


class Bounds:
    """The collector of a trace's run-time checks: a 0-d bool for each use of indices or assertion.

    Attributes:
        checks: Those on the CPU.
    """

    def __init__(self) -> None:
        self.checks: list[Tensor] = []
        self._on_devices: dict[torch.device, list[Tensor]] = {}
        self._conditions: list[Tensor] = []

    @contextmanager
    def only_if(self, condition: Tensor) -> Iterator[None]:
        """A context for operations whose results are used only if the 0-d bool is true."""
        self._conditions.append(condition)
        try:
            yield
        finally:
            self._conditions.pop()

    @contextmanager
    def apart(self) -> Iterator[list[Tensor]]:
        """A context for the body of a loop, which makes its own checks. Gives those on the CPU."""
        outside = self.checks, self._on_devices
        self.checks, self._on_devices = [], {}
        try:
            yield self.checks
            self.assert_on_devices()
        finally:
            self.checks, self._on_devices = outside

    def assert_on_devices(self) -> None:
        """Reading the other checks would wait for their device. They fail as eager code does."""
        for checks in self._on_devices.values():
            is_sound = functools.reduce(torch.logical_and, checks)
            torch._assert_async(is_sound.all() if is_sound.ndim else is_sound, _FAILED)

    def made_safe(self, op: Any, args: Any, kwargs: Any, *, has_branched: bool) -> Any:
        """`args`, with any indices among them in range.

        Args:
            has_branched: Whether the graph may come here with data that eager code keeps away.
        """

        def get(name: str) -> Any:
            return argument(op, args, kwargs, name)

        def put(name: str, value: Any) -> Any:
            position = [parameter.name for parameter in op._schema.arguments].index(name)
            return (*args[:position], value, *args[position + 1 :])

        family = op.overloadpacket
        if family is aten.embedding:
            return put("indices", self.clamp(get("indices"), get("weight").shape[0]))
        if family is aten.embedding_dense_backward:
            return put("indices", self.clamp(get("indices"), get("num_weights")))
        if family in _ALONG_DIM or family in _ALONG_DIM_WRAPPING:
            size = args[0].shape[get("dim")] if args[0].ndim else 1
            return put("index", self.clamp(get("index"), size, wraps=family not in _ALONG_DIM))
        if family in _FLAT:
            return put("index", self.clamp(get("index"), args[0].numel(), wraps=True))
        if family in _ADVANCED:
            return put("indices", self._advanced(args[0], get("indices")))
        if family in _LABELS:
            classes = get("self").shape[min(1, get("self").ndim - 1)]
            labels, ignored = get("target").long(), get("ignore_index")
            return put("target", self.clamp(labels, classes, allowed=ignored))
        if family is aten._linalg_check_errors and args[0].is_cpu and torch.__version__ < "2.13":
            self.check((args[0] == 0).all())  # Those versions take the call for dead code.
        if family is aten.binary_cross_entropy:  # Its decomposition would take any number.
            self.check(((args[0] >= 0) & (args[0] <= 1) & (args[1] >= 0) & (args[1] <= 1)).all())
        is_guess = family in _DIVISIONS and (has_branched or self._conditions)
        if is_guess and _divides_integers(op, args, kwargs):  # By zero, that kills the process.
            self.check((args[1] != 0).all())
            return put("other", args[1].masked_fill(args[1] == 0, 1))
        return args

    def clamp(
        self, index: Tensor, size: int, *, wraps: bool = False, allowed: int | None = None
    ) -> Tensor:
        for dim, stride in enumerate(index.stride()):
            if str(stride) == "0" and hint_of(index.shape[dim]) > 1:  # It is repeated.
                once = self.clamp(index.narrow(dim, 0, 1), size, wraps=wraps, allowed=allowed)
                return once.expand(index.shape)
        least = -size if wraps else 0
        safe, is_sound = index.clamp(least, size - 1), (index >= least) & (index <= size - 1)
        if allowed is not None:
            safe = torch.where(index == allowed, index, safe)
            is_sound = is_sound | (index == allowed)
        self.check(is_sound.all())
        return safe

    def check(self, is_sound: Tensor) -> None:
        """Add a 0-d bool that must be true, on any device."""
        for condition in self._conditions:
            is_sound = is_sound | ~condition
        device = is_sound.device
        checks = self.checks if is_sound.is_cpu else self._on_devices.setdefault(device, [])
        checks.append(torch.func.debug_unwrap(is_sound))  # Under vmap, one a member.

    def _advanced(self, tensor: Tensor, indices: list[Tensor | None]) -> list[Tensor | None]:
        safe, dim = [], 0
        for index in indices:
            if index is None or index.dtype in (torch.bool, torch.uint8):
                safe.append(index)
                dim += 1 if index is None else index.ndim
            else:
                index = index.to(tensor.device) if index.is_cpu else index  # To check it there.
                safe.append(self.clamp(index, tensor.shape[dim], wraps=True))
                dim += 1
        return safe


def _divides_integers(op: Any, args: Any, kwargs: Any) -> bool:
    if op.overloadpacket is aten.div and argument(op, args, kwargs, "rounding_mode") is None:
        return False
    return isinstance(args[1], Tensor) and not torch.result_type(*args[:2]).is_floating_point
