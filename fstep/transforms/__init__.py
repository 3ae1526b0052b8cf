"""Optimizers, clips, guards, averages, schedules, and the ways to combine them."""
