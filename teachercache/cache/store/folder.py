"""Reading a cache's files, so that every fault names its file and no name leads out of the folder."""

import os
import shlex
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import TypeVar

from filelock import FileLock

from teachercache.cache.store.remote import Remote
from teachercache.errors import TeacherCacheError, gist
from teachercache.runtime.files import staged
from teachercache.runtime.hashes import digest
from teachercache.runtime.terminal import say
from teachercache.text.readers.own_files import HEAD_BYTES, holds_cache

T = TypeVar("T")


class DamagedError(TeacherCacheError):
    def __init__(self, file: str, fault: str, fix: str) -> None:
        super().__init__(f"{file} {fault}. {fix}, or restore it from a copy.")
        self.file = file
        self.fault = fault
        self._fix = fix

    def __reduce__(self) -> tuple[type, tuple[str, str, str]]:
        return DamagedError, (self.file, self.fault, self._fix)


class Disk:
    """As `Remote`, on a disk. It opens only what really lies inside, since an archive can hold links and devices."""

    reads = 1  # of bytes that fail their check, before the stored file is blamed

    def __init__(self, location: str | Path) -> None:
        self.root = Path(os.path.realpath(Path(location).expanduser()))
        self._files: dict[str, Path] = {}

    def inside(self, file: str) -> Path:
        path = self.root / file
        if not Path(os.path.realpath(path)).is_relative_to(self.root):
            raise TeacherCacheError(
                f"{path} is a link that leads out of the cache. If you trust it, copy the cache with `cp -rL`."
            )
        return path

    def exists(self, file: str) -> bool:
        return os.path.lexists(self.root / file)

    def list(self, folder: str) -> list[str]:
        path = self.inside(folder)
        return [entry.name for entry in path.iterdir()] if path.is_dir() else []

    def size(self, file: str) -> int:
        return self._regular(file).stat().st_size

    def read(self, file: str, start: int, stop: int | None) -> bytes:
        with self._regular(file).open("rb") as handle:
            size = os.fstat(handle.fileno()).st_size
            handle.seek(min(start, size))
            return handle.read(max(min(size if stop is None else stop, size) - start, 0))

    def whole_folders(self, parent: str, marker: str) -> set[str]:
        """The folders below `parent` that were fully written: all of them, as each is renamed into place."""
        return set(self.list(parent))

    def touch(self, file: str) -> None:
        self._creatable(file).touch()

    def locked(self, file: str) -> AbstractContextManager[object]:
        return FileLock(self._creatable(file))

    def draft(self, name: str, marker: str) -> AbstractContextManager[Path]:
        return staged(self.inside(str(Path(name).parent)) / Path(name).name)

    def _creatable(self, file: str) -> Path:
        self.inside(str(Path(file).parent)).mkdir(parents=True, exist_ok=True)
        return self.inside(file)

    def _regular(self, file: str) -> Path:
        if file not in self._files:
            path = self.inside(file)
            if not path.is_file():
                raise FileNotFoundError(file)
            self._files[file] = path
        return self._files[file]


class LocalCopy:
    """Keeps what was read of a remote cache on a local disk, up to a bound.

    It fills and then stays as it is. Every epoch reads each block once, so evicting the oldest would mostly evict what
    is needed next. Entries are named by their hashes and checked on every use, so caches and processes can share it.
    """

    def __init__(self, folder: str | Path, max_bytes: int) -> None:
        self._root = Path(folder).expanduser().absolute() / "teachercache-copy"
        self._max_bytes = max_bytes
        self._root.mkdir(parents=True, exist_ok=True)
        self._filling = True

    def get(self, hashes: str) -> bytes | None:
        try:
            return self._path(hashes).read_bytes()
        except OSError:
            return None

    def put(self, hashes: str, data: bytes) -> None:
        """Written in place: half an entry fails its check like any damage, and is fetched again."""
        path = self._path(hashes)
        try:
            if path.exists() or (self._filling and self._reserve(len(data))):
                path.parent.mkdir(exist_ok=True)
                path.write_bytes(data)
        except OSError as error:
            self._stop(gist(error))

    def _reserve(self, size: int) -> bool:
        """Counted before it is written, so a kill can only leave the copy below its bound."""
        with FileLock(self._root / "lock"), (self._root / "bytes").open("a+b") as ledger:
            ledger.seek(0)
            used = int.from_bytes(ledger.read(8), "little") + size
            if used <= self._max_bytes:
                with (self._root / "bytes").open("r+b") as file:
                    file.write(used.to_bytes(8, "little"))
                return True
        self._stop("it has reached its bound")
        return False

    def _stop(self, reason: str) -> None:
        if self._filling:
            say(f"The local copy in {self._root} takes no more: {reason}. The rest is streamed.")
        self._filling = False

    def _path(self, hashes: str) -> Path:
        name = digest(hashes.encode())
        return self._root / name[:2] / name


class Folder:
    """A cache's files, on a disk or at an fsspec URL."""

    def __init__(self, location: str | Path, copy: LocalCopy | None = None) -> None:
        self.location = str(location).rstrip("/")
        remote = "://" in self.location and not self.location.startswith("file://")
        self.store: Disk | Remote = Remote(self.location) if remote else Disk(str(location).removeprefix("file://"))
        self.copy = copy

    def name(self, file: str) -> str:
        return f"{self.location}/{file}"

    def damaged(self, file: str, fault: str, fix: str | None = None) -> DamagedError:
        repair = f"Run `tc cache verify {shlex.quote(self.location)} --repair`"
        return DamagedError(self.name(file), fault, fix or repair)

    def exists(self, file: str) -> bool:
        return self.store.exists(file)

    def is_ours(self) -> bool:
        """Whether a build wrote here, be the cache whole or not."""
        return holds_cache(self.store.list, lambda file: self.store.read(file, 0, HEAD_BYTES))

    def size(self, file: str) -> int:
        try:
            return self.store.size(file)
        except FileNotFoundError:
            raise self.damaged(file, "is missing") from None

    def read(self, file: str, start: int = 0, stop: int | None = None) -> bytes:
        try:
            return self.store.read(file, start, stop)
        except FileNotFoundError:
            raise self.damaged(file, "is missing") from None

    def decoded(self, file: str, start: int, stop: int | None, hashes: str | None, decode: Callable[[bytes], T]) -> T:
        """Read bytes and `decode` them, which also checks them. Their `hashes`, if known, name them in a local copy."""
        copied = self.copy.get(hashes) if self.copy and hashes else None
        if copied is not None:
            with suppress(DamagedError):  # the copy's fault, and the original replaces it
                return decode(copied)
        for reads_left in reversed(range(self.store.reads)):
            data = self.read(file, start, stop)
            with suppress(DamagedError) if reads_left else nullcontext():
                value = decode(data)
                break
        if self.copy and hashes:
            self.copy.put(hashes, data)
        return value

    def checked(self, file: str, expected: str, start: int = 0, stop: int | None = None) -> bytes:
        def check(data: bytes) -> bytes:
            self.check(file, data, expected)
            return data

        return self.decoded(file, start, stop, expected, check)

    def faults(self, hashes: Mapping[str, str]) -> list[DamagedError]:
        """What is wrong with these files, given the hash that each should have."""
        faults = []
        for file, expected in hashes.items():
            try:
                self.checked(file, expected)
            except DamagedError as error:
                faults.append(error)
        return faults

    def check(self, file: str, data: bytes | memoryview, expected: str) -> None:
        if digest(data) != expected:
            raise self.damaged(file, "is damaged: it does not match its hash")
