"""Open a file that may be compressed, as the ending of its name says."""

import bz2
import gzip
import lzma
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

from teachercache.errors import TeacherCacheError, gist

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

# Large dumps are made with `zstd --long=31`, whose window is over the library's default limit.
_open_zstd = partial(zstd.open, options={zstd.DecompressionParameter.window_log_max: 31})
COMPRESSIONS: dict[str, tuple[str, Callable[..., Any]]] = {
    ".gz": ("gzip", gzip.open),
    ".zst": ("Zstandard", _open_zstd),
    ".zstd": ("Zstandard", _open_zstd),
    ".bz2": ("bzip2", bz2.open),
    ".xz": ("xz", lzma.open),
}


def uncompressed(path: Path) -> Path:
    """The path without its compression's ending: `a.jsonl` for `a.jsonl.zst`."""
    return path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path


@contextmanager
def open_file(path: Path, mode: str, **options: Any) -> Iterator[IO[Any]]:
    """Open a file for reading. Truncated or corrupt compressed data raises a TeacherCacheError."""
    name, opener = COMPRESSIONS.get(path.suffix.lower(), (None, open))
    with opener(path, mode, **options) as file:
        if isinstance(binary := getattr(file, "buffer", file), bz2.BZ2File | lzma.LZMAFile):
            # These take a damaged part of a multi-part file for trailing junk, and end there with no error.
            binary._buffer.raw._trailing_error = ()  # type: ignore[union-attr]
        try:
            yield file
        except (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
            if name is None:
                raise
            raise TeacherCacheError(f"{path} is not a whole {name} file ({gist(error)}). Copy it again.") from None
