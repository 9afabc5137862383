"""The one reader of text: lines, JSON Lines, JSON arrays, CSV, TSV, Parquet, Arrow and Hub data sets, as rows.

Text is never retyped: `007`, `NA` and `null` in a text or CSV file are those strings.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from teachercache.errors import TeacherCacheError
from teachercache.text.readers.columnar import read_records
from teachercache.text.readers.delimited import read_cells
from teachercache.text.readers.formats import TABLE_FORMATS, fold, format_of
from teachercache.text.readers.hub_sets import HubSet, read_hub_set
from teachercache.text.readers.json_values import read_json_array, read_json_lines
from teachercache.text.readers.lines import MAX_LINE, read_blocks, read_lines
from teachercache.text.readers.sources import Source


@dataclass(slots=True)
class Row:
    source: Source
    unit: str  # "line" or "row": what `number` counts, from 1
    number: int
    cells: dict[str, Any]
    _names: dict[str, str] | None = field(default=None, init=False, repr=False, compare=False)

    @property
    def place(self) -> str:
        return f"{self.source}, {self.unit} {self.number}"

    def find(self, column: str) -> str | None:
        """The row's own spelling of a column's name, which may differ in case or surrounding space."""
        if column in self.cells:
            return column
        if self._names is None:
            self._names = _by_folded_name(tuple(self.cells))
        return self._names.get(fold(column))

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


@lru_cache  # a file's rows mostly have the same columns
def _by_folded_name(names: tuple[str, ...]) -> dict[str, str]:
    return {fold(name): name for name in reversed(names)}


def is_lines(source: Source) -> bool:
    """Whether this is plain text, whose rows have the one column `text`."""
    return isinstance(source, Path) and format_of(source) not in TABLE_FORMATS


def read_rows(source: Source, columns: Collection[str], encoding: str = "utf-8") -> Iterator[Row]:
    """Stream a source's rows in constant memory. Only `columns` are guaranteed to have their values."""
    unit = "line"
    records: Iterator[tuple[int, Any]]
    if isinstance(source, HubSet):
        unit = "row"
        records = enumerate(read_hub_set(source, columns), source.start + 1)
    elif is_lines(source):
        records = enumerate(read_lines(source, encoding), 1)
    elif format_of(source) in (".parquet", ".arrow"):
        unit = "row"
        records = enumerate(read_records(source, columns), 1)
    elif format_of(source) in (".csv", ".tsv"):
        records = read_cells(source, columns, encoding)
    elif next(read_blocks(source, encoding), "").lstrip().startswith("["):
        unit = "row"
        records = read_json_array(source, encoding)
    else:
        records = read_json_lines(source, encoding)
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
