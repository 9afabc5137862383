"""Opening a file as its name says: its format, its compression, and then its bytes, its text or its lines.

Text is checked and split in blocks, so that a line costs little.
"""

import bz2
import gzip
import lzma
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from teachercache.errors import TeacherCacheError, gist

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

# Large dumps are made with `zstd --long=31`. fsspec and pyarrow refuse such a window, and have no option for it.
_open_zstd = partial(zstd.open, options={zstd.DecompressionParameter.window_log_max: 31})
COMPRESSIONS = {".gz": gzip.open, ".zst": _open_zstd, ".zstd": _open_zstd, ".bz2": bz2.open, ".xz": lzma.open}
LINE_FORMATS = (".txt", ".text", ".train", ".dev", ".test", ".valid")
TABLE_FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow")
FORMATS = (*LINE_FORMATS, *TABLE_FORMATS)
MAX_LINE = 2**24  # characters, also of a cell and of an element of a JSON array
_BLOCK = 2**18


def uncompressed(path: Path) -> Path:
    """The path without its compression's ending: `a.jsonl` for `a.jsonl.zst`."""
    return path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path


@lru_cache  # it is asked for each row, and taking a path apart costs more than parsing the row
def format_of(path: Path) -> str:
    """The lower-case ending that is left without the compression's: ".csv" for `a.CSV.gz`."""
    return uncompressed(path).suffix.lower()


@lru_cache(1024)
def fold(name: str) -> str:
    """Normalise a column name, so that case and surrounding whitespace do not matter."""
    return name.strip().casefold()


@contextmanager
def open_file(path: Path, mode: str, **options: Any) -> Iterator[Any]:
    """Open a file for reading. Truncated or corrupt compressed data raises a TeacherCacheError."""
    opener: Any = COMPRESSIONS.get(path.suffix.lower(), open)
    with opener(path, mode, **options) as file:
        binary = getattr(file, "buffer", file)
        if isinstance(binary, bz2.BZ2File | lzma.LZMAFile):
            # These take a damaged part of a multi-part file for trailing junk, and end there with no error.
            binary._buffer.raw._trailing_error = ()  # type: ignore[union-attr]
        try:
            yield file
        except (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
            if opener is open:
                raise
            raise TeacherCacheError(f"{path} cannot be decompressed ({gist(error)}). Copy it again.") from None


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
