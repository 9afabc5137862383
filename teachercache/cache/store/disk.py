"""A cache's folder on a local disk. `remote.Remote` has the same methods."""

import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from filelock import FileLock

from teachercache.errors import TeacherCacheError
from teachercache.runtime.files import staged


class Disk:
    """Opens only what really lies inside the folder, because an archive can hold links and devices."""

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

    def is_file(self) -> bool:
        return self.root.is_file()

    def free_bytes(self) -> int | None:
        return shutil.disk_usage(next(folder for folder in (self.root, *self.root.parents) if folder.exists())).free

    def whole_folders(self, parent: str, marker: str) -> set[str]:
        """The folders below `parent` that were fully written: all of them, as each is renamed into place."""
        return set(self.list(parent))

    def is_whole(self, folder: str, marker: str) -> bool:
        return self.exists(folder)

    def touch(self, file: str) -> None:
        self._creatable(file).touch()

    @contextmanager
    def locked(self, file: str) -> Iterator[None]:
        with FileLock(self._creatable(file)):
            yield

    def draft(self, name: str, marker: str) -> AbstractContextManager[Path]:
        return staged(self.inside(str(Path(name).parent)) / Path(name).name)

    def _creatable(self, file: str) -> Path:
        self.inside(str(Path(file).parent)).mkdir(parents=True, exist_ok=True)
        return self.inside(file)

    def _regular(self, file: str) -> Path:
        if file not in self._files:
            if not (path := self.inside(file)).is_file():
                raise FileNotFoundError(file)
            self._files[file] = path
        return self._files[file]
