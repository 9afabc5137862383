"""One Parquet file of a table: written with a hash, and checked before any of it is used."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from teachercache.errors import TeacherCacheError, gist
from teachercache.results.schemas import SCHEMAS
from teachercache.runtime.files import staged
from teachercache.storage.migrations import WIDENED_TABLES
from teachercache.storage.seals import BLANK, check_seal, is_sealed, seal

# Each of these files says what a folder's other files were made from, so nothing can stand in for it.
DESCRIPTIONS = {"runs": "run", "models": "model", "jobs": "job"}
START_AGAIN = "Restore it. Or choose another --name, or move {} out of the results to start again."
_MADE_AGAIN = "Restore it, or move it away: the command that wrote it then makes it again."
_FIXES = {"metrics": "Restore it, or move it away: only the metrics in it are lost."}


def write_file(file: Path, table: pa.Table) -> None:
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(sink, table.schema, compression="zstd") as writer:
        writer.write_table(table)
        writer.add_key_value_metadata({"seal": BLANK})
    with staged(file) as draft:
        draft.write_bytes(seal(sink.getvalue().to_pybytes(), file.name))


def read_file(file: Path) -> pa.Table:
    with _checked(file) as data:
        table = _open(file, data).read()
        table.validate(full=True)
    return table


def check_file(file: Path) -> None:
    """Like `read_file`, but without decoding. Of a file with no hash, it checks only the footer."""
    with _checked(file) as data:
        if not is_sealed(data):
            _open(file, data)


@contextmanager
def _checked(file: Path) -> Iterator[bytes]:
    """Yield the file's bytes once they match its hash. A failure to decode them is damage too."""
    data = file.read_bytes()
    try:
        check_seal(data, file.name)
        yield data
    except (ValueError, OSError, pa.ArrowException) as error:
        table = file.parent.name
        describes = file.stem == DESCRIPTIONS.get(table)
        fix = START_AGAIN.format(file.parents[1]) if describes else _FIXES.get(table, _MADE_AGAIN)
        raise TeacherCacheError(f"{file} is damaged ({gist(error)}). {fix}") from None


def _open(file: Path, data: bytes) -> pq.ParquetFile:
    parquet = pq.ParquetFile(pa.BufferReader(data))
    table = file.parent.name
    found = parquet.schema_arrow.names
    expected = SCHEMAS[table].names
    if not set(found) <= set(expected) or (table not in WIDENED_TABLES and found != expected):
        raise ValueError(f"its columns are not those of {table}")
    return parquet
