"""The rows of a CSV or TSV file, as spreadsheets and scripts save them.

The header alone decides the delimiter. A sniffer that looks at the rows, as DuckDB's does, takes a ragged row for the
header or a leading `#` for a comment, and drops rows with no error.
"""

import csv
import re
from collections.abc import Collection, Iterator
from itertools import chain
from pathlib import Path

from teachercache.errors import TeacherCacheError, gist
from teachercache.text.readers.formats import fold, format_of
from teachercache.text.readers.lines import MAX_LINE, read_lines


def read_cells(path: Path, columns: Collection[str], encoding: str) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row under the header, with the number of its last line. A short row has "" in the `columns`."""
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
    wanted = set(map(fold, columns))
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
