"""Writes that a crash cannot leave half done, and the hash that all fingerprints use."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash


def digest(data: bytes | memoryview) -> str:
    """XXH3-64. It detects accidents at memory speed, and is no signature."""
    return xxhash.xxh3_64_hexdigest(data)


def fingerprint(value: Any) -> str:
    return digest(json.dumps(value, sort_keys=True, default=str).encode())


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yields a hidden name for a new file or folder, which takes its real name only once it is whole and on disk.

    The caller holds the lock on `path`, so whatever bears the hidden name was left by a crash.
    """
    draft = path.with_name(f".{path.name}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    remove(draft)
    try:
        yield draft
        for file in [draft, *draft.rglob("*")]:
            if file.is_file():
                with file.open("rb+") as handle:
                    os.fsync(handle.fileno())
        draft.replace(path)
    finally:
        remove(draft)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
