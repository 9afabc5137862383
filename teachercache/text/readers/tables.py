"""The one reader of text: lines, JSON Lines, JSON arrays, CSV, TSV, Parquet, Arrow and Hub data sets, as rows.

Text is never retyped: `007`, `NA` and `null` in a text or CSV file are those strings.
"""

import io
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from teachercache.errors import TeacherCacheError
from teachercache.text.readers.columnar import read_records
from teachercache.text.readers.delimited import read_cells
from teachercache.text.readers.formats import fold, format_of
from teachercache.text.readers.hub_sets import HubSet, read_hub_set
from teachercache.text.readers.json_values import read_values
from teachercache.text.readers.lines import MAX_LINE, read_lines, read_pieces
from teachercache.text.readers.sources import Source, Split, find_sources, is_lines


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


def read_location(
    location: str | Path, columns: Collection[str], encoding: str = "utf-8", *, split: Split = "train"
) -> Iterator[Row]:
    """Yield the rows of all of a location's sources, one source after another."""
    for source in find_sources(location, split=split):
        yield from read_rows(source, columns, encoding)


def read_rows(source: Source, columns: Collection[str], encoding: str = "utf-8") -> Iterator[Row]:
    """Stream a source's rows in constant memory. Only `columns` are guaranteed to have their values."""
    if isinstance(source, HubSet):
        records = enumerate(read_hub_set(source, columns), source.start + 1)
        return (Row(source, "row", number, cells) for number, cells in records)
    if is_lines(source):
        lines = enumerate(read_lines(source, encoding), 1)
        return (Row(source, "line", number, {"text": line.removesuffix("\n")}) for number, line in lines)
    if format_of(source) in (".parquet", ".arrow"):
        return (Row(source, "row", number, cells) for number, cells in enumerate(read_records(source, columns), 1))
    if format_of(source) in (".csv", ".tsv"):
        rows = read_cells(source, format_of(source) == ".tsv", columns, encoding)
        return (Row(source, "line", number, cells) for number, cells in rows)
    return _json_rows(source, encoding)


def read_whole(path: Path, encoding: str = "utf-8") -> str:
    """Return a plain text file as one document, with LF line ends and no BOM. It may have MAX_LINE characters."""
    if not is_lines(path):
        raise TeacherCacheError(f"{path} is a table, whose rows are documents. Read it without --whole-files.")
    text = io.StringIO()
    for _, piece in read_pieces(path, encoding, 2**18, newline=None):
        text.write(piece)
        if text.tell() > MAX_LINE:
            raise TeacherCacheError(
                f"{path} has over {MAX_LINE:,} characters, too many for one document. "
                "Split it into files, or read it without --whole-files."
            )
    return text.getvalue()


def _json_rows(path: Path, encoding: str) -> Iterator[Row]:
    unit, values = read_values(path, encoding)
    for number, value in values:
        if not isinstance(value, dict | str):
            raise TeacherCacheError(f'{path}, {unit} {number}: expected an object, such as {{"text": "A cat sat."}}.')
        yield Row(path, unit, number, value if isinstance(value, dict) else {"text": value})
