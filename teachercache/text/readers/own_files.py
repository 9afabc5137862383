"""Telling what teachercache wrote from other people's files. Ours are never read as input, nor theirs written over."""

import re
from collections.abc import Callable, Collection
from contextlib import suppress
from itertools import islice
from pathlib import Path

LOCKS = ".locks"  # the Hub's client and others have a folder of this name too
CACHE_MARK = "teachercache"  # in it, before anything else is written
HEAD_BYTES = 512
_RESULTS = re.compile(r"runs|caches|demo|format-\d+")


def holds_cache(entries: Callable[[str], Collection[str]], head: Callable[[str], bytes]) -> bool:
    """Whether a folder is a cache: whole, begun or damaged. It is seen through a listing and a file's first bytes."""

    def says(file: str, pattern: bytes) -> bool:
        with suppress(OSError):
            return bool(re.search(pattern, head(file)))
        return False

    return (
        says("manifest.json", rb'"format":\s*"teachercache"')
        or any(name in (CACHE_MARK, "manifest") for name in entries(LOCKS))  # the first release has only its lock
        or any(
            says(f"parts/{part}/manifest.json", rb'"top_mass":[^"]+"group_hash"')
            for part in islice(filter(str.isdecimal, entries("parts")), 2)
        )
    )


def what_we_wrote(path: Path) -> str | None:
    """What a path is, as in "a cache", if it is the output of a command. None for anything else."""
    if _RESULTS.fullmatch(path.name) and any(map(_marks_results, path.parent.glob("format-*"))):
        return "part of a results folder"  # not all of it, since `--results .` shares the user's folder
    with suppress(OSError):  # what may not be read is reported by whoever reads it
        if not path.is_dir():
            return None
        if any(map(_marks_results, path.glob("format-*"))) and all(_RESULTS.fullmatch(x.name) for x in path.iterdir()):
            return "a results folder"
        if path.name == "teachercache-copy":
            return "the local copy of a cache"
        if (path / "config.json").is_file() and any((path / x).is_file() for x in ("distil.json", "shrink.json")):
            return "a student"
        if holds_cache(lambda folder: [x.name for x in (path / folder).glob("*")], lambda file: _head(path / file)):
            return "a cache"
    return None


def _marks_results(file: Path) -> bool:
    return bool(_RESULTS.fullmatch(file.name)) and file.is_file() and not file.stat().st_size


def _head(file: Path) -> bytes:
    if not file.is_file():  # opening a pipe would wait
        return b""
    with file.open("rb") as handle:
        return handle.read(HEAD_BYTES)
