"""Where a cache is written, by any number of processes at once. A reader sees each piece whole or not at all."""

import re
import shutil
from contextlib import AbstractContextManager
from pathlib import Path

from teachercache.cache.store.folder import DamagedError, Disk, Folder
from teachercache.cache.store.manifest import MANIFEST, Manifest, read_manifest
from teachercache.errors import TeacherCacheError
from teachercache.text.readers.own_files import CACHE_MARK, LOCKS

MAX_SHARDS = 10**6


class Destination:
    def __init__(self, location: str | Path) -> None:
        self.folder = Folder(location)
        self._store = self.folder.store

    def manifest(self) -> Manifest | None:
        """The manifest of the cache that is here, or None if one has to be written. Refuses any other folder."""
        store = self._store
        is_file = isinstance(store, Disk) and store.root.is_file()
        # A build that is stopped as it begins may leave an empty folder of locks.
        if (set(store.list("")) - {LOCKS} or store.list(LOCKS) or is_file) and not self.folder.is_ours():
            raise TeacherCacheError(
                f"{self.folder.location} exists and is not a cache. Choose a new or empty folder for --out."
            )
        try:
            return read_manifest(self.folder, MANIFEST, Manifest)
        except DamagedError:
            return None

    def mark(self) -> None:
        """Mark the folder as a cache's, so that it is known as one before it has a manifest."""
        self._store.touch(f"{LOCKS}/{CACHE_MARK}")

    def free_bytes(self) -> int | None:
        if not isinstance(self._store, Disk):
            return None  # an object store does not say
        root = self._store.root
        return shutil.disk_usage(next(folder for folder in (root, *root.parents) if folder.exists())).free

    def locked(self, name: str) -> AbstractContextManager[object]:
        """Take a lock, waiting for any other holder. A holder that dies lets go."""
        return self._store.locked(f"{LOCKS}/{name}")

    def draft(self, name: str) -> AbstractContextManager[Path]:
        """A local path for a file or a folder, which replaces `name` when the block ends. The caller holds a lock."""
        return self._store.draft(name, MANIFEST)

    def note_shards(self, shards: int) -> None:
        self._store.touch(f"{LOCKS}/shards-{shards}")


def missing_shards(folder: Folder, parts: list[int]) -> list[str]:
    """The I/N that would write these parts, for the largest N that was used. Empty for a build that had no shards."""
    notes = (re.fullmatch(r"shards-([1-9]\d{0,6})", name) for name in folder.store.list(LOCKS)) if parts else ()
    shards = max((int(note[1]) for note in notes if note), default=0)
    return [f"{index}/{shards}" for index in sorted({number % shards for number in parts})] if shards else []
