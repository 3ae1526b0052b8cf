"""Moving a batch to a device."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from fstep.core import geometric, nest
from fstep.step.model.batches import fresh_copy

Device = torch.device | str | int


def to_device(batch: Any, device: Device) -> Any:
    """Move a batch to a device.

    NumPy arrays of numbers become tensors. An object that is no container to fstep is moved by
    its `to` method, if it has one. Strings, numbers and everything else stay as they are.

    Args:
        batch: Any nest of tensors, arrays and other values.
        device: The device to move it to.

    Returns:
        The batch, in fresh containers of the same kinds.

    >>> to_device({"boxes": [np.zeros((2, 4), np.float32)], "file": "a.png"}, "meta")
    {'boxes': [tensor(..., device='meta', size=(2, 4))], 'file': 'a.png'}
    """
    target = torch.device(device)
    # A copy to the CPU that does not block may be read before it has arrived.
    return move(batch, target, lambda t: t.to(target, non_blocking=target.type == "cuda"))


def move(batch: Any, device: torch.device, send: Callable[[Tensor], Tensor]) -> Any:
    """`to_device`, with `send` to move each tensor."""
    if isinstance(batch, Tensor):
        return send(batch)
    if isinstance(batch, np.ndarray):
        return send(_as_tensor(batch)) if _fits_a_tensor(batch) else batch
    if (items := nest.children(batch)) is None:
        return batch.to(device) if callable(getattr(batch, "to", None)) else batch
    moved = {k: x if _stays(batch, k) else move(x, device, send) for k, x in items.items()}
    return nest.rebuild(batch, moved)


def _stays(node: Any, key: Any) -> bool:
    """Whether the child holds sizes that Python reads, and so belongs on the CPU."""
    if isinstance(node, PackedSequence):
        return key == 1
    return geometric.is_graph(node) and geometric.name_of(key) in geometric.COLLATION


class Sender:
    """A mover of batches to a device. On CUDA they go through pinned memory and a side stream, and
    so travel while the device computes. `send` may run in any thread, and `receive` in the
    consumer's.
    """

    def __init__(self, device: Device | None) -> None:
        self._device = None if device is None else torch.device(device)
        is_cuda = self._device is not None and self._device.type == "cuda"
        self._stream = torch.cuda.Stream(self._device) if is_cuda else None

    def send(self, batch: Any, *, copy: bool = False) -> tuple[Any, Any]:
        """With `copy`, the result shares no memory with `batch`."""
        if self._device is None:
            return fresh_copy(batch, keep_requires_grad=True) if copy else batch, None
        device, stream = self._device, self._stream
        if stream is None:
            return move(batch, device, lambda tensor: tensor.to(device, copy=copy)), None
        sent: list[Tensor] = []

        def send(tensor: Tensor) -> Tensor:
            if not tensor.is_cpu or tensor.layout != torch.strided:
                return tensor.to(stream.device, copy=copy)
            if copy or not tensor.is_pinned():
                tensor = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
            with torch.cuda.stream(stream):
                sent.append(tensor.to(stream.device, non_blocking=True))
            return sent[-1]

        with torch.cuda.device(stream.device):  # Or pinning would open a context on another.
            return move(batch, stream.device, send), (sent, stream.record_event())

    def receive(self, batch: Any, transfer: Any) -> Any:
        if self._stream is not None:
            sent, arrived = transfer
            current = torch.cuda.current_stream(self._stream.device)
            current.wait_event(arrived)
            for tensor in sent:
                tensor.record_stream(current)  # Or the side stream could reuse it too early.
        return batch


def _fits_a_tensor(array: np.ndarray) -> bool:
    is_too_fine = array.dtype in (np.longdouble, np.clongdouble) and array.real.itemsize > 8
    return array.dtype.kind in "biufc" and not is_too_fine and not np.ma.isMaskedArray(array)


def _as_tensor(array: np.ndarray) -> Tensor:
    # torch can share neither read-only memory, foreign byte order, nor strides such as a flip's.
    is_regular = all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides)
    if not (array.flags.writeable and array.dtype.isnative and is_regular):
        array = np.array(array, dtype=array.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(array.view(array.dtype.str))  # It knows each dtype by one name only.
