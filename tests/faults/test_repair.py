import shutil
from pathlib import Path

import pytest

import tiny
from teachercache import CacheConfig, TeacherCacheError, build_cache, sql

SHARD = "cache/parts/{:05d}/slot_logprobs/c/0/0"


@pytest.fixture
def sound(corpus, teacher, small_parts, monkeypatch):
    shutil.copy(corpus, "corpus.txt")
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("home").absolute()))  # so that no other test's corpus is found
    build_cache("corpus.txt", "cache", CacheConfig(teacher=teacher, exact=True))
    return tiny.contents(Path("cache"))


def swap(a, b):
    first = a.read_bytes()
    a.write_bytes(b.read_bytes())
    b.write_bytes(first)


HARMS = {
    "missing": lambda a, _: a.unlink(),
    "cut": lambda a, _: a.write_bytes(a.read_bytes()[:100]),
    "longer": lambda a, _: a.write_bytes(a.read_bytes() + b"\0"),
    "changed": lambda a, _: a.write_bytes(bytes(40) + a.read_bytes()[40:]),
    "swapped": swap,
}


@pytest.mark.parametrize("harm", HARMS)
def test_damage_is_named_stops_training_and_is_rebuilt_alone(tc, sound, harm):
    HARMS[harm](Path(SHARD.format(1)), Path(SHARD.format(2)))
    damaged = [SHARD.format(number) for number in (1, 2)[: 1 + (harm == "swapped")]]
    code, out, err = tc("cache", "verify", "cache")
    assert code == 1
    assert [line.split()[0] for line in out.splitlines()] == damaged
    assert "--repair" in err
    code, _, err = tc("train", "--from-cache", "cache", "--batch-size", 60)
    assert code == 1
    assert any(name in err for name in damaged)
    assert not sql("FROM metrics").num_rows

    untouched = Path(SHARD.format(0)).stat()
    assert list(tc("cache", "verify", "cache", "--repair", "--json").json["repaired"]) == damaged
    assert tiny.contents(Path("cache")) == sound
    assert Path(SHARD.format(0)).stat().st_mtime_ns == untouched.st_mtime_ns


def test_a_lost_manifest_is_restored_by_the_build_and_a_repair_runs_from_anywhere(tc, sound, teacher, monkeypatch):
    Path("cache/manifest.json").unlink()
    assert "keeps the parts" in tc("cache", "info", "cache").err
    assert "Nothing to do" in tc("cache", "build", "corpus.txt", "--out", "cache", "--teacher", teacher, "--exact").err
    Path(SHARD.format(1)).unlink()
    cache = Path("cache").absolute()
    monkeypatch.chdir("cache/parts")
    assert tc("cache", "verify", cache, "--repair").code == 0
    assert tiny.contents(cache) == sound


@pytest.mark.parametrize(
    ("harm", "files"),
    [
        ("missing", ["parts/00001/tail/c/0/0", "parts/00002/manifest.json", "parts/00003/zarr.json", "zarr.json"]),
        ("cut", ["parts/00000/hidden/c/0/0", "parts/00001/records/zarr.json", "teacher/tokenizer.json"]),
        ("cut", ["manifest.json", "parts/00002/manifest.json"]),
        ("changed", ["parts/00003/attention/c/0/0/0", "head.safetensors"]),
    ],
)
def test_the_same_build_mends_any_file(sound, teacher, harm, files):
    for file in files:
        HARMS[harm](Path("cache", file), None)
    build_cache("corpus.txt", "cache", CacheConfig(teacher=teacher, exact=True))
    assert tiny.contents(Path("cache")) == sound


def test_a_cache_too_large_to_read_whole_is_mended_where_a_file_is_cut(sound, teacher, monkeypatch):
    monkeypatch.setattr("teachercache.cache.store.parts.QUICK_BYTES", 0)
    HARMS["cut"](Path(SHARD.format(1)), None)
    build_cache("corpus.txt", "cache", CacheConfig(teacher=teacher, exact=True))
    assert tiny.contents(Path("cache")) == sound


def test_parts_that_lost_their_manifest_are_not_given_to_another_build(sound, teacher):
    HARMS["cut"](Path("cache/manifest.json"), None)
    before = tiny.contents(Path("cache"))
    with pytest.raises(TeacherCacheError, match="built from other inputs"):
        build_cache("corpus.txt", "cache", CacheConfig(teacher=teacher, top_k=3))
    assert tiny.contents(Path("cache")) == before


def test_a_lost_part_and_the_teachers_files_are_rebuilt(tc, sound):
    shutil.rmtree("cache/parts/00003")
    shutil.rmtree("cache/teacher")
    Path("cache/head.safetensors").write_bytes(b"")
    assert tc("cache", "verify", "cache", "--repair").code == 0
    assert tiny.contents(Path("cache")) == sound


def test_a_repair_needs_the_original_inputs(tc, sound):
    Path(SHARD.format(1)).unlink()
    Path("corpus.txt").rename("moved.txt")
    repair = ["cache", "verify", "cache", "--repair"]
    assert "name them with --corpus" in tc(*repair).err
    assert "checkpoint changed" in tc(*repair, "--corpus", "moved.txt", "--teacher", tiny.save("other", seed=1)).err
    assert "the corpus file a.txt changed" in tc(*repair, "--corpus", tiny.write_lines(Path("a.txt"), ["The cat"])).err
    assert tc(*repair, "--corpus", "moved.txt").code == 0
    assert tiny.contents(Path("cache")) == sound
