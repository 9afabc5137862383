import json
from pathlib import Path

import datasets
import pytest
from locations import read_location

from teachercache import TeacherCacheError
from teachercache.text.readers.sources import find_sources
from teachercache.train.sweeps.cells import _located

ROWS = [{"id": n, "messages": [{"role": "user", "content": str(n)}]} for n in range(6)]
READ = [row | {"id": None} for row in ROWS]


@pytest.fixture
def loads(monkeypatch, tmp_path):
    """The calls of load_dataset, which gets any data set from two local files."""
    calls = []
    load = datasets.load_dataset
    for name, rows in {"a.jsonl": ROWS[:4], "b.jsonl": ROWS[4:]}.items():
        Path(name).write_text("\n".join(map(json.dumps, rows)))

    def load_dataset(repo, config, split, streaming):
        calls.append((repo, config, split, streaming))
        files = {split: "?.jsonl"} if split else {"train": "a.jsonl", "test": "b.jsonl"}
        return load("json", data_files=files, split=split, streaming=streaming, cache_dir=str(tmp_path))

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr("teachercache.text.readers.hub_sets._spools", {})
    return calls


def cells(location):
    return [row.cells for row in read_location(location, ["messages"])]


def test_a_data_set_is_streamed_once(loads):
    assert cells("owner/news/3.0.0:validation") == cells("owner/news/3.0.0:validation") == READ
    assert loads == [("owner/news", "3.0.0", "validation", True)]


def test_the_first_rows_are_read_without_the_rest(loads):
    Path("b.jsonl").write_text("{broken")
    assert cells("owner/news:train[:3]") == READ[:3]
    assert [row.place for row in read_location("owner/news[2:3]", ["id"])] == ["owner/news:train[2:3], row 3"]
    for _ in range(2):  # a reading that failed is not kept
        with pytest.raises(TeacherCacheError, match="owner/news:train could not be read to its end"):
            cells("owner/news")


def test_a_reading_that_stopped_early_is_not_kept(loads):
    next(read_location("owner/news", ["messages"]))
    assert cells("owner/news") == READ


def test_an_offline_machine_reads_the_downloaded_copy(loads, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    assert cells("owner/news:train[:2]") == READ[:2]
    assert loads == [("owner/news", None, "train", False)]


@pytest.mark.parametrize(("name", "split"), [("owner/news", "test"), ("owner/news:train", "train")])
def test_held_out_rows_come_from_a_held_out_split_unless_one_is_named(loads, name, split):
    [source] = find_sources(name, split="validation")
    assert source.split == split


@pytest.mark.parametrize("rows", [":10%", "-5:", "1:2:3"])
def test_rows_are_counted_from_the_start(rows):
    with pytest.raises(TeacherCacheError, match=r"as in train\[:5000\]"):
        find_sources(f"owner/news:train[{rows}]")


def test_a_sweep_leaves_the_name_as_it_is():
    assert _located("corpus", "owner/news:train[:5000]", Path("sweeps")) == "owner/news:train[:5000]"
