"""Names waiting to move into `fstep/__init__.py`."""

from fstep.inspection.explaining import Explanation, explain, rewind
from fstep.inspection.profiling import Profile, profile
from fstep.loop.bad_steps import BadSteps

__all__ = ["BadSteps", "Explanation", "Profile", "explain", "profile", "rewind"]
