"""The one reader of text: lines, JSON Lines, JSON arrays, CSV, TSV, Parquet and Hub data sets, as streams of rows.

Text is never retyped: `007`, `NA` and `null` in a text or CSV file are those strings.
"""

import glob
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from teachercache.errors import TeacherCacheError, gist
from teachercache.text.readers.delimited import fold, read_cells
from teachercache.text.readers.json_values import read_values
from teachercache.text.readers.lines import open_file, read_lines

LINE_FORMATS = (".txt", ".text", ".train", ".dev", ".test", ".valid")
FORMATS = (*LINE_FORMATS, ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_HUB_ID = re.compile(r"(?P<repo>[\w.-]+/[\w.-]+)(?:/(?P<config>[\w.-]+))?(?::(?P<split>[\w.-]+))?")


@dataclass(frozen=True)
class HubSet:
    """A data set on the Hugging Face Hub, written OWNER/NAME[/CONFIG][:SPLIT]."""

    repo: str
    config: str | None
    split: str

    def __str__(self) -> str:
        return f"{'/'.join(filter(None, [self.repo, self.config]))}:{self.split}"


Source = Path | HubSet


@dataclass(slots=True)
class Row:
    source: Source
    unit: str  # "line" or "row": what `number` counts, from 1
    number: int
    cells: dict[str, Any]

    @property
    def place(self) -> str:
        return f"{self.source}, {self.unit} {self.number}"

    def find(self, column: str) -> str | None:
        """The row's own spelling of a column's name, which may differ in case or surrounding space."""
        if column in self.cells:
            return column
        return next((name for name in self.cells if fold(name) == fold(column)), None)

    def text(self, column: str, fix: str) -> str:
        """Return a cell's text, or "" for a null. `fix` is the advice in the error for a missing column."""
        name = self.find(column)
        if name is None:
            found = ", ".join(repr(name[:60]) for name in list(self.cells)[:20]) or "none"
            raise TeacherCacheError(f"{self.place}: no column {column!r}. Its columns are: {found}. {fix}")
        value = self.cells[name]
        if value is None:
            return ""
        if not isinstance(value, str):
            raise TeacherCacheError(f"{self.place}: {name!r} holds {type(value).__name__} values, not text. {fix}")
        if not value.isascii() and re.search("[\ud800-\udfff]", value):
            raise TeacherCacheError(f"{self.place}: {name!r} holds half of a surrogate pair. Fix or remove the row.")
        return value


def format_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_lines(source: Source) -> bool:
    """Whether this is plain text, whose rows have the one column `text`."""
    return isinstance(source, Path) and format_of(source) in (*LINE_FORMATS, "")


def find_sources(location: str | Path) -> list[Source]:
    """Resolve a location to a file, a folder's data files, the matches of `*` and `?` (sorted), or a Hub data set."""
    path = Path(location).expanduser()
    if path.is_dir():
        visible = (file for file in path.rglob("*") if not any(p[0] == "." for p in file.relative_to(path).parts))
        if files := sorted(file for file in visible if file.is_file() and format_of(file) in FORMATS):
            return list(files)
        raise TeacherCacheError(
            f"{path} holds no data files. Their names end in {', '.join(FORMATS)}, or that and .gz."
        )
    if path.is_file():
        if format_of(path) not in (*FORMATS, ""):
            raise TeacherCacheError(f"{path}: unknown kind of file. Save or rename it as one of {', '.join(FORMATS)}.")
        return [path]
    if path.exists():
        raise TeacherCacheError(f"{path} is not a regular file, and input is read twice. Save it to a file first.")
    if re.search(r"[*?]", str(path)):
        pattern = re.sub(r"\[", "[[]", str(path))  # a bracket is part of a name
        if matches := sorted(glob.glob(pattern)):  # noqa: PTH207 (Path.glob takes no absolute pattern)
            return [source for match in matches for source in find_sources(match)]
    hub = _HUB_ID.fullmatch(str(location))
    if hub and format_of(path) not in FORMATS and not Path(path.parts[0]).exists():
        return [HubSet(hub["repo"], hub["config"], hub["split"] or "train")]
    raise TeacherCacheError(
        f"{location}: no such file or folder. Check the path; a Hub data set is OWNER/NAME[:SPLIT]."
    )


def read_location(location: str | Path, columns: Collection[str], encoding: str = "utf-8") -> Iterator[Row]:
    """Yield the rows of all of a location's sources, one source after another."""
    for source in find_sources(location):
        yield from read_rows(source, columns, encoding)


def read_rows(source: Source, columns: Collection[str], encoding: str = "utf-8") -> Iterator[Row]:
    """Stream a source's rows in constant memory. Only `columns` are guaranteed to have their values."""
    if isinstance(source, HubSet):
        return _hub_rows(source)
    if is_lines(source):
        lines = enumerate(read_lines(source, encoding), 1)
        return (Row(source, "line", number, {"text": line.removesuffix("\n")}) for number, line in lines)
    if format_of(source) == ".parquet":
        return _parquet_rows(source, columns)
    if format_of(source) in (".csv", ".tsv"):
        rows = read_cells(source, format_of(source) == ".tsv", columns, encoding)
        return (Row(source, "line", number, cells) for number, cells in rows)
    return _json_rows(source, encoding)


def _json_rows(path: Path, encoding: str) -> Iterator[Row]:
    unit, values = read_values(path, encoding)
    for number, value in values:
        if not isinstance(value, dict | str):
            raise TeacherCacheError(f'{path}, {unit} {number}: expected an object, such as {{"text": "A cat sat."}}.')
        yield Row(path, unit, number, value if isinstance(value, dict) else {"text": value})


def _parquet_rows(path: Path, columns: Collection[str]) -> Iterator[Row]:
    try:
        with open_file(path, "rb") as handle:
            file = pq.ParquetFile(handle, buffer_size=2**20, pre_buffer=False)
            blank = dict.fromkeys(file.schema_arrow.names)
            wanted = [name for name in blank if fold(name) in map(fold, columns)]
            records = (cells for batch in file.iter_batches(1024, columns=wanted) for cells in batch.to_pylist())
            for number, cells in enumerate(records, 1):
                yield Row(path, "row", number, blank | cells)
    except (pa.ArrowException, OSError) as error:
        raise TeacherCacheError(f"{path} cannot be read as Parquet ({gist(error)}). Copy it again.") from None


def _hub_rows(source: HubSet) -> Iterator[Row]:
    import datasets  # takes a second, and local files do without it

    try:
        rows = datasets.load_dataset(source.repo, source.config, split=source.split)
    except Exception as error:  # datasets and the Hub's client have no common base class
        raise TeacherCacheError(
            f"{source} is no file or folder, and did not load as a Hub data set ({gist(error)}). "
            "Check the path, or the name: OWNER/NAME[/CONFIG][:SPLIT]."
        ) from None
    for number, cells in enumerate(rows, 1):
        yield Row(source, "row", number, cells)
