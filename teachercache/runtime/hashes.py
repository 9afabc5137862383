"""The hash that every check and fingerprint uses."""

import hashlib
import json
from pathlib import Path
from typing import Any

import xxhash


def digest(data: bytes | memoryview) -> str:
    """The XXH3-64 hash. It detects accidents at memory speed, and is no signature."""
    return xxhash.xxh3_64_hexdigest(data)


def file_digest(file: Path) -> str:
    """The `digest` of a file, which is read in pieces."""
    kind: Any = xxhash.xxh3_64
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, kind).hexdigest()


def fingerprint(value: Any) -> str:
    return digest(json.dumps(value, sort_keys=True, default=str).encode())
