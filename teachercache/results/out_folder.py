"""The --out of a command that makes a model. It has one writer, and a record there says that it is ours and whole."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from teachercache.errors import TeacherCacheError
from teachercache.results.model_hashes import file_hashes, first_change
from teachercache.results.run_folder import BusyError
from teachercache.results.seals import check_seal, is_sealed, sealed_json
from teachercache.runtime.files import staged

NEW_FOLDER = "Give --out a new folder."
_WEIGHTS = "*.safetensors"


class OutFolder:
    def __init__(self, path: str | Path, command: str) -> None:
        self.path, self._command, self._file = Path(path).expanduser(), command, f"{command}.json"

    def record(self, unedited: bool = False) -> dict[str, Any] | None:
        """What was recorded with the model, or None if the folder is free. Refuses any other folder.

        People edit a model's settings, so only the weights have to stay the same, unless the folder is one that only we
        write to, and so is `unedited`.
        """
        path, file = self.path, self.path / self._file
        if not path.exists() or (path.is_dir() and not any(path.iterdir())):
            return None
        data = file.read_bytes() if file.is_file() else b""
        if not (is_sealed(data) or unedited):
            raise TeacherCacheError(f"{path} holds something that `tc {self._command}` did not write. {NEW_FOLDER}")
        try:
            check_seal(data, self._file)
            files = json.loads(data)["files"].items()
            hashes = {name: hashed if unedited or Path(name).match(_WEIGHTS) else None for name, hashed in files}
            change = first_change(path, hashes)
        except ValueError:
            change = f"{file} is damaged or was edited"
        if change:
            raise TeacherCacheError(f"{change}. Restore it, or move {path} away to have it made again.")
        return json.loads(data)

    def has_weights_of(self, model: Path) -> bool:
        return file_hashes(self.path, _WEIGHTS) == file_hashes(model, _WEIGHTS)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The lock lies beside the folder, which is replaced whole."""
        path = self.path.resolve()
        file = path.with_name(f".{path.name}.teachercache-lock")
        try:
            lock = FileLock(file, timeout=0).acquire()
        except Timeout:
            raise BusyError(f"Another process is writing {self.path}. Wait for it, or choose another --out.") from None
        with lock:
            try:
                yield
            finally:
                with suppress(OSError):  # Windows removes it as it is released
                    file.unlink()

    @contextmanager
    def publishing(self, record: dict[str, Any]) -> Iterator[Path]:
        """Yields where to write the model. `record` is stored with it, as it then is. The caller holds the lock."""
        with staged(self.path.resolve()) as draft:
            yield draft
            files = {name: hashed for name, hashed in file_hashes(draft).items() if name != "README.md"}
            (draft / self._file).write_bytes(sealed_json(record | {"files": files}, self._file))
            if self.record():  # looked at again, since minutes have passed
                raise TeacherCacheError(f"{self.path} has been given another model meanwhile. {NEW_FOLDER}")
