import gzip
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from locations import read_location

from teachercache import TeacherCacheError

ROWS = [{"id": n, "Messages": [{"role": "user", "content": f"Café {n}"}] if n else None} for n in range(600)]
WRITERS = {"stream.arrow": pa.ipc.new_stream, "file.arrow": pa.ipc.new_file, "a.parquet": pq.ParquetWriter}


def write(name):
    table = pa.Table.from_pylist(ROWS)
    with WRITERS[name](name, table.schema) as writer:
        writer.write_table(table, 400)
    return Path(name).read_bytes()


def cells(location, *columns):
    return [row.cells for row in read_location(location, columns)]


@pytest.mark.parametrize("name", WRITERS)
def test_wanted_columns_are_python_objects_and_the_others_are_named(name):
    Path(name + ".gz").write_bytes(gzip.compress(write(name)))
    assert cells(name, "messages", "tools") == cells(name + ".gz", "messages") == [row | {"id": None} for row in ROWS]
    assert cells(name, "text") == [{"id": None, "Messages": None}] * len(ROWS)


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("lost", [1, 8, 100])
def test_a_file_cut_short_is_refused(name, lost):
    Path(name).write_bytes(write(name)[:-lost])
    with pytest.raises(TeacherCacheError, match=f"{name} cannot be read as"):
        cells(name, "messages")


@pytest.mark.parametrize("damage", [lambda data: data * 2, lambda data: data.replace("é".encode(), b"\xff\xff")])
def test_a_damaged_arrow_stream_is_refused(damage):
    Path("stream.arrow").write_bytes(damage(write("stream.arrow")))
    with pytest.raises(TeacherCacheError, match="cannot be read as Arrow"):
        cells("stream.arrow", "messages")


@pytest.mark.skipif(not hasattr(datasets, "Json"), reason="this version of datasets has no JSON type")
def test_objects_of_mixed_shapes_are_parsed():
    row = {"messages": [{"content": "Hi"}, {"calls": [1]}], "tools": {"spec": {"a": 1}, "name": "[]"}}
    tools = {"spec": datasets.Json(), "name": datasets.Value("string")}
    rows = datasets.Dataset.from_list([row], datasets.Features(messages=datasets.List(datasets.Json()), tools=tools))
    rows.save_to_disk("saved")
    rows.to_parquet("a.parquet")
    assert cells("saved", *row) == cells("a.parquet", *row) == [row]
