"""Watching the transforms and the modules of a step as they run."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from fstep.core import Flow
from fstep.core.contexts import set_variable
from fstep.core.transform import interceptor

Updated = tuple[Flow, Any]
Around = Callable[[str, Flow, Callable[[], Updated]], Updated]


def around_transforms(around: Around) -> AbstractContextManager[None]:
    """A context in which each transform runs as `around(path, flow, run)`.

    A path is like "body/adamw". An unnamed combinator has the path of the transform it is in.
    """
    names: list[str | None] = []

    def intercept(name: str | None, update: Any, flow: Flow, opt_state: Any) -> Updated:
        names.append(name)
        try:
            return around("/".join(filter(None, names)), flow, lambda: update(flow, opt_state))
        finally:
            names.pop()

    return set_variable(interceptor, intercept)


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
