"""Kernels of fstep's own, which take the place of calls into torch in a recording.

Each module has functions from such a call to launches, or to `None` where torch is better at it.
The C++ is in the headers beside them.
"""

from collections.abc import Callable, Sequence

from fstep.compiler.backends.cpu.processor import processor
from fstep.compiler.backends.cpu.recording import Recording
from fstep.compiler.backends.cpu.steps import Invoke, Launch, Step, lifetimes, results_of
from fstep.compiler.errors import Unsupported

from . import attention, convolutions, custom_ops, draws, functions, products, recurrence
from .common import CallSite

Substitute = Callable[[Invoke, CallSite], Sequence[Step] | None]

_CUSTOM = "torch.ops.fstep."
_FLASH = "torch.ops.aten._scaled_dot_product_flash_attention_for_cpu"
# By the function that is called: the switch, and what takes its place.
_SUBSTITUTES: dict[str, tuple[str, Substitute]] = {
    **{f"torch.{name}": ("products", products.product) for name in products.NAMES},
    f"{_FLASH}.default": ("attention", attention.forward),
    f"{_FLASH}_backward.default": ("attention", attention.backward),
    "torch.convolution": ("convolutions", convolutions.forward),
    "torch.ops.aten.convolution_backward.default": ("convolutions", convolutions.backward),
    "torch.ops.fstep.recurrence.default": ("recurrence", recurrence.forward),
    "torch.ops.fstep.recurrence_backward.default": ("recurrence", recurrence.backward),
    "torch.ops.fstep.barrier.default": ("replay", custom_ops.barrier),
    "torch.ops.fstep.sample.default": ("draws", draws.sample),
    "torch.ops.fstep.norms.default": ("stacks", custom_ops.norms),
    "torch.ops.fstep.stack.default": ("stacks", custom_ops.stack),
    "torch.ops.fstep.embedding_backward.default": ("rows", custom_ops.embedding_backward),
    "torch.ops.fstep.add_rows.default": ("rows", custom_ops.add_rows),
}


def substitute(recording: Recording, off: frozenset[str], threads: int) -> None:
    lives = lifetimes(recording.steps, recording.outputs)
    steps: list[Step] = []
    for time, step in enumerate(recording.steps):
        launches: Sequence[Step] | None = None
        if isinstance(step, Launch) and "functions" not in off and processor().has_builtin_kernels:
            launches = [functions.inline_functions(step)]
        if isinstance(step, Invoke) and step.function in _SUBSTITUTES:
            switch, function = _SUBSTITUTES[step.function]
            if switch not in off and processor().has_builtin_kernels:
                launches = _attempt(function, step, CallSite(threads, time, lives))
        steps += launches or [_direct(step)]
    recording.steps = steps


def _attempt(function: Substitute, call: Invoke, place: CallSite) -> Sequence[Step] | None:
    try:
        return function(call, place)
    except Unsupported:  # It needs a size that is symbolic, so torch makes the results after all.
        for result in results_of(call.result):
            result.is_placed = False
        return None


def _direct(step: Step) -> Step:
    """Spares fstep's own operations the trip through the dispatcher."""
    if isinstance(step, Invoke) and step.function.startswith(_CUSTOM) and not step.kwargs:
        name = step.function.split(".")[3]
        return Invoke(f"custom_ops[{name!r}]", step.args, result=step.result)
    return step
