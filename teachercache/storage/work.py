"""Stored work: a cut, a student, a checkpoint or a run's model.

It is a folder and a record. The record is sealed JSON that holds what the work was made from and a hash of each of its
files. The folder is written under a hidden name by the holder of a lock, and renamed when it is whole.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from teachercache.errors import TeacherCacheError, gist
from teachercache.options import Options, flag
from teachercache.runtime.files import staged, write_whole
from teachercache.runtime.hashes import file_digest
from teachercache.storage.seals import is_sealed, read_sealed_json, sealed_json

NEW_FOLDER = "Give --out a new folder."
_WEIGHTS = "*.safetensors"


class BusyError(TeacherCacheError):
    """Another process holds the lock."""


class DamagedWorkError(TeacherCacheError):
    """A file is not as it was written. The message gives only the cause, and the caller adds the fix."""


class Inputs(NamedTuple):
    """What some work is made from. Stored work is fresh if its inputs equal today's, and in no other way."""

    options: Mapping[str, Any]  # an identity
    fingerprints: Mapping[str, Any]  # by what they are of, as in "the corpus"


def changes(kind: type[Options], then: Inputs, now: Inputs) -> list[str]:
    """Each difference, in words. An option that was added since the work was stored counts as its default."""
    stored = {name: field.default for name, field in kind.model_fields.items()} | dict(then.options)
    options = [
        f"{flag(name)} was {stored.get(name)!r:.80} and is now {value!r:.80}"
        for name, value in now.options.items()
        if stored.get(name) != value
    ]
    contents = [f"{what} changed" for what, value in now.fingerprints.items() if then.fingerprints.get(what) != value]
    return options + contents


def check_same_inputs(work: str, kind: type[Options], then: Inputs, now: Inputs, fix: str) -> None:
    """Refuse to go on with stored work under other inputs, and name each difference."""
    if differences := changes(kind, then, now):
        raise TeacherCacheError(f"{work} was made from other inputs: {'; '.join(differences)}. {fix}")


def locked(file: Path, busy: str, wait: bool = False) -> AbstractContextManager[object]:
    """Take a lock for a `with` block, or raise `busy`. A holder that dies lets go."""
    try:
        return FileLock(file, timeout=-1 if wait else 0).acquire()
    except Timeout:
        raise BusyError(busy) from None


@contextmanager
def publishing(folder: Path, record: str, values: dict[str, Any]) -> Iterator[Path]:
    """Yield an empty folder that then replaces `folder`, with `values`, as they are by then, in its `record`."""
    with staged(folder) as draft:
        draft.mkdir()
        yield draft
        write_record(draft / record, values, draft)


def write_record(file: Path, values: Mapping[str, Any], folder: Path) -> None:
    """Store the values with a hash of each file in `folder`."""
    write_whole(file, sealed_json({**values, "files": file_hashes(folder)}, file.name))


def read_record(
    file: Path,
    folder: Path,
    hashed: str = "*",
    parse: Callable[[bytes, str], dict[str, Any]] = read_sealed_json,
) -> dict[str, Any]:
    """The values of a record whose files are all there. Those that match `hashed` must also be unchanged."""
    try:
        values = parse(file.read_bytes(), file.name)
    except (ValueError, FileNotFoundError) as error:
        raise DamagedWorkError(f"{file} is damaged ({gist(error)})") from None
    for name, expected in values.pop("files", {}).items():
        path = folder / name
        if not path.is_file():
            raise DamagedWorkError(f"{path} is gone")
        if path.match(hashed) and file_digest(path) != expected:
            raise DamagedWorkError(f"{path} is damaged or was edited")
    return values


def file_hashes(folder: Path, pattern: str = "*") -> dict[str, str]:
    """The hash of each file below a folder. A model's card is left out, since it is there to be edited."""
    files = (file for file in sorted(folder.rglob(pattern)) if file.is_file() and file.name != "README.md")
    return {file.relative_to(folder).as_posix(): file_digest(file) for file in files}


class OutFolder:
    """The --out of a command that makes a model: stored work in a folder that is the user's to choose and to edit."""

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
        try:
            lock = locked(file, f"Another process is writing {self.path}. Wait for it, or choose another --out.")
        except OSError as error:
            raise TeacherCacheError(f"Cannot write in {path.parent}: {error.strerror}. {NEW_FOLDER}") from None
        with lock:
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
