"""The one reader of text: lines, JSON Lines, JSON arrays, CSV, TSV, Parquet, Arrow and Hub data sets, as rows.

Text is never retyped: `007`, `NA` and `null` in a text or CSV file are those strings.
"""

import csv
import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from decimal import Decimal
from itertools import chain
from pathlib import Path
from typing import IO, Any

import ijson
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic_core import from_json

from teachercache.errors import TeacherCacheError, gist
from teachercache.text.readers import formats
from teachercache.text.readers.formats import MAX_LINE, fold, format_of, read_blocks, read_lines
from teachercache.text.readers.hub_sets import HubSet, read_hub_set
from teachercache.text.readers.sources import Source

MAX_DEPTH = 200  # of JSON, as in `from_json`. Deeper values would overflow the stack of whatever walks them
_TOO_DEEP = f"nested over {MAX_DEPTH} deep. Flatten it, or leave that value out."
_MANY_DIGITS = re.compile("(?<![0-9])[0-9]{2000,}")  # under half of Python's limit, since a run may span two blocks
_DEPTH_CHANGE = {"start_array": 1, "start_map": 1, "end_array": -1, "end_map": -1}
_ROWS = 256  # of Parquet or Arrow, turned into Python objects at once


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
        try:
            value.encode()
        except UnicodeError:
            raise TeacherCacheError(f"{self.place}: {name!r} holds half of a surrogate pair. Fix the row.") from None
        return value


def is_lines(source: Source) -> bool:
    """Whether this is plain text, whose rows have the one column `text`."""
    return isinstance(source, Path) and format_of(source) not in formats.TABLE_FORMATS


def read_rows(source: Source, columns: Collection[str], encoding: str = "utf-8") -> Iterator[Row]:
    """Stream a source's rows in constant memory. Only `columns` are guaranteed to have their values."""
    wanted = frozenset(map(fold, columns))
    unit = "line"
    records: Iterator[tuple[int, Any]]
    if isinstance(source, HubSet):
        unit = "row"
        records = enumerate(read_hub_set(source, wanted), source.start + 1)
    elif is_lines(source):
        records = enumerate(read_lines(source, encoding), 1)
    elif format_of(source) in (".parquet", ".arrow"):
        unit = "row"
        records = enumerate(_read_columnar(source, wanted), 1)
    elif format_of(source) in (".csv", ".tsv"):
        records = _read_delimited(source, wanted, encoding)
    elif next(read_blocks(source, encoding), "").lstrip().startswith("["):
        unit = "row"
        records = _read_json_array(source, encoding)
    else:
        records = _read_json_lines(source, encoding)
    for number, cells in records:
        if isinstance(cells, str):
            cells = {"text": cells}
        elif not isinstance(cells, dict):
            raise TeacherCacheError(f'{source}, {unit} {number}: expected an object, such as {{"text": "A cat sat."}}.')
        yield Row(source, unit, number, cells)


def read_whole(path: Path, encoding: str = "utf-8") -> str:
    """Return a plain text file as one document, with LF line ends and no BOM. It may have MAX_LINE characters."""
    if not is_lines(path):
        raise TeacherCacheError(f"{path} is a table, whose rows are documents. Read it without --whole-files.")
    text = ""
    for block in read_blocks(path, encoding):
        text += block
        if len(text) > MAX_LINE:
            raise TeacherCacheError(
                f"{path} has over {MAX_LINE:,} characters, too many for one document. "
                "Split it into files, or read it without --whole-files."
            )
    return text


def _read_json_lines(path: Path, encoding: str) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(read_lines(path, encoding), 1):
        if not line or line.isspace():
            continue
        try:
            value = from_json(line)  # over twice as fast as `json`
        except ValueError as error:
            if "recursion" in str(error):
                raise TeacherCacheError(f"{path}, line {number}: {_TOO_DEEP}") from None
            try:
                value = json.loads(line)  # takes half of a surrogate pair, which may lie in a column that is not read
            except (ValueError, RecursionError) as fault:
                raise TeacherCacheError(
                    f"{path}, line {number}: not JSON ({getattr(fault, 'msg', gist(fault))}). "
                    "Write one object a line, or one array of objects, with no title above it."
                ) from None
        yield number, value


def _read_json_array(path: Path, encoding: str) -> Iterator[tuple[int, Any]]:
    """ijson does the parsing. It has no limits of its own, so its input and its events pass through ours."""
    number = 1
    long_runs = 0  # of digits, in the last block
    size = 0  # of the element that is being read

    def blocks() -> Iterator[bytes]:
        nonlocal size, long_runs
        for block in read_blocks(path, encoding):
            if size > MAX_LINE:
                raise TeacherCacheError(f"{path}, row {number}: over {MAX_LINE:,} characters. Split it up.")
            size += len(block)
            # An integer too long for Python can crash ijson. Escaped digits are an error, but the same in a string.
            escaped, long_runs = _MANY_DIGITS.subn(lambda run: "\\u003".join([run[0][:4], *run[0][4:]]), block)
            yield escaped.encode()

    def events() -> Iterator[tuple[str, Any]]:
        depth = -1  # the array itself does not count
        for event, value in ijson.basic_parse(ijson.from_iter(blocks())):
            depth += _DEPTH_CHANGE.get(event, 0)
            if depth > MAX_DEPTH:
                raise TeacherCacheError(f"{path}, row {number}: {_TOO_DEEP}")
            yield event, float(value) if isinstance(value, Decimal) else value  # `use_float` refuses large integers

    try:
        for value in ijson.items(ijson.parse(events()), "item"):
            yield number, value
            number += 1
            size = 0
    except (ijson.JSONError, ValueError, ArithmeticError) as error:
        fix = "If a number has thousands of digits, put it in quotes." if long_runs else "Fix the array there."
        raise TeacherCacheError(f"{path}, row {number}: not JSON ({gist(error)}). {fix}") from None


def _read_delimited(path: Path, wanted: Collection[str], encoding: str) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row of a CSV or TSV file, with the number of its last line. A short row has "" in the `wanted` columns.

    The header alone decides the delimiter. A sniffer that looks at the rows, as DuckDB's does, takes a ragged row for
    the header or a leading `#` for a comment, and drops rows with no error.
    """
    tabs = format_of(path) == ".tsv"
    lines = read_lines(path, encoding)
    first = next(lines, "")
    stated = re.fullmatch(r'(?i)"?sep=([^"])"?[,;\s]*', first)  # Excel's way to name the delimiter
    heading = next((line for line in chain([] if stated else [first], lines) if line.strip(",; \t\r")), "")
    heading = re.sub('"[^"]*"', "x", heading)
    delimiter = stated[1] if stated else max("\t" if tabs else ",;\t", key=heading.count)
    # Spreadsheets quote a TSV's cells as in CSV. Most programs do not, and their quote marks are part of the text.
    raw = tabs and delimiter == "\t" and not _is_quoted_tsv(path, encoding)
    reader = csv.reader(
        (line + "\n" for line in read_lines(path, encoding)),
        delimiter=delimiter,
        quoting=csv.QUOTE_NONE if raw else csv.QUOTE_MINIMAL,
        skipinitialspace=heading.count(f"{delimiter} ") == heading.count(delimiter) > 0,  # as in `id, text`
        strict=True,
    )
    try:
        rows = _with_long_cells(reader)
        if stated:
            next(rows)
        header = next((cells for cells in rows if "".join(cells).strip()), [])
        seen = set()
        for name in filter(str.strip, header):
            if name in seen:
                raise TeacherCacheError(f"{path}: two columns are named {name!r}. Rename one.")
            seen.add(name)
        blank = {name: "" for i, name in enumerate(header) if i < 20 or fold(name) in wanted}  # errors list 20
        for cells in rows:
            if any(cells[len(header) :]):
                raise TeacherCacheError(
                    f"{path}, line {reader.line_num}: {len(cells)} cells under a header of {len(header)}. "
                    f"Quote text that holds {delimiter!r}, and delete any title above the header."
                )
            yield reader.line_num, blank | dict(zip(header, cells, strict=False))
    except csv.Error as error:
        fault = "a carriage return stands alone in a cell" if "new-line" in str(error) else gist(error)
        raise TeacherCacheError(
            f"{path}, line {reader.line_num}: {fault}. Put the cell in quotes, and double those inside it."
        ) from None


def _with_long_cells(reader: Iterator[list[str]]) -> Iterator[list[str]]:
    """Yield rows with the csv module's cell size limit raised. The limit is global, so it is restored after each."""
    while True:
        limit = csv.field_size_limit(MAX_LINE)
        try:
            cells = next(reader, None)
        finally:
            csv.field_size_limit(limit)
        if cells is None:
            return
        yield cells


def _is_quoted_tsv(path: Path, encoding: str) -> bool:
    try:
        for _ in _with_long_cells(csv.reader(read_lines(path, encoding), delimiter="\t", strict=True)):
            pass
    except csv.Error:
        return False
    return True


def _read_columnar(path: Path, wanted: Collection[str]) -> Iterator[dict[str, Any]]:
    """The cells of each row of a Parquet or Arrow file. Those that are not `wanted` are None, and are never decoded."""
    kind = format_of(path)[1:].title()
    try:
        with formats.open_file(path, "rb") as handle:
            if kind == "Parquet":
                file = pq.ParquetFile(handle, buffer_size=2**20, pre_buffer=False)
                names = file.schema_arrow.names
                batches = file.iter_batches(_ROWS, columns=[name for name in names if fold(name) in wanted])
            else:
                names = []
                batches = _arrow_batches(handle)
            for batch in batches:
                blank = dict.fromkeys(names or batch.schema.names)
                chosen = batch.select([name for name in batch.schema.names if fold(name) in wanted])
                chosen.validate(full=True)  # Arrow has no checksums, and a damaged offset would crash the process
                nested = [field for field in chosen.schema if _holds_json(field.type)]
                for start in range(0, len(chosen), _ROWS):
                    for cells in chosen.slice(start, _ROWS).to_pylist(maps_as_pydicts="strict"):
                        yield blank | cells | {x.name: _parse_json(cells[x.name], x.type) for x in nested}
    except (pa.ArrowException, OSError, ValueError, KeyError) as error:
        raise TeacherCacheError(f"{path} cannot be read as {kind} ({gist(error)}). Copy it again.") from None


def _arrow_batches(handle: IO[bytes]) -> Iterator[pa.RecordBatch]:
    is_stream = handle.read(6) != b"ARROW1"
    handle.seek(0)
    if not is_stream:
        file = pa.ipc.open_file(handle)
        yield from map(file.get_batch, range(file.num_record_batches))
        return
    stream = pa.ipc.open_stream(handle)
    end = handle.tell()
    for batch in stream:
        end = handle.tell()
        yield batch
    # pyarrow takes a stream that was cut between two batches for a whole one.
    if handle.tell() == end:
        raise ValueError("it stops before its end marker")
    if handle.read(1):
        raise ValueError("there is data after its end marker")


def _holds_json(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.JsonType) or any(_holds_json(kind.field(i).type) for i in range(kind.num_fields))


def _parse_json(value: Any, kind: pa.DataType) -> Any:
    """Parse the parts of a value that have Arrow's JSON type, in which `datasets` keeps objects of mixed shapes."""
    if value is None or not _holds_json(kind):
        return value
    if isinstance(kind, pa.JsonType):
        return json.loads(value)
    if pa.types.is_struct(kind):
        return {field.name: _parse_json(value[field.name], field.type) for field in kind}
    if pa.types.is_map(kind):
        return {key: _parse_json(item, kind.item_type) for key, item in value.items()}
    return [_parse_json(item, kind.value_type) for item in value]
