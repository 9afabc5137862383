"""Reading a cache's files, so that every fault names its file and no name leads out of the folder."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from teachercache.errors import TeacherCacheError
from teachercache.hashes import digest
from teachercache.store.local_copy import LocalCopy
from teachercache.store.remote import Remote

T = TypeVar("T")
TRANSFERS = 3  # of bytes that fail their check, before the stored file is blamed


class DamagedError(TeacherCacheError):
    def __init__(self, file: str, fault: str, fix: str = "Run `tc cache verify CACHE --repair`") -> None:
        super().__init__(f"{file} {fault}. {fix}, or restore it from a copy.")
        self.file, self.fault, self._fix = file, fault, fix

    def __reduce__(self) -> tuple[type, tuple[str, str, str]]:
        return DamagedError, (self.file, self.fault, self._fix)


class Disk:
    """A local folder. An archive can hold links and devices, so only what really lies inside it is opened."""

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

    def _regular(self, file: str) -> Path:
        if file not in self._files:
            if not (path := self.inside(file)).is_file():
                raise FileNotFoundError(file)
            self._files[file] = path
        return self._files[file]


class Folder:
    """On a disk, or at an fsspec URL."""

    def __init__(self, location: str | Path, copy: LocalCopy | None = None) -> None:
        self.location = str(location).rstrip("/")
        remote = "://" in self.location and not self.location.startswith("file://")
        self.store = Remote(self.location) if remote else Disk(str(location).removeprefix("file://"))
        self.copy = copy

    def name(self, file: str) -> str:
        return f"{self.location}/{file}"

    def exists(self, file: str) -> bool:
        return self.store.exists(file)

    def size(self, file: str) -> int:
        try:
            return self.store.size(file)
        except FileNotFoundError:
            raise DamagedError(self.name(file), "is missing") from None

    def read(self, file: str, start: int = 0, stop: int | None = None) -> bytes:
        try:
            return self.store.read(file, start, stop)
        except FileNotFoundError:
            raise DamagedError(self.name(file), "is missing") from None

    def decoded(self, file: str, start: int, stop: int | None, hashes: str | None, decode: Callable[[bytes], T]) -> T:
        """`decode` checks the bytes. Their `hashes`, if they are known beforehand, name them in a local copy."""
        if self.copy and hashes and (data := self.copy.get(hashes)) is not None:
            try:
                return decode(data)
            except DamagedError:
                pass  # the copy's fault, and the original replaces it
        transfers = TRANSFERS if isinstance(self.store, Remote) else 1
        while True:
            data = self.read(file, start, stop)
            try:
                value = decode(data)
            except DamagedError:
                if not (transfers := transfers - 1):
                    raise
            else:
                if self.copy and hashes:
                    self.copy.put(hashes, data)
                return value

    def checked(self, file: str, expected: str, start: int = 0, stop: int | None = None) -> bytes:
        def check(data: bytes) -> bytes:
            self.check(file, data, expected)
            return data

        return self.decoded(file, start, stop, expected, check)

    def check(self, file: str, data: bytes | memoryview, expected: str) -> None:
        if digest(data) != expected:
            raise DamagedError(self.name(file), "is damaged: it does not match its hash")
