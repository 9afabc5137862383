"""Refusing a misspelt path before torch is loaded, which takes seconds. All other faults are found later."""

import os
from collections.abc import Iterable


def is_missing(location: str | None) -> bool:
    """Whether this is neither a path that exists, a URL nor a pattern. It may still be a Hub id."""
    if location is None or "://" in location or set(location) & set("*?"):
        return False
    return not os.path.lexists(os.path.expanduser(location))  # noqa: PTH111 (pathlib raises for an unknown ~user)


def check_corpus(locations: Iterable[str | None]) -> None:
    from teachercache.text.readers.tables import find_sources

    for location in locations:
        if location and is_missing(location):
            find_sources(location)


def check_caches(locations: str | list[str] | None) -> None:
    from teachercache.cache.stored import StoredCache

    for location in filter(is_missing, [locations] if isinstance(locations, str) else locations or []):
        StoredCache.open(location)
