"""A hash that a file carries in its metadata, so that the two are replaced together and any reader still opens it.

Parquet's own checksums would not do: they leave out the footer, and DuckDB does not verify them.
"""

import json
from typing import Any

import xxhash

_MARK = b"teachercache-xxh3:"
_DIGITS = 16
BLANK = _MARK.decode() + "0" * _DIGITS  # a writer puts this in the file's metadata, for `seal` to fill in


def seal(data: bytes, name: str) -> bytes:
    """Fill in the hash. It covers the file's `name` too, so that a copy under another name is not read as more rows."""
    start = data.rindex(_MARK) + len(_MARK)
    return data[:start] + _hash(data, start, name) + data[start + _DIGITS :]


def sealed_json(values: dict[str, Any], name: str) -> bytes:
    return seal(json.dumps(values | {"seal": BLANK}, indent=2).encode() + b"\n", name)


def read_sealed_json(data: bytes, name: str) -> dict[str, Any]:
    """The inverse of `sealed_json`. Raises a ValueError if the file is damaged."""
    check_seal(data, name)
    values = json.loads(data)
    if not isinstance(values, dict) or not str(values.pop("seal", "")).startswith(_MARK.decode()):
        raise ValueError("it has lost its hash")
    return values


def is_sealed(data: bytes) -> bool:
    """Whether the file has a hash. One whose end was cut off has none."""
    return data.rfind(_MARK) >= 0


def is_intact(data: bytes, name: str) -> bool:
    """Whether the file has a hash and matches it."""
    start = data.rfind(_MARK) + len(_MARK)
    return is_sealed(data) and data[start : start + _DIGITS] == _hash(data, start, name)


def check_seal(data: bytes, name: str) -> None:
    """Raise a ValueError if the file has a hash and does not match it."""
    if is_sealed(data) and not is_intact(data, name):
        raise ValueError("its bytes or its name are not those that were written")


def _hash(data: bytes, start: int, name: str) -> bytes:
    content = xxhash.xxh3_64(name.encode(errors="replace"))
    view = memoryview(data)
    content.update(view[:start])
    content.update(view[start + _DIGITS :])
    return content.hexdigest().encode()
