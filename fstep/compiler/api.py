"""`fstep.compile`."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

from fstep.compiler.errors import CompileError
from fstep.compiler.options import Options
from fstep.compiler.requirements import obstacle
from fstep.compiler.wrapper import Wrapper
from fstep.core.checks import whole_number
from fstep.core.messages import FallbackWarning
from fstep.step.apply import Apply
from fstep.step.base import stages_of
from fstep.step.scan import Scan
from fstep.step.stages import EvalStages


def compile(
    step: Callable[..., Any],
    *,
    donate: bool = False,
    fullgraph: bool = False,
    dynamic: bool = False,
    exact_shapes: int | None = None,
    cuda_graphs: bool = False,
    without: str | Iterable[str] = (),
    verify: bool = True,
    verify_every: int | None = None,
    memory_budget: float | None = None,
) -> Wrapper:
    """Compile forward, backward and every transform as one graph.

    Each new graph is checked against eager code. Tensors that the loss closes over are read at
    every call. If a Python value that it reads changes, such as an attribute, it compiles again.

    Args:
        step: A training step, an evaluation step, or any pure function of `(state, batch)`.
        donate: Write the new state into the old one's memory. Using the old one then raises.
        fullgraph: Raise `CompileError` where a part would otherwise take a slower way, with a
            warning.
        dynamic: Make the batch's sizes symbolic from the first call, so that one graph serves all
            shapes.
        exact_shapes: How many shapes of batch get a graph of their own, before one with symbolic
            sizes serves the rest. By default 1, and 4 with `cuda_graphs`.
        cuda_graphs: On a GPU, replay each call with fixed shapes as one CUDA graph. Any function
            that returns a state must donate.
        without: Optimizations to leave out, by name, such as "attention". The manual lists them.
        verify: Compare each new graph with eager code, on its first batch. One that differs is
            not used, and a warning says where it differs.
        verify_every: Also compare at every so many calls.
        memory_budget: The bytes that a call may hold on its device, with the state and the batch.
            The least that makes it fit is recomputed in the backward pass. If nothing does, the
            call raises `MemoryBudgetError` before it runs.

    Returns:
        A function that is called like `step`, has its attributes, and compiles at its first call.

    Raises:
        ValueError: An option is out of range, `cuda_graphs` comes without `donate`, or `dynamic`
            with `exact_shapes`.
        TypeError: `step` is a module or cannot be called, a flag is not a bool, or the budget
            is not a number.
        CompileError: With `fullgraph=True` or a budget, this installation cannot compile.
    """
    if isinstance(step, Wrapper):
        step = step.__wrapped__
    if not callable(step) or hasattr(step, "named_parameters"):
        raise TypeError(
            f"fstep.compile takes a function of (state, batch), not a {type(step).__name__}. "
            "Give it the result of fstep.make_step(model, loss_fn, transform)."
        )
    if cuda_graphs and not donate and not isinstance(stages_of(step) or step, EvalStages | Apply):
        raise ValueError(
            "cuda_graphs=True needs donate=True: a CUDA graph writes the new state where the "
            "old one was."
        )
    if dynamic not in (True, False, None):
        raise TypeError(f"dynamic must be True or False, not {dynamic!r}.")
    if exact_shapes is None:
        exact_shapes = 0 if dynamic else 4 if cuda_graphs else 1
    elif dynamic:
        raise ValueError("dynamic=True gives no shape a graph of its own. Leave out exact_shapes.")
    else:
        whole_number("exact_shapes", exact_shapes, 1)
    off = frozenset([without] if isinstance(without, str) else without)
    options = Options(
        donate, fullgraph, exact_shapes, cuda_graphs, off, verify, verify_every, memory_budget
    )
    if problem := obstacle():
        if fullgraph or memory_budget is not None:
            raise CompileError(problem)
        warnings.warn(f"{problem} Until then, it runs eagerly.", FallbackWarning, stacklevel=2)
        return Wrapper(step, options, problem)
    from fstep.compiler.compiled import Compiled  # Dynamo takes a second to import.
    from fstep.compiler.scanned import CompiledScan

    return CompiledScan(step, options) if isinstance(step, Scan) else Compiled(step, options)
