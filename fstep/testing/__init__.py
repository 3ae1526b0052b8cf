"""Checks for your own transforms. They need no test framework."""

from fstep.testing.contract import CLAUSES, check_transform

__all__ = ["CLAUSES", "check_transform"]
