"""Reading a cache's files, so that every fault names its file and no name leads out of the folder."""

import shlex
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from teachercache.cache.store.disk import Disk
from teachercache.cache.store.local_copy import LocalCopy
from teachercache.cache.store.remote import Remote
from teachercache.errors import TeacherCacheError
from teachercache.runtime.hashes import digest
from teachercache.text.readers.own_files import HEAD_BYTES, holds_cache

T = TypeVar("T")


class DamagedError(TeacherCacheError):
    def __init__(self, file: str, fault: str, fix: str) -> None:
        super().__init__(f"{file} {fault}. {fix}, or restore it from a copy.")
        self.file, self.fault, self._fix = file, fault, fix

    def __reduce__(self) -> tuple[type, tuple[str, str, str]]:
        return DamagedError, (self.file, self.fault, self._fix)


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
        if self.copy and hashes and (data := self.copy.get(hashes)) is not None:
            try:
                return decode(data)
            except DamagedError:
                pass  # the copy's fault, and the original replaces it
        reads = self.store.reads
        while True:
            data = self.read(file, start, stop)
            try:
                value = decode(data)
            except DamagedError:
                if not (reads := reads - 1):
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
            raise self.damaged(file, "is damaged: it does not match its hash")
