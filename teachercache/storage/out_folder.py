"""The --out of a command that makes a model: stored work in a folder that is the user's to choose and to edit."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from teachercache.errors import TeacherCacheError
from teachercache.storage.seals import is_sealed
from teachercache.storage.work import DamagedWorkError, file_hashes, locked, publishing, read_record

NEW_FOLDER = "Give --out a new folder."
_WEIGHTS = "*.safetensors"


class OutFolder:
    def __init__(self, path: str | Path, command: str) -> None:
        self.path = Path(path).expanduser()
        self._command = command
        self._record = f"{command}.json"

    def record(self) -> dict[str, Any] | None:
        """What was recorded with the model, or None if the folder is free. Refuses any other folder.

        People edit a model's settings, so only the weights have to stay the same.
        """
        if not self.path.exists() or (self.path.is_dir() and not any(self.path.iterdir())):
            return None
        file = self.path / self._record
        if not (file.is_file() and is_sealed(file.read_bytes())):
            raise TeacherCacheError(
                f"{self.path} holds something that `tc {self._command}` did not write. {NEW_FOLDER}"
            )
        try:
            return read_record(file, self.path, hashed=_WEIGHTS)
        except DamagedWorkError as error:
            raise TeacherCacheError(f"{error}. Restore it, or move {self.path} away to have it made again.") from None

    def has_weights_of(self, model: Path) -> bool:
        return file_hashes(self.path, _WEIGHTS) == file_hashes(model, _WEIGHTS)

    def check_usable(self, results: str | Path) -> None:
        """Refuse, before any work, a folder that the finished model could not be renamed to."""
        path = self.path.resolve()
        inside = f"Give --out a new folder inside it, such as {self.path / 'student'}."
        if Path(results).expanduser().resolve().is_relative_to(path):
            raise TeacherCacheError(f"--results {results} lies in --out {self.path}, which is written whole. {inside}")
        if Path.cwd().is_relative_to(path) or os.path.ismount(path):
            kind = "a mount point" if os.path.ismount(path) else "the current folder"
            raise TeacherCacheError(f"--out {self.path} is {kind}, which cannot be replaced. {inside}")
        self.record()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The lock lies beside the folder, which is replaced whole."""
        path = self.path.resolve()
        file = path.with_name(f".{path.name}.teachercache-lock")
        with ExitStack() as stack:
            try:
                stack.enter_context(
                    locked(file, f"Another process is writing {self.path}. Wait for it, or choose another --out.")
                )
            except OSError as error:
                raise TeacherCacheError(f"Cannot write in {path.parent}: {error.strerror}. {NEW_FOLDER}") from None
            try:
                yield
            finally:
                with suppress(OSError):  # Windows removes it as it is released
                    file.unlink()

    @contextmanager
    def publishing(self, record: dict[str, Any]) -> Iterator[Path]:
        """Yield where to write the model. `record` is stored with it, as it then is. The caller holds the lock."""
        with publishing(self.path.resolve(), self._record, record) as draft:
            yield draft
            if self.record():  # looked at again, since minutes have passed
                raise TeacherCacheError(f"{self.path} has been given another model meanwhile. {NEW_FOLDER}")
