"""The rows of a CSV or TSV file, as spreadsheets and scripts save them."""

import csv
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from teachercache.errors import TeacherCacheError, gist
from teachercache.text.readers.lines import MAX_LINE, read_lines

TITLE_LINES = 20  # how far down a header is looked for


def fold(name: str) -> str:
    """Normalise a column name, so that case and surrounding whitespace do not matter."""
    return name.strip().casefold()


def read_cells(path: Path, tabs: bool, columns: Collection[str], encoding: str) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row under the header, with the number of its last line. A short row has "" in the `columns`."""
    wanted = set(map(fold, columns))
    heading = re.sub('"[^"]*"', "x", _heading(path, wanted, encoding))
    delimiter = max("\t" if tabs else ",;\t", key=heading.count)
    # Spreadsheets quote a TSV's cells as in CSV. Most programs do not, and their quote marks are part of the text.
    raw = tabs and not _parses_as_quoted(read_lines(path, encoding))
    reader = csv.reader(
        read_lines(path, encoding),
        delimiter=delimiter,
        quoting=csv.QUOTE_NONE if raw else csv.QUOTE_MINIMAL,
        skipinitialspace=heading.count(f"{delimiter} ") == heading.count(delimiter) > 0,  # as in `id, text`
        strict=True,
    )
    try:
        rows = _with_long_cells(reader)
        header = next((cells for cells in rows if "".join(cells).strip()), [])
        _check_header(path, header)
        blank = {name: "" for i, name in enumerate(header) if i < 20 or fold(name) in wanted}  # errors list 20
        for cells in rows:
            if any(cells[len(header) :]):
                raise TeacherCacheError(
                    f"{path}, line {reader.line_num}: {len(cells)} cells under a header of {len(header)}. "
                    f"Quote text that holds {delimiter!r}, and delete any title above the header."
                )
            yield reader.line_num, blank | dict(zip(header, cells, strict=False))
    except csv.Error as error:
        fault = f"{gist(error)}. Put the cell in quotes, and double those inside it."
        if "new-line character" in fault:
            fault = "a carriage return stands alone. Save the file with LF or CRLF line ends."
        raise TeacherCacheError(f"{path}, line {reader.line_num}: {fault}") from None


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


def _heading(path: Path, wanted: set[str], encoding: str) -> str:
    """Return the first non-blank line. Refuse it as a title if only a later line names a wanted column."""

    def names_one(line: str) -> bool:
        return any(fold(cell.strip().strip('"')) in wanted for cell in re.split("[,;\t]", line))

    filled = ((number, line) for number, line in enumerate(read_lines(path, encoding), 1) if line.strip(",; \t\n"))
    first, heading = next(filled, (1, ""))
    if not (names_one(heading) or any(name in fold(heading) for name in wanted if re.search("[,;\t]", name))):
        for number, line in islice(filled, TITLE_LINES):
            if names_one(line):
                raise TeacherCacheError(
                    f"{path}, line {first}: {heading.strip()[:60]!r} looks like a title above the header on line "
                    f"{number}. Delete the lines above the header, or name the columns to read."
                )
    return heading


def _parses_as_quoted(lines: Iterable[str]) -> bool:
    try:
        for _ in _with_long_cells(csv.reader(lines, delimiter="\t", strict=True)):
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
