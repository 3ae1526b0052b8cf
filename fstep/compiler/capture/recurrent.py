"""Recurrent layers in a trace: their layers, directions and dropout around `recur`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fstep.compiler.backends.cuda.transfers import upload
from fstep.compiler.errors import Untraceable
from fstep.compiler.recurrence import Kind, recur

RECURRENT: dict[Callable[..., Any], Kind] = {
    torch.lstm: "lstm",
    torch.gru: "gru",
    torch.rnn_tanh: "rnn_tanh",
    torch.rnn_relu: "rnn_relu",
}


def layer_by_layer(
    function: Callable[..., Any], *args: Any, batch_sizes: Tensor | None = None
) -> tuple[Tensor, ...]:
    """What one of `RECURRENT` gives for a tensor.

    With `batch_sizes`, which has the number of sequences that reach each position, the result is
    that for the packed sequences, with their last states as padding.
    """
    x, initial, weights, has_biases, layers, dropout, train, bidirectional, batch_first = args
    kind, directions = RECURRENT[function], 1 + bidirectional
    x, share = x.transpose(0, 1) if batch_first else x, len(weights) // (layers * directions)
    if x.shape[0] == 0:
        raise Untraceable("a recurrent layer gets an empty sequence")
    hiddens, cells = initial if kind == "lstm" else (initial, torch.zeros_like(initial))
    on_device = batch_sizes if batch_sizes is None else batch_sizes.to(x.device, non_blocking=True)
    finals = []
    for layer in range(layers):
        if layer and train and dropout:
            x = _dropout(x, dropout, batch_sizes)
        outputs = []
        for index in range(layer * directions, (layer + 1) * directions):
            own = weights[index * share : (index + 1) * share]
            own = own if has_biases else [*own[:2], None, None, *own[2:]]
            is_reversed = index % directions == 1
            ordered, sizes = _flipped(x, is_reversed), _flipped(on_device, is_reversed)
            output, cell = _one_way(kind, ordered, hiddens[index], cells[index], own, sizes)
            outputs.append(_flipped(output, is_reversed))
            finals.append((output[-1], cell))
        x = torch.cat(outputs, -1)
    states = [torch.stack(column) for column in zip(*finals, strict=True)]
    return x.transpose(0, 1) if batch_first else x, *states[: 2 if kind == "lstm" else 1]


def _one_way(
    kind: Kind,
    x: Tensor,
    hidden: Tensor,
    cell: Tensor,
    weights: Sequence[Any],
    batch_sizes: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """In half precision the loop runs in fp32. Its results have the dtypes of torch's own."""
    input_weight, weight, input_bias, bias = weights[:4]
    projection = weights[4] if len(weights) > 4 else None
    if kind != "gru" and bias is not None:  # Then one sum gives the gradient of both.
        input_bias, bias = None, input_bias + bias
    inputs = F.linear(x.contiguous(), input_weight, input_bias)
    wide = torch.promote_types(inputs.dtype, torch.float32)
    operands = [inputs, hidden, cell, weight, bias, projection]
    is_mixed = any(own is not None and own.dtype != inputs.dtype for own in operands)
    if is_mixed and not torch.is_autocast_enabled(x.device.type):
        raise Untraceable("a recurrent layer's state has another dtype than its input")
    with torch.autocast(x.device.type, enabled=False):
        output, last = recur(kind, *(o if o is None else o.to(wide) for o in operands), batch_sizes)
    of_state = torch.promote_types(inputs.dtype, cell.dtype)
    is_product = projection is not None or kind.startswith("rnn")
    return output.to(inputs.dtype if is_product else of_state), last.to(of_state)


def _flipped(x: Any, is_reversed: bool) -> Any:
    return x.flip(0) if is_reversed and x is not None else x


def _dropout(x: Tensor, p: float, batch_sizes: Tensor | None) -> Tensor:
    if batch_sizes is None:
        return torch.dropout(x, p, True)
    return x * _packed_noise(batch_sizes, list(x.shape), p, x.dtype, x.device)


@torch.library.custom_op(
    "fstep::packed_noise", mutates_args=(), tags=(torch.Tag.nondeterministic_seeded,)
)
def _packed_noise(
    batch_sizes: Tensor, shape: list[int], p: float, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Dropout's factors, padded. Eager code draws none for padding, so their number varies."""
    is_real = torch.arange(shape[1], device="cpu") < batch_sizes[:, None]
    rows = upload(is_real.flatten().nonzero()[:, 0], device)
    noise = torch.zeros(shape, dtype=dtype, device=device)
    drawn = torch.dropout(noise.new_ones(len(rows), shape[2]), p, True)
    noise.flatten(0, 1).index_copy_(0, rows, drawn)
    return noise


@_packed_noise.register_fake
def _(batch_sizes: Tensor, shape: list[int], p: float, dtype: Any, device: Any) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=device)
