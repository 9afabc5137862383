"""The decoded text of a file that may be compressed. It is checked and split in blocks, so that a line costs little."""

import re
from collections.abc import Iterator
from pathlib import Path

from teachercache.errors import TeacherCacheError
from teachercache.text.readers.formats import open_file

MAX_LINE = 2**24  # characters, also of a cell and of an element of a JSON array
_BLOCK = 2**18


def read_blocks(path: Path, encoding: str, newline: str | None = None) -> Iterator[str]:
    """Yield the text in blocks, without a byte-order mark. `newline` is as in `open`."""
    try:
        b"a".decode(encoding, "ignore")  # also refuses base64, idna and their like
    except (LookupError, ValueError):
        raise TeacherCacheError(f"--encoding {encoding!r} is unknown for text. Try utf-8, utf-16 or cp1252.") from None
    fix = f"not {encoding.upper()}. Pass --encoding, such as --encoding cp1252 or --encoding utf-16."
    number = 1
    try:
        # Bad bytes pass the decoder as surrogates, which do not encode. That tells their line.
        with open_file(path, "rt", encoding=encoding, errors="surrogateescape", newline=newline) as file:
            block = file.read(_BLOCK).removeprefix("\ufeff")
            while block:
                if "\0" in block:
                    number += block.count("\n", 0, block.index("\0"))
                    raise TeacherCacheError(f"{path}, line {number}: {fix} Or delete the NUL characters that it holds.")
                number += block.encode().count(b"\n")
                yield block
                block = file.read(_BLOCK)
    except UnicodeEncodeError as error:
        number += error.object.count("\n", 0, error.start)
        raise TeacherCacheError(f"{path}, line {number}: {fix}") from None
    except UnicodeError:
        raise TeacherCacheError(f"{path}: {fix}") from None


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    """Yield lines without their endings. A carriage return alone ends a line only in a file where most end so."""
    start = next(read_blocks(path, encoding, "\n"), "")
    unquoted = re.sub('"[^"]*"', "", start)  # a spreadsheet may break the lines inside a cell in another way
    mostly_cr = len(re.findall(r"\r[^\r\n]", unquoted)) > unquoted.count("\n")
    newline = None if mostly_cr or "\n" not in start else "\n"
    number = 1
    rest = ""
    for block in read_blocks(path, encoding, newline):
        lines = block.split("\n")
        lines[0] = rest + lines[0]
        if len(lines[0]) > MAX_LINE:  # the others are shorter than a block
            raise TeacherCacheError(f"{path}, line {number}: over {MAX_LINE:,} characters. Split it into lines.")
        rest = lines.pop()
        number += len(lines)
        for line in lines:
            yield line.removesuffix("\r")
    if rest:
        yield rest
