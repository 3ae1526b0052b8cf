"""Packed sequences in a trace.

Their sizes depend on the values of the lengths. So the trace keeps the padded form of each beside
it, and recurrent layers and `pad_packed_sequence` work on that. Unless the loss itself reads a
packed tensor, nothing needs one in the end, and no shape in the graph depends on data.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import expect_true, free_unbacked_symbols
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode

from fstep.compiler.capture.bounds import Bounds
from fstep.compiler.capture.recurrent import RECURRENT, layer_by_layer
from fstep.compiler.errors import Untraceable
from fstep.core import patches
from fstep.core.internals import gradient_hooks, in_func_transform, write_count
from fstep.core.tracing import current_tracer

_UNKNOWN_COUNT = "Python needs the number of sequences in a PackedSequence"
_PACK_INSIDE = "Pad them, and call `pack_padded_sequence` in the model."


class _Steps(NamedTuple):
    """A packing: the number of sequences, and how many of them reach each position."""

    batch: int
    sizes: Tensor

    def mask(self, device: torch.device) -> Tensor:
        sizes = self.sizes.to(device, non_blocking=True)
        return torch.arange(self.batch, device=device) < sizes[:, None]


class Packing:
    """The packed sequences of one trace.

    Attributes:
        has_dropout: Whether a recurrent module drops entries between its layers.
    """

    def __init__(self, bounds: Bounds) -> None:
        self._bounds = bounds
        # By a tensor's id. Each entry has the tensor, which keeps that id taken.
        self._steps: dict[int, tuple[Tensor, _Steps]] = {}
        self._padded: dict[int, tuple[Tensor, int, _Steps, Tensor]] = {}
        self.has_dropout = False

    def patched(self) -> patches.Patch:
        """A mode would not do: none is on when activation checkpointing runs a layer again."""
        return patches.recurrent_layers_wrapped(
            lambda: current_tracer() is not None, self._forward, self._pack, self._pad
        )

    def _pack(self, x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
        x = x.transpose(0, 1) if batch_first else x
        if in_func_transform() or not lengths.is_cpu or lengths.shape != x.shape[1:2]:
            raise Untraceable("a packed sequence has lengths that Python needs", "Pad and mask.")
        earlier = torch.cat([lengths.new_full((1,), x.shape[0]), lengths])[:-1]
        self._bounds.check(((lengths > 0) & (lengths <= earlier)).all())
        sizes = (torch.arange(x.shape[0], device="cpu")[:, None] < lengths).sum(1)
        steps, batch_sizes = _Steps(x.shape[1], sizes), sizes[sizes > 0]
        expect_true(batch_sizes.shape[0] <= x.shape[0])
        self._steps[id(batch_sizes)] = batch_sizes, steps
        # A NaN in the padding would reach the gradient of the input weights.
        return self._data_of(_masked(x, steps, 0), steps), batch_sizes

    def _pad(
        self, data: Tensor, batch_sizes: Tensor, batch_first: bool, value: float, length: Any
    ) -> tuple[Tensor, Tensor]:
        steps = self._steps_of(batch_sizes, None)
        padded = _masked(self._padded_of(data, steps), steps, value)
        if free_unbacked_symbols(length):  # The longest sequence's, which mostly fills its row.
            padded = padded if steps.sizes[-1] > 0 else padded.narrow(0, 0, length)
        elif length != padded.shape[0]:
            more = padded.new_full((length - padded.shape[0], *padded.shape[1:]), value)
            padded = torch.cat([padded, more])
        lengths = steps.mask(torch.device("cpu")).sum(0)
        return padded.transpose(0, 1) if batch_first else padded, lengths

    def _forward(self, forward: Callable[..., Any], module: Any, input: Any, hx: Any = None) -> Any:
        self.has_dropout |= module.num_layers > 1 and module.dropout > 0 and module.training
        if not isinstance(input, PackedSequence):
            with _Layers(None):
                return forward(module, input, hx)
        data, batch_sizes, order, inverse = input
        steps = self._steps_of(batch_sizes, order)
        padded = self._padded_of(data, steps)
        if padded.ndim != 3:
            raise Untraceable("a recurrent layer gets packed data without features")
        time = int(module.batch_first)
        with _Layers(steps.sizes):
            initial = hx if hx is None else module.permute_hidden(hx, order)
            output, final = forward(module, padded.transpose(0, time), initial)
        data = self._data_of(output.transpose(0, time), steps)
        packed = PackedSequence(data, batch_sizes, order, inverse)
        return packed, module.permute_hidden(final, inverse)

    def _steps_of(self, batch_sizes: Tensor, order: Tensor | None) -> _Steps:
        if id(batch_sizes) not in self._steps:  # It was packed before the step.
            if order is None or in_func_transform():
                raise Untraceable(_UNKNOWN_COUNT, _PACK_INSIDE)
            self._steps[id(batch_sizes)] = batch_sizes, _Steps(order.shape[0], batch_sizes)
        return self._steps[id(batch_sizes)][1]

    def _data_of(self, padded: Tensor, steps: _Steps) -> Tensor:
        data = padded[steps.mask(padded.device)]
        self._padded[id(data)] = data, write_count(data), steps, padded
        return data

    def _padded_of(self, data: Tensor, steps: _Steps) -> Tensor:
        _, version, own_steps, padded = self._padded.get(id(data), (None,) * 4)
        is_untouched = version == write_count(data) and not any(gradient_hooks(data))
        if padded is not None and own_steps is steps and is_untouched:
            return padded
        mask = steps.mask(data.device)
        return data[mask.flatten().cumsum(0).view(mask.shape) - 1]  # Padding repeats a row.


class _Layers(TorchFunctionMode):
    def __init__(self, batch_sizes: Tensor | None) -> None:
        super().__init__()
        self._batch_sizes = batch_sizes

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in RECURRENT:
            return layer_by_layer(function, *args, batch_sizes=self._batch_sizes)
        return function(*args, **kwargs or {})


def _masked(padded: Tensor, steps: _Steps, value: float) -> Tensor:
    is_padding = ~steps.mask(padded.device)[(..., *[None] * (padded.ndim - 2))]
    return padded.contiguous().masked_fill(is_padding, value)
