"""What every transform must do, as a check that anyone can run."""

from collections.abc import Callable, Iterable
from typing import Any

from fstep.core import listing
from fstep.core.transform import Transform, require_transform
from fstep.step.grad.losses import LossFunction
from fstep.testing import clauses
from fstep.testing.trial import Trial, default_problem

CLAUSES = ("pure", "rollback", "unreached", "meta", "vmap", "half", "checkpoint", "compiled")
_CHECKS: dict[str, Callable[[Trial], None]] = {name: getattr(clauses, name) for name in CLAUSES}


def check_transform(
    transform: Transform,
    *,
    only: str | Iterable[str] = CLAUSES,
    skip: str | Iterable[str] = (),
    model: Any = None,
    loss_fn: LossFunction | None = None,
    batches: Iterable[Any] | None = None,
) -> None:
    """Train with `transform` in several ways, and raise `AssertionError` at a broken clause.

        pure        It writes into nothing that it is given, and a call repeats to the bit.
        rollback    A refused call leaves no trace, and stays refused.
        unreached   A parameter without a gradient is left alone.
        meta        It reads no value into Python, and keeps its state on the parameters' device.
        vmap        Stacked states train as each does alone.
        half        With bf16 or fp16 weights all stays finite, and its state is at least fp32.
        checkpoint  A resumed run ends on the same bits.
        compiled    It compiles once, as one graph, and equals eager code to rounding.

    A transform without an optimizer in it is run between two steps of plain gradient descent.

    Args:
        transform: The transform to check.
        only: The clauses to check. "compiled" takes some seconds, and the rest about one.
        skip: Clauses to leave out.
        model: For a transform with selectors. The default is `Sequential(Linear(4, 8), Tanh(),
            BatchNorm1d(8), Linear(8, 3))` in float64.
        loss_fn: The default is the cross-entropy of `model(x)` and `y`.
        batches: Two or more of one shape. The default is six of `(x, y)` for that model.

    Raises:
        AssertionError: It breaks a clause.
        ValueError: A clause is unknown, none is left, or there are too few batches.

    >>> def update(flow, opt_state):
    ...     limit = max(g.abs().max().item() for g in flow.grads.values())
    ...     return flow.replace(grads={k: g / limit for k, g in flow.grads.items()}), opt_state
    >>> rescale = Transform("rescale", lambda params, buffers: None, update, stage="gradients")
    >>> check_transform(rescale, only=["pure", "rollback"])
    >>> check_transform(rescale, only="meta")  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    AssertionError: rescale breaks the clause 'meta'. ...
    """
    require_transform(transform, "check_transform: transform")
    chosen, left_out = _clauses(only, "only"), _clauses(skip, "skip")
    if not (chosen := [name for name in CLAUSES if name in chosen and name not in left_out]):
        raise ValueError("check_transform: `only` and `skip` leave no clause to check.")
    default_model, default_loss_fn, default_batches = default_problem()
    trial = Trial(
        transform,
        default_model if model is None else model,
        default_loss_fn if loss_fn is None else loss_fn,
        default_batches if batches is None else list(batches),
    )
    if len(trial.batches) < 2:
        raise ValueError(f"check_transform needs two or more batches, not {len(trial.batches)}.")
    trial.state(-1)  # What cannot train at all breaks no one clause, and raises as it is.
    for name in chosen:
        try:
            _CHECKS[name](trial)
        except Exception as error:
            cause = error if isinstance(error, AssertionError) else f"It raised {error!r}."
            raise AssertionError(f"{transform!r} breaks the clause {name!r}. {cause}") from error


def _clauses(names: str | Iterable[str], role: str) -> list[str]:
    names = [names] if isinstance(names, str) else list(names)
    if unknown := [name for name in names if name not in CLAUSES]:
        raise ValueError(
            f"check_transform: {role}= names no clause with {listing(map(repr, unknown))}. The "
            f"clauses are {', '.join(CLAUSES)}."
        )
    return names
