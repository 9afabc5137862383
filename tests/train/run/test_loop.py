import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

import tiny
from runs import metric
from teachercache import CacheConfig, TeacherCache, TeacherCacheError, build_cache, sql
from teachercache.evaluate import EvalConfig, evaluate
from teachercache.train import TrainConfig, train
from teachercache.train.run.trainer import Trainer


@pytest.fixture
def run(caches):
    def start(name="run", **options):
        source = {} if "corpus" in options else {"from_cache": caches["sampled"]}
        usual = {"steps": 4, "batch_size": 8, "precision": "fp32", "device": "cpu"}
        usual |= {} if {"corpus", "from_cache"} & options.keys() else {"tail": "sampled"}
        return train(TrainConfig(name=name, **source | usual | options))

    return start


def status():
    return sql("SELECT status FROM runs")["status"].to_pylist()


def weights(result):
    return torch.nn.utils.parameters_to_vector(tiny.load(result.model).parameters()).detach()


def before_step(monkeypatch, number, action):
    """Do something once, as that step begins."""
    step = Trainer.step
    pending = [action]

    def stepping(trainer, current, *rest):
        if current == number and pending:
            pending.pop()()
        return step(trainer, current, *rest)

    monkeypatch.setattr(Trainer, "step", stepping)


@pytest.mark.parametrize(
    ("kd", "terms"),
    [("none", {}), ("logits", {"logit_kl": 10}), ("attention", {"attention_loss": 1}),
     ("both", {"logit_kl": 10, "attention_loss": 1})],
)  # fmt: skip
def test_each_mode_records_its_terms_and_lowers_them(run, kd, terms):
    run(kd=kd, steps=24, lr=1e-2, batch_size=60, sentences=12, seed=1, dropout=0)
    names = sql("SELECT name FROM metrics GROUP BY name HAVING count(*) = 24")["name"].to_pylist()
    assert set(names) == {"loss", "ce", "lr", "tokens", *terms}
    total = metric("run", "ce")[-1] + sum(alpha * metric("run", name)[-1] for name, alpha in terms.items())
    assert metric("run")[-1] == pytest.approx(total, rel=1e-4)
    for name in terms or ["ce"]:
        assert metric("run", name)[-1] < 0.7 * metric("run", name)[0]


def test_an_exact_cache_trains_like_a_live_teacher(run, caches, corpus, teacher):
    options = {"kd": "both", "steps": 10, "seed": 1, "sentences": 40}
    run("cached", from_cache=caches["exact"], **options)
    run("live", corpus=corpus, teacher=teacher, **options)
    assert metric("cached") == pytest.approx(metric("live"), rel=1e-3)


def test_micro_batches_do_not_change_a_run(run):
    run("whole", kd="both", dropout=0, seed=1)
    run("split", kd="both", dropout=0, seed=1, micro_batch_tokens=20)
    assert metric("split") == pytest.approx(metric("whole"), rel=1e-4)


def test_two_ranks_equal_one_even_when_one_has_no_share(run, caches, held_out):
    options = {"kd": "both", "dropout": 0, "seed": 1, "batch_size": 5, "sentences": 11, "validation": held_out}
    run("one", **options)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = ["-m", "teachercache", "train", f"--from-cache={caches['sampled']}", "--name=two", "--steps=4", "--json"]
    printed = subprocess.check_output([*launch, *command, *flags, "--precision=fp32", "--device=cpu"], timeout=120)
    assert json.loads(printed)["run"] == "two"
    for name in ("loss", "val_loss"):
        assert metric("two", name) == pytest.approx(metric("one", name), rel=1e-4)


@pytest.mark.parametrize("fault", ["crash", "sigterm"])
def test_a_resumed_run_equals_an_unbroken_one(run, held_out, monkeypatch, fault):
    options = {"kd": "both", "steps": 20, "checkpoint_every": 6, "validation": held_out, "validate_every": 2, "seed": 1}
    unbroken = run("unbroken", **options)
    before_step(
        monkeypatch, 11, {"crash": lambda: 1 / 0, "sigterm": lambda: os.kill(os.getpid(), signal.SIGTERM)}[fault]
    )
    with pytest.raises((ZeroDivisionError, KeyboardInterrupt)):
        run("broken", **options)
    checkpoint = max(Path("results/runs/broken/checkpoints").glob("step-*"))
    assert int(checkpoint.name[5:]) == {"crash": 6, "sigterm": 11}[fault]
    before_step(monkeypatch, 1, lambda: pytest.fail("started again"))
    assert torch.equal(weights(run("broken", **options)), weights(unbroken))
    for name in ("loss", "val_loss"):
        assert metric("broken", name) == metric("unbroken", name)


def test_a_finished_run_is_not_repeated_or_overwritten(run, caches):
    first = run()
    before = tiny.contents(Path("results"))
    assert run() == first
    with pytest.raises(TeacherCacheError, match=r"--lr was 0\.0002 and is now 0\.1"):
        run(lr=0.1)
    with pytest.raises(TeacherCacheError, match="the training data changed"):
        run(from_cache=caches["exact"], tail="sampled")
    assert tiny.contents(Path("results")) == before


def test_early_stopping_publishes_the_best_model(run, held_out):
    options = {"kd": "none", "sentences": 4, "lr": 2e-2, "warmup": 0}
    result = run(steps=200, validation=held_out, validate_every=2, patience=3, **options)
    losses = metric("run", "val_loss")
    assert result.steps == result.best_step + 6 < 200
    assert losses[result.best_step // 2 - 1] == min(losses)
    assert torch.equal(weights(result), weights(run("short", steps=result.best_step, **options)))


def test_a_run_that_starts_again_has_one_validation_of_its_start(run, held_out, monkeypatch):
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(Trainer, "step", lambda *_: signal.default_int_handler(signal.SIGINT, None))
        run(validation=held_out, validate_on_start=True, validate_every=4)
    run(validation=held_out, validate_on_start=True, validate_every=4)
    assert len(metric("run", "val_loss")) == 2


def test_a_run_is_one_epoch_by_default_and_records_itself(run):
    result = run(steps=None, student="tiny", kd="both")
    [row] = sql("FROM runs").to_pylist()
    assert (result.steps, row["sentences"], row["status"]) == (8, 60, "finished")
    assert json.loads(row["config"])["alpha_logits"] == 10
    assert "torch" in json.loads(row["versions"])
    assert row["tokens"] == sum(metric("run", "tokens"))
    assert row["tokens_per_second"] > 0
    assert len({file.stat().st_mode for file in result.model.iterdir()}) == 1
    assert json.loads((result.model / "config.json").read_bytes())["n_ctx"] == 1024
    assert AutoTokenizer.from_pretrained(result.model).get_vocab() == tiny.tokenizer().get_vocab()


def test_training_needs_neither_the_teacher_nor_a_network(run, corpus, monkeypatch):
    build_cache(corpus, "cache", CacheConfig(teacher=tiny.save("teacher", "llama"), exact=True))
    Path("teacher/model.safetensors").unlink()
    monkeypatch.setattr("socket.socket.connect", lambda *_: pytest.fail("used the network"))
    assert run("text", corpus=corpus, teacher="teacher", kd="none").steps == 4
    shutil.rmtree("teacher")
    assert tiny.load(run(from_cache="cache", kd="both").model).config.model_type == "llama"


@pytest.mark.parametrize("form", ["sampled", "exact", "bucket"])
def test_a_student_with_a_padded_vocabulary_trains(run, caches, form):
    student = tiny.save("student", "gpt_neox", vocab_size=448)
    result = run(from_cache=caches[form], student=student, pretrained=False, lr=1e-2, batch_size=60, steps=3)
    assert metric("run")[-1] < metric("run")[0]
    assert tiny.load(result.model).config.vocab_size == 448


def test_a_student_with_two_ids_swapped_is_refused(run):
    file = Path(tiny.save("student"), "tokenizer.json")
    saved = json.loads(file.read_bytes())
    vocab = saved["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    file.write_text(json.dumps(saved))
    with pytest.raises(TeacherCacheError, match="differs from the teacher's in 2 tokens: 'a' is id"):
        run(student="student")
    assert not Path("results").exists()


def test_a_config_file_is_a_student(run):
    Path("small.json").write_text(json.dumps({"model_type": "gpt2", "n_embd": 8, "n_head": 1, "n_layer": 3}))
    assert tiny.load(run(student="small.json", kd="both", steps=1).model).config.n_layer == 3


def test_prompts_and_completions_train_on_the_completions(run, teacher):
    rows = [json.dumps({"prompt": line, "completion": "a"}) for line in tiny.LINES[:8]]
    build_cache(tiny.write_lines(Path("pairs.jsonl"), rows), "cache", CacheConfig(teacher=teacher, attention=True))
    run(from_cache="cache", kd="both", steps=1)
    assert metric("run", "tokens") == [16]
    assert TeacherCache.open("cache")[0].target_start > 4


def test_a_loss_that_turns_nan_stops_the_run_and_keeps_its_metrics(run):
    with pytest.raises(TeacherCacheError, match=r"NaN or infinite at step \d+.*lower --lr"):
        run(lr=1e30, steps=10)
    assert status() == ["failed"]
    assert len(metric("run")) >= 1


def test_scoring_while_training_gives_curves_and_changes_no_loss(run, monkeypatch):
    options = {"steps": 7, "seed": 1, "dropout": 0.2, "checkpoint_every": 2}
    curves = {"pairs": tiny.PAIRS, "eval_every": 3, "eval_limit": 2}
    plain = run("plain", **options)
    before_step(monkeypatch, 4, lambda: 1 / 0)  # after scoring step 3, with a checkpoint at step 2
    with pytest.raises(ZeroDivisionError):
        run("scored", **options, **curves)
    with pytest.raises(TeacherCacheError, match="no model yet"):
        evaluate("scored", EvalConfig(pairs=tiny.PAIRS))
    scored = run("scored", **options, **curves)
    assert metric("scored") == metric("plain")
    assert torch.equal(weights(scored), weights(plain))
    rows = sql(
        "SELECT step, sum(n)::INT AS n, avg(accuracy) AS mean FROM scores GROUP BY step ORDER BY step"
    ).to_pydict()
    assert (rows["step"], rows["n"]) == ([3, 6, 7], [12] * 3)
    assert metric("scored", "accuracy_demo-pairs") == pytest.approx(rows["mean"])

    for name in ("scored", plain.model):  # the first goes on from the pairs that training scored
        assert evaluate(name, EvalConfig(pairs=tiny.PAIRS)).step == 7
    logprobs = sql("SELECT list(good_logprob ORDER BY item) AS of_run FROM pair_scores WHERE step = 7 GROUP BY run")
    ours, theirs = logprobs["of_run"].to_pylist()
    assert len(ours) == 60
    assert ours == pytest.approx(theirs, abs=1e-3)


def test_hidden_states_are_learnt_and_their_map_resumes(run, caches, monkeypatch):
    options = {"from_cache": caches["exact"], "kd": "none", "alpha_hidden": 5, "lr": 1e-2, "steps": 30, "seed": 1}
    unbroken = run("unbroken", **options)
    losses = metric("unbroken", "hidden_loss")
    assert losses[-1] < 0.8 * losses[0]
    assert metric("unbroken")[0] == pytest.approx(metric("unbroken", "ce")[0] + 5 * losses[0])
    before_step(monkeypatch, 11, lambda: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(KeyboardInterrupt):
        run("broken", **options)
    assert torch.equal(weights(run("broken", **options)), weights(unbroken))
    with pytest.raises(TeacherCacheError, match="built with --exact"):
        run(alpha_hidden=1)


def test_passes_that_share_their_bf16_weights_learn_as_one_pass_does(run):
    options = {"precision": "bf16", "dropout": 0, "lr": 1e-2}
    start, whole, split = (
        weights(run(name, **options | more))
        for name, more in {"start": {"lr": 0}, "whole": {}, "split": {"micro_batch_tokens": 16}}.items()
    )
    assert tiny.distance(split - start, whole - start) < 0.2
