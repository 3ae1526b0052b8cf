"""Finding out what a class remembers and whether it can be traced, by trying it on random data."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fstep.core import nest
from fstep.core.numerics import scalar
from fstep.core.transform import Tensors
from fstep.transforms.foreign.memory import (
    Form,
    Memory,
    UnfitState,
    has_value,
    hides_values,
    is_same,
    named,
)
from fstep.transforms.foreign.recipe import Recipe, closure_error
from fstep.transforms.foreign.replay import Inputs, Replay, Route, take_step
from fstep.transforms.foreign.tensors_only import TensorsOnly

_UPDATES = 4
_MOST_VALUES = 2**20  # A larger model is tried in small, with no dimension above `_MOST_LENGTH`.
_MOST_LENGTH = 16


class Survey(NamedTuple):
    """`obstacle` says why `replay.with_tensors` cannot be used, if it cannot."""

    replay: Replay
    obstacle: str | None


class Trial(NamedTuple):
    """Some updates by one optimizer that lived through them all."""

    start: Tensors
    grads: Sequence[Tensors]
    end: Tensors
    replay: Replay


def survey(recipe: Recipe, params: Tensors) -> Survey:
    """Only the parameters' shapes and dtypes count."""
    if sum(p.numel() for p in params.values()) > _MOST_VALUES:
        small = {k: p[(slice(_MOST_LENGTH),) * p.ndim] for k, p in params.items()}
        with contextlib.suppress(Exception):  # Its options may need the true shapes.
            return _survey(recipe, params, small)
    return _survey(recipe, params, params)


def _survey(recipe: Recipe, params: Tensors, tried: Tensors) -> Survey:
    trial = _trial(recipe, tried, keep_all=False)
    _check_rate(trial)
    obstacle = _obstacle(trial)
    if obstacle is None:
        try:
            trial = _updates(recipe, params, "meta", keep_all=False, late=False)
            _replayed(
                trial._replace(grads=trial.grads[:1]), trial.replay.with_tensors, recipe.samples
            )
            return Survey(trial.replay, None)
        except Exception as error:
            obstacle = _summary(error)
    trial = _trial(recipe, tried, keep_all=True)
    if not _repeats(trial, trial.replay.with_numbers):
        raise UnfitState("its updates depend on more than its state, groups and attributes")
    if tried is not params:
        trial = _trial(recipe, params, keep_all=True)
    return Survey(trial.replay, obstacle)


def _check_rate(trial: Trial) -> None:
    """A class that works from its own copy of the rate would ignore a schedule."""
    recipe = trial.replay.recipe
    if ("lr", None) not in recipe.changing:
        return
    halved = [
        x / 2 if at == ("lr", None) else x
        for at, x in zip(recipe.changing, recipe.samples, strict=True)
    ]
    end = _replayed(trial, trial.replay.with_numbers, halved)
    has_moved = not all(torch.equal(p, trial.start[key]) for key, p in end.items())
    if has_moved and all(torch.equal(p, trial.end[key]) for key, p in end.items()):
        raise ValueError(
            f"{recipe.name} ignores the lr in its param_groups, so lr cannot be a hyper or a "
            "schedule. Give a plain number."
        )


def _obstacle(trial: Trial) -> str | None:
    try:
        ways = (trial.replay.with_numbers, trial.replay.with_tensors)
        if all(_repeats(trial, update) for update in ways):
            return None
    except Exception as error:
        return _summary(error)
    return "it computes something else with tensors in place of Python's numbers"


def _trial(recipe: Recipe, like: Tensors, *, keep_all: bool) -> Trial:
    """A trial in which one parameter starts late, unless the class cannot cope with that."""
    with contextlib.suppress(Exception):
        return _updates(recipe, like, "cpu", keep_all=keep_all, late=len(like) > 1)
    try:
        return _updates(recipe, like, "cpu", keep_all=keep_all, late=False)
    except Exception as error:
        if "closure" in str(error).lower() or "'NoneType' object is not callable" in str(error):
            raise closure_error(recipe.name) from error
        error.add_note(f"from_torch was trying {recipe.name} on random parameters and gradients.")
        raise


def _updates(recipe: Recipe, like: Tensors, device: str, *, keep_all: bool, late: bool) -> Trial:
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
            optimizer = recipe.build(list(params.values()))
        memory, set_numbers = Memory(optimizer), recipe.setter(optimizer)
        for number, gradients in enumerate(grads):
            set_numbers(recipe.samples)
            before = {key: named({key: x}) for key, x in memory.shared().items()}
            with _seeded(number + 1):
                take_step(optimizer, params, gradients)
            for key, value in memory.shared().items():
                old = before.get(key, {})
                if not all(is_same(old.get(name), x) for name, x in named({key: value}).items()):
                    changed.add(key)
    given = {id(x) for _, x in nest.named_leaves([recipe.options, params])}

    def is_memory(key: tuple[str, Any], value: Any) -> bool:
        leaves = [x for x in named({key: value}).values() if id(x) not in given or _is_number(x)]
        if key in changed or any(isinstance(x, Tensor) or hides_values(x) for x in leaves):
            return True
        # Code that branches on values may change any number later, save for its options.
        return keep_all and key[1] not in recipe.known and any(map(has_value, leaves))

    shared = Form({key: x for key, x in memory.shared().items() if is_memory(key, x)})
    forms = {key: Form(memory.of(p)) for key, p in params.items()}
    return Trial(
        start, grads, {k: p.detach() for k, p in params.items()}, Replay(recipe, forms, shared)
    )


def _replayed(trial: Trial, update: Route, numbers: Sequence[float]) -> Tensors:
    """Where the trial's gradients lead with a new optimizer for each update."""
    params, own = trial.start, trial.replay.init(trial.start)
    values = [scalar(number, own["count"].device) for number in numbers]
    for seed, grads in enumerate(trial.grads, 1):
        with torch.no_grad(), _seeded(seed):
            params, own = update(Inputs(params, grads, own, values))
    return params


def _repeats(trial: Trial, update: Route) -> bool:
    params = _replayed(trial, update, trial.replay.recipe.samples)
    for key, end in trial.end.items():
        if not torch.equal(params[key].isfinite(), end.isfinite()):
            return False
        error, moved = ((x - end).nan_to_num().norm() for x in (params[key], trial.start[key]))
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
