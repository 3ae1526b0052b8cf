"""Finding out what a class remembers and whether it can be traced, by trying it on random data."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fstep.core import Tensors, nest
from fstep.core.numerics import scalar

from .builder import OptimizerBuilder, closure_error
from .functional import FunctionalOptimizer, Inputs, Route, take_step
from .optimizer_state import (
    OptimizerState,
    StateSpec,
    UnfitState,
    has_value,
    hides_values,
    is_same,
    named,
)
from .tensors_only import TensorsOnly

_UPDATES = 4
_MOST_VALUES = 2**20  # A larger model is tried in small, with no dimension above `_MOST_LENGTH`.
_MOST_LENGTH = 16


class Findings(NamedTuple):
    """What dry runs have shown. `obstacle` says why `with_tensors` cannot be used, if it cannot."""

    functional: FunctionalOptimizer
    obstacle: str | None


class DryRun(NamedTuple):
    """Some updates by one optimizer that lived through them all."""

    start: Tensors
    grads: Sequence[Tensors]
    end: Tensors
    functional: FunctionalOptimizer


def examine(builder: OptimizerBuilder, params: Tensors) -> Findings:
    """Find out what state a class keeps, and whether it can be traced.

    Only the parameters' shapes and dtypes count.
    """
    if sum(p.numel() for p in params.values()) > _MOST_VALUES:
        small = {k: p[(slice(_MOST_LENGTH),) * p.ndim] for k, p in params.items()}
        with contextlib.suppress(Exception):  # Its options may need the true shapes.
            return _examine(builder, params, small)
    return _examine(builder, params, params)


def _examine(builder: OptimizerBuilder, params: Tensors, tried: Tensors) -> Findings:
    run = _dry_run(builder, tried, keep_all=False)
    _check_rate(run)
    obstacle = _obstacle(run)
    if obstacle is None:
        try:
            run = _updates(builder, params, "meta", keep_all=False, late=False)
            _replayed(
                run._replace(grads=run.grads[:1]), run.functional.with_tensors, builder.samples
            )
            return Findings(run.functional, None)
        except Exception as error:
            obstacle = _summary(error)
    run = _dry_run(builder, tried, keep_all=True)
    if not _repeats(run, run.functional.with_numbers):
        raise UnfitState("its updates depend on more than its state, groups and attributes")
    if tried is not params:
        run = _dry_run(builder, params, keep_all=True)
    return Findings(run.functional, obstacle)


def _check_rate(run: DryRun) -> None:
    """A class that works from its own copy of the rate would ignore a schedule."""
    builder = run.functional.builder
    if ("lr", None) not in builder.changing:
        return
    halved = [
        x / 2 if at == ("lr", None) else x
        for at, x in zip(builder.changing, builder.samples, strict=True)
    ]
    end = _replayed(run, run.functional.with_numbers, halved)
    has_moved = not all(torch.equal(p, run.start[key]) for key, p in end.items())
    if has_moved and all(torch.equal(p, run.end[key]) for key, p in end.items()):
        raise ValueError(
            f"{builder.name} ignores the lr in its param_groups, so lr cannot be a hyper or a "
            "schedule. Give a plain number."
        )


def _obstacle(run: DryRun) -> str | None:
    try:
        ways = (run.functional.with_numbers, run.functional.with_tensors)
        if all(_repeats(run, update) for update in ways):
            return None
    except Exception as error:
        return _summary(error)
    return "it computes something else with tensors in place of Python's numbers"


def _dry_run(builder: OptimizerBuilder, like: Tensors, *, keep_all: bool) -> DryRun:
    """A trial in which one parameter starts late, unless the class cannot cope with that."""
    with contextlib.suppress(Exception):
        return _updates(builder, like, "cpu", keep_all=keep_all, late=len(like) > 1)
    try:
        return _updates(builder, like, "cpu", keep_all=keep_all, late=False)
    except Exception as error:
        if "closure" in str(error).lower() or "'NoneType' object is not callable" in str(error):
            raise closure_error(builder.name) from error
        error.add_note(f"from_torch was trying {builder.name} on random parameters and gradients.")
        raise


def _updates(
    builder: OptimizerBuilder, like: Tensors, device: str, *, keep_all: bool, late: bool
) -> DryRun:
    generator = torch.Generator().manual_seed(0)

    def draw(keys: Sequence[str]) -> dict[str, Tensor]:
        options: dict[str, Any] = {"device": device, "generator": generator}
        return {k: torch.randn(like[k].shape, dtype=like[k].dtype, **options) / 8 for k in keys}

    keys = list(like)
    start, first, later = draw(keys), draw(keys[:-1] if late else keys), [draw(keys), draw(keys)]
    grads = [first, *(later[i % 2] for i in range(_UPDATES - 1))]
    params = {key: nn.Parameter(p.clone()) for key, p in start.items()}
    mode = TensorsOnly(list(params.values())) if device == "meta" else contextlib.nullcontext()
    changed = set()
    with torch.no_grad(), mode:
        with _seeded(0):
            optimizer = builder.build(list(params.values()))
        tracked, set_numbers = OptimizerState(optimizer), builder.setter(optimizer)
        for number, gradients in enumerate(grads):
            set_numbers(builder.samples)
            before = {key: named({key: x}) for key, x in tracked.shared().items()}
            with _seeded(number + 1):
                take_step(optimizer, params, gradients)
            for key, value in tracked.shared().items():
                old = before.get(key, {})
                if not all(is_same(old.get(name), x) for name, x in named({key: value}).items()):
                    changed.add(key)
    given = {id(x) for _, x in nest.named_leaves([builder.options, params])}

    def is_memory(key: tuple[str, Any], value: Any) -> bool:
        leaves = [x for x in named({key: value}).values() if id(x) not in given or _is_number(x)]
        if key in changed or any(isinstance(x, Tensor) or hides_values(x) for x in leaves):
            return True
        # Code that branches on values may change any number later, save for its options.
        return keep_all and key[1] not in builder.known and any(map(has_value, leaves))

    shared = StateSpec({key: x for key, x in tracked.shared().items() if is_memory(key, x)})
    specs = {key: StateSpec(tracked.of(p)) for key, p in params.items()}
    end = {k: p.detach() for k, p in params.items()}
    return DryRun(start, grads, end, FunctionalOptimizer(builder, specs, shared))


def _replayed(run: DryRun, update: Route, numbers: Sequence[float]) -> Tensors:
    """Where the trial's gradients lead with a new optimizer for each update."""
    params, opt_state = run.start, run.functional.init(run.start)
    values = [scalar(number, opt_state["count"].device) for number in numbers]
    for seed, grads in enumerate(run.grads, 1):
        with torch.no_grad(), _seeded(seed):
            params, opt_state = update(Inputs(params, grads, opt_state, values))
    return params


def _repeats(run: DryRun, update: Route) -> bool:
    params = _replayed(run, update, run.functional.builder.samples)
    for key, end in run.end.items():
        if not torch.equal(params[key].isfinite(), end.isfinite()):
            return False
        error, moved = ((x - end).nan_to_num().norm() for x in (params[key], run.start[key]))
        if error > 1e-4 * moved + 4 * torch.finfo(end.dtype).eps * end.nan_to_num().norm():
            return False
    return True


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def _is_number(leaf: Any) -> bool:
    return has_value(leaf) and not isinstance(leaf, Tensor)


def _summary(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200].rstrip(".") or type(error).__name__
