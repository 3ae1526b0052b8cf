"""What `torch.func` cannot transform: custom operators, some `autograd.Function`s, and, where a
gradient is differentiated again, activation checkpointing."""

import re
import traceback
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar

from fstep.core.contexts import set_variable
from fstep.core.history import keeps_history
from fstep.core.internals import func_transforms, saved_tensors_hooks_allowed

_SYMPTOMS = re.compile(
    r"must override the setup_context"
    r"|You tried to vmap over (?P<function>\w+), but it does not have vmap support"
    r"|vmap: we do not yet support (?P<random>aten::rrelu)"
    r"|Batching rule not implemented for (?P<operator>(?!aten::)\w+::\w+)"
)
FIX = (
    "Call it through an autograd.Function with `setup_context` and `generate_vmap_rule = True`: "
    "https://pytorch.org/docs/stable/notes/extending.func.html"
)


# How many transforms are running, if all are fstep's own `vmap`s and nothing differentiates them.
_only_mapped: ContextVar[int | None] = ContextVar("only_mapped", default=None)


def around_vmap() -> AbstractContextManager[None]:
    """The context of a `vmap` over members or examples."""
    depth = len(func_transforms())
    is_plain = not keeps_history() or _only_mapped.get() == depth
    return set_variable(_only_mapped, depth + 1 if is_plain else None)


def is_first_order() -> bool:
    """Inside a step's `torch.func.vjp`: whether nothing differentiates the gradient again."""
    depth = _only_mapped.get()
    return depth is not None and len(func_transforms()) == depth + 1


def checkpoints_allowed() -> AbstractContextManager[None]:
    """`torch.func` refuses them as a backward pass may follow its scope. A step's is inside."""
    return saved_tensors_hooks_allowed() if is_first_order() else nullcontext()


class UntransformableError(RuntimeError):
    """An operator has no rule for the `torch.func` transform that is running."""

    def __init__(self, operator: str) -> None:
        super().__init__(f"{operator} has no rules for torch.func's `grad` and `vmap`. {FIX}")
        self.operator = operator


def untransformable_operator(error: RuntimeError) -> str | None:
    """The name of the operator, if the error says that one lacks such a rule."""
    if isinstance(error, UntransformableError):
        return error.operator
    if (match := _SYMPTOMS.search(str(error))) is None:
        return None
    if name := match["function"] or match["operator"] or match["random"]:
        return name
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    name = getattr(frame.f_locals.get("cls"), "__name__", "An autograd.Function")
    # torch wraps what `register_autograd` is given in a Function that it names for the operator.
    return re.sub(r"^GeneratedBackwardFor_(\w+?)(_default)?$", r"The custom operator \1", name)
