"""`--extend`, and the model that a run publishes."""

from pathlib import Path

import pytest
import torch

import tiny
from runs import crash_at, metric, run, weights
from teachercache import TeacherCacheError, sql
from teachercache.evaluate import EvalConfig, evaluate
from teachercache.train.run.checkpoints import Checkpoints


def test_an_extension_goes_on_from_the_model_with_a_schedule_of_its_own(caches, held_out):
    options = {"schedule": "linear", "lr": 1e-2, "dropout": 0, "sentences": 4, "steps": None, "name": None}
    scoring = EvalConfig(perplexity=held_out, pairs=tiny.PAIRS, limit=1)
    first = run(caches["sampled"], epochs=2, **options)
    run(caches["sampled"], epochs=1, **options | {"name": "from it"}, student=first.model, warmup=0.01)
    then = weights(first.model)
    before = evaluate(first.run, scoring)

    longer = run(caches["sampled"], epochs=6, extend=True, **options)
    assert (longer.run, longer.steps) == (first.run, 6)
    assert metric(first.run, "lr") == pytest.approx([1e-2, 0.5e-2, 1e-2, 0.75e-2, 0.5e-2, 0.25e-2])
    assert metric(first.run)[2] == pytest.approx(metric("from it")[0], rel=1e-5)
    assert torch.equal(weights(first.model.parent / "earlier/step-2/model"), then)

    after = evaluate(first.run, scoring)
    assert after.perplexity["perplexity"] != before.perplexity["perplexity"]
    assert sql("FROM perplexities ORDER BY step").to_pylist() == [before.perplexity, after.perplexity]
    assert sql("SELECT DISTINCT step FROM pair_scores ORDER BY step")["step"].to_pylist() == [2, 6]
    stored = tiny.contents(Path("results"))
    assert run(caches["sampled"], epochs=6, extend=True, **options) == longer
    assert tiny.contents(Path("results")) == stored


def test_a_broken_extension_equals_an_unbroken_one(caches, monkeypatch):
    options = {"optimizer": "muon", "schedule": "cosine", "checkpoint_every": 2}
    for name in ("unbroken", "run"):
        finished = weights(run(caches["sampled"], name, steps=2, **options).model)
    options |= {"steps": 6, "extend": True}
    unbroken = run(caches["sampled"], "unbroken", **options)
    for step in (4, 6):  # before the extension's first checkpoint, and after it
        crash_at(monkeypatch, step)
        with pytest.raises(ZeroDivisionError):
            run(caches["sampled"], **options)
        assert torch.equal(weights("results/runs/run/model"), finished)
    with pytest.raises(TeacherCacheError, match="Finish it first with --steps 6"):
        run(caches["sampled"], **options | {"steps": 9})
    assert torch.equal(weights(run(caches["sampled"], **options | {"extend": False}).model), weights(unbroken.model))
    assert metric("run") == metric("unbroken")
    assert sql("SELECT DISTINCT tokens FROM runs")["tokens"].to_pylist() == [sum(metric("run", "tokens"))]


def test_an_extension_that_does_no_better_keeps_the_best_model(caches, held_out, monkeypatch):
    losses = iter([2.0, 1.0, 3.0, 1.5, 1.2])
    monkeypatch.setattr("teachercache.train.run.validation.Validation.measure", lambda *_: {"loss": next(losses)})
    options = {"validation": held_out, "validate_every": 1, "checkpoint_every": 1}
    first = run(caches["sampled"], steps=3, **options)
    best = tiny.contents(first.model)
    with monkeypatch.context() as patch:
        patch.setattr(Checkpoints, "clear", lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            run(caches["sampled"], steps=5, extend=True, **options)
    assert sql("SELECT status FROM runs")["status"].to_pylist() == ["finished"]
    longer = run(caches["sampled"], steps=5, extend=True, **options)
    assert (longer.steps, longer.best_step) == (5, 2)
    assert tiny.contents(longer.model) == best


def test_only_a_stored_run_is_extended_and_only_in_length(caches):
    run(caches["sampled"], steps=2)
    for options, fault in [
        ({"steps": 3}, "--steps was 2 and is now 3. To train it further, give --extend"),
        ({"steps": 1, "extend": True}, "a larger total"),
        ({"steps": 3, "extend": True, "lr": 1}, "--lr was"),
        ({"name": "other", "extend": True}, "no run 'other' to extend"),
        ({"name": None, "extend": True}, "found no run"),
    ]:
        with pytest.raises(TeacherCacheError, match=fault):
            run(caches["sampled"], **options)
    file = run(caches["sampled"], None, steps=2).model.parent / "runs/run.parquet"
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(TeacherCacheError, match=r"It may be this one: .*run\.parquet is damaged"):
        run(caches["sampled"], None, steps=3, extend=True)


@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_the_published_model_is_rounded_and_scored_anew(caches, held_out, name, dtype):
    options = {"steps": 2, "pairs": tiny.PAIRS, "eval_limit": 1} | ({"validation": held_out} if name == "bf16" else {})
    whole = run(caches["sampled"], "whole", **options)
    rounded = run(caches["sampled"], save_dtype=name, **options)
    model = tiny.load(rounded.model)
    assert model.dtype == dtype
    assert model.lm_head.weight is model.transformer.wte.weight
    assert torch.equal(weights(rounded.model), weights(whole.model).to(dtype))
    scored = sql("SELECT DISTINCT step FROM pair_scores WHERE run = 'run'")["step"].to_pylist()
    assert scored == list({1, 2} - {rounded.best_step or 2})
