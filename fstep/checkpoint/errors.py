"""What can go wrong between a state and the disk."""

from pathlib import Path


class CheckpointError(RuntimeError):
    """A checkpoint could not be written, is damaged, or is in a format that is too new."""


class DamagedError(CheckpointError):
    """A checkpoint is not as it was written. An older one may take its place."""


def damaged(folder: Path, reason: str) -> DamagedError:
    return DamagedError(f"The checkpoint {folder} is damaged: {reason}.")
