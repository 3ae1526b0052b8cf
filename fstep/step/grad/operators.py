"""The operators that `torch.func` cannot transform: custom ones, and some `autograd.Function`s."""

import re
import traceback

_SYMPTOMS = re.compile(
    r"must override the setup_context"
    r"|You tried to vmap over (?P<function>\w+), but it does not have vmap support"
    r"|Batching rule not implemented for (?P<operator>(?!aten::)\w+::\w+)"
)
FIX = (
    "Call it through an autograd.Function with `setup_context` and `generate_vmap_rule = True`: "
    "https://pytorch.org/docs/stable/notes/extending.func.html"
)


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
    if name := match["function"] or match["operator"]:
        return name
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    name = getattr(frame.f_locals.get("cls"), "__name__", "An autograd.Function")
    # torch wraps what `register_autograd` is given in a Function that it names for the operator.
    return re.sub(r"^GeneratedBackwardFor_(\w+?)(_default)?$", r"The custom operator \1", name)
