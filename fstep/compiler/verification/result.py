"""What a check of compiled code against eager code has found."""

from collections.abc import Sequence
from dataclasses import dataclass

from fstep.core import listing


@dataclass(frozen=True)
class Difference:
    """A value that is not the same in compiled and in eager code.

    Attributes:
        leaf: Its name, such as "the gradient of head.bias".
        error: The norm of the difference, over that of eager code's value. For a leaf of the
            state, it is over the norm of the step's change.
    """

    leaf: str
    error: float

    def __str__(self) -> str:
        return f"{self.leaf} (by {100 * self.error:.3g}%)" if self.error < 1e6 else self.leaf


@dataclass(frozen=True, repr=False)
class Verification:
    """The result of `fstep.verify`. It is true if compiled code equals eager code.

    Attributes:
        differences: The values that differ by more than rounding can explain.
        cause: The operator and the line that are the likely cause, where they could be found.
        obstacle: Why the two could not be compared, if so. The result is then false.
    """

    differences: Sequence[Difference] = ()
    cause: str | None = None
    obstacle: str | None = None

    def __bool__(self) -> bool:
        return not self.differences and self.obstacle is None

    def __repr__(self) -> str:
        if self.differences:
            cause = f" The likely cause is {self.cause}." if self.cause else ""
            leaves = listing(map(str, self.differences), 4)
            return f"Compiled code differs from eager code in {leaves}.{cause}"
        if self.obstacle is not None:
            return f"Compiled code was not compared with eager code, since {self.obstacle}."
        return "Compiled code equals eager code, to rounding."


NOT_FINITE = Verification(obstacle="the gradients are not finite in either")
# All that the call has computed is equal, but it has left the weights as they were.
NO_UPDATE = Verification()
