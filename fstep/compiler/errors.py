"""What is said when a function cannot be compiled."""

import functools
import inspect
import linecache
import re
import textwrap
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fstep.step.grad.objective import Objective

_LIBRARIES = (Path(torch.__file__).parent, Path(__file__).parents[1])
_STANDARD_LIBRARY = Path(traceback.__file__).parent
_CONDITIONS = ("is_Relational", "is_Boolean")  # Of SymPy's expressions.
_ADDRESS = re.compile(r" (object )?at 0x[0-9a-f]+")
_GENERATED = ("<eval_with_key>", "<frozen")

OUT_OF_RANGE = (
    "An index, such as a token or a label, is out of range. Compare the batch with the model's "
    "vocabulary and number of classes."
)
TORCHS_GENERATOR = "Draw with plain `torch.rand` and the like, which the step seeds."
USE_TENSORS = "Compute with the tensor instead, as `torch.where` does in place of an `if`."
_SEE_THE_LOG = 'For the traceback, call logging.basicConfig() and set the logger "fstep" to DEBUG.'
UNCHANGED = "The state is unchanged, and was not donated."


class CompileError(RuntimeError):
    """The error under `fullgraph=True` for a call that would otherwise take a lower rung."""


class MemoryBudgetError(CompileError):
    """The error for a call that cannot be kept within `memory_budget`. The state is unchanged.

    Attributes:
        least: The smallest budget that would do, in bytes. `None` if the call has no plan at all.
    """

    def __init__(self, message: str, least: int | None = None) -> None:
        super().__init__(message)
        self.least = least


class Untraceable(Exception):
    """The function does something that a graph would get wrong. `fix` says what to do instead."""

    def __init__(self, reason: str, fix: str = "") -> None:
        super().__init__(reason)
        self.fix = fix


class UntraceableOnce(Untraceable):
    """The function does such a thing in this call, and not in the next."""


class NeedsValue(Untraceable):
    """Python branches on a tensor, and a graph cannot follow. `detail` completes the sentence."""

    def __init__(self, detail: str = "", line: str | None = None) -> None:
        reason = f"Python needs the value of a tensor {detail}".strip()
        super().__init__(reason, USE_TENSORS)
        self.line = line


@dataclass(eq=False)
class NotCompiled(Exception):
    """A rung of the ladder cannot run this call. Nothing has been run or donated.

    Attributes:
        fix: What the user can do about it, as a sentence.
        is_branch: Whether the cause is that Python branches on a tensor's value.
        is_mismatch: Whether the cause is that the graph's results are not eager code's.
        may_be_mistake: Whether the cause is an exception in the update, or around the stages, that
            eager code may raise too. One in the loss shows soon enough on a lower rung.
        is_new: Whether this kind of batch has not failed before.
    """

    reason: str
    fix: str = ""
    is_branch: bool = False
    is_mismatch: bool = False
    may_be_mistake: bool = False
    is_new: bool = True

    def __str__(self) -> str:
        return self.reason


class Unsupported(Exception):
    """A back end leaves a graph, unchanged, to the next one. The user is told of a `warning`."""

    def __init__(self, reason: str, warning: str | None = None) -> None:
        super().__init__(reason)
        self.warning = warning


class CheckFailed(Exception):
    """A graph met an index out of range, or a failed assertion. Nothing has been donated."""


class OtherPath(CheckFailed):
    """The call goes another way than the graph, first at the branch with this `position`.

    That is `None` if an operation has failed before the graph could tell.
    """

    def __init__(self, position: int | None) -> None:
        super().__init__(UNCHANGED)
        self.position = position


def explain(error: BaseException, function: Any) -> NotCompiled:
    """The failure of a trace as one sentence, with the user's line where it happened."""
    needs_value = "DataDependent" in type(error).__name__ or "DynamicOutput" in type(error).__name__
    is_known = needs_value or isinstance(error, Untraceable)
    what = str(error) if is_known else summary(error)
    what = str(getattr(error, "refusal", NeedsValue())) if needs_value else what
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_users(frame)]
    frames = [frame for frame in frames if frame.name != "<lambda>" or frame.line]  # torch's own.
    # The innermost line may be deep in another library. The outermost is in the loss itself.
    lines = dict.fromkeys(f"{f.filename}:{f.lineno} (`{f.line}`)" for f in frames[-1:] + frames[:1])
    place = f"at {', called from '.join(lines)}" if lines else f"in {where(function)}"
    if isinstance(error, NeedsValue) and error.line:
        file, _, number = error.line.rpartition(":")
        text = linecache.getline(file, int(number)).strip() if number.isdigit() else ""
        place = f"at {error.line} (`{text}`)" if text else place
    condition = getattr(error, "cond", None)
    is_branch = needs_value and any(getattr(condition, k, False) for k in _CONDITIONS)
    is_branch |= isinstance(error, NeedsValue)
    codes = {frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)}
    is_in_loss = Objective.call.__code__ in codes
    fix = USE_TENSORS if needs_value else getattr(error, "fix", "") if is_known else _SEE_THE_LOG
    return NotCompiled(
        f"{what}, {place}", fix, is_branch=is_branch, may_be_mistake=not (is_known or is_in_loss)
    )


def summary(error: BaseException) -> str:
    """An error's first line, without the addresses of objects."""
    line = _ADDRESS.sub("", str(error).strip().partition("\n")[0])
    return f"{type(error).__name__}: {textwrap.shorten(line, 200).removesuffix('.')}"


def where(function: Any) -> str:
    """A function's name and line, or else the class of what is called."""
    while isinstance(function, functools.partial):
        function = function.func
    if (code := getattr(inspect.unwrap(function), "__code__", None)) is None:
        return f"a {type(function).__name__}"
    return f"{code.co_name} at {code.co_filename}:{code.co_firstlineno}"


def _is_users(frame: traceback.FrameSummary) -> bool:
    path = Path(frame.filename)
    is_standard = path.parent == _STANDARD_LIBRARY
    is_library = any(library in path.parents for library in _LIBRARIES) or "sympy" in path.parts
    return not (is_standard or is_library or frame.filename.startswith(_GENERATED))
