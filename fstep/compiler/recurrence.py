"""A recurrent layer's loop over time as one operation, and its backward pass as another.

Unrolled, the loop would cost nodes and compile time for each position. Only what must go step by
step is in here. The weights' gradients are large products in the graph.

Time is the first dimension. `hiddens` and `cells` begin with the initial state, and so are one
longer than the inputs. At step t, only the first `batch_sizes[t]` rows move, and the others keep
their state. `backends/cpu/kernels/recurrence.h` has the same two functions in C++.
"""

from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from fstep.core.internals import in_func_transform
from fstep.core.operations import define

Kind = Literal["lstm", "gru", "rnn_tanh", "rnn_relu"]


def recur(kind: Kind, *operands: Tensor | None) -> tuple[Tensor, Tensor]:
    """The hidden state after each step, and the last cell state. The operands are `_forward`'s."""
    if in_func_transform() or torch.autograd.forward_ad._current_level >= 0:
        hiddens, cell = _unrolled(kind, *operands)
    else:
        hiddens, cell = _Recur.apply(kind, *(x if x is None else x.contiguous() for x in operands))
    return hiddens[1:], cell


def _forward(
    kind: Kind,
    inputs: Tensor,
    hidden: Tensor,
    cell: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    projection: Tensor | None,
    batch_sizes: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """All hidden states, cell states and gates. `inputs` have been through the input weights.

    A GRU has no cell state. It keeps there what its reset gate multiplies, for the backward pass.
    """
    steps = []
    for x, moves in zip(inputs, _moving_rows(inputs, batch_sizes), strict=True):
        new_hidden, new_cell, gates = _step(kind, x, F.linear(hidden, weight, bias), hidden, cell)
        new_hidden = new_hidden if projection is None else F.linear(new_hidden, projection)
        steps.append((hidden, cell, _where(moves, gates, 0)))
        hidden, cell = _where(moves, new_hidden, hidden), _where(moves, new_cell, cell)
    hiddens, cells, all_gates = zip(*steps, strict=True)
    return torch.stack([*hiddens, hidden]), torch.stack([*cells, cell]), torch.stack(all_gates)


def _step(
    kind: Kind, x: Tensor, product: Tensor, hidden: Tensor, cell: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    if kind == "lstm":
        i, f, g, o = (x + product).chunk(4, 1)
        i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
        cell = f * cell + i * g
        return o * cell.tanh(), cell, torch.cat([i, f, g, o], 1)
    if kind == "gru":
        (r, z, n), (hidden_r, hidden_z, cell) = x.chunk(3, 1), product.chunk(3, 1)
        r, z = (r + hidden_r).sigmoid(), (z + hidden_z).sigmoid()
        n = (n + r * cell).tanh()
        return n + z * (hidden - n), cell, torch.cat([r, z, n], 1)
    hidden = (x + product).tanh() if kind == "rnn_tanh" else (x + product).relu()
    return hidden, cell, hidden


def _backward(
    kind: Kind,
    given: Tensor,
    cell_grad: Tensor,
    hiddens: Tensor,
    cells: Tensor,
    gates: Tensor,
    weight: Tensor,
    projection: Tensor | None,
    batch_sizes: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the inputs, of each hidden state and of the first cell state.

    `given` are those that reach `hiddens` from outside, and `cell_grad` is the last cell state's.
    """
    input_grads, hidden_grads = torch.empty_like(gates), given.clone()
    for t, moves in reversed(list(enumerate(_moving_rows(gates, batch_sizes)))):
        grad = hidden_grads[t + 1] if projection is None else hidden_grads[t + 1] @ projection
        state = hiddens[t], cells[t], cells[t + 1]
        input_grad, new_cell_grad = _step_backward(kind, grad, cell_grad, gates[t], *state)
        earlier = _product_grad(kind, input_grad, gates[t]) @ weight
        if kind == "gru":
            earlier += grad * gates[t].chunk(3, 1)[1]
        input_grads[t] = _where(moves, input_grad, 0)
        hidden_grads[t] += _where(moves, earlier, hidden_grads[t + 1])
        cell_grad = _where(moves, new_cell_grad, cell_grad)
    return input_grads, hidden_grads, cell_grad.clone()


def _step_backward(
    kind: Kind,
    grad: Tensor,
    cell_grad: Tensor,
    gates: Tensor,
    hidden: Tensor,
    cell: Tensor,
    new_cell: Tensor,
) -> tuple[Tensor, Tensor]:
    """The gradients of a step's input and of its old cell state."""
    sigmoid, tanh = torch.ops.aten.sigmoid_backward, torch.ops.aten.tanh_backward
    if kind == "lstm":
        (i, f, g, o), squashed = gates.chunk(4, 1), new_cell.tanh()
        total = cell_grad + tanh(grad * o, squashed)
        grads = [sigmoid(total * g, i), sigmoid(total * cell, f), tanh(total * i, g)]
        return torch.cat([*grads, sigmoid(grad * squashed, o)], 1), total * f
    if kind == "gru":
        r, z, n = gates.chunk(3, 1)
        n_grad = tanh(grad * (1 - z), n)
        grads = [sigmoid(n_grad * new_cell, r), sigmoid(grad * (hidden - n), z), n_grad]
        return torch.cat(grads, 1), cell_grad
    return tanh(grad, gates) if kind == "rnn_tanh" else grad.masked_fill(gates <= 0, 0), cell_grad


def _product_grad(kind: Kind, input_grad: Tensor, gates: Tensor) -> Tensor:
    """The gradient of the product of the hidden state and the weight."""
    if kind != "gru":
        return input_grad
    r_grad, z_grad, n_grad = input_grad.chunk(3, -1)
    return torch.cat([r_grad, z_grad, n_grad * gates.chunk(3, -1)[0]], -1)


def _moving_rows(inputs: Tensor, batch_sizes: Tensor | None) -> Any:
    """A mask for each step, or `None` where all rows move."""
    if batch_sizes is None:
        return [None] * inputs.shape[0]
    rows = torch.arange(inputs.shape[1], device=inputs.device)
    return rows[:, None] < batch_sizes[:, None, None]


def _where(moves: Tensor | None, new: Tensor, old: Tensor | int) -> Tensor:
    return new if moves is None else torch.where(moves, new, old)


def _unrolled(kind: Kind, *operands: Any) -> tuple[Tensor, Tensor]:
    hiddens, cells, _ = _forward(kind, *operands)
    return hiddens, cells[-1]


def _fake_forward(kind: Kind, inputs: Tensor, hidden: Tensor, cell: Tensor, *_: Any) -> Any:
    states = (x.new_empty(inputs.shape[0] + 1, *x.shape) for x in (hidden, cell))
    return *states, inputs.new_empty(inputs.shape)


def _fake_backward(kind: Kind, given: Tensor, cell_grad: Tensor, *saved: Any) -> Any:
    return tuple(x.new_empty(x.shape) for x in (saved[2], given, cell_grad))


_recurrence = define(
    "recurrence(str kind, Tensor inputs, Tensor hidden, Tensor cell, Tensor weight, Tensor? bias,"
    " Tensor? projection, Tensor? batch_sizes) -> (Tensor, Tensor, Tensor)",
    _forward,
    _fake_forward,
)
_recurrence_backward = define(
    "recurrence_backward(str kind, Tensor given, Tensor cell_grad, Tensor hiddens, Tensor cells,"
    " Tensor gates, Tensor weight, Tensor? projection, Tensor? batch_sizes)"
    " -> (Tensor, Tensor, Tensor)",
    _backward,
    _fake_backward,
)


class _Recur(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kind: Kind, *operands: Any) -> tuple[Tensor, Tensor]:
        hiddens, cells, gates = _recurrence(kind, *operands)
        ctx.kind = kind
        ctx.save_for_backward(hiddens, cells, gates, *operands)
        return hiddens, cells[-1].clone()

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> Any:
        kind, (hiddens, cells, gates, *operands) = ctx.kind, ctx.saved_tensors
        with torch.autocast(gates.device.type, enabled=False):
            is_batched = any(map(torch._C._functorch.is_legacy_batchedtensor, given))
            if torch.is_grad_enabled() or in_func_transform() or is_batched:
                return None, *_differentiable_backward(kind, operands, given)
            weight, bias, projection, batch_sizes = operands[3:]
            saved = hiddens, cells, gates, weight, projection, batch_sizes
            input_grads, hidden_grads, cell_grad = _recurrence_backward(
                kind, *(grad.contiguous() for grad in given), *saved
            )
            product_grads = _product_grad(kind, input_grads, gates)
            weight_grad = product_grads.flatten(0, 1).T @ hiddens[:-1].flatten(0, 1)
            # One sum over both would go down each column alone, through all of the memory.
            bias_grad = None if bias is None else product_grads.sum(1).sum(0)
            projection_grad = None
            if projection is not None:
                unprojected = gates.chunk(4, -1)[3] * cells[1:].tanh()
                projection_grad = hidden_grads[1:].flatten(0, 1).T @ unprojected.flatten(0, 1)
        of_weights = weight_grad, bias_grad, projection_grad
        return None, input_grads, hidden_grads[0], cell_grad, *of_weights, None


def _differentiable_backward(kind: Kind, operands: list[Any], given: Any) -> list[Tensor | None]:
    """For a second derivative or a batch of gradients, autograd goes through the unrolled loop."""
    keeps_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Through views, so that no operand gets the gradient of one that was computed from it.
        views: list[Any] = [x if x is None else x.view_as(x) for x in operands]
        pairs = [p for p in zip(_unrolled(kind, *views), given, strict=True) if p[0].requires_grad]
    is_wanted = [x is not None and x.requires_grad for x in views]
    wanted = [x for x, wants in zip(views, is_wanted, strict=True) if wants]
    results, grads = zip(*pairs, strict=True)
    found = iter(torch.autograd.grad(results, wanted, grads, None, keeps_graph, allow_unused=True))
    return [next(found) if wants else None for wants in is_wanted]
