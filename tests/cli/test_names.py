"""Every MODEL may be a run, a flag at its default counts as given, and the small things of a terminal."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import runs
import tiny
from teachercache import TeacherCache, TeacherCacheError
from teachercache.evaluate import EvalConfig, evaluate
from teachercache.model import finding
from teachercache.model.fingerprints import weights_fingerprint
from teachercache.model.loading import NoSuchModelError
from teachercache.train import TrainConfig, train

STILL = {"pretrained": True, "lr": 0, "steps": 1}  # the result is the model that it started from


@pytest.fixture
def first(caches):
    return runs.run(caches["bucket"], "first", steps=1).model


def test_a_name_of_both_a_run_and_another_model_is_refused_by_every_command(tc, first, teacher, corpus):
    shutil.copytree(teacher, "first")
    for words in [
        ("eval", "first", "--perplexity", corpus),
        ("compare", "first", teacher, "--pairs", tiny.PAIRS),
        ("generate", corpus, "--model", "first", "--out", "answers.jsonl"),
        ("train", "--corpus", corpus, "--student", "first"),
        ("train", "--corpus", corpus, "--teacher", "first"),
        ("cache", "build", corpus, "--out", "cache", "--teacher", "first"),
        ("shrink", "first", corpus, "--out", "cut", "--layers", 1),
        ("distil", "first", corpus, "--out", "cut"),
    ]:
        assert "Give results/runs/first for the run, or ./first for the folder." in tc(*words).err, words
    assert finding.find_model("./first", "results").name == str(Path("first").resolve())
    assert finding.find_model("results/runs/first", "results").name == str(first.absolute())
    assert finding.find_input("first", "results", own="first") == "first"


def test_a_copy_of_a_runs_model_may_have_its_name_until_it_changes(first):
    shutil.copytree(first, "first")
    Path("first/README.md").write_text("A card.")
    assert finding.find_model("first", "results").run.name == "first"
    tiny.save("first", seed=5)
    with pytest.raises(TeacherCacheError, match="both a run and a folder"):
        finding.find_model("first", "results")


def test_a_folder_does_not_pass_as_the_hub_model_of_its_name(teacher):
    shutil.copytree(teacher, "owner/model")
    scored = finding.ModelSource("owner/model", scored={"model": "owner/model"})
    for source in scored, finding.ModelSource("owner/model", "abc"), finding.find_model("owner/model", "results", "v1"):
        with pytest.raises(TeacherCacheError, match="but a folder here has that name"):
            source.load()


def test_a_teacher_and_a_student_may_be_runs(tc, first, corpus):
    Path("results").rename("else\\where")
    model = Path("else\\where/runs/first/model").absolute()
    where = ("--results", "else\\where")
    assert tc("cache", "build", corpus, "--teacher", "first", "--out", "cache", "--limit", 4, *where).code == 0
    assert TeacherCache.open("cache").manifest.fingerprints.teacher_weights == weights_fingerprint(tiny.load(model))
    for data in {"corpus": corpus}, {"from_cache": "cache"}:
        trained = train(TrainConfig(teacher="first", student="first", **data, **STILL), "else\\where")
        assert runs.weights(trained.model).equal(runs.weights(model))


def test_a_run_does_not_hide_the_hub_model_that_it_starts_from(first):
    assert finding.find_input("first", "results", own="first") == "first"


def test_a_misspelt_run_gets_the_nearest_names(tc, first, corpus, monkeypatch):
    def load_config(name, _):
        raise NoSuchModelError("the Hub's error")

    monkeypatch.setattr(finding, "load_config", load_config)
    for words in [
        ("eval", "frist", "--perplexity", corpus),
        ("train", "--corpus", corpus, "--student", "frist"),
        ("cache", "build", corpus, "--out", "cache", "--teacher", "frist"),
        ("shrink", "frist", corpus, "--out", "cut", "--layers", 1),
        ("distil", "frist", corpus, "--out", "cut"),
    ]:
        assert tc(*words).err == "Error: results has no run 'frist'. Did you mean 'first'?\n"


def test_a_flag_at_its_default_counts_as_given(teacher):
    options = {"pairs": tiny.PAIRS, "limit": 1}
    evaluate(teacher, EvalConfig(name="half", precision="bf16", **options))
    assert evaluate("half", EvalConfig(**options)).run == "half"
    with pytest.raises(TeacherCacheError, match="--precision was 'bf16' and is now 'fp32'"):
        evaluate("half", EvalConfig(precision="fp32", **options))
    Path("a.csv").write_text("text,prompt,completion\nDogs bark.,Say.,No.\n")
    assert evaluate(teacher, EvalConfig(perplexity="a.csv", text_column="text")).perplexity["bytes"] == 10
    assert TrainConfig(cooldown=0.2).given("cooldown")
    assert not TrainConfig(**TrainConfig().model_dump()).given("cooldown")


def test_others_may_read_all_that_is_written(tc, teacher, corpus):
    before = os.umask(0o022)
    try:
        tc("cache", "build", corpus, "--teacher", teacher, "--out", "cache", "--limit", 4, "--exact")
        runs.run("cache", steps=1, validation=corpus, validation_sentences=2, save_dtype="bf16")
    finally:
        os.umask(before)
    assert not [file for file in Path().rglob("*") if not file.stat().st_mode & 0o004]


def test_help_shows_no_type_beside_a_switch(tc):
    for words in [], ["sql"], ["cache", "build"]:
        shown = tc(*words, "--help").out
        assert "--help" in shown
        assert "<bool>" not in shown


@pytest.mark.parametrize("closed", ["stream", "reader"])
def test_work_goes_on_when_stderr_is_closed(closed):
    work = "app.app.command('work')(lambda: [say('status'), os.write(2, b'x'), open('file', 'w').write('done')])"
    program = f"import os, teachercache.app as app, teachercache.__main__ as tc; say = app.say; {work}; tc.main()"
    pipe = os.pipe()
    os.close(pipe[0])
    close = (lambda: os.close(2)) if closed == "stream" else None
    code = subprocess.call([sys.executable, "-c", program, "work"], stderr=pipe[1], preexec_fn=close)
    os.close(pipe[1])
    assert (code, Path("file").read_text()) == (0, "done")


@pytest.mark.parametrize("module", ["rich", "typer"])
def test_ctrl_c_during_the_first_imports_gives_no_traceback(module):
    hook = f"lambda event, args: event == 'import' and args[0] == '{module}' and signal.raise_signal({signal.SIGINT:d})"
    program = "import signal, sys; signal.signal(signal.SIGINT, signal.default_int_handler); "  # a shell's & ignores it
    program += f"sys.addaudithook({hook}); from teachercache.__main__ import main; main()"
    done = subprocess.run([sys.executable, "-c", program, "runs"], capture_output=True, text=True)
    assert done.returncode == 130
    assert "Traceback" not in done.stderr
