"""The rows of a CSV or TSV file, as spreadsheets and scripts save them."""

import csv
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

from teachercache.errors import TeacherCacheError, gist
from teachercache.text.readers.formats import fold
from teachercache.text.readers.lines import MAX_LINE, read_lines, read_pieces

TITLE_LINES = 20  # how far down a header is looked for
_SEPARATOR_LINE = re.compile(r'"?sep=([^"\n])"?[,;\s]*', re.IGNORECASE)  # Excel's way to name the delimiter


def read_cells(path: Path, tabs: bool, columns: Collection[str], encoding: str) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row under the header, with the number of its last line. A short row has "" in the `columns`."""
    wanted = set(map(fold, columns))
    newline = _line_end(path, encoding)
    stated = _SEPARATOR_LINE.fullmatch(next(read_lines(path, encoding, newline), ""))

    def lines() -> Iterator[str]:
        """The file's lines. A `sep=` line is blanked, so that the others keep their numbers."""
        every = read_lines(path, encoding, newline)
        return chain(["\n"], islice(every, 1, None)) if stated else every

    heading = re.sub('"[^"]*"', "x", _heading(path, lines(), wanted, stated[1] if stated else ",;\t"))
    delimiter = stated[1] if stated else max("\t" if tabs else ",;\t", key=heading.count)
    # Spreadsheets quote a TSV's cells as in CSV. Most programs do not, and their quote marks are part of the text.
    raw = tabs and delimiter == "\t" and not _parses_as_quoted(lines())
    reader = csv.reader(
        lines(),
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
            fault = (
                "a carriage return stands alone in a file that also has line feeds. Save it with one kind of line end."
            )
        raise TeacherCacheError(f"{path}, line {reader.line_num}: {fault}") from None


def _line_end(path: Path, encoding: str) -> str:
    """Return CR if the first line ends in that alone, as Excel for Mac saves it, and otherwise LF."""
    _, start = next(read_pieces(path, encoding, 2**18), (1, ""))
    return "\r" if re.match(r'(?:"[^"]*+"|[^\r\n])*+\r++[^\n]', start) else "\n"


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


def _heading(path: Path, lines: Iterable[str], wanted: set[str], delimiters: str) -> str:
    """Return the first non-blank line. Refuse it as a title if only a later line names a wanted column."""

    def names_one(line: str) -> bool:
        return any(fold(cell.strip().strip('"')) in wanted for cell in re.split(f"[{re.escape(delimiters)}]", line))

    filled = ((number, line) for number, line in enumerate(lines, 1) if line.strip(",; \t\n"))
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
