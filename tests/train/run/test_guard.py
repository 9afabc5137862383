"""A trained student keeps its weights and is never made worse, by a validation that is honest."""

import json
from pathlib import Path

import pytest
import torch

import tiny
from runs import crash_at, metric, run, weights
from teachercache import CacheConfig, TeacherCacheError, build_cache, sql
from teachercache.evaluate import EvalConfig, evaluate
from teachercache.train.optimizer import dither
from teachercache.train.run.trainer import Trainer


@pytest.fixture(scope="module")
def student(tmp_path_factory):
    """The teacher with some noise, and in bf16 as most checkpoints are."""
    model = tiny.model()
    for parameter in model.parameters():
        parameter.data += 0.03 * torch.randn_like(parameter)
    folder = tmp_path_factory.mktemp("student")
    model.bfloat16().save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def unseen(tmp_path_factory, teacher, held_out):
    folder = tmp_path_factory.mktemp("unseen") / "cache"
    build_cache(held_out, folder, CacheConfig(teacher=teacher, exact=True))
    return folder


def config_of(name="run"):
    return json.loads(sql("SELECT config FROM runs WHERE run = ?", parameters=[name])["config"][0].as_py())


def test_a_student_keeps_its_weights_unless_fresh_ones_are_asked_for(caches, teacher):
    run(caches["exact"], "kept", student=teacher, steps=1, dropout=0)
    run(caches["exact"], "fresh", student=teacher, steps=1, dropout=0, pretrained=False)
    assert metric("kept", "logit_kl")[0] == pytest.approx(0, abs=1e-3)
    assert metric("fresh", "logit_kl")[0] > 1
    recipe = {"schedule": "constant", "warmup": 0.01, "warmup_steps": 0, "max_grad_norm": None, "validate_every": None}
    assert recipe.items() <= config_of("fresh").items()


def test_a_rate_that_wrecks_the_student_is_lowered_and_the_run_resumes_through_that(
    caches, student, unseen, monkeypatch
):
    options = {"student": student, "validation": unseen, "lr": 0.05, "warmup": 0, "steps": 16, "validate_every": 2}
    options |= {"alpha_ce": 0, "dropout": 0, "batch_size": 16, "checkpoint_every": 2}
    result = run(caches["exact"], "unbroken", **options)
    losses = metric("unbroken", "val_loss")
    assert losses[1] > 2 * losses[0]
    assert min(losses) < losses[0]
    assert result.failure is None
    crash_at(monkeypatch, 3)
    with pytest.raises(ZeroDivisionError):
        run(caches["exact"], **options)
    assert torch.equal(weights(run(caches["exact"], **options).model), weights(result.model))


@pytest.mark.parametrize("step", [3, 4])  # the next loss is a step's, or a validation's
def test_a_student_that_turns_nan_goes_back_to_its_best_step(caches, student, unseen, monkeypatch, step):
    take_step = Trainer.step

    def spoiling(trainer, number, *rest):
        metrics = take_step(trainer, number, *rest)
        for weight in trainer.parameters.values() if number == step else ():
            weight.data.fill_(torch.nan)
        return metrics

    monkeypatch.setattr(Trainer, "step", spoiling)
    options = {"student": student, "validation": unseen, "steps": 8, "validate_every": 2, "alpha_ce": 0, "dropout": 0}
    result = run(caches["exact"], **options)
    assert result.best_step > 4
    assert weights(result.model).isfinite().all()


def test_a_run_that_no_rate_helps_stops_early_fails_and_leaves_the_start(tc, caches, student, held_out):
    flags = ["--student", student, "--lr", 100, "--steps", 50, "--validate-every", 1, "--name", "run"]
    said = tc("train", "--from-cache", caches["exact"], *flags)
    assert said.code == 1
    assert "Error: No step beat the student's start" in said.err
    assert len(metric("run", "lr")) == 4
    assert torch.equal(weights("results/runs/run/model"), weights(student).float())
    assert evaluate("run", EvalConfig(perplexity=held_out)).step == 0  # of a run that trained on no row


def test_the_guard_holds_out_rows_that_training_has_no_copy_of(teacher, student, capsys):
    lines = tiny.write_lines(Path("a.txt"), tiny.LINES[:100] + tiny.LINES[:100:2])
    cache = build_cache(lines, "cache", CacheConfig(teacher=teacher, attention=False))
    rows = [tuple(record.input_ids.tolist()) for record in cache]
    copies = sum(row in rows[:-8] for row in rows[-8:])
    run("cache", student=student, steps=1)
    assert config_of()["sentences"] == 142
    assert f"Validating on {8 - copies} rows, without {copies} that are also in training" in capsys.readouterr().err


def test_validation_rows_that_are_also_in_training_are_left_out(caches, corpus, held_out):
    Path("mixed.txt").write_text(corpus.read_text() + held_out.read_text())
    for name, validation in {"clean": held_out, "mixed": "mixed.txt", "all seen": corpus}.items():
        run(caches["sampled"], name, validation=validation, steps=1)
    assert metric("mixed", "val_ce") == pytest.approx(metric("clean", "val_ce"))
    assert metric("all seen", "val_ce") == []
    assert len(metric("all seen", "train_ce")) == 1


@pytest.mark.parametrize("options", [{"precision": "bf16"}, {"save_dtype": "bf16"}])
def test_validation_scores_the_weights_that_are_published(caches, student, unseen, options):
    result = run(caches["exact"], student=student, validation=unseen, steps=2, validate_on_start=False, **options)
    scored = evaluate("run", EvalConfig(from_cache=unseen)).agreement
    assert metric("run", "val_logit_kl")[result.best_step - 1] == pytest.approx(scored["kl"], rel=1e-4)


def test_bf16_sees_a_small_update_to_dithered_weights_on_average():
    start = torch.linspace(0.1, 0.5, 10**5).bfloat16().float().view(100, -1)
    start[0] = 0
    weights = start.clone()
    dither([weights])
    assert torch.equal(weights.bfloat16().float(), start)
    seen = [((x + 2e-4).bfloat16().float() - start)[1:].mean() for x in (start, weights)]
    assert seen == pytest.approx([0, 2e-4], abs=1e-5)


def test_a_validation_cache_measures_terms_that_the_run_does_not_train_on(caches, unseen):
    run(caches["sampled"], kd="none", validation=unseen, steps=1)
    assert metric("run", "val_loss") == pytest.approx(metric("run", "val_ce"))
    assert metric("run", "val_logit_kl")[0] > 0.1
    assert metric("run", "val_attention_loss")[0] > 0.1


def test_a_validation_cache_of_another_teacher_is_refused(caches, corpus, teacher, held_out):
    build_cache(held_out, "strange", CacheConfig(teacher=tiny.save(Path("stranger"), seed=1)))
    for source in ({"cache": caches["sampled"]}, {"cache": None, "corpus": corpus, "teacher": teacher}):
        with pytest.raises(TeacherCacheError, match="is of stranger, whose weights are not"):
            run(**source, validation="strange")


@pytest.mark.parametrize(
    ("form", "options", "sampled"),
    [
        ("smooth", {"epochs": 3}, True),
        ("smooth", {"epochs": 4}, False),
        ("smooth", {"epochs": 4, "tail": "sampled"}, True),
        ("exact", {"epochs": 1}, False),
    ],
)
def test_a_run_takes_the_fastest_tail_that_is_faithful_for_its_epochs(caches, form, options, sampled):
    options |= {"steps": None, "sentences": 4}
    run(caches[form], **options)
    run(caches[form], "named", **options | {"tail": "sampled" if sampled else form})
    assert metric("run") == metric("named")
    assert ("logit_kl" in config_of()["estimates"]) == sampled


def test_a_sampled_tail_past_its_limit_must_be_asked_for(caches):
    options = {"steps": None, "sentences": 4, "epochs": 4, "tail": "auto"}
    with pytest.raises(TeacherCacheError, match=r"4 epochs .* --hidden-bits 8, or pass --tail sampled"):
        run(caches["sampled"], **options)
    assert run(caches["sampled"], kd="none", **options).steps == 4
