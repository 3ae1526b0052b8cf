"""The checkpoints of a run, as folders that appear and disappear in one rename each."""

import re
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from fstep.checkpoint import disk
from fstep.checkpoint.errors import CheckpointError, damaged
from fstep.checkpoint.manifest import FILE_NAME, Manifest
from fstep.checkpoint.pieces import writer_of
from fstep.distributed.world import World

_CHECKPOINT = re.compile(r"step_([0-9]+)(?:\.([0-9]+))?")
_TEMPORARY = re.compile(r"\.(writing|deleting)_([0-9]+)_[0-9a-f]{32}")

# For each directory, the step that this process last saved there or restored from there.
_positions: dict[Path, int] = {}


class Entry(NamedTuple):
    """A folder with a checkpoint's name. A step that is saved again gets a higher `revision`."""

    step: int
    revision: int
    path: Path


class Directory:
    """The folder that holds a run's checkpoints.

    Whatever has neither a checkpoint's name nor a temporary one is the user's, and ignored.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.digests = disk.Digests()
        self.strangers: set[Entry] = set()  # Another run's checkpoints, which are never deleted.
        self.shelter = self._folder_aside()  # Where they go instead.
        self._condemned: dict[Path, Mapping[str, disk.Digest]] = {}

    def note_position(self, step: int) -> None:
        _positions[self.path] = step

    def goes_on_to(self, step: int) -> bool:
        """Whether a state at `step` may descend from a checkpoint that is here."""
        return self.path in _positions and _positions[self.path] <= step

    def entries(self, step: int | None = None) -> list[Entry]:
        """All, or those of one step. The newest comes first."""
        found = [Entry(int(m[1]), int(m[2] or 0), path) for m, path in self._named(_CHECKPOINT)]
        return sorted((entry for entry in found if step in (None, entry.step)), reverse=True)

    def half_written(self) -> list[Entry]:
        found = self._named(_TEMPORARY)
        return [Entry(int(m[2]), 0, path) for m, path in found if m[1] == "writing"]

    def manifest(self, entry: Entry) -> Manifest:
        manifest = Manifest.read(entry.path)
        if manifest.step != entry.step:
            raise damaged(entry.path, f"it holds step {manifest.step}, and so has the wrong name")
        return manifest

    def verify(self, entry: Entry, *, afresh: bool = False, among: World | None = None) -> Manifest:
        """The manifest of a checkpoint in which every file is as it was written.

        With `among`, this rank checks only its share of the shards: its own, if it wrote one.
        """
        manifest = self.manifest(entry)
        if self._condemned.get(entry.path) == manifest.files:
            raise damaged(entry.path, "a leaf does not match its checksum")
        for name, digest in manifest.files.items():
            if among is not None and writer_of(name) % among.size != among.rank:
                continue
            with disk.reading(entry.path, name):
                found = self.digests.of(entry.path / name, afresh=afresh)
            if found.size != digest.size:
                raise damaged(entry.path, f"{name} has {found.size} bytes, not {digest.size}")
            if found != digest:
                raise damaged(entry.path, f"{name} does not match its checksum")
        return manifest

    def sound(self, entry: Entry) -> Manifest | None:
        try:
            return self.verify(entry)
        except (CheckpointError, OSError):
            return None

    def condemn(self, entry: Entry, manifest: Manifest) -> None:
        """Note damage that the files' checksums do not show, since it came before them."""
        self._condemned[entry.path] = manifest.files

    @contextmanager
    def draft(self, step: int) -> Iterator[Path]:
        """An empty folder for `publish`. What killed writers left makes room for it."""
        for _, leftover in self._named(_TEMPORARY):
            shutil.rmtree(leftover, ignore_errors=True)
        folder = self._temporary("writing", step)
        folder.mkdir()
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def publish(self, draft: Path, step: int) -> Entry:
        """Make a draft the newest checkpoint of its step, beside any that are there.

        Its shards must be on the disk already.
        """
        for path in (draft / FILE_NAME, draft):
            disk.sync(path)
        revision = max((entry.revision + 1 for entry in self.entries(step)), default=0)
        entry = self._entry(step, revision)
        disk.rename(draft, entry.path)
        return entry

    def simplify_name(self, entry: Entry) -> None:
        """Drop the revision from the name of a step's only checkpoint."""
        if entry.revision and self.entries(entry.step) == [entry]:
            disk.rename(entry.path, self._entry(entry.step, 0).path)

    def set_aside(self, entry: Entry) -> Path:
        """Move a checkpoint into another directory, where nothing will delete it."""
        is_sheltered = entry in self.strangers and not (self.shelter / entry.path.name).exists()
        aside = self.shelter if is_sheltered else self._folder_aside()
        disk.make_folder(aside)
        disk.rename(entry.path, aside / entry.path.name)
        self.strangers.discard(entry)
        return aside

    def delete(self, entry: Entry) -> None:
        """Delete a checkpoint, unless it is damaged, is a link, or holds files of the user's."""
        manifest = self.sound(entry)
        if manifest is None or entry.path.is_symlink():
            return
        if entry in self.strangers:
            self.set_aside(entry)
        elif set(disk.files_in(entry.path)) == {FILE_NAME, *manifest.files}:
            doomed = self._temporary("deleting", entry.step)
            disk.rename(entry.path, doomed)
            shutil.rmtree(doomed, ignore_errors=True)

    def _entry(self, step: int, revision: int) -> Entry:
        name = f"step_{step:08}" + (f".{revision}" if revision else "")
        return Entry(step, revision, self.path / name)

    def _folder_aside(self) -> Path:
        return self.path / f"replaced_{uuid.uuid4().hex[:8]}"

    def _temporary(self, purpose: str, step: int) -> Path:
        return self.path / f".{purpose}_{step}_{uuid.uuid4().hex}"

    def _named(self, pattern: re.Pattern[str]) -> list[tuple[re.Match[str], Path]]:
        try:
            paths = list(self.path.iterdir())
        except FileNotFoundError:
            return []
        return [(match, path) for path in paths if (match := pattern.fullmatch(path.name))]
