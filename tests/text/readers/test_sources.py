import gzip
import shutil
from pathlib import Path

import datasets
import pytest
from locations import read_location

from teachercache import TeacherCacheError
from teachercache.text.readers.formats import zstd
from teachercache.text.readers.sources import find_sources

TEXTS = [f"Row {n}." for n in range(6)]


def touch(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(name)


def found(location, **options):
    return [path.as_posix() for path in find_sources(location, **options)]


def read(location, **options):
    return [row.text("text", "") for row in read_location(location, ["text"], **options)]


def test_a_folder_is_its_data_files_in_order(capsys):
    touch("d/b.txt", "d/a/z.train", "d/a-b.txt", "d/.hidden/x.txt", "d/._b.txt", "d/README.md", "d/LICENSE", "d/get.py")
    assert found("d") == ["d/a/z.train", "d/a-b.txt", "d/b.txt"]
    assert not capsys.readouterr().err


def test_a_pattern_is_the_files_that_match(capsys):
    touch("my [d]/b.dev", "my [d]/a.dev", "my [d]/wiki_00", "my [d]/x/y/c.dev", "my [d]/README.md", "my [d]/LICENSE")
    assert read("my [d]/*.dev") == ["my [d]/a.dev", "my [d]/b.dev"]
    assert read("my [d]/**/*.dev") == ["my [d]/a.dev", "my [d]/b.dev", "my [d]/x/y/c.dev"]
    assert read("my [d]/*") == ["my [d]/a.dev", "my [d]/b.dev", "my [d]/wiki_00", "my [d]/x/y/c.dev"]
    assert sorted(read("my [d]/**")) == read("my [d]/*")
    assert not capsys.readouterr().err


def test_a_compressed_copy_is_read_once_and_a_namesake_with_other_rows_too(capsys):
    Path("a.txt").write_text("a")
    Path("a.txt.gz").write_bytes(gzip.compress(b"a"))
    Path("b.txt.gz").write_bytes(gzip.compress(b"b"))
    Path("b.txt.zst").write_bytes(zstd.compress(b"other"))
    assert read(".") == ["a", "b", "other"]
    assert "copies of files that are: a.txt.gz." in capsys.readouterr().err
    assert read("a.*") == ["a"]


def test_data_that_is_left_out_is_named_once(capsys):
    touch("d/a.txt", "d/b.xlsx", "d/c.tar.gz", "d/notes.md", "d/wiki_00", "elsewhere/e.txt")
    Path("d/link").symlink_to("../elsewhere")
    assert found("d") == found("d") == ["d/a.txt"]
    [warning] = capsys.readouterr().err.splitlines()
    assert "5 paths not read: d/b.xlsx, d/c.tar.gz, d/link, d/notes.md, d/wiki_00." in warning
    assert found("d/?.*") == ["d/a.txt"]
    assert "d/b.xlsx, d/c.tar.gz." in capsys.readouterr().err
    with pytest.raises(TeacherCacheError, match=r"holds no data files, only d/notes\.md.*--whole-files"):
        find_sources("d/*.md")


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
    assert read("d") == [*TEXTS, "d/z.txt"]
    assert not capsys.readouterr().err
    touch("d/saved/more.txt")
    assert read("d/saved") == TEXTS
    assert "not read: d/saved/more.txt" in capsys.readouterr().err
    Path("d/saved/data-00001-of-00003.arrow").unlink()
    with pytest.raises(TeacherCacheError, match=r"saved is not as save_to_disk writes it .*data-00001-of-00003"):
        find_sources("d")
    Path("d/saved/state.json").write_text("{")
    with pytest.raises(TeacherCacheError, match=r"saved is not as save_to_disk writes it"):
        find_sources("d")


def test_a_saved_dictionary_gives_one_split():
    rows = datasets.Dataset.from_dict({"text": TEXTS})
    datasets.DatasetDict(train=rows, test=rows.select([4]), unsupervised=rows).save_to_disk("d/saved")
    assert read("d") == read("d/saved") == read("d/saved/train") == TEXTS
    assert read("d/saved/test") == read("d/saved", split="validation") == ["Row 4."]
    shutil.rmtree("d/saved/train")
    with pytest.raises(TeacherCacheError, match="saved is not as save_to_disk writes it"):
        find_sources("d")
    datasets.DatasetDict(seen=rows, unseen=rows).save_to_disk("other")
    with pytest.raises(TeacherCacheError, match=r"several splits.*: other/seen, other/unseen\."):
        find_sources("other")


# The files for training, for validation and for testing, and those that are never read.
LAYOUTS = [
    ("data/train-00000-of-00002.parquet data/train-00001-of-00002.parquet", "", "data/test-00000-of-00001.parquet", ""),
    ("train-00000-of-00001-a0b1c2.parquet", "", "test-00000-of-00001-f3e4d5.parquet", "more-00000-of-00001.parquet"),
    ("train_sft-00000-of-00001.parquet", "", "test_sft-00000-of-00001.parquet", ""),
    ("en/c4-train.00000-of-01024.json.gz", "en/c4-validation.00000-of-00008.json.gz", "", ""),
    ("train.jsonl", "validation.jsonl", "test.jsonl", "all.jsonl"),
    ("Training.JSONL", "dev.jsonl", "eval.jsonl", ""),
    ("train/a.txt train/the-test-of-time.txt", "val/a.txt", "test/a.txt", ""),
    ("books.txt x_train.csv", "x_valid.csv", "x_test.csv", "x.csv"),
    ("cbt.train qed.train", "cbt.dev qed.dev", "cbt.test", ""),
    ("cbt.train.txt", "cbt.dev.txt", "cbt.test.txt", ""),
    ("babylm_10M/cbt.train", "babylm_dev/cbt.dev", "babylm_test/cbt.test", ""),
    ("train_10M/a.txt", "dev/a.txt", "", ""),
    ("train-v2.0.json", "dev-v2.0.json", "", ""),
    ("trainData.json", "", "testset.json", ""),
    ("nli_train.jsonl notes.txt", "nli_dev_matched.jsonl nli_dev_mismatched.jsonl", "", ""),
    ("alpaca_train.json", "", "my_held-out.json", ""),
    ("data.jsonl", "", "test.jsonl", ""),
    ("more.jsonl train.jsonl", "", "gsm8k_test.jsonl", ""),
    ("books/a.txt training_data/train.jsonl", "", "training_data/test.jsonl", ""),
    ("a.txt b.txt c.txt train.txt", "", "test.txt", ""),
]


@pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: layout[0])
def test_a_folder_of_splits_gives_the_one_that_is_wanted(layout, capsys):
    train, validation, test, others = ([f"d/{name}" for name in names.split()] for names in layout)
    touch(*train, *validation, *test, *others)
    assert found("d") == train
    assert "Reading only the train split" in capsys.readouterr().err
    assert found("d", split="validation") == (validation or test)
    assert found("d", split="test") == (test or validation)
    assert sorted(found("d", split=None)) == sorted(found("d/**")) == sorted([*train, *validation, *test, *others])


@pytest.mark.parametrize(
    "names",
    [
        "dog-training.txt emma.txt the-acid-test.txt",
        "emma.txt the-test-of-time.txt the-train-robbers.txt",
        "emma.txt testing-the-waters.txt training-dogs.txt",
        "alpaca_eval_gpt4.json llama.json",
        "alpaca_eval/a.json mt_bench_dev.json",
        "agreement_test.csv binding.csv",
        "contest.txt constrained.txt interval.txt",
        "books.txt train.txt",
        "test-00000-of-00002.parquet test-00001-of-00002.parquet",
    ],
)
@pytest.mark.parametrize("split", ["train", "test"])
def test_a_word_that_names_no_choice_of_split_loses_no_file(names, split, capsys):
    touch(*(f"test/{name}" for name in names.split()))
    assert len(found("test", split=split)) == len(names.split())
    assert not capsys.readouterr().err
