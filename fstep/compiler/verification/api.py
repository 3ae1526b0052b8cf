"""`fstep.verify`."""

from typing import Any

import torch

from fstep.compiler.verification.requests import Request, current_request
from fstep.compiler.verification.result import Verification
from fstep.compiler.wrapper import Wrapper
from fstep.core import TrainState, describe, tree
from fstep.core.contexts import set_variable
from fstep.core.state import require_state


def verify(compiled: Wrapper, state: TrainState, batch: Any, **options: Any) -> Verification:
    """Compare a compiled function with eager code on one batch: `assert fstep.verify(...)`.

    Both make the same random draws. The loss, each gradient, the metrics and the new state are
    compared. A compiled function does this by itself for each new graph, so call it to look at
    a later state or batch. Under a mesh, every rank calls it.

    Args:
        compiled: The result of `fstep.compile`.
        state: A state. It stays valid, also with `donate=True`.
        batch: A batch.
        **options: The function's other arguments, such as an evaluation step's `seed`.

    Returns:
        A result that is true if the two are equal to rounding, and prints what differs if not.

    Raises:
        TypeError: The function is not compiled.
    """
    if not isinstance(compiled, Wrapper):
        raise TypeError(f"verify takes the result of fstep.compile, not {describe(compiled)}.")
    require_state(state)
    with set_variable(current_request, request := Request(only_reports=True)):
        compiled(tree.map(torch.clone, state) if compiled.donate else state, batch, **options)
    failed = [result for result in request.results if not result]
    return max(failed, key=lambda result: bool(result.differences), default=Verification())
