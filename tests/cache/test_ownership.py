"""Other people's files are not written over, and ours are not read as input."""

import shutil
from pathlib import Path

import pytest

import tiny
from teachercache.cache.stored import is_cache
from teachercache.results.run_folder import RunFolder
from teachercache.text.readers.sources import find_sources

FOREIGN = {
    "a manifest": {"manifest.json": '{"name": "app", "format_version": 2}'},
    "a manifest that is no JSON": {"manifest.json": "", "parts/1/manifest.json": "{}"},
    "the Hub's locks": {".locks/models--a--b/0.lock": ""},
    "locks beside a model": {".locks/0": "", "teacher/config.json": "{}"},
}


def write(root, files):
    for name, text in files.items():
        Path(root, name).parent.mkdir(parents=True, exist_ok=True)
        Path(root, name).write_text(text)


@pytest.fixture
def build(tc, teacher):
    return lambda *words: tc("cache", "build", *words, "--teacher", teacher, "--limit=2")


@pytest.mark.parametrize("kind", FOREIGN)
def test_anothers_folder_is_not_a_cache_and_is_left_as_it_is(tc, build, corpus, kind):
    write("theirs", FOREIGN[kind])
    before = tiny.contents(Path("theirs"))
    for code, _, err in (
        build(corpus, "--out=theirs"),
        build(corpus, "--out=theirs", "--dry-run"),
        tc("cache", "verify", "theirs", "--repair"),
    ):
        assert code == 1
        assert "not a cache" in err
        assert "Delete" not in err
        assert "Move" not in err
    assert tiny.contents(Path("theirs")) == before
    assert not is_cache("theirs")


def test_a_cache_inside_its_corpus_resumes_from_any_state(tc, build, corpus):
    write("data", {"a.txt": corpus.read_text()})
    Path("data/cache/.locks").mkdir(parents=True)  # stopped at once
    assert build("data", "--out=data/cache").code == 0
    sound = tiny.contents(Path("data/cache"))
    manifest = Path("data/cache/manifest.json")

    shutil.rmtree("data/cache/.locks")  # as in a copy that left hidden files out
    manifest.write_bytes(bytes(100))
    assert "Nothing to do" in build("data", "--out=data/cache").err

    shutil.rmtree("data/cache/parts")  # stopped while the teacher's files were written
    manifest.unlink()
    code, _, err = build("data", "--out=data/cache")
    assert code == 0
    assert "Warning" not in err
    assert tiny.contents(Path("data/cache")) == sound


@pytest.mark.parametrize("location", ["d", "d/*"])
def test_no_output_is_found_among_the_data(caches, capsys, location):
    theirs = ["d/a.txt", "d/format-1.txt", "d/other/manifest.json", "d/other/runs/b.txt"]
    write(".", dict.fromkeys([*theirs, "d/student/config.json", "d/student/distil.json", "d/teachercache-copy/a"], "x"))
    shutil.copytree(caches["exact"], "d/other/cache")
    for results in ("d", "d/results"):
        with (run := RunFolder(results, "run")).locked():
            run.write("jobs", "job", [{}])
    assert [path.as_posix() for path in find_sources(location)] == theirs
    assert find_sources("d/**/*.json") == [Path("d/other/manifest.json")]
    assert not capsys.readouterr().err
    assert find_sources("d/runs/run/jobs/*.parquet") == [Path("d/runs/run/jobs/job.parquet")]  # asked for


def test_a_cache_that_is_given_as_a_corpus_is_named(tc, caches, teacher):
    err = tc("train", "--corpus", caches["bucket"], "--teacher", teacher).err
    assert "is a cache" in err
    assert "pass --from-cache in place of --corpus" in err
    assert tc("train", "--from-cache", caches["bucket"], "--steps=1").code == 0
