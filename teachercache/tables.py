"""The one reader of text: lines, JSON Lines, JSON arrays, CSV, TSV, Parquet and Hub data sets, as streams of rows.

Text is never retyped: `007`, `NA` and `null` in a text or CSV file are those strings.
"""

import codecs
import csv
import gzip
import json
import re
import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import ijson
import pyarrow as pa
import pyarrow.parquet as pq

from teachercache.errors import TeacherCacheError, gist

LINE_FORMATS = (".txt", ".text", ".train", ".dev", ".test", ".valid")
FORMATS = (*LINE_FORMATS, ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
MAX_LINE = 2**24  # characters
_HUB_ID = re.compile(r"(?P<repo>[\w.-]+/[\w.-]+)(?:/(?P<config>[\w.-]+))?(?::(?P<split>[\w.-]+))?")
_NOT_TEXT = re.compile("[\x00\ud800-\udfff]")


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
        return next((name for name in self.cells if _fold(name) == _fold(column)), None)

    def text(self, column: str, fix: str) -> str:
        """A cell's text; a null is empty. `fix` says what to do where there is no such column."""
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
            raise TeacherCacheError(f"{self.place}: {name!r} holds half of a surrogate pair. Mend or remove the row.")
        return value


def format_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_lines(source: Source) -> bool:
    """Whether this is plain text, whose rows have the one column `text`."""
    return isinstance(source, Path) and format_of(source) in (*LINE_FORMATS, "")


def find_sources(location: str | Path) -> list[Source]:
    """A file, the data files below a folder in the order of their names, or a Hub data set."""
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
    hub = _HUB_ID.fullmatch(str(location))
    if hub and format_of(path) not in FORMATS and not Path(path.parts[0]).exists():
        return [HubSet(hub["repo"], hub["config"], hub["split"] or "train")]
    raise TeacherCacheError(
        f"{location}: no such file or folder. Check the path; a Hub data set is OWNER/NAME[:SPLIT]."
    )


def read_rows(source: Source, columns: Collection[str], encoding: str = "utf-8") -> Iterator[Row]:
    """Every row, in constant memory. Only the `columns` are sure to have their values."""
    if isinstance(source, HubSet):
        return _hub_rows(source)
    if is_lines(source):
        lines = enumerate(read_lines(source, encoding), 1)
        return (Row(source, "line", number, {"text": line.removesuffix("\n")}) for number, line in lines)
    if format_of(source) == ".parquet":
        return _parquet_rows(source, columns)
    if format_of(source) in (".csv", ".tsv"):
        return _delimited_rows(source, encoding)
    return _json_rows(source, encoding)


def _fold(name: str) -> str:
    return name.strip().casefold()


def _open(path: Path, mode: str, **options: Any) -> IO[Any]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    return opener(path, mode, **options)


def _pieces(path: Path, encoding: str, size: int) -> Iterator[tuple[int, str]]:
    """Decoded lines with their numbers. A line of more than `size` characters comes in several pieces."""
    try:
        codec = codecs.lookup(encoding).name
    except LookupError:
        raise TeacherCacheError(f"--encoding {encoding!r} is unknown. Try utf-8, utf-16 or cp1252.") from None
    fix = f"not {encoding.upper()}. Pass --encoding, such as --encoding cp1252 or --encoding utf-16."
    number = 1
    try:
        # Bad bytes pass the decoder as surrogates, so that the message can name their line.
        with _open(path, "rt", encoding=codec, errors="surrogateescape", newline="\n") as file:
            while piece := file.readline(size):
                if _NOT_TEXT.search(piece):
                    raise TeacherCacheError(f"{path}, line {number}: {fix}")
                yield number, piece.removeprefix("\ufeff") if number == 1 else piece
                number += piece.endswith("\n")
    except UnicodeError:
        raise TeacherCacheError(f"{path}: {fix}") from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise TeacherCacheError(f"{path} is not a whole gzip file ({gist(error)}). Copy it again.") from None


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    """Lines that keep their ends. Only LF and CRLF end one, and both come out as LF."""
    for number, line in _pieces(path, encoding, MAX_LINE + 1):
        if len(line) > MAX_LINE:
            raise TeacherCacheError(f"{path}, line {number}: over {MAX_LINE:,} characters. Split it into lines.")
        yield line[:-2] + "\n" if line.endswith("\r\n") else line


def _json_rows(path: Path, encoding: str) -> Iterator[Row]:
    start = next((piece.lstrip() for _, piece in _pieces(path, encoding, 4096) if piece.strip()), "")
    unit, values = ("row", _json_array(path, encoding)) if start[:1] == "[" else ("line", _json_lines(path, encoding))
    for number, value in values:
        if not isinstance(value, dict | str):
            raise TeacherCacheError(f'{path}, {unit} {number}: expected an object, such as {{"text": "A cat sat."}}.')
        yield Row(path, unit, number, value if isinstance(value, dict) else {"text": value})


def _json_lines(path: Path, encoding: str) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(read_lines(path, encoding), 1):
        if line.strip():
            try:
                yield number, json.loads(line)
            except (ValueError, RecursionError) as error:
                raise TeacherCacheError(
                    f"{path}, line {number}: not JSON ({getattr(error, 'msg', gist(error))}). "
                    "Write one object a line, or one array of objects."
                ) from None


def _json_array(path: Path, encoding: str) -> Iterator[tuple[int, Any]]:
    ready = ijson.sendable_list()
    parser = ijson.items_coro(ready, "item")
    line = done = 0
    try:
        for line, piece in _pieces(path, encoding, 2**16):  # noqa: B007 (the error names the line)
            parser.send(piece.encode())
            yield from enumerate(ready, done + 1)
            done += len(ready)
            ready.clear()
        parser.close()
    except (ijson.JSONError, UnicodeError) as error:
        raise TeacherCacheError(f"{path}, line {line}: not JSON ({gist(error)}). Mend the array there.") from None


def _delimited_rows(path: Path, encoding: str) -> Iterator[Row]:
    csv.field_size_limit(MAX_LINE)
    heading = next((line for line in read_lines(path, encoding) if line.strip()), "")
    tabs = format_of(path) == ".tsv"
    delimiter = max("\t" if tabs else ",;\t", key=re.sub('"[^"]*"', "", heading).count)
    # Spreadsheets quote a TSV's cells as in CSV. Most programs do not, and their quote marks are part of the text.
    raw = tabs and not _parses_as_quoted(read_lines(path, encoding))
    quoting: Any = csv.QUOTE_NONE if raw else csv.QUOTE_MINIMAL
    reader = csv.reader(read_lines(path, encoding), delimiter=delimiter, quoting=quoting, strict=True)
    try:
        header = next((cells for cells in reader if "".join(cells).strip()), [])
        _check_header(path, header)
        for cells in reader:
            if any(cells[len(header) :]):
                raise TeacherCacheError(
                    f"{path}, line {reader.line_num}: {len(cells)} cells under a header of {len(header)}. "
                    f"Quote text that holds {delimiter!r}, and delete any title above the header."
                )
            cells += [""] * (len(header) - len(cells))
            yield Row(path, "line", reader.line_num, dict(zip(header, cells, strict=False)))
    except csv.Error as error:
        fault = f"{gist(error)}. Put the cell in quotes, and double those inside it."
        if "new-line character" in fault:
            fault = "a carriage return stands alone. Save the file with LF or CRLF line ends."
        raise TeacherCacheError(f"{path}, line {reader.line_num}: {fault}") from None


def _parses_as_quoted(lines: Iterable[str]) -> bool:
    try:
        for _ in csv.reader(lines, delimiter="\t", strict=True):
            pass
    except csv.Error:
        return False
    return True


def _check_header(path: Path, header: Sequence[str]) -> None:
    seen = set()
    for name in filter(str.strip, header):
        if name in seen:
            raise TeacherCacheError(f"{path}: two columns are named {name!r}. Rename one.")
        seen.add(name)


def _parquet_rows(path: Path, columns: Collection[str]) -> Iterator[Row]:
    try:
        with _open(path, "rb") as handle:
            file = pq.ParquetFile(handle, buffer_size=2**20, pre_buffer=False)
            blank = dict.fromkeys(file.schema_arrow.names)
            wanted = [name for name in blank if _fold(name) in map(_fold, columns)]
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
