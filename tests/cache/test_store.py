import json
import re
import shutil
from pathlib import Path

import fsspec
import numpy as np
import pytest
import torch
import zarr
from hypothesis import given
from hypothesis import strategies as st

import tiny
from teachercache import CacheConfig, TeacherCache, TeacherCacheError, build_cache
from teachercache.cache import plan
from teachercache.cache.store.arrays import ArrayReader, ArrayWriter, Encoding
from teachercache.cache.store.folder import Folder


@given(st.lists(st.integers(1, 3000), min_size=1, max_size=4), st.sampled_from([(), (5,), (3, 4)]), st.data())
def test_any_run_of_rows_reads_back(tmp_path_factory, pieces, row_shape, data):
    root = tmp_path_factory.mktemp("array")
    encoding = Encoding(dtype="float32", row_shape=row_shape)
    rows = np.random.default_rng(0).random((sum(pieces), *row_shape), np.float32)
    writer = ArrayWriter(root / "a", encoding, len(rows), 10)
    for piece in np.split(rows, np.cumsum(pieces)[:-1]):
        writer.append(piece)
    reader = ArrayReader(Folder(root), "a", encoding, writer.finish())
    start = data.draw(st.integers(0, len(rows) - 1))
    stop = data.draw(st.integers(start + 1, len(rows)))
    assert np.array_equal(reader.read(start, stop), rows[start:stop])
    assert np.array_equal(zarr.open(root / "a", mode="r")[start:stop], rows[start:stop])


@pytest.mark.parametrize("dtype", ["bool", "uint8", "uint16", "uint32", "int64", "float16"])
def test_plain_zarr_reads_every_type(dtype):
    rows = np.arange(7).astype(dtype)
    writer = ArrayWriter(Path("array"), Encoding(dtype=dtype), len(rows), 1)
    writer.append(rows)
    writer.finish()
    assert np.array_equal(zarr.open("array", mode="r")[:], rows)


def test_plain_zarr_reads_a_record_as_the_docs_say(caches):
    part = zarr.open(caches["sampled"], mode="r")["parts/00000"]
    record = TeacherCache.open(caches["sampled"])[5]
    start, length, cell_start, _, source_row = part["records"][5]
    assert source_row == record.source_row
    assert part["input_ids"][start + 5 : start + 5 + length + 1].tolist() == record.input_ids.tolist()
    assert part["slot_ids"][start : start + length, :8].tolist() == record.top_ids.tolist()
    assert np.array_equal(part["attention"][cell_start + length * (length + 1) // 2 - 1], record.attention[..., -1, -1])


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


HARMS = {"deleted": Path.unlink, "cut": lambda path: path.write_bytes(path.read_bytes()[:-20]), "flipped": flip}


@pytest.mark.parametrize("harm", HARMS)
def test_damage_to_any_file_is_named_and_never_read_as_data(caches, harm):
    shutil.copytree(caches["exact"], "cache", ignore=shutil.ignore_patterns(".locks"))
    assert TeacherCache.open("cache").verify() == {}
    for name, content in tiny.contents(Path("cache")).items():
        HARMS[harm](Path("cache", name))
        if name != "manifest.json":
            assert list(TeacherCache.open("cache").verify()) == [f"cache/{name}"]
        if not name.endswith("zarr.json"):  # only plain Zarr needs those
            with pytest.raises(TeacherCacheError, match=re.escape(name)):
                cache = TeacherCache.open("cache")
                cache.teacher_config()
                list(cache.loader())
        Path("cache", name).write_bytes(content)


def test_swapped_parts_are_refused(corpus, teacher, small_parts):
    build_cache(corpus, "cache", CacheConfig(teacher=teacher))
    for old, new in [("00000", "x"), ("00001", "00000"), ("x", "00001")]:
        Path("cache/parts", old).rename(Path("cache/parts", new))
    with pytest.raises(TeacherCacheError, match="belongs to another part"):
        TeacherCache.open("cache")[0]


def test_a_newer_format_is_refused(caches):
    Path("manifest.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(TeacherCacheError, match=r"format version 99.*Upgrade"):
        TeacherCache.open(".")


def test_a_cache_opens_through_fsspec(caches):
    fsspec.filesystem("memory").put(f"{caches['exact']}/", "/bucket/cache", recursive=True)
    remote = TeacherCache.open("memory://bucket/cache")
    local = TeacherCache.open(caches["exact"])
    assert torch.equal(remote[7].probs(), local[7].probs())
    assert remote.tokenizer.get_vocab() == local.tokenizer.get_vocab()


def test_the_number_of_files_is_bounded_however_large_the_corpus(teacher, small_parts, monkeypatch):
    monkeypatch.setattr(plan, "MOST_PARTS_BUILT", 3)
    build_cache(tiny.write_lines(Path("a.txt"), tiny.LINES), "cache", CacheConfig(teacher=teacher, exact=True))
    assert len(tiny.contents(Path("cache/parts"))) == 3 * 16 + 1
