"""A recurrent layer's loop over time, whose steps are too small to call torch for each."""

from collections.abc import Sequence
from typing import Any, get_args

import torch

from fstep.compiler.backends.cpu.sizes import minimum
from fstep.compiler.backends.cpu.steps import Invoke, Step, Value, values_in
from fstep.compiler.recurrence import Kind

from .common import CallSite, float_dtype, is_contiguous, launch, provide, result_at
from .custom_ops import is_spent

_LEAST_FOR_A_THREAD = 2**19  # Multiplications.
_FEWEST_ROWS = 4  # With fewer, a thread would mostly wait for the weights.


def forward(call: Invoke, place: CallSite) -> Sequence[Step] | None:
    _, inputs, hidden, cell, weight, bias, *_ = call.args
    shapes = [(inputs.shape[0] + 1, *state.shape) for state in (hidden, cell)] + [inputs.shape]
    results = [result_at(call, position, shape) for position, shape in enumerate(shapes)]
    operands = [*results, inputs, hidden, cell, bias, *[None] * 5]
    return _launch("recurrence", call, place, weight, operands, results, {results[2]: inputs})


def backward(call: Invoke, place: CallSite) -> Sequence[Step] | None:
    _, given, cell_grad, hiddens, cells, gates, weight, *_ = call.args
    results = [result_at(call, i, x.shape) for i, x in enumerate([gates, given, cell_grad])]
    operands = [hiddens, cells, gates, *[None] * 4, given, cell_grad, *results]
    in_place = {results[0]: gates, results[1]: given}
    return _launch("recurrence_backward", call, place, weight, operands, results, in_place)


def _launch(
    name: str,
    call: Invoke,
    place: CallSite,
    weight: Value,
    operands: list[Any],
    results: list[Value],
    in_place: dict[Value, Value],
) -> Sequence[Step] | None:
    """`in_place` has the operand that each of some results may overwrite."""
    kind, *_, projection, batch_sizes = call.args
    dtype = float_dtype(weight, projection, operands)
    if dtype is None or not all(map(is_contiguous, values_in([call.args, results]))):
        return None
    if batch_sizes is not None:
        batch_sizes.root.dtype = torch.int64
    roots = [value.root for value in values_in(call.args)]
    for result in results:
        provide(result, dtype)
    for result, operand in in_place.items():
        if is_spent(operand, place) and roots.count(operand.root) == 1:
            result.takes_over = operand.root
    hiddens, cells, gates = operands[:3]
    (steps, batch, span), size, width = gates.shape, cells.shape[2], hiddens.shape[2]
    threads = place.threads_for(gates.size * width, _LEAST_FOR_A_THREAD)
    threads = minimum(threads, place.threads_for(batch, _FEWEST_ROWS))
    sizes = threads, get_args(Kind).index(kind), steps, batch, size, width, span
    return [launch(name, dtype, *sizes, weight, projection, batch_sizes, *operands)]
