"""Stored work: a cut, a student, a checkpoint or a run's model.

It is a folder and a record. The record is sealed JSON that holds what the work was made from and a hash of each of its
files. The folder is written under a hidden name by the holder of a lock, and renamed when it is whole.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from teachercache.errors import TeacherCacheError, gist
from teachercache.options import Options, flag
from teachercache.runtime.files import staged
from teachercache.runtime.hashes import file_digest
from teachercache.storage.seals import read_sealed_json, sealed_json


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


@contextmanager
def locked(file: Path, busy: str, wait: bool = False) -> Iterator[None]:
    """Hold a lock, or raise `busy`. A holder that dies lets go."""
    try:
        lock = FileLock(file, timeout=-1 if wait else 0).acquire()
    except Timeout:
        raise BusyError(busy) from None
    with lock:
        yield


@contextmanager
def publishing(folder: Path, record: str, values: dict[str, Any]) -> Iterator[Path]:
    """Yield an empty folder that then replaces `folder`, with `values`, as they are by then, in its `record`."""
    with staged(folder) as draft:
        draft.mkdir()
        yield draft
        write_record(draft / record, values, draft)


def write_record(file: Path, values: Mapping[str, Any], folder: Path) -> None:
    """Store the values with a hash of each file in `folder`."""
    with staged(file) as draft:
        draft.write_bytes(sealed_json({**values, "files": file_hashes(folder)}, file.name))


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
