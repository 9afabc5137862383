"""Resolve a location to the files or the Hub data set that it stands for, and warn of data that is left out."""

import glob
import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cache
from itertools import filterfalse, takewhile
from pathlib import Path
from typing import Literal

from teachercache.errors import TeacherCacheError
from teachercache.runtime.terminal import announce, count
from teachercache.text.readers.compression import COMPRESSIONS, uncompressed
from teachercache.text.readers.formats import FORMATS, TABLE_FORMATS, format_of
from teachercache.text.readers.hub_sets import HubSet
from teachercache.text.readers.own_files import what_we_wrote
from teachercache.text.readers.saved_sets import is_saved_set, saved_shards

Source = Path | HubSet
Split = Literal["train", "validation", "test"]

_DOCUMENT_FORMATS = (".md", ".rst")
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|copying|notice|citation|authors|changelog|makefile|(md5|sha\d+)sums)([_-]\w+)?(\.(md|rst|cff|bib))?"
    r"|thumbs\.db|.*\.(py|pyc|ipynb|sh|toml|ya?ml|cfg|ini|lock|md5|sha\d+|png|jpe?g|gif|svg)",
    re.IGNORECASE,
)
_NAMES = f"Data files end in {', '.join(FORMATS)}, or in that and one of {', '.join(COMPRESSIONS)}."


def is_lines(source: Source) -> bool:
    """Whether this is plain text, whose rows have the one column `text`."""
    return isinstance(source, Path) and format_of(source) not in TABLE_FORMATS


def find_sources(location: str | Path, *, split: Split = "train", whole_files: bool = False) -> list[Source]:
    """Resolve a location to a file, a folder's data files, the matches of `*`, `**` and `?`, or a Hub data set.

    With `whole_files`, a folder's .md and .rst files count too, and a named file may have any ending.
    Caches, results and students that lie among the data are passed over.
    """
    path = Path(location).expanduser()
    if kind := what_we_wrote(path):
        fix = " To train from it, pass --from-cache in place of --corpus." if kind == "a cache" else ""
        raise TeacherCacheError(f"{path} is {kind}, which teachercache wrote. Name the files of your data.{fix}")
    if path.is_file():
        if not whole_files and format_of(path) not in (*FORMATS, ""):
            raise TeacherCacheError(f"{path}: unknown kind of file. {_advice([path])}")
        return [path]
    matches = [path] if path.is_dir() else _matches(path, recursive=True)
    if not matches:
        return [_hub_set(location)]
    formats = (*FORMATS, *_DOCUMENT_FORMATS) if whole_files else FORMATS
    is_data: dict[Path, bool] = {}
    for match in matches:
        for file, readable in _walk(match, formats) if match.is_dir() else _matched(match, whole_files):
            is_data[file] = readable or is_data.get(file, False)
    found = [file for file, readable in is_data.items() if readable]
    skipped = [file for file, readable in is_data.items() if not readable and not _NOT_DATA.fullmatch(file.name)]
    if not found:
        others = f", only {_some(skipped)}" if skipped else ""
        raise TeacherCacheError(f"{path} holds no data files{others}. {_advice(skipped)}")
    if skipped:
        _warn_once(path.absolute(), f"{count(len(skipped), 'path')} not read: {_some(skipped)}. {_advice(skipped)}")
    copies = Counter(map(uncompressed, found))
    if twice := [file for file in found if copies[uncompressed(file)] > 1]:
        _warn_once(path.absolute(), f"{_some(twice)} are all read. If they hold the same rows, keep one of each.")
    return list(found)


def _walk(folder: Path, formats: Collection[str]) -> Iterator[tuple[Path, bool]]:
    """Yield what is visible below a folder, sorted, each with whether it is read. Links to folders are not followed."""
    if is_saved_set(folder):
        shards = saved_shards(folder)
        yield from ((shard, True) for shard in shards)
        yield from ((file, False) for file in sorted(folder.glob("[!.]*")) if _is_stray(file, shards))
    elif not os.access(folder, os.R_OK | os.X_OK):
        yield folder, False
    else:
        for path in filterfalse(what_we_wrote, sorted(folder.glob("[!.]*"))):
            if path.is_dir() and not path.is_symlink():
                yield from _walk(path, formats)
            else:
                yield path, path.is_file() and format_of(path) in formats


def _is_stray(path: Path, shards: Collection[Path]) -> bool:
    """Whether something in a saved data set's folder was put there by other means than `datasets`."""
    own = re.fullmatch(r"(state|dataset_info|dataset_dict)\.json|cache-.*\.arrow", path.name)
    return not (own or path in shards or any(shard.parent == path for shard in shards))


def _matched(file: Path, whole_files: bool) -> Iterator[tuple[Path, bool]]:
    """Yield a file that a pattern matched, with whether it is read. A saved data set's own files stand for its rows."""
    if file.name in ("state.json", "dataset_info.json", "dataset_dict.json") and is_saved_set(file.parent):
        yield from ((shard, True) for shard in saved_shards(file.parent))
    elif not (file.match("cache-*.arrow") and is_saved_set(file.parent)):
        is_text = format_of(file) == "" and not _NOT_DATA.fullmatch(file.name)
        yield file, file.is_file() and (whole_files or is_text or format_of(file) in FORMATS)


def _matches(path: Path, recursive: bool) -> list[Path]:
    if path.exists():
        raise TeacherCacheError(f"{path} is not a regular file, and input is read twice. Save it to a file first.")
    if not re.search("[*?]", str(path)):
        return []
    pattern = str(path).replace("[", "[[]")  # a bracket is part of a name
    matches = map(Path, sorted(glob.glob(pattern, recursive=recursive)))  # noqa: PTH207 (the pattern may be absolute)
    return _without_ours(matches, Path(*takewhile(lambda step: not re.search("[*?]", step), path.parts)))


def _without_ours(paths: Iterable[Path], root: Path) -> list[Path]:
    """Leave out what is, or lies in, an output of ours below `root`."""
    is_ours, depth = cache(what_we_wrote), len(root.parts)
    return [path for path in paths if not any(is_ours(x) for x in (path, *path.parents) if len(x.parts) > depth)]


def _hub_set(location: str | Path) -> HubSet:
    path = Path(location)
    is_local = format_of(path) in FORMATS or Path(*path.parts[:1]).exists()
    if not is_local and (source := HubSet.parse(str(location))):
        return source
    raise TeacherCacheError(
        f"{location}: no such file or folder. Check the path; a Hub data set is OWNER/NAME[:SPLIT]."
    )


def _advice(skipped: Sequence[Path]) -> str:
    advice = _NAMES
    if any(path.is_dir() for path in skipped):
        advice += " Pass a linked folder by its own name."
    if any(format_of(path) in _DOCUMENT_FORMATS for path in skipped):
        advice += " --whole-files reads each .md or .rst file as one document."
    return f"Unpack, convert or rename what is data. {advice}" if skipped else advice


def _some(paths: Sequence[Path]) -> str:
    return ", ".join(map(str, paths[:5])) + (f" and {len(paths) - 5:,} more" if len(paths) > 5 else "")


@cache
def _warn_once(location: Path, message: str) -> None:
    """Print a warning, unless this process has already given it for this location."""
    announce(f"Warning: {message}")
