import csv
import importlib
import io
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tiny
from teachercache import TeacherCache


def test_build_train_and_query(tc, corpus, teacher):
    build = ["cache", "build", corpus, "--out", "cache", "--teacher", teacher, "--top-k", 8, "--json"]
    assert tc(*build, "--dry-run").json["sentences"] == 60
    assert not Path("cache").exists()
    info = tc(*build).json
    mass = [row for record in TeacherCache.open("cache") for row in record.top_logprobs.exp().sum(1).tolist()]
    assert info["top_k_mass"] == pytest.approx(sum(mass) / len(mass), abs=1e-3)
    assert info["bytes"] == pytest.approx(sum(map(len, tiny.contents(Path("cache")).values())), rel=0.05)
    assert "Nothing to do" in tc(*build).err
    assert "bytes a token" in tc("cache", "info", "cache").out
    assert tc("cache", "verify", "cache", "--json").json["ok"]
    shown = tc("cache", "show", "cache", 3, "--json").json
    assert shown["text"] == corpus.read_text().splitlines()[shown["source_row"]]
    assert shown["text"] in tc("cache", "show", "cache", 3).out

    trained = tc("train", "--from-cache", "cache", "--json").json
    assert Path(trained["model"], "model.safetensors").is_file()
    assert [(row["run"], row["status"]) for row in tc("runs", "--json").json] == [(trained["run"], "finished")]
    [last] = tc("sql", "SELECT value FROM metrics WHERE name = 'ce' AND step = 2", "--json").json
    assert re.search(rf"ce at step 2 +{last['value']:.4g}\n", tc("train", "--from-cache", "cache").out)
    query = "SELECT sum(step) AS total FROM metrics WHERE name = 'loss'"
    assert tc("sql", query, "--format", "json").json == [{"total": 3}]
    assert tc("sql", "SELECT config->>'kd' AS kd, started FROM runs", "--json").json[0]["kd"] == "logits"


BUILD = "cache build --out out --teacher {teacher}"
TRAIN = "train --from-cache {bucket}"


@pytest.mark.parametrize(
    ("command", "cause", "fix"),
    [
        (f"{BUILD} nowhere.txt", "nowhere.txt: no such file", "Check the path"),
        (f"{BUILD} empty.txt", "empty.txt is empty", "Fill it"),
        (f"{BUILD} table.csv", "no column 'text'", "--text-column"),
        (f"{BUILD} latin.txt", "line 1: not UTF-8", "--encoding"),
        ("cache build {corpus} --out out --teacher ./nowhere/model/x", "Cannot load the model", "Give a folder"),
        (f"{BUILD} {{corpus}} --top-k 0", "--top-k 0", "greater than or equal to 1"),
        (f"{BUILD} {{corpus}} --top-k 401", "more than the teacher's 400", "Lower it"),
        (f"{BUILD} {{corpus}} --layers 2", "--layers 2", "from 0 to 1"),
        (f"{BUILD} {{corpus}} --shard 2/2", "--shard 2/2", "as in 0/4"),
        (f"{BUILD} {{corpus}} --device cuda:99", "not present", "Choose from"),
        (f"{BUILD} long.txt --max-length 5000", "the teacher takes 1,024", "--max-length 1024"),
        ("cache info out", "is not a cache", "tc cache build"),
        ("cache show {bucket} 60", "no record 60", "0 to 59"),
        ("train", "either --from-cache", "--corpus"),
        (f"{TRAIN} --kd attention", "no attention maps", "--kd logits"),
        (f"{TRAIN} --tail exact", "no exact tail", "--tail bucket"),
        (f"{TRAIN} --sentences 61", "--sentences 61", "1 to 60"),
        (f"{TRAIN} --max-length 64", "fixed at 1024", "Leave it out"),
        (f"{TRAIN} --patience 2", "need held-out text", "--validation"),
        (f"{TRAIN} --lr nan", "--lr nan", "finite"),
        ("train --from-cache {sampled} --kd both --head-map 9:9", "--head-map 9:9", "STUDENT:TEACHER"),
        ("sql SELEKT", "SELEKT", "The views are"),
    ],
)
def test_bad_input_gets_its_cause_and_fix_and_leaves_nothing(tc, caches, corpus, teacher, command, cause, fix):
    files = {"empty.txt": b"", "table.csv": b"a,b\n1,2\n", "latin.txt": b"caf\xe9", "long.txt": b"the " * 2000}
    for name, content in files.items():
        Path(name).write_bytes(content)
    code, out, err = tc(*(word.format(corpus=corpus, teacher=teacher, **caches) for word in command.split()))
    assert (code, out) == (1, "")
    assert cause in err
    assert fix in err
    assert {path.name for path in Path().iterdir()} == set(files)


def test_text_stays_text_in_a_terminal_and_a_spreadsheet(tc):
    query = "SELECT '=1+1' AS a, -1 AS a, '[red]' || chr(27) || '[2J' AS b"
    assert "[red]\\x1b[2J" in tc("sql", query).out
    header, row = csv.reader(io.StringIO(tc("sql", query, "--format", "csv").out))
    assert len(set(header)) == 3
    assert row[:2] == ["'=1+1", "-1"]


@pytest.mark.parametrize(
    ("words", "said", "also_unused"),
    [
        ("train --help", "--from-cache", {"duckdb", "pyarrow"}),
        ("sweep gone.toml", "gone.toml: no such file", set()),
        ("cache build gone.txt --out cache", "gone.txt: no such file", set()),
    ],
)
def test_help_and_a_misspelt_path_import_nothing_slow(words, said, also_unused):
    command = [sys.executable, "-X", "importtime", Path(__file__).parents[2] / "cli.py", *words.split()]
    done = subprocess.run(command, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert said in done.stdout + done.stderr
    assert "typer" in imported
    assert not imported & {"torch", "transformers", "zarr", *also_unused}


def test_the_reference_is_current():
    docs = Path(__file__).parents[2] / "docs"
    printed = subprocess.check_output([sys.executable, "-X", "utf8", docs / "reference.py"])
    assert printed == (docs / "reference.md").read_bytes(), "Run `make reference`."


@pytest.mark.parametrize("package", ["", ".evaluate", ".train", ".attribution"])
def test_the_exports_are_what_the_docs_describe(package):
    module = importlib.import_module(f"teachercache{package}")
    page = (Path(__file__).parents[2] / "docs" / "python.md").read_text(encoding="utf-8")
    imported = ", ".join(re.findall(rf"(?m)^from {module.__name__} import (.*)", page)).split(", ")
    assert set(imported) <= set(module.__all__)
    assert [name for name in module.__all__ if not (getattr(module, name) and re.search(rf"\b{name}\b", page))] == []


def test_a_misspelt_run_is_suggested(tc, caches, corpus):
    tc("train", "--from-cache", caches["bucket"], "--steps", 1, "--name", "my first")
    assert "has no run 'my frist'. Did you mean 'my first'?" in tc("eval", "my frist", "--perplexity", corpus).err
