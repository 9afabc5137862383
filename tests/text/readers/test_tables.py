import csv
import gzip
import io
import json
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from teachercache import TeacherCacheError
from teachercache.text.readers import tables

TEXTS = ["The cat sat.", "007", "NA", "null", 'She said "no", twice; then left.', "Café 日本語\u2028\x0c\x85 end"]


def read(location, encoding="utf-8"):
    rows = (row for source in tables.find_sources(location) for row in tables.read_rows(source, ["text"], encoding))
    return [row.text("text", "") for row in rows]


def delimited(texts, delimiter=",", header="text"):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter).writerows([("id", header), *enumerate(texts)])
    return file.getvalue().replace("\r\n", "\n")


FILES = {
    "a.txt": "\n".join(TEXTS) + "\n",
    "a.train": "\n".join(TEXTS),
    "a.train.txt": "\n".join(TEXTS),
    "a [1] *.DEV": "\n".join(TEXTS),
    "a.jsonl": "\n\n".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) for text in TEXTS),
    "a.json": json.dumps([{"text": text} for text in TEXTS], indent=1),
    "strings.json": json.dumps(TEXTS),
    "a.csv": delimited(TEXTS),
    "semicolons.CSV": delimited(TEXTS, ";", " Text "),
    "spaced.csv": "id, text\n" + "".join('1, "{}"\n'.format(text.replace('"', '""')) for text in TEXTS),
    "padded.csv": ";;\n\n" + delimited(TEXTS, ";", "TEXT"),
    "a.tsv": delimited(TEXTS, "\t"),
    "unquoted.tsv": "id\ttext\n" + "".join(f'"x\t{text}\n' for text in TEXTS),
}
SAVINGS = {
    "clean": lambda text: text.encode(),
    "bom-crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_text(name, saving):
    path = Path(name + ".gz" * (saving == "gzip"))
    path.write_bytes(SAVINGS[saving](FILES[name]))
    assert read(path, "utf-16" if saving == "utf-16" else "utf-8") == TEXTS


def test_parquet_with_a_null():
    pq.write_table(pa.table({"id": range(7), "text": [*TEXTS, None]}), "a.parquet", row_group_size=2)
    assert read("a.parquet") == [*TEXTS, ""]


@given(st.lists(st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0\r")), max_size=5))
def test_any_text_survives_a_csv_file(tmp_path_factory, texts):
    path = tmp_path_factory.mktemp("csv") / "a.csv"
    path.write_text(delimited(texts), encoding="utf-8")
    assert read(path) == texts


def test_a_lone_carriage_return_ends_no_line():
    Path("a.txt").write_bytes(b"one\rtwo\r\nthree")
    assert read("a.txt") == ["one\rtwo", "three"]


def test_a_folder_is_its_data_files_in_order():
    for name in ("b.txt", "a/z.train", ".hidden/x.txt", "._b.txt", "README.md"):
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        Path("data", name).write_text(name)
    assert read("data") == ["a/z.train", "b.txt"]


def test_a_hub_data_set(monkeypatch):
    def load_dataset(repo, config, split):
        return datasets.Dataset.from_dict({"text": [repo, config, split]})

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert read("owner/news/3.0.0:validation") == ["owner/news", "3.0.0", "validation"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "fine\ncafé\n".encode("cp1252"), r"a.txt, line 2: not UTF-8. Pass --encoding"),
        ("a.txt", "text".encode("utf-16-le"), r"line 1: not UTF-8"),
        ("a.txt.gz", gzip.compress(b"text\n" * 999)[:-9], r"not a whole gzip file"),
        ("a.jsonl", b'{"text": "a"}\n{"text": \n', r"line 2: not JSON"),
        ("a.jsonl", b'{"body": "a"}\n', r"no column 'text'. Its columns are: 'body'"),
        ("a.jsonl", b'{"text": 7}\n', r"holds int values"),
        ("a.jsonl", b'{"text": "\\ud800"}\n', r"half of a surrogate pair"),
        ("a.json", b'[{"text": "a"},\n{"text"', r"line 2: not JSON"),
        ("a.csv", b"text\nOne, two\n", r"line 2: 2 cells under a header of 1"),
        ("a.csv", b'text\n"open\nmore\n', r"Put the cell in quotes"),
        ("a.csv", b"text\rOne\rTwo\r", r"a carriage return stands alone"),
        ("a.csv", b"text,text\na,b\n", r"two columns are named 'text'"),
        ("a.csv", b"My corpus\n\nid;Text\n1;a\n", r"line 1: 'My corpus' looks like a title above the header on line 3"),
        ("a.tsv", b"Made on\tMonday\ntext\tid\na\t1\n", r"looks like a title above the header on line 2"),
        ("a.jsonl", b'{"text": "a", "b": ' + b"[" * 300 + b"]" * 300 + b"}", r"line 1: nested over 256 deep"),
        ("a.json", b"[\n" + b"[" * 10**6, r"line 2: nested over 256 deep"),
        ("a.json", b'[{"text": "a", "n": ' + b"9" * 10**4 + b"}]", r"line 1: not JSON"),
        ("a.parquet", b"PAR1", r"cannot be read as Parquet"),
        ("a.xlsx", b"PK", r"unknown kind of file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_fault(name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(TeacherCacheError, match=message):
        read(name)


def test_an_endless_line_is_refused(monkeypatch):
    monkeypatch.setattr("teachercache.text.readers.lines.MAX_LINE", 10)
    Path("a.txt").write_text("short\n" + "x" * 11)
    with pytest.raises(TeacherCacheError, match="line 2: over 10 characters"):
        read("a.txt")


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_brackets_in_text_and_side_by_side_are_not_nesting(name):
    row = {"text": '\\"[{' * 300, "others": [[1, {"a": None}]] * 300}
    Path(name).write_text(json.dumps([row] if name == "a.json" else row))
    assert read(name) == [row["text"]]


def test_a_pattern_is_the_files_that_match():
    Path("my [data]").mkdir()
    for name in ("b.dev", "a.dev", "a.train"):
        Path("my [data]", name).write_text(name)
    assert read("my [data]/*.dev") == ["a.dev", "b.dev"]
