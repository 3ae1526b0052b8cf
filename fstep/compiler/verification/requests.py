"""Asking the graphs that a call runs to check themselves, though they have done so before."""

from contextvars import ContextVar
from dataclasses import dataclass, field

from fstep.compiler.verification.result import Verification


@dataclass(frozen=True)
class Request:
    """A request for checks.

    Attributes:
        only_reports: Whether a graph that fails its check is to be run all the same.
        results: What the checks have found.
    """

    only_reports: bool
    results: list[Verification] = field(default_factory=list)


current_request: ContextVar[Request | None] = ContextVar("current_request", default=None)


def is_asked_for() -> bool:
    """Whether the user is waiting for this call's check, in `fstep.verify`."""
    request = current_request.get()
    return request is not None and request.only_reports
