"""A results folder survives disks, and people who copy, rename and delete things in it."""

import random
import shutil
from pathlib import Path

import pytest

import runs
import tiny
from teachercache import TeacherCacheError, sql
from teachercache.evaluate import EvalConfig, evaluate
from teachercache.results.run_folder import RunFolder
from teachercache.results.views import survey
from teachercache.train import report
from teachercache.train.reports.figures import charts
from teachercache.train.reports.study import StudyResults

A = Path("results/runs/a")
PAIRS = ("--pairs", tiny.PAIRS)
ROWS = "SELECT run, count(*) AS n FROM pair_scores GROUP BY run ORDER BY run"


@pytest.fixture(scope="module")
def made(tmp_path_factory, caches, held_out):
    with pytest.MonkeyPatch.context() as patch:
        root = tmp_path_factory.mktemp("made")
        patch.chdir(root)
        for seed, name in enumerate("ab"):
            runs.run(caches["bucket"], name, kd="logits", steps=2, seed=seed)
            evaluate(name, EvalConfig(pairs=tiny.PAIRS, perplexity=held_out))
    return root / "results"


@pytest.fixture(autouse=True)
def _results(made, _in_an_empty_folder):
    shutil.copytree(made, "results")


@pytest.fixture
def train_again(caches):
    return lambda name="a", **options: runs.run(caches["bucket"], name, kd="logits", steps=2, **{"seed": 0} | options)


def flip(file, place):
    data = bytearray(file.read_bytes())
    data[place] ^= 4
    file.write_bytes(data)


def counts():
    return dict(map(dict.values, sql(ROWS).to_pylist()))


def test_a_cut_file_spoils_no_other_run(tc):
    files = sorted(A.rglob("*.parquet"))
    assert len(files) == 4
    for file in files:
        file.write_bytes(file.read_bytes()[:-20])
    listed = tc("runs", "--json")
    assert {row["run"]: row["status"] for row in listed.json} == {"a": "damaged", "b": "finished"}
    for outcome in listed, tc("eval", "b", *PAIRS), tc("sql", ROWS):
        assert outcome.code == 0
        assert "Restore it" in outcome.err
        assert [outcome.err.count(f"{file} is damaged") for file in files] == [1] * 4
    assert list(StudyResults("results", "*").runs) == ["b"]


def test_every_flipped_bit_is_caught_or_changes_no_row():
    folder = RunFolder("results", "a")
    draw = random.Random(0)
    for file in sorted(A.rglob("*.parquet")):
        rows = folder.read(file.parent.name, file.stem)
        size = file.stat().st_size
        for place in [0, size - 5, size - 1, file.read_bytes().rindex(b"xxh3"), *draw.sample(range(size), 10)]:
            flip(file, place)
            if faults := survey(Path("results")).faults:
                assert [(x["run"], str(file) in x["fault"]) for x in faults] == [("a", True)]
            else:
                assert folder.read(file.parent.name, file.stem) == rows
            flip(file, place)


def test_damage_inside_a_file_with_no_hash_spoils_no_other_run(capsys):
    shutil.rmtree("results")
    shutil.unpack_archive(Path(__file__).parents[1] / "fixtures" / "cache-1-checkpoint-1-results-1.zip")
    file = Path("results/runs/finished/metrics/000000000.parquet")
    file.write_bytes(b"PAR1" + b"\xff" * 100 + file.read_bytes()[104:])
    names = set(sql("FROM metrics")["run"].to_pylist())
    assert names
    assert "finished" not in names
    assert f"{file} is damaged" in capsys.readouterr().err


def test_damaged_scores_are_refused_and_made_again_once_moved_away(tc, held_out):
    command = ("eval", "a", *PAIRS, "--perplexity", held_out, "--json")
    before = tc(*command).json
    for file in *A.glob("pair_scores/*"), *A.glob("perplexities/*"):
        flip(file, 50)
        refused = tc(*command)
        assert refused.code == 1
        assert f"{file} is damaged" in refused.err
        assert "move it away" in refused.err
        file.unlink()
    assert tc(*command).json == before


def test_scores_after_a_missing_file_are_made_again(monkeypatch):
    monkeypatch.setattr("teachercache.evaluate.pairs.pair_scores.BLOCK", 25)
    config = EvalConfig(pairs=tiny.PAIRS, name="blocks")
    before = evaluate("a", config)
    RunFolder("results", "blocks").files("pair_scores")[1].unlink()
    assert evaluate("a", config) == before
    assert counts()["blocks"] == 60


def test_a_copy_is_a_run_of_its_own_and_no_second_seed(train_again):
    name = "a copy (100%)"
    shutil.copytree(A, A.with_name(name))
    assert counts() == {"a": 60, "b": 60, name: 60}
    assert evaluate(name, EvalConfig(pairs=tiny.PAIRS)).scores[-1].n == 60
    assert train_again(name).model == (A.with_name(name) / "model").absolute()
    assert list(StudyResults("results", "*").runs) == ["a", "b"]


def test_a_copy_of_one_file_is_not_read_as_more_rows(capsys):
    [file] = A.glob("pair_scores/*")
    shutil.copy(file, file.with_stem(f"{file.stem} copy"))
    shutil.copy(file, file.with_name(f"._{file.name}"))
    assert counts() == {"a": 60, "b": 60}
    assert capsys.readouterr().err.count("Warning") == 1


def test_a_renamed_run_goes_by_its_new_name_and_a_deleted_one_is_gone(tc):
    A.rename(A.with_name("c"))
    assert [row["run"] for row in tc("runs", "--json").json] == ["c", "b"]
    assert tc("compare", "c", "b", "--json").json["differences"][-1]["n"] == 60
    shutil.rmtree(A.with_name("c"))
    assert counts() == {"b": 60}


def test_an_unfinished_run_resumes_under_its_new_name(monkeypatch, train_again, capsys):
    runs.crash_at(monkeypatch, 2)
    with pytest.raises(ZeroDivisionError):
        train_again("old", checkpoint_every=1)
    A.with_name("old").rename(A.with_name("new"))
    assert runs.weights(train_again("new").model).equal(runs.weights(A / "model"))
    assert "after step 1" in capsys.readouterr().err
    assert runs.metric("new") == runs.metric("a")
    assert not runs.metric("old")


@pytest.mark.parametrize("harm", ["model", "model/tokenizer.json", "flip"])
def test_a_lost_or_changed_model_is_never_a_success(harm, train_again):
    if harm == "flip":
        flip(A / "model/model.safetensors", -1)
    else:
        (A / harm).rename("elsewhere")
    for work in train_again, lambda: evaluate("a", EvalConfig(pairs=tiny.PAIRS, convention="paper")):
        with pytest.raises(TeacherCacheError, match=r"runs/a/model.* is (gone|damaged).* Restore it, or move"):
            work()
    if harm == "model":
        assert evaluate("a", EvalConfig(pairs=tiny.PAIRS)).scores[-1].n == 60  # its stored scores still stand


def test_a_deleted_description_is_caught(tc, train_again):
    (A / "runs/run.parquet").unlink()
    before = tiny.contents(A)
    with pytest.raises(TeacherCacheError, match=r"run\.parquet is gone"):
        train_again(lr=0.5)
    assert tiny.contents(A) == before
    assert {row["run"]: row["status"] for row in tc("runs", "--json").json} == {"a": "damaged", "b": "finished"}
    assert f"give {A / 'model'}" in tc("eval", "a", *PAIRS).err
    assert tc("eval", A / "model", *PAIRS).code == 0


def test_everything_with_results_is_listed(tc, teacher, corpus):
    evaluate(teacher, EvalConfig(pairs=tiny.PAIRS, name="scored"))
    answers = tc("generate", corpus, "--model", "a", "--out", "a.jsonl", "--limit", 1, "--max-new-tokens", 1, "--json")
    kinds = {"a": "train", "b": "train", "scored": "eval", answers.json["run"]: "generate"}
    assert {row["run"]: row["kind"] for row in tc("runs", "--json").json} == kinds


def test_a_report_writes_over_only_its_own_files(monkeypatch):
    monkeypatch.setattr("teachercache.train.reports.page.draw", lambda *_: b"image")
    study = StudyResults("results", "*")
    monkeypatch.setattr("teachercache.train.reports.page.StudyResults", lambda *_: study)
    made = report("first")
    for name in made.figures[0].name, "sentences-needed.csv", "index.html":
        out = Path(f"with-{name}")
        out.mkdir()
        (out / name).write_text("mine")
        with pytest.raises(TeacherCacheError, match=f"{name} exists"):
            report(out)
        assert tiny.contents(out) == {name: b"mine"}
    undrawn = next(x.stem for x in charts(study) if not x.points)
    theirs = Path("first", f"{undrawn}.csv")
    theirs.write_text("mine")
    assert report("first") == made
    assert theirs.read_text() == "mine"


def test_a_folder_of_someone_elses_is_left_alone(train_again):
    theirs = A.with_name("theirs") / "model"
    theirs.mkdir(parents=True)
    (theirs / "config.json").write_text("mine")
    with pytest.raises(TeacherCacheError, match="did not write"):
        train_again("theirs")
    assert tiny.contents(theirs.parent) == {"model/config.json": b"mine"}
    assert not sql("FROM damage")


@pytest.mark.parametrize("name", ["back\\slash", "back\\slash [1]*", "it's [1]"])
def test_the_results_may_be_moved_to_any_name(name):
    before = sql(ROWS)
    Path("results").rename(name)
    assert sql(ROWS, name) == before
