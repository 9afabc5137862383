"""Refusing a misspelt path before torch is loaded, which takes seconds."""

from collections.abc import Iterable


def check_corpus(locations: Iterable[str | None], whole_files: bool = False, or_cache: bool = False) -> None:
    from teachercache.text.readers.tables import find_sources

    for location in filter(None, locations):
        if not (or_cache and _is_cache(location)):
            find_sources(location, whole_files=whole_files)


def check_caches(locations: str | list[str] | None) -> None:
    from teachercache.cache.stored import StoredCache

    for location in [locations] if isinstance(locations, str) else locations or []:
        if "://" not in location:
            StoredCache.open(location, allow_incomplete=True)


def _is_cache(location: str) -> bool:
    from teachercache.cache.stored import is_cache

    return "://" in location or is_cache(location)
