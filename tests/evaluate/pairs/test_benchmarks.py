import gzip
import json
import lzma
from pathlib import Path

import pytest

from teachercache.evaluate import EvalConfig
from teachercache.evaluate.pairs.benchmarks import find_benchmarks


def blimp(*pairs, term="binding"):
    return "".join(
        json.dumps({"sentence_good": a, "sentence_bad": b, "linguistics_term": term}) + "\n" for a, b in pairs
    )


HEADER = "sentence_good,sentence_bad\n"
TEXT = "d/subj_agr_filtered.text"
GOLD = "d/subj_agr_filtered.gold"
LINZEN = {TEXT: "the keys to it are here . <eos>\nit is . <eos>\n", GOLD: "4\tare\tis\t1\n1\tis\tare\t0\n"}
CLEAN = {
    "blimp": (
        {"d/b.jsonl": blimp(("Él", "La"), ("c", "d")), "d/a.jsonl": blimp(("e", "f"), term="s-selection")},
        [("argument_structure", "a", 0, "e", "f"), ("binding", "b", 0, "Él", "La"), ("binding", "b", 1, "c", "d")],
    ),
    "zorro": (
        {"d/filler-gap-wh_question.txt": "bad .\ngood .\nworse .\nbetter .\n", "d/README.txt": "Zorro\n"},
        [
            ("filler-gap", "filler-gap-wh_question", 0, "good .", "bad ."),
            ("filler-gap", "filler-gap-wh_question", 1, "better .", "worse ."),
        ],
    ),
    "linzen": (
        LINZEN,
        [
            ("attractors_1", "attractors_1", 0, "the keys to it are here .", "the keys to it is here ."),
            ("attractors_0", "attractors_0", 1, "it is .", "it are ."),
        ],
    ),
    "pairs": (
        {"d/mine.csv": "Sentence_Bad,Sentence_Good,Task\n犬を走る,犬が走る,格\nNA , 007,\n"},
        [("格", "格", 0, "犬が走る", "犬を走る"), ("mine", "mine", 1, "007", "NA")],
    ),
}
SAVED = {
    "plain": lambda name, text: (name, text.encode()),
    "gzipped": lambda name, text: (f"{name}.gz", gzip.compress(text.encode())),
    "xz": lambda name, text: (f"{name}.xz", lzma.compress(text.encode())),
    "on Windows": lambda name, text: (name, text.replace("\n", "\r\n").encode("utf-8-sig")),
    "no last newline": lambda name, text: (name, text.rstrip().encode()),
    "blank last lines": lambda name, text: (name, f"{text}\n\n".encode()),
}


def write(files, saved="plain"):
    Path("d").mkdir()
    for name, content in (SAVED[saved](*file) for file in files.items()):
        Path(name).write_bytes(content)


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("flag", CLEAN)
def test_pairs_are_read_as_their_authors_mean_them(flag, saved):
    files, expected = CLEAN[flag]
    write(files, saved)
    [benchmark] = find_benchmarks(EvalConfig(**{flag: "d"}), "utf-8")
    assert [pair[:5] for pair in benchmark.read()] == expected


@pytest.mark.parametrize(
    ("flag", "files", "message"),
    [
        ("blimp", {"d/notes.txt": "x"}, "d holds no BLiMP file"),
        ("zorro", {"d/a.jsonl": "x"}, "d holds no Zorro file"),
        ("linzen", {TEXT: "it is"}, "no Linzen file named subj_agr_filtered.gold"),
        ("blimp", {"d/a.jsonl": blimp(("a", "b"), ("c", " "))}, "a.jsonl, line 2: sentence_bad is empty"),
        ("blimp", {"d/a.jsonl": blimp(("a", "b")) + '{"sentence_good": "c"}'}, "a.jsonl, line 2"),
        ("zorro", {"d/a-b.txt": "a\nb\nc\n"}, "a-b.txt, line 3: an odd number of lines"),
        ("zorro", {"d/a-b.txt": "a\n\nc\nd\n"}, "a-b.txt, line 2: the line is empty"),
        ("linzen", LINZEN | {GOLD: "4\tare\tis\t1\n"}, f"{TEXT}, line 2: {GOLD} has only 1"),
        ("linzen", LINZEN | {TEXT: "the keys to it are\n"}, f"{GOLD}, line 2: {TEXT} has only 1"),
        ("linzen", LINZEN | {GOLD: "4\tare\tis\t1\n1\tis\n"}, f"{GOLD}, line 2: expected the verb's index"),
        ("linzen", LINZEN | {GOLD: "3\tare\tis\t1\n1\tis\tare\t0\n"}, f"{TEXT}, line 1: word 3 is not 'are'"),
        ("pairs", {"d/a.csv": "sentence_good,bad\na,b\n"}, "no column 'sentence_bad'"),
        ("pairs", {"d/a.csv": f"{HEADER}a,b\n,d\n"}, "a.csv, line 3: sentence_good is empty"),
        ("pairs", {"d/a.csv": f"{HEADER}a,b\nc,{'x ' * 1500}\n"}, "a.csv, line 3: a sentence needs"),
        ("pairs", {"d/a.csv": HEADER}, "a.csv"),
        ("pairs", {"d/a.txt": "a\nb\n"}, "a.txt is plain text"),
        ("pairs", {"d/a.csv": f"task,phenomenon,{HEADER}t,p,a,b\nt,q,a,b\n"}, "line 3: the task 't' is under both"),
    ],
)
def test_bad_pairs_are_named_by_file_and_line_and_leave_nothing(tc, teacher, flag, files, message):
    write(files)
    code, out, err = tc("eval", teacher, f"--{flag}", "d")
    assert (code, out) == (1, "")
    assert message in err
    assert not Path("results").exists()


BABYLM = {
    "d/causative.jsonl": blimp(("a", "b")),
    "d/hypernym.jsonl": '{"sentence_good": "c", "sentence_bad": "d"}\n' * 2,
    "d/wh_island.jsonl": blimp(("e", "f")),
}


def test_babylms_supplement_is_scored_apart_from_blimp(tc, teacher):
    write(BABYLM)
    assert tc("eval", teacher, "--blimp", "d").code == 0
    rows = tc("sql", "SELECT benchmark, task FROM pair_scores ORDER BY task", "--json").json
    assert [row["benchmark"] for row in rows] == ["blimp", "blimp-supplement", "blimp-supplement", "blimp"]
    for task in ("causative", "wh_island"):
        Path(f"d/{task}.jsonl").unlink()
    assert [each.name for each in find_benchmarks(EvalConfig(blimp="d"), "utf-8")] == ["blimp-supplement"]


def test_a_partial_benchmark_is_scored_and_marked(tc, teacher):
    write(CLEAN["zorro"][0] | CLEAN["pairs"][0])
    shown = tc("eval", teacher, "--zorro", "d", "--pairs", "d/mine.csv").out
    assert [line.split()[:3] for line in shown.splitlines() if "ALL" in line] == [
        ["zorro", "ALL", "(partial)"],
        ["mine", "ALL", "2"],
    ]
    rows = tc("sql", "SELECT DISTINCT benchmark, partial FROM scores", "--json").json
    assert {row["benchmark"]: row["partial"] for row in rows} == {"zorro": True, "mine": False}
