"""Recurrent layers in a trace.

torch's traceable versions of its recurrent layers leave out the dropout between layers.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)


def layer_by_layer(function: Callable[..., Any], *args: Any) -> tuple[Tensor, ...]:
    """One of `RECURRENT`, run a layer at a time, with the dropout put back."""
    x, hidden, weights, has_biases, layers, dropout, train, bidirectional, batch_first = args
    states: Sequence[Tensor] = hidden if function is torch.lstm else [hidden]
    share = len(weights) // layers
    x, finals = x.transpose(0, 1) if batch_first else x, []
    for layer in range(layers):
        x = torch.dropout(x, dropout, train) if layer else x
        initial = [state.chunk(layers)[layer] for state in states]
        start = initial if function is torch.lstm else initial[0]
        layer_weights = weights[layer * share : (layer + 1) * share]
        x, *final = function(
            x, start, layer_weights, has_biases, 1, 0.0, train, bidirectional, False
        )
        # torch 2.11 traces them with a dimension too many.
        finals.append([new.view(old.shape) for new, old in zip(final, initial, strict=True)])
    return x.transpose(0, 1) if batch_first else x, *map(torch.cat, zip(*finals, strict=True))
