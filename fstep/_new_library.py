"""Names waiting to move into `fstep/__init__.py`."""

from fstep import testing

__all__ = ["testing"]
