"""Branches on a tensor whose other side raises, such as `if x.isnan().any(): raise ...`.

Every call that succeeds takes the same side of one. So a trace follows that side, and the graph
checks the condition before it writes anything. If the check fails, eager code raises the error.
"""

import dis
import functools
from types import FrameType

_ENDS = ("RETURN", "YIELD")
_RAISES = ("RAISE_VARARGS", "RERAISE")


def validates(frame: FrameType) -> bool:
    """Whether `frame` is at a test by which a distribution validates an argument or a sample.

    Those that pass are true. Some of the constraints return early where the others raise.
    """
    package, _, module = frame.f_globals.get("__name__", "").rpartition(".")
    return package == "torch.distributions" and (
        module == "constraints" or asserted_value(frame) is True
    )


def asserted_value(frame: FrameType) -> bool | None:
    """The truth value with which `frame` gets past its present branch without raising.

    `None` if the frame is not at a branch, or if neither or both of its sides raise.
    """
    code = list(dis.get_instructions(frame.f_code))
    positions = {instruction.offset: position for position, instruction in enumerate(code)}
    position = max(p for offset, p in positions.items() if offset <= frame.f_lasti)
    if "POP_JUMP" not in code[position].opname:  # A call, such as `.item()`, gives the condition.
        position += 1
        while code[position].opname in ("CALL", "TO_BOOL", "EXTENDED_ARG"):
            position += 1
    branch = code[position]
    if "POP_JUMP" not in branch.opname or not branch.opname.endswith(("TRUE", "FALSE")):
        return None

    @functools.cache
    def always_raises(start: int) -> bool:
        for at, instruction in enumerate(code[start:], start):
            if instruction.opname.startswith(_ENDS + _RAISES):
                return instruction.opname in _RAISES
            if instruction.opcode in dis.hasjrel:
                target = positions[instruction.argval]
                if target <= at or not always_raises(target):
                    return False
                if instruction.opname == "JUMP_FORWARD":
                    return True
        return False

    jump_raises = always_raises(positions[branch.argval])
    if jump_raises == always_raises(position + 1):
        return None
    return branch.opname.endswith("TRUE") != jump_raises
