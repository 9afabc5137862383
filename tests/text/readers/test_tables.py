import bz2
import csv
import gzip
import io
import json
import lzma
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from teachercache import TeacherCacheError
from teachercache.text.readers import tables
from teachercache.text.readers.formats import zstd
from teachercache.text.readers.sources import find_sources

TEXTS = ["The cat sat.", "007", "NA", "null", 'She said "no", twice; then left.', "Café 日本語\u2028\x0c\x85 end"]


def read(location, encoding="utf-8"):
    rows = (row for source in find_sources(location) for row in tables.read_rows(source, ["text"], encoding))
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
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    ".gz": lambda text: gzip.compress(text.encode()),
    ".zst": lambda text: zstd.compress(text.encode()),
}
COMPRESSORS = {".gz": gzip.compress, ".zst": zstd.compress, ".bz2": bz2.compress, ".xz": lzma.compress}


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_text(name, saving):
    path = Path(name + saving if saving in COMPRESSORS else name)
    path.write_bytes(SAVINGS[saving](FILES[name]))
    assert read(path, "utf-16" if saving == "utf-16" else "utf-8") == TEXTS


@given(st.lists(st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0\r")), max_size=5))
def test_any_text_survives_a_csv_file(tmp_path_factory, texts):
    path = tmp_path_factory.mktemp("csv") / "a.csv"
    path.write_text(delimited(texts), encoding="utf-8")
    assert read(path) == texts


@pytest.mark.parametrize(
    ("content", "lines"),
    [(b"one\rtwo\r\nthree", ["one\rtwo", "three"]), (b"one\rtwo\rthree\r\n", ["one", "two", "three"])],
)
def test_a_lone_carriage_return_ends_a_line_where_most_end_so(content, lines):
    Path("a.txt").write_bytes(content)
    assert read("a.txt") == lines


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.json", "a.csv"])
def test_the_size_of_a_block_changes_no_row(name, monkeypatch):
    Path(name).write_bytes(SAVINGS["bom-crlf"](FILES[name]))
    for size in range(2, 40):
        monkeypatch.setattr("teachercache.text.readers.formats._BLOCK", size)
        assert read(name) == TEXTS


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_json_numbers_are_pythons(name):
    row = {"text": "a", "id": 2**70, "weight": 0.1}
    Path(name).write_text(json.dumps([row] if name == "a.json" else row))
    assert [each.cells for each in tables.read_rows(Path(name), row)] == [row]


def test_a_text_may_hold_any_number_of_digits():
    text = "é" + "0123456789" * 1000
    Path("a.json").write_text(json.dumps([{"text": text, "id": 10**100}]))
    assert read("a.json") == [text]


def test_half_a_surrogate_pair_does_no_harm_in_another_column():
    Path("a.jsonl").write_text('{"text": "a", "title": "\\ud83d"}')
    assert read("a.jsonl") == ["a"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "fine\ncafé\n".encode("cp1252"), r"a.txt, line 2: not UTF-8. Pass --encoding"),
        ("a.txt", "text".encode("utf-16-le"), r"line 1: not UTF-8"),
        ("a.txt.gz", gzip.compress(b"text\n" * 999)[:-9], r"cannot be decompressed"),
        ("a.jsonl", b'{"text": "a"}\n{"text": \n', r"line 2: not JSON"),
        ("a.jsonl", b'{"body": "a"}\n', r"no column 'text'. Its columns are: 'body'"),
        ("a.jsonl", b'{"text": 7}\n', r"holds int values"),
        ("a.jsonl", b'{"text": "\\ud800"}\n', r"half of a surrogate pair"),
        ("a.json", b'[{"text": "a"},\n{"text"', r"row 2: not JSON"),
        ("a.csv", b"text\nOne, two\n", r"line 2: 2 cells under a header of 1"),
        ("a.csv", b'text\n"open\nmore\n', r"Put the cell in quotes"),
        ("a.csv", b"text\nOne\rTwo\n", r"a carriage return stands alone"),
        ("a.csv", b"sep=;\nid;text\n1;a;b\n", r"line 3: 3 cells under a header of 2"),
        ("a.arrow", b"text\nOne\n", r"cannot be read as Arrow"),
        ("a.csv", b"text,text\na,b\n", r"two columns are named 'text'"),
        ("a.csv", b"My corpus\n\nid;Text\n1;a\n", r"no column 'text'. Its columns are: 'My corpus'"),
        ("a.tsv", b"Made on Monday\ntext\tid\na\t1\n", r"line 2: 2 cells .* delete any title above the header"),
        ("a.jsonl", b'{"text": "a", "b": ' + b"[" * 300 + b"]" * 300 + b"}", r"line 1: nested over 200 deep"),
        ("a.json", b"[\n" + b"[" * 10**6, r"row 1: nested over 200 deep"),
        ("a.json", b'[{"text": "a", "n": ' + b"9" * 10**4 + b"}]", r"row 1: not JSON \(lexical error.*in quotes"),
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
    monkeypatch.setattr("teachercache.text.readers.formats.MAX_LINE", 10)
    monkeypatch.setattr("teachercache.text.readers.formats._BLOCK", 4)
    Path("a.txt").write_text("short\n" + "x" * 11)
    with pytest.raises(TeacherCacheError, match="line 2: over 10 characters"):
        read("a.txt")


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_brackets_in_text_and_side_by_side_are_not_nesting(name):
    row = {"text": '\\"[{' * 300, "others": [[1, {"a": None}]] * 300}
    Path(name).write_text(json.dumps([row] if name == "a.json" else row))
    assert read(name) == [row["text"]]


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", "\r\r\n"])
@pytest.mark.parametrize(
    ("name", "first", "delimiter"),
    [
        ("a.csv", "", ","),
        ("a.tsv", "", "\t"),
        ("a.csv", "sep=;", ";"),
        ("a.csv", '"SEP=|"', "|"),
        ("a.tsv", "sep=\t", "\t"),
    ],
)
def test_a_spreadsheets_line_ends_and_separator_line(name, first, delimiter, end):
    lines = [
        first,
        f"a, b, c{delimiter}text" if delimiter != "," else "id,text",
        f'1{delimiter}"One\ntwo"',
        f"2{delimiter}007",
    ]
    Path(name).write_bytes("".join(line + end for line in lines if line).encode("utf-8-sig"))
    rows = list(tables.read_rows(Path(name), ["text"]))
    assert [row.cells["text"] for row in rows] == ["One\ntwo", "007"]
    assert rows[-1].number == 4 + bool(first)


def test_a_quoted_carriage_return_stays_in_its_cell():
    Path("a.csv").write_bytes(b'"a\rb",text\n1,"One\rtwo"\n')
    assert read("a.csv") == ["One\rtwo"]


@pytest.mark.parametrize("ending", COMPRESSORS)
def test_compressed_parts_are_read_in_full_or_refused(ending):
    path = Path("a.jsonl" + ending)
    part = COMPRESSORS[ending](b'{"text": "a"}\n' * 3)
    path.write_bytes(part * 2)
    assert read(path) == ["a"] * 6
    cut = [(part * 2)[:size] for size in range(1, 2 * len(part)) if size != len(part)]
    for content in (*cut, b'{"text": "never compressed"}', part + b"?" + part[1:], part + part[:12] + b"?" * 40):
        path.write_bytes(content)
        with pytest.raises(TeacherCacheError, match=f"a.jsonl{ending} cannot be decompressed .* Copy it again"):
            read(path)


def test_a_zstandard_file_with_a_long_window():
    with zstd.open("a.txt.zst", "wb", options={zstd.CompressionParameter.window_log: 28}) as file:
        file.write(b"one\n")
    assert read("a.txt.zst") == ["one"]


def test_a_whole_file_is_one_document(monkeypatch):
    Path("a.md.gz").write_bytes(gzip.compress("# Café\r\n\r\none\rtwo\n".encode("utf-8-sig")))
    assert tables.read_whole(Path("a.md.gz"), "utf-8") == "# Café\n\none\ntwo\n"
    with pytest.raises(TeacherCacheError, match=r"a\.csv is a table"):
        tables.read_whole(Path("a.csv"), "utf-8")
    monkeypatch.setattr(tables, "MAX_LINE", 10)
    monkeypatch.setattr("teachercache.text.readers.formats._BLOCK", 4)
    Path("a.md").write_bytes(b"line\n" * 3 + b"\xff")  # the reading stops before the bad byte
    with pytest.raises(TeacherCacheError, match=r"a\.md has over 10 characters"):
        tables.read_whole(Path("a.md"), "utf-8")
