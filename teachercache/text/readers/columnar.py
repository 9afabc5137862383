"""The rows of a Parquet or Arrow file as Python objects. Memory holds one of the file's batches at a time."""

import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from teachercache.errors import TeacherCacheError, gist
from teachercache.text.readers.formats import fold, format_of, open_file

_ROWS = 256  # turned into Python objects at once


def read_records(path: Path, columns: Collection[str]) -> Iterator[dict[str, Any]]:
    """Yield each row's cells. Those outside `columns` are None, and are never decoded."""
    kind = format_of(path)[1:].title()
    wanted = set(map(fold, columns))
    try:
        with open_file(path, "rb") as handle:
            if kind == "Parquet":
                file = pq.ParquetFile(handle, buffer_size=2**20, pre_buffer=False)
                names = file.schema_arrow.names
                batches = file.iter_batches(_ROWS, columns=[name for name in names if fold(name) in wanted])
            else:
                names = []
                batches = _arrow_batches(handle)
            for batch in batches:
                blank = dict.fromkeys(names or batch.schema.names)
                chosen = batch.select([name for name in batch.schema.names if fold(name) in wanted])
                chosen.validate(full=True)  # Arrow has no checksums, and a damaged offset would crash the process
                nested = [field for field in chosen.schema if _holds_json(field.type)]
                for start in range(0, len(chosen), _ROWS):
                    for cells in chosen.slice(start, _ROWS).to_pylist(maps_as_pydicts="strict"):
                        yield blank | cells | {x.name: _parse_json(cells[x.name], x.type) for x in nested}
    except (pa.ArrowException, OSError, ValueError, KeyError) as error:
        raise TeacherCacheError(f"{path} cannot be read as {kind} ({gist(error)}). Copy it again.") from None


def _arrow_batches(handle: IO[bytes]) -> Iterator[pa.RecordBatch]:
    is_stream = handle.read(6) != b"ARROW1"
    handle.seek(0)
    if not is_stream:
        file = pa.ipc.open_file(handle)
        yield from map(file.get_batch, range(file.num_record_batches))
        return
    stream = pa.ipc.open_stream(handle)
    end = handle.tell()
    for batch in stream:
        end = handle.tell()
        yield batch
    # pyarrow takes a stream that was cut between two batches for a whole one.
    if handle.tell() == end:
        raise ValueError("it stops before its end marker")
    if handle.read(1):
        raise ValueError("there is data after its end marker")


def _holds_json(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.JsonType) or any(_holds_json(kind.field(i).type) for i in range(kind.num_fields))


def _parse_json(value: Any, kind: pa.DataType) -> Any:
    """Parse the parts of a value that have Arrow's JSON type, in which `datasets` keeps objects of mixed shapes."""
    if value is None or not _holds_json(kind):
        return value
    if isinstance(kind, pa.JsonType):
        return json.loads(value)
    if pa.types.is_struct(kind):
        return {field.name: _parse_json(value[field.name], field.type) for field in kind}
    if pa.types.is_map(kind):
        return {key: _parse_json(item, kind.item_type) for key, item in value.items()}
    return [_parse_json(item, kind.value_type) for item in value]
