"""Getting at the parts of a step that has been made already."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from fstep.core.flow import Flow
from fstep.core.messages import describe
from fstep.core.transform import Transform, walk
from fstep.step.train import Step

Updated = tuple[Flow, Any]
Around = Callable[[str, Flow, Callable[[], Updated]], Updated]


def eager_step(step: Any, caller: str) -> Step:
    """The step inside a compiled one, or inside a wrapper that keeps it as `.step`."""
    inner = inspect.unwrap(getattr(step, "step", step))
    if not isinstance(inner, Step):
        raise TypeError(
            f"{caller} takes the result of fstep.make_step, compiled or not, but got "
            f"{describe(inner)}. For a function of several steps, give it one step at a time."
        )
    return inner


@contextmanager
def around_transforms(transform: Transform, around: Around) -> Iterator[None]:
    """Inside, each part runs as `around(path, flow, run)`. A path is like "body/adamw".

    Combinators hold their parts in closures, so the parts themselves are hooked for the while.
    An unnamed combinator has the path of what it is in.
    """
    names: list[str | None] = []

    def hooked(name: str | None, update: Callable[..., Updated]) -> Callable[..., Updated]:
        def call(flow: Flow, own: Any) -> Updated:
            names.append(name)
            try:
                return around("/".join(filter(None, names)), flow, lambda: update(flow, own))
            finally:
                names.pop()

        return call

    updates = {part: part.update for part in walk(transform)}
    try:
        for part, update in updates.items():
            vars(part)["update"] = hooked(part.name, update)
        yield
    finally:
        for part, update in updates.items():
            vars(part)["update"] = update


@contextmanager
def running_modules() -> Iterator[list[nn.Module]]:
    """A list that always holds the modules whose forward is running, the innermost last."""
    running: list[nn.Module] = []

    def leave(module: nn.Module, *_: Any) -> None:
        if running and running[-1] is module:
            running.pop()

    with ExitStack() as hooks:
        hooks.enter_context(register_module_forward_pre_hook(lambda m, _: running.append(m)))
        hooks.enter_context(register_module_forward_hook(leave, always_call=True))
        yield running
