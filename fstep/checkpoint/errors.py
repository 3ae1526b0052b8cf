"""What can go wrong between a state and the disk."""

import re
from pathlib import Path

_TENSORSTORE_DETAILS = re.compile(r" \[[a-z_ ]+='.*", re.DOTALL)


class CheckpointError(RuntimeError):
    """A checkpoint could not be written, is damaged, or is in a format that is too new."""


class DamagedError(CheckpointError):
    """A checkpoint is not as it was written. An older one may take its place."""


class WrongLeafError(DamagedError):
    """A leaf is not what was saved, which the checksums of the files need not show."""


def damaged(folder: Path, reason: str) -> DamagedError:
    return DamagedError(f"The checkpoint {folder} is damaged: {reason}.")


def unshared(directory: Path) -> CheckpointError:
    return CheckpointError(
        f"The ranks do not see the same files in {directory}. Give all one directory, on a file "
        "system that they share. Ranks that each train their own model make their checkpointers "
        "within fstep.alone()."
    )


def reason_of(error: Exception) -> str:
    return _TENSORSTORE_DETAILS.sub("", str(error)) or type(error).__name__
