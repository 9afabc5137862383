"""Telling what teachercache wrote from other people's files. Ours are never read as input, nor theirs written over."""

import re
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

LOCKS = ".locks"  # the Hub's client and others have a folder of this name too
CACHE_MARK = "teachercache"  # in it, before anything else is written
HEAD_BYTES = 512
_RESULTS = re.compile(r"runs|caches|demo|format-\d+")


def holds_cache(entries: Callable[[str], Collection[str]], head: Callable[[str], bytes]) -> bool:
    """Whether a folder is a cache: whole, begun or damaged. It is seen through a listing and a file's first bytes."""
    with suppress(OSError):
        if re.search(rb'"format":\s*"teachercache"', head("manifest.json")):
            return True
    if {CACHE_MARK, "manifest"} & set(entries(LOCKS)):
        return True
    for part in list(filter(str.isdecimal, entries("parts")))[:2]:  # a copy may have left the hidden locks out
        with suppress(OSError):
            if re.search(rb'(?s)"top_mass":.+"group_hash"', head(f"parts/{part}/manifest.json")):
                return True
    return False


def what_we_wrote(path: Path) -> str | None:
    """What a path is, as in "a cache", if it is the output of a command. None for anything else."""
    if _RESULTS.fullmatch(path.name) and _holds_results(path.parent):
        return "part of a results folder"  # not all of it, since `--results .` shares the user's folder
    with suppress(OSError):  # what may not be read is reported by whoever reads it
        if not path.is_dir():
            return None
        if _holds_results(path) and all(_RESULTS.fullmatch(entry.name) for entry in path.iterdir()):
            return "a results folder"
        if path.name == "teachercache-copy":
            return "the local copy of a cache"
        if (path / "config.json").is_file() and any((path / x).is_file() for x in ("distil.json", "shrink.json")):
            return "a student"
        if holds_cache(lambda folder: [x.name for x in (path / folder).glob("*")], lambda file: _head(path / file)):
            return "a cache"
    return None


def _holds_results(folder: Path) -> bool:
    """Results are marked by an empty file that names their format's version."""
    return any(_RESULTS.fullmatch(x.name) and x.is_file() and not x.stat().st_size for x in folder.glob("format-*"))


def _head(file: Path) -> bytes:
    if not file.is_file():  # opening a pipe would wait
        return b""
    with file.open("rb") as handle:
        return handle.read(HEAD_BYTES)
