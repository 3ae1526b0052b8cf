"""What `make_step(gradients=...)` takes: another way from a state and a batch to gradients."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from fstep.core import TrainState, describe
from fstep.core.hyper import Hyper, Number, resolve
from fstep.step.grad.objective import Objective
from fstep.step.grad.result import GradResult

Differentiate = Callable[[TrainState, Any], GradResult]
Method = Callable[[Differentiate, TrainState, Any], GradResult]


@dataclass(frozen=True, eq=False)
class Gradients:
    """A way to take gradients, such as SAM. A user's own is only the function `of_batch`.

    Attributes:
        of_batch: `(differentiate, state, batch) -> result`, where `differentiate(state, batch)`
            covers all microbatches.
        wrap_grad: Makes the `grad` stage from the ordinary one.
        check: Raises for a model or a precision that the method cannot serve.
        hypers: The hypers that it reads.
    """

    of_batch: Method | None = None
    _: KW_ONLY
    wrap_grad: Callable[[Any], Callable[..., GradResult]] = lambda grad: grad
    check: Callable[[Objective], None] = lambda objective: None
    hypers: Sequence[Hyper] = ()


def as_method(gradients: Gradients | Method | None) -> Gradients:
    if gradients is None:
        return Gradients()
    if isinstance(gradients, Gradients):
        return gradients
    if not callable(gradients) or getattr(gradients, "__module__", "").startswith("fstep."):
        raise TypeError(
            "gradients takes fstep.sam(...), fstep.clip_per_example(...) or a function of "
            f"(differentiate, state, batch), not {describe(gradients)}."
        )

    def checked(differentiate: Differentiate, state: TrainState, batch: Any) -> GradResult:
        if not isinstance(result := gradients(differentiate, state, batch), GradResult):
            raise TypeError(
                "gradients must return what `differentiate` does, changed with "
                f"`.replace(grads=...)`, not {describe(result)}."
            )
        return result

    return Gradients(checked)


def value_in(number: Number, state: TrainState) -> Any:
    """What a number is worth in this call. A method has no state, so schedules read `applied`."""
    return resolve(number, state.applied, state.hypers)
