"""Writes that a crash cannot leave half done, and telling when one failed for a full disk."""

import errno
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from teachercache.errors import TeacherCacheError

_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# shutil, safetensors, tokenizers and DuckDB quote the system's words. tempfile, datasets, SQLite and NumPy have theirs.
_FULL_WORDS = re.compile(
    "|".join(map(os.strerror, _FULL))
    + r"|No usable temporary directory|[Nn]ot enough (disk )?space|disk is full|\d+ requested and \d+ written"
)


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yields a hidden name for a new file or folder, which replaces `path` only once it is whole and on disk.

    The caller holds the lock on `path`, so whatever bears a hidden name was left by a crash.
    """
    draft = path.with_name(f".{path.name}.partial")
    old = path.with_name(f".{path.name}.old.partial")

    def tidy() -> None:
        if os.path.lexists(old) and not os.path.lexists(path):  # stopped between the two renames
            old.replace(path)
        remove(draft)
        remove(old)

    path.parent.mkdir(parents=True, exist_ok=True)
    tidy()
    try:
        yield draft
        for entry in [*draft.rglob("*"), draft]:
            _sync(entry)
        if draft.is_dir() and os.path.lexists(path):  # a rename does not replace a folder
            path.replace(old)
        draft.replace(path)
        _sync(path.parent)
    except Exception as error:
        # A failed write names no file, or the draft. safetensors and tokenizers give only the system's number.
        if is_full_disk(error):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path)) from error
        if code := re.search(r"\(os error (\d+)\)", str(error)):
            raise OSError(int(code[1]), os.strerror(int(code[1])), str(path)) from None
        raise
    finally:
        tidy()


def write_whole(path: Path, data: bytes) -> None:
    with staged(path) as draft:
        draft.write_bytes(data)


def is_full_disk(error: BaseException | None) -> bool:
    """Whether a full disk or quota caused this error, whichever library raised it or wrapped it."""
    if isinstance(error, TeacherCacheError):  # its words may be a row's or a server's
        return isinstance(error.__context__, OSError) and error.__context__.errno in _FULL
    if isinstance(error, OSError) and (error.filename or error.errno in _FULL):  # a name may hold any words
        return error.errno in _FULL
    return error is not None and (bool(_FULL_WORDS.search(str(error))) or is_full_disk(error.__context__))


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    """Flush a file or a folder to disk, as a rename needs to survive a power cut. Some systems cannot sync a folder."""
    with suppress(OSError) if path.is_dir() else nullcontext():
        descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
