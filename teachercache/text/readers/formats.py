"""Which format and compression a file's name stands for, and opening such a file."""

import bz2
import gzip
import lzma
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


def uncompressed(path: Path) -> Path:
    """The path without its compression's ending: `a.jsonl` for `a.jsonl.zst`."""
    return path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path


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


@lru_cache  # it is asked for each row, and taking a path apart costs more than parsing the row
def format_of(path: Path) -> str:
    """The lower-case ending that is left without the compression's: ".csv" for `a.CSV.gz`."""
    return uncompressed(path).suffix.lower()


@lru_cache(1024)
def fold(name: str) -> str:
    """Normalise a column name, so that case and surrounding whitespace do not matter."""
    return name.strip().casefold()
