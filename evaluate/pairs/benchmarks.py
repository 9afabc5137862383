"""Minimal pairs from BLiMP, Zorro, Linzen and a user's own table, as streams."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

import xxhash

from teachercache.errors import TeacherCacheError
from teachercache.evaluate.eval_options import BenchmarkOptions
from teachercache.evaluate.pairs.published import PUBLISHED
from teachercache.text.readers.compression import uncompressed
from teachercache.text.readers.lines import read_lines
from teachercache.text.readers.tables import Row, Source, find_sources, is_lines, read_rows

SUPPLEMENT = "blimp-supplement"  # the files under --blimp that are none of BLiMP's 67 tasks, such as BabyLM's five
_SENTENCES = ("sentence_good", "sentence_bad")
_COLUMN_FIX = "Pairs need the columns sentence_good and sentence_bad, with no title above the header."
_GOLD_LINE = re.compile(r"(\d{1,9})\s+(\S+)\s+(\S+)\s+(\d{1,9})")


class Pair(NamedTuple):
    phenomenon: str
    task: str
    item: int  # its place in its file, from 0
    good: str
    bad: str
    place: str  # the file and the line, for messages
    verb: int | None = None  # in Linzen, the index of the word that differs

    @property
    def hash(self) -> int:
        return xxhash.xxh3_64_intdigest(f"{self.phenomenon}\0{self.item}\0{self.good}\0{self.bad}".encode())


@dataclass(frozen=True)
class Benchmark:
    """A named stream of minimal pairs. It holds none in memory: each use reads the files again."""

    name: str
    read: Callable[[], Iterator[Pair]]

    def first(self, limit: int | None) -> Iterator[Pair]:
        """The first `limit` pairs of each task."""
        seen: Counter[str] = Counter()
        for pair in self.read():
            seen[pair.task] += 1
            if limit is None or seen[pair.task] <= limit:
                yield pair


def find_benchmarks(options: BenchmarkOptions, encoding: str) -> list[Benchmark]:
    readers = {"zorro": (options.zorro, _zorro), "linzen": (options.linzen, _linzen)}
    found = {} if options.blimp is None else _blimp_benchmarks(Path(options.blimp).expanduser(), encoding)
    found |= {
        name: Benchmark(name, partial(read, Path(folder).expanduser(), encoding))
        for name, (folder, read) in readers.items()
        if folder is not None
    }
    for source in (source for location in options.pairs or () for source in find_sources(location)):
        name = _stem(source) if isinstance(source, Path) else str(source)
        name = f"{name}-pairs" if name in PUBLISHED else name
        if name in found:
            raise TeacherCacheError(f"{source} and another file would both be the benchmark {name!r}. Rename one.")
        found[name] = Benchmark(name, partial(_own, source, name, encoding))
    return list(found.values())


def _own(source: Source, name: str, encoding: str) -> Iterator[Pair]:
    if is_lines(source):
        raise TeacherCacheError(f"{source} is plain text. Save the pairs as CSV, TSV, JSON or Parquet. {_COLUMN_FIX}")
    phenomena: dict[str, str] = {}
    for item, row in _table(source, encoding):
        task = _label(row, "task") or _label(row, "phenomenon") or name
        phenomenon = _label(row, "phenomenon") or phenomena.get(task, task)
        if phenomena.setdefault(task, phenomenon) != phenomenon:
            raise TeacherCacheError(
                f"{row.place}: the task {task!r} is under both {phenomena[task]!r} and {phenomenon!r}. "
                "Give each task one phenomenon."
            )
        yield Pair(phenomenon, task, item, *_sentences(row), row.place)


def _blimp_benchmarks(folder: Path, encoding: str) -> dict[str, Benchmark]:
    """Divide a folder's files between BLiMP and its supplement, whose pairs would otherwise shift BLiMP's score."""
    tasks = {Path(name).stem.lower() for name in PUBLISHED["blimp"].hashes}
    groups: dict[str, dict[str, Path]] = {"blimp": {}, SUPPLEMENT: {}}
    for task, path in _files(folder, "blimp", "*.jsonl").items():
        groups["blimp" if task.lower() in tasks else SUPPLEMENT][task] = path
    return {name: Benchmark(name, partial(_blimp, files, encoding)) for name, files in groups.items() if files}


def _blimp(files: dict[str, Path], encoding: str) -> Iterator[Pair]:
    for task, path in files.items():
        for item, row in _table(path, encoding):
            term = _label(row, "linguistics_term") or task
            phenomenon = "argument_structure" if term == "s-selection" else term  # as in the published table
            yield Pair(phenomenon, task, item, *_sentences(row), row.place)


def _zorro(folder: Path, encoding: str) -> Iterator[Pair]:
    for task, path in _files(folder, "zorro", "*-*.txt").items():
        lines = _filled_lines(path, encoding)
        for item, ((number, bad), second) in enumerate(zip_longest(lines, lines)):
            if second is None:
                raise TeacherCacheError(
                    f"{path}, line {number}: an odd number of lines leaves this sentence without a partner. "
                    "Each ungrammatical sentence must be followed by its grammatical one. Copy the file again."
                )
            yield Pair(task.rpartition("-")[0], task, item, second[1], bad, f"{path}, lines {number} and {second[0]}")


def _linzen(folder: Path, encoding: str) -> Iterator[Pair]:
    [text], [gold] = (_files(folder, "linzen", f"subj_agr_filtered.{ending}").values() for ending in ("text", "gold"))
    for item, (sentence, answer) in enumerate(zip_longest(*(_filled_lines(path, encoding) for path in (text, gold)))):
        if sentence is None or answer is None:
            longer, shorter = (gold, text) if sentence is None else (text, gold)
            raise TeacherCacheError(
                f"{longer}, line {item + 1}: {shorter} has only {item:,} lines. "
                "The two files must be of equal length. Copy both again."
            )
        words, fields = sentence[1].removesuffix("<eos>").split(), _GOLD_LINE.fullmatch(answer[1])
        if not fields:
            raise TeacherCacheError(
                f"{gold}, line {item + 1}: expected the verb's index, its right form, its wrong form and the number "
                "of attractors, with tabs between them. Copy the file again."
            )
        verb, right, wrong, task = int(fields[1]), fields[2], fields[3], f"attractors_{fields[4]}"
        if verb >= len(words) or words[verb].lower() != right.lower():
            raise TeacherCacheError(
                f"{text}, line {item + 1}: word {verb} is not {right!r}, as that line of {gold} says. "
                "The two files must match line by line. Copy both again."
            )
        bad = [*words[:verb], wrong, *words[verb + 1 :]]
        yield Pair(task, task, item, " ".join(words), " ".join(bad), f"{text}, line {item + 1}", verb)


def _files(folder: Path, name: str, pattern: str) -> dict[str, Path]:
    """A benchmark's files by their stems, from their own folder or from a clone of its repository."""
    source = PUBLISHED[name]
    if (folder / source.folder).is_dir():
        folder /= source.folder
    found: dict[str, Path] = {}
    for path in sorted(folder.iterdir()) if folder.is_dir() else ():
        matches = path.name[0] != "." and Path(uncompressed(path).name.lower()).match(pattern)
        if matches and (other := found.setdefault(_stem(path), path)) != path:
            raise TeacherCacheError(f"{other} and {path} hold the same task. Remove one.")
    if not found:
        fault = f"holds no {source.title} file named {pattern}" if folder.is_dir() else "is not a folder"
        raise TeacherCacheError(
            f"--{name}: {folder} {fault}. Give the folder with files such as {next(iter(source.hashes))}, "
            f"plain or compressed; `tc data fetch {name}` downloads them."
        )
    return found


def _stem(path: Path) -> str:
    return uncompressed(path).stem


def _table(source: Source, encoding: str) -> Iterator[tuple[int, Row]]:
    """The rows without the blank lines among them, numbered from 0."""
    item = 0
    for row in read_rows(source, [*_SENTENCES, "task", "phenomenon"], encoding):
        if row.unit == "row" or any(_label(row, column) for column in row.cells):
            yield item, row
            item += 1
    if not item:
        raise TeacherCacheError(f"{source} holds no pairs. Fill it, or leave it out.")


def _label(row: Row, column: str) -> str:
    value = row.cells[name] if (name := row.find(column)) is not None else None
    return (row.text(column, "") if isinstance(value, str) else "" if value is None else str(value)).strip()


def _sentences(row: Row) -> tuple[str, str]:
    """Return a row's good and bad sentence, stripped: stray whitespace would change the tokens of one side only."""
    good, bad = sentences = [row.text(column, _COLUMN_FIX).strip() for column in _SENTENCES]
    for column, sentence in zip(_SENTENCES, sentences, strict=True):
        if not sentence:
            raise TeacherCacheError(f"{row.place}: {column} is empty. Fill it in, or remove the pair.")
    return good, bad


def _filled_lines(path: Path, encoding: str) -> Iterator[tuple[int, str]]:
    """Yield numbered non-blank lines. Line position has meaning in these files, so only the last may be blank."""
    filled = 0
    for number, line in enumerate(read_lines(path, encoding), 1):
        if line.strip():
            if number > filled + 1:
                raise TeacherCacheError(f"{path}, line {filled + 1}: the line is empty. Fill it in, or remove it.")
            filled = number
            yield number, line.strip()
    if not filled:
        raise TeacherCacheError(f"{path} is empty. Copy it again, or remove it.")
