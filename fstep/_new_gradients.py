"""Names waiting to move into `fstep/__init__.py`."""

from fstep.step.per_example import clip_per_example
from fstep.step.sam import sam
from fstep.step.sweeps import member, stack, sweep
from fstep.step.taps import tap

__all__ = ["clip_per_example", "member", "sam", "stack", "sweep", "tap"]
