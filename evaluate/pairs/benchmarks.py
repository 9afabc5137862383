"""Minimal pairs from BLiMP, Zorro, Linzen and a user's own table."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

import xxhash

from teachercache.errors import TeacherCacheError
from teachercache.evaluate.eval_options import BenchmarkOptions
from teachercache.evaluate.pairs.published import PUBLISHED
from teachercache.text.readers.formats import read_lines, uncompressed
from teachercache.text.readers.sources import find_sources
from teachercache.text.readers.tables import Row, Source, is_lines, read_rows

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
    name: str
    read: Callable[[], Iterator[Pair]]  # in the order of its files

    @cached_property
    def tasks(self) -> dict[str, list[Pair]]:
        """Each task's pairs, shuffled by their hashes. Files list a sentence's variants together, as Zorro's do."""
        tasks: dict[str, list[Pair]] = {}
        for pair in self.read():
            tasks.setdefault(pair.task, []).append(pair)
        return {task: sorted(pairs, key=lambda pair: pair.hash) for task, pairs in tasks.items()}

    @property
    def size(self) -> int:
        """The number of pairs that a score must cover to count as complete."""
        return max(sum(map(len, self.tasks.values())), PUBLISHED[self.name].pairs if self.name in PUBLISHED else 0)

    def sample(self, limit: int | None) -> list[Pair]:
        """`limit` pairs of each task. They are the same for every model, and a larger sample contains a smaller."""
        return [pair for pairs in self.tasks.values() for pair in pairs[:limit]]


def find_benchmarks(options: BenchmarkOptions, encoding: str) -> list[Benchmark]:
    readers = {}
    if options.blimp is not None:
        files = _files(options.blimp, "blimp", "*.jsonl")
        published = {Path(name).stem.lower() for name in PUBLISHED["blimp"].hashes}
        # Other files, such as BabyLM's supplement, would shift BLiMP's score.
        extra = {task: files.pop(task) for task in list(files) if task.lower() not in published}
        groups = {"blimp": files, "blimp-supplement": extra}
        readers = {name: partial(_blimp, group, encoding) for name, group in groups.items() if group}
    if options.zorro is not None:
        readers["zorro"] = partial(_zorro, options.zorro, encoding)
    if options.linzen is not None:
        readers["linzen"] = partial(_linzen, options.linzen, encoding)
    for source in (source for location in options.pairs or () for source in find_sources(location, split="test")):
        name = uncompressed(source).stem if isinstance(source, Path) else str(source)
        name = f"{name}-pairs" if name in PUBLISHED else name
        if name in readers:
            raise TeacherCacheError(f"{source} and another file would both be the benchmark {name!r}. Rename one.")
        readers[name] = partial(_own, source, name, encoding)
    return [Benchmark(name, read) for name, read in readers.items()]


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


def _blimp(files: dict[str, Path], encoding: str) -> Iterator[Pair]:
    for task, path in files.items():
        for item, row in _table(path, encoding):
            term = _label(row, "linguistics_term") or task
            phenomenon = "argument_structure" if term == "s-selection" else term  # as in the published table
            yield Pair(phenomenon, task, item, *_sentences(row), row.place)


def _zorro(folder: str, encoding: str) -> Iterator[Pair]:
    for task, path in _files(folder, "zorro", "*-*.txt").items():
        lines = _filled_lines(path, encoding)
        for item, ((number, bad), second) in enumerate(zip_longest(lines, lines)):
            if second is None:
                raise TeacherCacheError(
                    f"{path}, line {number}: an odd number of lines leaves this sentence without a partner. "
                    "Each ungrammatical sentence must be followed by its grammatical one. Copy the file again."
                )
            yield Pair(task.rpartition("-")[0], task, item, second[1], bad, f"{path}, lines {number} and {second[0]}")


def _linzen(folder: str, encoding: str) -> Iterator[Pair]:
    [text] = _files(folder, "linzen", "subj_agr_filtered.text").values()
    [gold] = _files(folder, "linzen", "subj_agr_filtered.gold").values()
    lines = zip_longest(_filled_lines(text, encoding), _filled_lines(gold, encoding))
    for item, (sentence, answer) in enumerate(lines):
        if sentence is None or answer is None:
            longer, shorter = (gold, text) if sentence is None else (text, gold)
            raise TeacherCacheError(
                f"{longer}, line {item + 1}: {shorter} has only {item:,} lines. "
                "The two files must be of equal length. Copy both again."
            )
        words = sentence[1].removesuffix("<eos>").split()
        fields = _GOLD_LINE.fullmatch(answer[1])
        if not fields:
            raise TeacherCacheError(
                f"{gold}, line {item + 1}: expected the verb's index, its right form, its wrong form and the number "
                "of attractors, with tabs between them. Copy the file again."
            )
        verb = int(fields[1])
        right, wrong = fields.group(2, 3)
        task = f"attractors_{fields[4]}"
        if verb >= len(words) or words[verb].lower() != right.lower():
            raise TeacherCacheError(
                f"{text}, line {item + 1}: word {verb} is not {right!r}, as that line of {gold} says. "
                "The two files must match line by line. Copy both again."
            )
        bad = [*words[:verb], wrong, *words[verb + 1 :]]
        yield Pair(task, task, item, " ".join(words), " ".join(bad), f"{text}, line {item + 1}", verb)


def _files(location: str, name: str, pattern: str) -> dict[str, Path]:
    """A benchmark's files by their stems, from their own folder or from a clone of its repository."""
    source = PUBLISHED[name]
    folder = Path(location).expanduser()
    if (folder / source.folder).is_dir():
        folder /= source.folder
    found: dict[str, Path] = {}
    for path in sorted(folder.iterdir()) if folder.is_dir() else ():
        plain = uncompressed(path)
        matches = path.name[0] != "." and Path(plain.name.lower()).match(pattern)
        if matches and found.setdefault(plain.stem, path) != path:
            raise TeacherCacheError(f"{found[plain.stem]} and {path} hold the same task. Remove one.")
    if not found:
        fault = f"holds no {source.title} file named {pattern}" if folder.is_dir() else "is not a folder"
        raise TeacherCacheError(
            f"--{name}: {folder} {fault}. Give the folder with files such as {next(iter(source.hashes))}, "
            f"plain or compressed; `tc data fetch {name}` downloads them."
        )
    return found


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
    name = row.find(column)
    if name is None or row.cells[name] is None:
        return ""
    return (row.text(column, "") if isinstance(row.cells[name], str) else str(row.cells[name])).strip()


def _sentences(row: Row) -> tuple[str, str]:
    """Return a row's good and bad sentence, stripped: stray whitespace would change the tokens of one side only."""
    good, bad = (row.text(column, _COLUMN_FIX).strip() for column in _SENTENCES)
    if not (good and bad):
        raise TeacherCacheError(f"{row.place}: {_SENTENCES[bool(good)]} is empty. Fill it in, or remove the pair.")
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
