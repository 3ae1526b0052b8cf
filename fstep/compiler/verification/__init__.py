"""Checking compiled graphs against eager code."""
