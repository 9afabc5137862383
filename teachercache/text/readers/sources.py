"""Resolve a location to the files or the Hub data set that it stands for, and say what is left out."""

import glob
import hashlib
import os
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from functools import cache, partial
from itertools import compress, takewhile
from pathlib import Path

from teachercache.errors import TeacherCacheError, gist
from teachercache.runtime.terminal import announce, count
from teachercache.text.readers.formats import COMPRESSIONS, FORMATS, format_of, open_file, uncompressed
from teachercache.text.readers.hub_sets import HubSet, find_hub_set
from teachercache.text.readers.own_files import what_we_wrote
from teachercache.text.readers.splits import Split, choose_split

Source = Path | HubSet

_DOCUMENT_FORMATS = (".md", ".rst")
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|copying|notice|citation|authors|changelog|makefile|(md5|sha\d+)sums)([_-]\w+)?(\.(md|rst|cff|bib))?"
    r"|thumbs\.db|.*\.(py|pyc|ipynb|sh|toml|ya?ml|cfg|ini|lock|md5|sha\d+|png|jpe?g|gif|svg)",
    re.IGNORECASE,
)


def find_sources(location: str | Path, *, split: Split | None = "train", whole_files: bool = False) -> list[Source]:
    """Resolve a location to a file, a folder's data files, the matches of `*`, `**` and `?`, or a Hub data set.

    A folder that holds several splits gives only `split`, or all for None. A file that is named or matched is always
    read. With `whole_files`, a folder's .md and .rst files count too, and a named file may have any ending.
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
    if path.exists() and not path.is_dir():
        raise TeacherCacheError(f"{path} is not a regular file, so it cannot be read again. Save it to a file first.")
    matches = [path] if path.is_dir() else _matches(path)
    if not matches:
        return [find_hub_set(str(location), split or "train")]

    formats = (*FORMATS, *_DOCUMENT_FORMATS) if whole_files else FORMATS
    seen: set[Path] = set()
    data: set[Path] = set()
    chosen: list[Path] = []
    for match in matches:
        if match.is_dir():
            entries = dict(_walk(match, formats))
        else:
            is_text = format_of(match) == "" and not _NOT_DATA.fullmatch(match.name)
            is_data = match.is_file() and (whole_files or is_text or format_of(match) in FORMATS)
            entries = {} if _is_bookkeeping(match) else {match: is_data}
        files = [file for file in entries if entries[file]]
        seen.update(entries)
        data.update(files)
        if split and match.is_dir():
            files = list(compress(files, choose_split([file.relative_to(match).as_posix() for file in files], split)))
        chosen += files

    skipped = sorted(file for file in seen - data if not _NOT_DATA.fullmatch(file.name))
    if not data:
        others = f", only {_some(skipped)}" if skipped else ""
        raise TeacherCacheError(f"{path} holds no data files{others}. {_advice(skipped)}")
    found = _without_copies(dict.fromkeys(chosen))
    say = partial(_say_once, path.absolute())
    if skipped:
        say(f"Warning: {count(len(skipped), 'path')} not read: {_some(skipped)}. {_advice(skipped)}")
    if other_splits := sorted(data - set(chosen)):
        which = "train" if split == "train" else "held-out"
        names = _some([file.relative_to(path) if path.is_dir() else file for file in other_splits])
        say(f"{path} holds several splits. Reading only the {which} split, and not {names}. To read those, name them.")
    if copies := sorted(set(chosen) - set(found)):
        say(f"Not read, as compressed copies of files that are: {_some(copies)}.")
    return list(found)


def _matches(path: Path) -> list[Path]:
    """What a pattern matches, without what is, or lies in, an output of ours below the pattern's fixed part."""
    fixed = len(list(takewhile(lambda step: not re.search("[*?]", step), path.parts)))
    pattern = str(path).replace("[", "[[]")  # a bracket is part of a name
    matches = map(Path, sorted(glob.glob(pattern, recursive=True)))  # noqa: PTH207 (the pattern may be absolute)
    is_ours = cache(what_we_wrote)
    return [match for match in matches if not any(is_ours(x) for x in (match, *match.parents) if len(x.parts) > fixed)]


def _walk(folder: Path, formats: Collection[str]) -> Iterator[tuple[Path, bool]]:
    """Yield what is visible below a folder, sorted, each with whether it is data. Links to folders are not followed."""
    if not os.access(folder, os.R_OK | os.X_OK):
        yield folder, False
        return
    shards = _saved_shards(folder) if _is_saved_set(folder) else None
    yield from ((shard, True) for shard in shards or ())
    listed = {path for shard in shards or () for path in (shard, shard.parent)}
    for path in sorted(folder.glob("[!.]*")):
        if path in listed or what_we_wrote(path) or _is_bookkeeping(path):
            continue
        if shards is None and path.is_dir() and not path.is_symlink():
            yield from _walk(path, formats)
        else:
            yield path, shards is None and path.is_file() and format_of(path) in formats


def _is_saved_set(folder: Path) -> bool:
    """Whether `save_to_disk` wrote the folder, for a Dataset or a DatasetDict."""
    is_dataset = (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
    return is_dataset or (folder / "dataset_dict.json").is_file()


def _is_bookkeeping(file: Path) -> bool:
    """Whether `datasets` keeps the file for itself, as it does the Arrow files that `map` leaves."""
    own = re.fullmatch(r"(state|dataset_info|dataset_dict)\.json|cache-.*\.arrow", file.name)
    return file.name == "dataset_infos.json" or (own is not None and _is_saved_set(file.parent))


def _saved_shards(folder: Path) -> list[Path]:
    """The Arrow files of a saved data set, in order. `datasets` only maps them, so this is quick."""
    import datasets  # takes a second, and other files do without it

    try:
        saved = datasets.load_from_disk(str(folder.absolute()), keep_in_memory=False)
        parts = saved.values() if isinstance(saved, dict) else [saved]
        files = [Path(file["filename"]).relative_to(folder.absolute()) for part in parts for file in part.cache_files]
        if any(".." in file.parts for file in files):
            raise ValueError("it names files outside its folder")
    except Exception as error:  # datasets has no base class for its errors
        raise TeacherCacheError(
            f"{folder} is not as save_to_disk writes it ({gist(error)}). Copy the folder again, or save it again."
        ) from None
    names = [file.as_posix() for file in files]
    if len(parts) > 1 and all(choose_split(names, "train")) and all(choose_split(names, "test")):
        folders = _some([folder / name for name in saved])
        raise TeacherCacheError(
            f"{folder} holds several splits, whose names do not tell their use. Name one: {folders}."
        )
    return [folder / file for file in files]


def _without_copies(files: Collection[Path]) -> list[Path]:
    """Leave out each file that decompresses to the same bytes as an earlier namesake, as `gunzip --keep` leaves."""
    namesakes = Counter(map(uncompressed, files))
    first: dict[tuple[Path, bytes], Path] = {}
    for file in files:
        content = b""
        if namesakes[uncompressed(file)] > 1:
            with open_file(file, "rb") as stream:
                content = hashlib.file_digest(stream, "sha256").digest()
        first.setdefault((uncompressed(file), content), file)
    return list(first.values())


def _advice(skipped: Sequence[Path]) -> str:
    advice = f"Data files end in {', '.join(FORMATS)}, or in that and one of {', '.join(COMPRESSIONS)}."
    if any(path.is_dir() for path in skipped):
        advice += " Pass a linked folder by its own name."
    if any(format_of(path) in _DOCUMENT_FORMATS for path in skipped):
        advice += " --whole-files reads each .md or .rst file as one document."
    return f"Unpack, convert or rename what is data. {advice}" if skipped else advice


def _some(paths: Sequence[Path]) -> str:
    return ", ".join(map(str, paths[:5])) + (f" and {len(paths) - 5:,} more" if len(paths) > 5 else "")


@cache
def _say_once(location: Path, message: str) -> None:
    """A sweep resolves one location many times."""
    announce(message)
