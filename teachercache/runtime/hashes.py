"""The hash that every check and fingerprint uses."""

import json
from typing import Any

import xxhash


def digest(data: bytes | memoryview) -> str:
    """The XXH3-64 hash. It detects accidents at memory speed, and is no signature."""
    return xxhash.xxh3_64_hexdigest(data)


def fingerprint(value: Any) -> str:
    return digest(json.dumps(value, sort_keys=True, default=str).encode())
