"""Decoded lines of a file that may be gzipped."""

import codecs
import gzip
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from teachercache.errors import TeacherCacheError, gist

MAX_LINE = 2**24  # characters, also of a cell and of an element of a JSON array
_NOT_TEXT = re.compile("[\x00\ud800-\udfff]")


def open_file(path: Path, mode: str, **options: Any) -> IO[Any]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    return opener(path, mode, **options)


def read_pieces(path: Path, encoding: str, size: int) -> Iterator[tuple[int, str]]:
    """Decoded lines with their numbers. A line of more than `size` characters comes in several pieces."""
    try:
        codec = codecs.lookup(encoding).name
    except LookupError:
        raise TeacherCacheError(f"--encoding {encoding!r} is unknown. Try utf-8, utf-16 or cp1252.") from None
    fix = f"not {encoding.upper()}. Pass --encoding, such as --encoding cp1252 or --encoding utf-16."
    number = 1
    try:
        # Bad bytes pass the decoder as surrogates, so that the message can name their line.
        with open_file(path, "rt", encoding=codec, errors="surrogateescape", newline="\n") as file:
            while piece := file.readline(size):
                if _NOT_TEXT.search(piece):
                    nul = " Or delete the NUL characters that it holds." if "\0" in piece else ""
                    raise TeacherCacheError(f"{path}, line {number}: {fix}{nul}")
                yield number, piece.removeprefix("\ufeff") if number == 1 else piece
                number += piece.endswith("\n")
    except UnicodeError:
        raise TeacherCacheError(f"{path}: {fix}") from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise TeacherCacheError(f"{path} is not a whole gzip file ({gist(error)}). Copy it again.") from None


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    """Yield lines with their endings. Only LF and CRLF end a line, and both come out as LF."""
    for number, line in read_pieces(path, encoding, MAX_LINE + 1):
        if len(line) > MAX_LINE:
            raise TeacherCacheError(f"{path}, line {number}: over {MAX_LINE:,} characters. Split it into lines.")
        yield line[:-2] + "\n" if line.endswith("\r\n") else line
