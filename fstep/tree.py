"""Pytree functions that see inside a `TrainState` and the metrics."""

from fstep.core.tree import flatten, leaves, map, paths, unflatten

__all__ = ["flatten", "leaves", "map", "paths", "unflatten"]
