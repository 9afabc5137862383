import json
import os
import signal
from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

import chats
import tiny
from teachercache import TeacherCache, TeacherCacheError, sql
from teachercache.evaluate import EvalConfig, evaluate
from teachercache.model.finding import ModelSource
from teachercache.train import DistilConfig, distil
from teachercache.train.distilling import budget, planning, precision, rate
from teachercache.train.distilling.budget import Speeds, divide
from teachercache.train.run.step import Learner


@pytest.fixture(autouse=True)
def fixed_speeds(monkeypatch):
    """A minute is worth about 6,000 tokens, however fast this machine is."""
    monkeypatch.setattr(planning, "TRIAL_SECONDS", 0)
    monkeypatch.setattr(planning, "divide", lambda _, __, *rest: divide(60, Speeds(0.002, 0.006, 0), *rest))
    monkeypatch.setattr(planning, "RECIPE", planning.RECIPE | {"lr": 2e-3})
    monkeypatch.setattr(budget, "STEP_TOKENS", 256)


def rows(cache):
    return {record.source_row for record in TeacherCache.open(cache)}


@pytest.mark.parametrize(("sharpness", "expected"), [(1, "bf16"), (1000, "fp32")])
def test_a_teacher_that_bf16_would_change_runs_in_fp32(monkeypatch, sharpness, expected):
    monkeypatch.setattr(precision, "has_fast_bf16", lambda _: True)
    model = tiny.load(tiny.save("teacher"))
    for block in model.transformer.h:  # keys with a large common part, which changes nothing until they are rounded
        block.attn.c_attn.bias.data.view(3, -1)[1] += sharpness - 1
    model.save_pretrained("teacher")
    corpus, config = [str(tiny.write_lines(Path("a.txt"), tiny.LINES))], DistilConfig(device="cpu")
    material = planning.Material(ModelSource("teacher"), corpus, config, "results")
    assert precision.choose_precision(material.teacher, material.sample, config) == expected


def test_a_student_is_cut_trained_scored_and_written_and_a_second_one_reuses_the_cache(tc, capsys):
    teacher, corpus = tiny.save(Path("teacher").absolute(), n_layer=3), tiny.write_lines(Path("a.txt"), tiny.LINES)
    (teacher / "README.md").write_text("---\nlicense: mit\n---\n")
    said = tc("distill", teacher, corpus, "--out", "student", "--size", 0.8, "--minutes", 1, "--json")
    result, model = said.json, tiny.load("student")
    assert said.err.index("This will take about") < said.err.index("[1/5]")
    assert model.num_parameters() == result["student"]["parameters"] <= 0.8 * result["teacher"]["parameters"]
    cut = evaluate(Path("results/runs", result["run"], "cut"), EvalConfig(from_cache=result["held_out"]))
    assert abs(result["teacher"]["kl"]) < 0.02 < result["student"]["kl"] < cut.agreement["kl"]
    assert sql("SELECT run, status FROM runs").to_pylist() == [{"run": result["run"], "status": "finished"}]

    [training] = set(Path(result["held_out"]).parent.iterdir()) - {Path(result["held_out"])}
    assert 100 < len(rows(training)) < 500 and not rows(training) & rows(result["held_out"])
    assert TeacherCache.open(training)[0].attention is None
    card = ModelCard.load("student/README.md")
    assert card.data.license == "mit" and "tc distil teacher a.txt --out student --size 0.8 --minutes 1.0" in card.text
    assert f"{result['student']['kl']:.3f}" in card.text and str(Path.cwd()) not in card.text
    assert "Speed measured on: " in card.text

    with pytest.raises(TeacherCacheError, match="holds the student of other inputs"):
        distil(teacher, corpus, "student", DistilConfig(size=0.9))
    before = tiny.contents(training)
    second = distil(teacher, corpus, "second", DistilConfig(size=0.9))
    config = json.loads(sql("SELECT config FROM runs WHERE run = ?", parameters=[second.run])["config"][0].as_py())
    assert str(training) in str(config["from_cache"]) and tiny.contents(training) == before


def test_a_stopped_job_goes_on_with_its_plan(teacher, corpus, monkeypatch):
    config, step = DistilConfig(size=0.9), Learner.step
    distil(teacher, corpus, "unbroken", config, "other")

    def stopping(learner, number, *rest):
        if number == 5:
            os.kill(os.getpid(), signal.SIGTERM)
        return step(learner, number, *rest)

    monkeypatch.setattr(Learner, "step", stopping)
    with pytest.raises(KeyboardInterrupt):
        distil(teacher, corpus, "student", config)
    monkeypatch.setattr(planning, "divide", lambda *_: pytest.fail("planned again"))
    monkeypatch.setattr(rate, "first_step", lambda *_: pytest.fail("tried rates again"))
    [cut] = Path("results/runs").glob("*/cut")
    for file in cut / "config.json", cut / "shrink.json":
        file.write_bytes((sound := file.read_bytes())[:40])
        with pytest.raises(TeacherCacheError, match=f"{file} is damaged or was edited. Restore it, or move {cut} away"):
            distil(teacher, corpus, "student", config)
        file.write_bytes(sound)
    distil(teacher, corpus, "student", config)
    assert Path("student/model.safetensors").read_bytes() == Path("unbroken/model.safetensors").read_bytes()


def test_a_rate_that_would_wreck_the_student_is_lowered(teacher, corpus, monkeypatch, capsys):
    monkeypatch.setattr(planning, "RECIPE", planning.RECIPE | {"lr": 0.032})
    distil(teacher, corpus, "student", DistilConfig(size=0.9))
    [row] = sql("SELECT (config->>'lr')::DOUBLE AS lr, best_step FROM runs").to_pylist()
    assert row["lr"] <= 0.008 and row["best_step"] > 0 and "rate of 0.032 takes the KL" in capsys.readouterr().err


def test_a_student_is_never_worse_than_its_cut(teacher, corpus, monkeypatch):
    monkeypatch.setattr(planning, "RECIPE", planning.RECIPE | {"lr": 1.6})
    result = distil(teacher, corpus, "student", DistilConfig(size=0.9))
    cut = evaluate(Path("results/runs", result.run, "cut"), EvalConfig(from_cache=result.held_out))
    assert result.student.kl == pytest.approx(cut.agreement["kl"])
    assert "Trained on: about 0 tokens" in ModelCard.load("student/README.md").text


def test_conversations_train_a_given_student_and_no_row_is_cut():
    teacher, student = chats.teacher("teacher", max_position_embeddings=64), chats.teacher("small", seed=1)
    path = chats.write([{"messages": chats.turns(f"Question {i}?", "pear " * 20)} for i in range(20)])
    result = distil(teacher, path, "student", DistilConfig(student=student))
    assert AutoTokenizer.from_pretrained("student").chat_template == chats.PLAIN
    for cache in result.held_out.parent.iterdir():
        assert TeacherCache.open(cache).info()["rows"]["targets"] == 101 * len(rows(cache))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"size": 0.01}, "The smallest is --size"),
        ({"size": 0.5, "student": "x"}, "not both"),
        ({"size": 0.9}, "did not write"),
    ],
)
def test_bad_input_is_refused_before_any_work(teacher, corpus, options, cause):
    Path("out").mkdir()
    Path("out/notes.txt").write_text("mine")
    with pytest.raises(TeacherCacheError, match=cause):
        distil(teacher, corpus, "out", DistilConfig(**options))
    assert tiny.contents(Path()) == {"out/notes.txt": b"mine"}


@given(st.integers(300, 10**5), st.integers(100, 10**7), st.integers(0, 100), st.integers(8, 900), st.booleans())
def test_a_budget_fills_the_time_and_caches_only_what_it_trains_on(seconds, size, cached, tokens, cuts):
    plan = divide(seconds, Speeds(0.0005, 0.001, 20), size, cached, tokens, tokens, cuts)
    assert plan.rows <= size and plan.steps * plan.batch_size >= plan.rows - plan.batch_size
    assert plan.seconds == pytest.approx(seconds, rel=0.05) or (
        plan.epochs == budget.MAX_EPOCHS and plan.seconds < seconds
    )
