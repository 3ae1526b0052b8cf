"""Taking the gradients at the point that a line search wants to try."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from fstep.core import TrainState, evolve, listing
from fstep.core.internals import is_dtensor
from fstep.core.line_search import LineSearch, size_metric
from fstep.core.tracing import update_scope
from fstep.core.transform import Transform, walk
from fstep.step.grad.microbatches import Accumulate, GradFunction
from fstep.step.grad.result import GradResult


def at_trial_points(
    accumulate: Accumulate, transform: Transform, trained: Sequence[str]
) -> Callable[[GradFunction, TrainState, Any], GradResult]:
    """The `accumulate` stage for a transform, which is the given one unless that has a search."""
    search = next((part for part in walk(transform) if isinstance(part, LineSearch)), None)
    if search is None:
        return accumulate
    others = [part for part in walk(transform) if part is not search]
    if names := [p.name or repr(p) for p in others if p.stage in ("gradients", "optimizer")]:
        raise ValueError(
            f"{search.name} compares the loss with its true slope along a line, so nothing else "
            f"may change the gradients or the parameters. Take out {listing(names)}. To train in "
            "phases, make a step for each."
        )
    path = _path_to(search, transform)

    def at_trial_point(grad: GradFunction, state: TrainState, batch: Any) -> GradResult:
        with accumulate.checked(state, batch), update_scope():
            params = {name: state.params[name] for name in trained}
            if any(map(is_dtensor, params.values())):
                raise ValueError(
                    f"{search.name} needs whole parameters on each rank, and these are split. "
                    "Use the mesh without shard='params', heads on ranks of their own or tensor "
                    "parallelism."
                )
            opt_state = functools.reduce(operator.getitem, path, state.opt_state)
            point, size = search.trial(params, opt_state, state.skip_streak)
        result = accumulate(grad, evolve(state, params=state.params | point), batch)
        written = {name: p for name, p in result.params.items() if name not in point}
        return replace(result, params=written).replace(metrics={size_metric(search.name): size})

    return at_trial_point


def _path_to(wanted: Transform, transform: Transform) -> list[str]:
    """The keys that lead to a part's entry of `opt_state`."""
    own = [] if transform.name is None else [transform.name]
    holder = next((part for part in transform.parts if wanted in walk(part)), None)
    return own if holder is None else own + _path_to(wanted, holder)
