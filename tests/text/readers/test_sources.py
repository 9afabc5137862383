from pathlib import Path

import datasets
import pytest

from teachercache import TeacherCacheError
from teachercache.text.readers.compression import zstd
from teachercache.text.readers.tables import find_sources, read_location

TEXTS = [f"Row {n}." for n in range(6)]


def touch(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(name)


def found(location, **options):
    return [path.as_posix() for path in find_sources(location, **options)]


def read(location):
    return [row.text("text", "") for row in read_location(location, ["text"])]


def test_a_folder_is_its_data_files_in_order(capsys):
    touch("d/b.txt", "d/a/z.train", "d/a-b.txt", "d/.hidden/x.txt", "d/._b.txt", "d/README.md", "d/LICENSE", "d/get.py")
    assert found("d") == found("d", released=True) == ["d/a/z.train", "d/a-b.txt", "d/b.txt"]
    assert not capsys.readouterr().err


def test_a_pattern_is_the_files_that_match(capsys):
    touch("my [d]/b.dev", "my [d]/a.dev", "my [d]/wiki_00", "my [d]/x/y/c.dev", "my [d]/README.md", "my [d]/LICENSE")
    assert read("my [d]/*.dev") == ["my [d]/a.dev", "my [d]/b.dev"]
    assert read("my [d]/**/*.dev") == ["my [d]/a.dev", "my [d]/b.dev", "my [d]/x/y/c.dev"]
    assert read("my [d]/*") == ["my [d]/a.dev", "my [d]/b.dev", "my [d]/wiki_00", "my [d]/x/y/c.dev"]
    assert sorted(read("my [d]/**")) == read("my [d]/*") and not capsys.readouterr().err


def test_plain_and_compressed_files_are_both_read(capsys):
    Path("a.jsonl").write_text('{"text": "a"}')
    Path("b.jsonl.zst").write_bytes(zstd.compress(b'{"text": "b"}'))
    assert read(".") == ["a", "b"] and not capsys.readouterr().err
    touch("b.jsonl")
    find_sources(".")
    assert "b.jsonl, b.jsonl.zst are all read" in capsys.readouterr().err


def test_data_that_is_left_out_is_named_once(capsys):
    touch("d/a.txt", "d/b.xlsx", "d/c.tar.gz", "d/notes.md", "d/wiki_00", "elsewhere/e.txt")
    Path("d/link").symlink_to("../elsewhere")
    assert found("d") == found("d") == ["d/a.txt"]
    [warning] = capsys.readouterr().err.splitlines()
    assert "5 paths not read: d/b.xlsx, d/c.tar.gz, d/link, d/notes.md, d/wiki_00." in warning
    assert found("d/?.*") == ["d/a.txt"] and "d/b.xlsx, d/c.tar.gz." in capsys.readouterr().err
    with pytest.raises(TeacherCacheError, match=r"holds no data files, only d/notes\.md.*--whole-files"):
        find_sources("d/*.md")


def test_released_work_finds_the_files_that_it_began_with(capsys):
    touch("d/a.txt.gz", "d/b.jsonl.zst", "d/c.arrow", "d/e.txt.xz", "d/f.xlsx", "d/x/g.txt", "d/x/y/h.txt")
    assert found("d", released=True) == ["d/a.txt.gz", "d/x/g.txt", "d/x/y/h.txt"]
    assert found("d/**/*.txt", released=True) == ["d/x/g.txt"] and not capsys.readouterr().err
    with pytest.raises(TeacherCacheError, match="kinds that this work began with"):
        find_sources("d/c.arrow", released=True)


def test_whole_files_may_have_other_endings(capsys):
    touch("d/a.md", "d/b.rst.gz", "d/c.txt", "d/e.tex", "d/f.csv")
    assert found("d", whole_files=True) == ["d/a.md", "d/b.rst.gz", "d/c.txt", "d/f.csv"]
    assert "not read: d/e.tex." in capsys.readouterr().err
    assert found("d/e.tex", whole_files=True) == found("d/*.tex", whole_files=True) == ["d/e.tex"]


def test_a_saved_data_set_is_its_rows_alone(capsys):
    datasets.Dataset.from_dict({"text": TEXTS}).save_to_disk("d/saved", num_shards=3)
    datasets.load_from_disk("d/saved").map(lambda row: {"text": "changed"})  # leaves Arrow files in the folder
    touch("d/z.txt")
    capsys.readouterr()
    assert read("d/saved") == read("d/saved/*") == read("d/saved/*.arrow") == TEXTS
    assert read("d") == [*TEXTS, "d/z.txt"] and not capsys.readouterr().err
    touch("d/saved/more.txt")
    assert read("d/saved") == TEXTS and "not read: d/saved/more.txt" in capsys.readouterr().err
    Path("d/saved/data-00001-of-00003.arrow").unlink()
    with pytest.raises(TeacherCacheError, match=r"data-00001-of-00003\.arrow is missing"):
        find_sources("d")
    Path("d/saved/state.json").write_text("{")
    with pytest.raises(TeacherCacheError, match=r"state\.json is not as save_to_disk writes it"):
        find_sources("d")


def test_splits_are_never_pooled():
    rows = datasets.Dataset.from_dict({"text": TEXTS})
    datasets.DatasetDict(train=rows).save_to_disk("one")
    datasets.DatasetDict(train=rows, test=rows.select([4])).save_to_disk("d/two")
    assert read("one") == read("d/two/train") == TEXTS and read("d/two/test") == ["Row 4."]
    for location in ("d/two", "d", "d/two/*"):
        with pytest.raises(TeacherCacheError, match=r"2 splits .*: d/two/train, d/two/test\."):
            find_sources(location)
