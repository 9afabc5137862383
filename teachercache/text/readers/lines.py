"""Decoded lines of a file that may be compressed."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path

from teachercache.errors import TeacherCacheError
from teachercache.text.readers.compression import open_file

MAX_LINE = 2**24  # characters, also of a cell and of an element of a JSON array
_NOT_TEXT = re.compile("[\x00\ud800-\udfff]")


def read_pieces(path: Path, encoding: str, size: int, newline: str | None = "\n") -> Iterator[tuple[int, str]]:
    """Yield numbered lines. One of more than `size` characters comes in several pieces. `newline` is as in `open`."""
    try:
        codec = codecs.lookup(encoding).name
        b"a".decode(codec, "ignore")  # refuses base64, idna and their like
    except (LookupError, UnicodeError):
        raise TeacherCacheError(
            f"--encoding {encoding!r} is unknown as an encoding of text. Try utf-8, utf-16 or cp1252."
        ) from None
    fix = f"not {encoding.upper()}. Pass --encoding, such as --encoding cp1252 or --encoding utf-16."
    number = 1
    try:
        # Bad bytes pass the decoder as surrogates, so that the message can name their line.
        with open_file(path, "rt", encoding=codec, errors="surrogateescape", newline=newline) as file:
            while piece := file.readline(size):
                if _NOT_TEXT.search(piece):
                    nul = " Or delete the NUL characters that it holds." if "\0" in piece else ""
                    raise TeacherCacheError(f"{path}, line {number}: {fix}{nul}")
                yield number, piece.removeprefix("\ufeff") if number == 1 else piece
                number += piece.endswith(newline or "\n")
    except UnicodeError:
        raise TeacherCacheError(f"{path}: {fix}") from None


def read_lines(path: Path, encoding: str, newline: str = "\n") -> Iterator[str]:
    """Yield lines with their endings. Only `newline` ends a line, and that or CRLF comes out as LF."""
    for number, line in read_pieces(path, encoding, MAX_LINE + 1, newline):
        if len(line) > MAX_LINE:
            raise TeacherCacheError(f"{path}, line {number}: over {MAX_LINE:,} characters. Split it into lines.")
        yield line[:-1].removesuffix("\r") + "\n" if line.endswith(newline) else line
