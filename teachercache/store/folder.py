"""Reading a cache's files, from a disk or through fsspec, so that every fault names its file."""

from pathlib import Path

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from teachercache.errors import TeacherCacheError, gist
from teachercache.files import digest


class DamagedError(TeacherCacheError):
    def __init__(self, file: str, fault: str) -> None:
        super().__init__(f"{file} {fault}. Copy it again from a good copy of the cache, or build the cache anew.")
        self.file, self.fault = file, fault

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        return DamagedError, (self.file, self.fault)


class Folder:
    def __init__(self, location: str | Path) -> None:
        self.location = str(location).rstrip("/")
        self._root = self.location if "://" in self.location else str(Path(location).expanduser().absolute())

    def name(self, file: str) -> str:
        return f"{self.location}/{file}"

    def exists(self, file: str) -> bool:
        filesystem, path = self._find(file)
        return filesystem.exists(path)

    def list(self, folder: str) -> list[str]:
        filesystem, path = self._find(folder)
        entries = filesystem.ls(path, detail=False, refresh=True) if filesystem.exists(path) else []
        return [entry.rstrip("/").rpartition("/")[2] for entry in entries]

    def size(self, file: str) -> int:
        filesystem, path = self._find(file)
        return filesystem.size(path)

    def read(self, file: str, start: int | None = None, stop: int | None = None) -> bytes:
        filesystem, path = self._find(file)
        try:
            return filesystem.cat_file(path, start, stop)
        except FileNotFoundError:
            raise DamagedError(self.name(file), "is missing") from None

    def checked(self, file: str, expected: str) -> bytes:
        data = self.read(file)
        self.check(file, data, expected)
        return data

    def check(self, file: str, data: bytes | memoryview, expected: str) -> None:
        if digest(data) != expected:
            raise DamagedError(self.name(file), "is damaged: it does not match its hash")

    def _find(self, file: str) -> tuple[LocalFileSystem, str]:
        """Looked up on each use, because fsspec then gives a forked process a connection of its own."""
        if "://" not in self._root:
            return LocalFileSystem(), f"{self._root}/{file}"
        try:
            filesystem, root = url_to_fs(self._root)
        except (ImportError, ValueError) as error:
            raise TeacherCacheError(f"Cannot open {self.location}: {gist(error)}.") from None
        return filesystem, f"{root}/{file}"
