"""Where a cache is written, by any number of processes at once. A reader sees each piece whole or not at all."""

import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from teachercache.errors import TeacherCacheError
from teachercache.files import staged
from teachercache.store.folder import Disk, Folder
from teachercache.store.leases import Lease, lease
from teachercache.store.manifest import MANIFEST

LOCKS = ".locks"  # also marks a folder as ours before it has a manifest
MAX_SHARDS = 10**6


class Destination:
    def __init__(self, location: str | Path) -> None:
        self.folder = Folder(location)
        self._store = self.folder.store
        self._lease: Lease | None = None

    def check_ours(self) -> None:
        is_file = isinstance(self._store, Disk) and self._store.root.is_file()
        if is_file or ((entries := self._store.list("")) and not {MANIFEST, LOCKS} & set(entries)):
            raise TeacherCacheError(
                f"{self.folder.location} exists and is not a cache. Choose a new or empty folder for --out."
            )

    def free_bytes(self) -> int | None:
        """None for an object store, which does not say."""
        if not isinstance(self._store, Disk):
            return None
        root = self._store.root
        return shutil.disk_usage(next(folder for folder in (root, *root.parents) if folder.exists())).free

    @contextmanager
    def locked(self, name: str) -> Iterator[None]:
        """Waits for any other holder. A holder that dies lets go."""
        if isinstance(self._store, Disk):
            self._store.inside(LOCKS).mkdir(parents=True, exist_ok=True)
            with FileLock(self._store.inside(f"{LOCKS}/{name}")):
                yield
        else:
            with lease(self._store, f"{LOCKS}/{name}") as self._lease:
                yield

    @contextmanager
    def draft(self, name: str) -> Iterator[Path]:
        """A local path for a file or a folder, which replaces `name` when the block ends. The caller holds a lock."""
        if isinstance(self._store, Disk):
            with staged(self._store.inside(str(Path(name).parent)) / Path(name).name) as draft:
                yield draft
            return
        assert self._lease is not None
        with tempfile.TemporaryDirectory() as scratch:
            yield (draft := Path(scratch, name.replace("/", "-")))
            # A store cannot rename a folder. A part counts once it has its manifest, so that goes first and comes last.
            files = sorted((path for path in (draft, *draft.rglob("*")) if path.is_file()), key=_is_manifest)
            self._lease.renew()
            if (draft / MANIFEST).exists():
                self._store.delete(f"{name}/{MANIFEST}")
            for path in files:
                if _is_manifest(path):
                    self._lease.renew()
                self._store.upload(path, (name / path.relative_to(draft)).as_posix())

    def note_shards(self, shards: int) -> None:
        if isinstance(self._store, Disk):
            self._store.inside(LOCKS).mkdir(exist_ok=True)
            self._store.inside(f"{LOCKS}/shards-{shards}").touch()
        else:
            self._store.write(f"{LOCKS}/shards-{shards}", b"")


def missing_shards(folder: Folder, parts: list[int]) -> list[str]:
    """The I/N that would write these parts, for the largest N that was used. Empty for a build that had no shards."""
    notes = (re.fullmatch(r"shards-([1-9]\d{0,6})", name) for name in folder.store.list(LOCKS)) if parts else ()
    shards = max((int(note[1]) for note in notes if note), default=0)
    return [f"{index}/{shards}" for index in sorted({number % shards for number in parts})] if shards else []


def _is_manifest(path: Path) -> bool:
    return path.name == MANIFEST
