"""The one protocol of optimizers, clips, guards and averages."""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from fstep.core.calls import call_of
from fstep.core.flow import Flow
from fstep.core.frozen import FrozenDict, freeze
from fstep.core.grad_norms import forget_norms
from fstep.core.hyper import Hyper
from fstep.core.messages import describe

Stage = Literal["gradients", "optimizer", "average"]
STAGES: tuple[Stage, ...] = get_args(Stage)

Tensors = Mapping[str, Tensor]


@dataclass(frozen=True, eq=False, repr=False)
class Transform:
    """A named pair of pure functions.

    Attributes:
        name: Its key in `state.opt_state`. A combinator has none: its state is a mapping of its
            parts' entries, which go into `opt_state` under their own names.
        init: `(params, buffers) -> opt_state`, a tree of tensors, or `None` if it keeps none.
        update: `(flow, opt_state) -> (flow, opt_state)`, out of place.
        stage: Where it belongs in a chain: "gradients", "optimizer" or "average", in that
            order. `None` goes anywhere.
        hypers: The hypers that `update` reads with `flow.resolve`.
        parts: The transforms that a combinator is made of.

    >>> def update(flow, opt_state):
    ...     return flow.replace(grads={k: g.sign() for k, g in flow.grads.items()}), opt_state
    >>> Transform("sign", lambda params, buffers: None, update, stage="gradients")
    sign
    """

    name: str | None
    init: Callable[[Tensors, Tensors], Any]
    update: Callable[[Flow, Any], tuple[Flow, Any]]
    stage: Stage | None = None
    _: KW_ONLY
    hypers: Sequence[Hyper] = ()
    parts: Sequence["Transform"] = ()

    def __post_init__(self) -> None:
        if self.name is not None and not (isinstance(self.name, str) and self.name):
            raise TypeError(f"A transform's name is a non-empty string, not {self.name!r}.")
        if self.stage is not None and self.stage not in STAGES:
            raise ValueError(f"stage of {self.name} is one of {STAGES} or None: {self.stage!r}.")
        if not (callable(self.init) and callable(self.update)):
            raise TypeError(
                f"init and update of {self.name} must be functions. A transform without state "
                "has `init=lambda params, buffers: None`."
            )
        vars(self)["update"] = partial(_intercepted, self.name, update_function(self))

    def __repr__(self) -> str:
        parts = f"({', '.join(map(repr, self.parts))})" if self.parts else ""
        return f"{self.name or ''}{parts}"


# Called as `interceptor(name, update, flow, opt_state)` in place of every transform's `update`.
# It is how a step is profiled and explained.
interceptor: ContextVar[Callable[..., Any] | None] = ContextVar("interceptor", default=None)


def _intercepted(name: str | None, update: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    around = None if torch.compiler.is_dynamo_compiling() else interceptor.get()
    return update(*args, **kwargs) if around is None else around(name, update, *args, **kwargs)


def update_function(transform: Transform) -> Callable[..., Any]:
    """The `update` that the transform was made with."""
    update = transform.update
    return update.args[1] if isinstance(update, partial) and update.func is _intercepted else update


def require_transform(value: Any, role: str) -> None:
    """Refuse what is not a transform, with a guess at what was meant."""
    if isinstance(value, Transform):
        return
    if hasattr(value, "param_groups"):
        hint = "Use fstep's own optimizer, such as fstep.adamw(1e-3), or fstep.from_torch."
    elif callable(value):
        hint = f"Call the factory: {getattr(value, '__name__', 'factory')}(...)."
    else:
        hint = "Several are joined with fstep.chain(a, b, ...)."
    raise TypeError(f"{role} must be a fstep.Transform, not a {type(value).__name__}. {hint}")


def names(transform: Transform) -> list[str]:
    """The names that a transform takes up beside its neighbours."""
    if transform.name is not None:
        return [transform.name]
    return [name for part in transform.parts for name in names(part)]


def walk(transform: Transform) -> list[Transform]:
    """A transform and all that it is made of."""
    return [transform, *(inner for part in transform.parts for inner in walk(part))]


# While it holds a list, each transform that is initialized is noted there with its parameters.
# Only that shows what a part gets from the combinators around it.
init_calls: ContextVar[list[tuple[Transform, Tensors]] | None] = ContextVar("inits", default=None)


def init_entries(transform: Transform, params: Tensors, buffers: Tensors) -> dict[str, Any]:
    """The entries that a transform adds to `opt_state`."""
    if (calls := init_calls.get()) is not None:
        calls.append((transform, params))
    opt_state = transform.init(params, buffers)
    if opt_state is None:
        return {}
    return dict(opt_state) if transform.name is None else {transform.name: opt_state}


def update_entries(
    transform: Transform, flow: Flow, entries: Mapping[str, Any]
) -> tuple[Flow, Mapping[str, Any]]:
    """Run a transform on its own among `entries`, and pass the others through."""
    name = transform.name
    result = transform.update(flow, entries if name is None else entries.get(name))
    if not torch.compiler.is_dynamo_compiling() and call_of(transform) is None:
        forget_norms(flow)  # A user's transform may have written through `.data`, unseen.
    if name is None:
        return result
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], Flow)):
        raise TypeError(f"update of {name} must return (flow, own_state), not {describe(result)}.")
    flow, opt_state = result
    if name in entries:
        return flow, FrozenDict(entries) | {name: freeze(opt_state)}
    if opt_state is not None:
        raise ValueError(
            f"update of {name} returned a state, but its init returned None. Create it in init."
        )
    return flow, entries
