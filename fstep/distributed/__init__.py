"""Ranks, collectives, and tensors that are split among ranks. Nothing here knows of a step."""
