"""Writes that a crash cannot leave half done."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yields a hidden name for a new file or folder, which replaces `path` only once it is whole and on disk.

    The caller holds the lock on `path`, so whatever bears a hidden name was left by a crash.
    """
    draft, old = (path.with_name(f".{path.name}.{state}") for state in ("partial", "old.partial"))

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
        # safetensors and tokenizers report a full disk as an exception of their own, and a failed write names no file.
        if code := re.search(r"\(os error (\d+)\)", str(error)):
            raise OSError(int(code[1]), os.strerror(int(code[1])), str(path)) from None
        if isinstance(error, OSError) and error.errno and not error.filename:
            raise OSError(error.errno, os.strerror(error.errno), str(path)) from None
        raise
    finally:
        tidy()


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
