"""Whole trainers. Each file runs by itself: see docs/examples.md."""
