"""Names waiting to move into `fstep/__init__.py`."""

__all__: list[str] = []
