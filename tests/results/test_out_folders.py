"""We write over only our own files, and one process at a time."""

import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tiny
from teachercache import TeacherCacheError, sql
from teachercache.results.run_folder import RunFolder
from teachercache.storage.work import OutFolder
from teachercache.train import DistilConfig, ShrinkConfig, distil, shrink


@pytest.fixture
def makers(teacher, corpus):
    return {
        "shrink": lambda: shrink(teacher, corpus, "out", ShrinkConfig(layers=1, calibration_tokens=64)),
        "distil": lambda: distil(teacher, corpus, "out", DistilConfig(size=0.9)),
    }


@pytest.mark.parametrize("command", ["shrink", "distil"])
def test_an_out_folder_has_one_writer_and_is_not_known_by_a_files_name(makers, command):
    with OutFolder("out", "shrink").locked(), pytest.raises(TeacherCacheError, match="Another process is writing out"):
        makers[command]()
    Path("out").mkdir()
    Path(f"out/{command}.json").write_text("[]")
    with pytest.raises(TeacherCacheError, match=r"did not write\. Give --out a new folder"):
        makers[command]()
    assert tiny.contents(Path()) == {f"out/{command}.json": b"[]"}


def test_a_model_that_has_lost_a_file_is_not_called_done(makers):
    made = makers["shrink"]()
    Path("out/notes.txt").write_text("mine")
    assert makers["shrink"]() == made
    Path("out/model.safetensors").write_bytes(b"")
    with pytest.raises(TeacherCacheError, match=r"model\.safetensors is damaged or was edited"):
        makers["shrink"]()
    Path("out/config.json").unlink()
    with pytest.raises(TeacherCacheError, match=r"config\.json is gone. Restore it, or move out away"):
        makers["shrink"]()
    shutil.move("out", "old")
    assert makers["shrink"]() == made


def test_other_peoples_files_among_the_runs_are_neither_read_nor_warned_of(capsys):
    Path("runs/theirs/metrics").mkdir(parents=True)
    pq.write_table(pa.table({"value": [1]}), "runs/theirs/metrics/000000000.parquet")
    Path("format-3").write_text("mine")
    assert not sql("FROM metrics", ".")
    assert not capsys.readouterr().err
    with pytest.raises(TeacherCacheError, match="did not write"), RunFolder(".", "theirs").locked():
        pass
