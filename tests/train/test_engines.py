"""Sharded and replicated ranks against one. Each launch does several runs, as starting the ranks takes longest."""

import sys
from functools import partial
from pathlib import Path

import pytest
import torch

import tiny
from children import on_ranks
from runs import crash_at, metric, run, weights
from teachercache import TeacherCacheError, sql
from teachercache.runtime.ranks import Ranks, own_slice
from teachercache.train.run.trainer import Trainer

USUAL = {"kd": "both", "dropout": 0, "batch_size": 5, "sentences": 11, "lr": 1e-3}  # every third step has one row


def train_each(cache, variants):
    for name, options in variants.items():
        run(cache, name, **USUAL | options)
    sys.exit(0)


def succeed(ranks, work):
    ended = on_ranks(ranks, prepare=work)
    assert [code for code, _ in ended] == [0] * ranks, ended


@pytest.mark.slow
def test_ranks_give_the_losses_scores_and_model_of_one(caches, held_out):
    llama, bloom, experts = (tiny.save(kind, kind) for kind in ("llama", "bloom", "phimoe"))
    variants = {
        "validated": {"validation": held_out, "validate_every": 2, "pairs": tiny.PAIRS, "eval_every": 4},
        "muon": {"student": llama, "optimizer": "muon", "max_grad_norm": 1, "micro_batch_tokens": 30},
        "lora": {"student": llama, "pretrained": True, "lora": 1, "gradient_checkpointing": True},
        "padded": {"student": bloom, "alpha_hidden": 1},
    }
    spread = {f"{name}-fsdp": options | {"fsdp": True} for name, options in variants.items()}
    spread |= {"lora-ddp": variants["lora"], "validated-bf16": spread["validated-fsdp"] | {"precision": "bf16"}}
    spread |= {f"experts-{fsdp}": {"student": experts, "fsdp": fsdp, "kd": "logits"} for fsdp in (False, True)}
    succeed(2, partial(train_each, caches["exact"], spread))
    for name, options in variants.items():
        alone = run(caches["exact"], name, **USUAL | options)
        for other in (each for each in spread if each.startswith(name)):
            tolerance = 2e-2 if other.endswith("bf16") else 2e-4
            for term in ("loss", "val_loss"):
                assert metric(other, term) == pytest.approx(metric(name, term), rel=tolerance), other
            assert tiny.distance(weights(f"results/runs/{other}/model"), weights(alone.model)) < 5 * tolerance, other
    query = "SELECT good_logprob FROM pair_scores WHERE run IN ('validated', 'validated-fsdp') ORDER BY run, task, item"
    scores = sql(query)["good_logprob"].to_pylist()
    assert len(scores) == 120
    assert scores[60:] == pytest.approx(scores[:60], rel=1e-3)
    assert metric("experts-True", "ce") == pytest.approx(metric("experts-False", "ce"), rel=1e-2)


def until(step, cache, options):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):
        crash_at(patch, step)
        run(cache, "moved", **options)
    Ranks("cpu").wait()
    sys.exit(0)


def test_a_sharded_run_resumes_on_other_numbers_of_ranks_and_unsharded(caches, monkeypatch, capsys):
    cache = caches["sampled"]
    options = USUAL | {"steps": 8, "checkpoint_every": 2, "optimizer": "muon"}
    unbroken = run(cache, "unbroken", **options)
    with pytest.raises(SystemExit):
        until(3, cache, options)
    succeed(2, partial(until, 5, cache, options | {"fsdp": True}))
    assert not list(Path("results").rglob("*.distcp"))
    assert not list(Path("results").rglob(".metadata"))  # pickles
    succeed(3, partial(until, 7, cache, options | {"fsdp": True}))
    assert "after step 4" in Path("log0").read_text()
    moved = run(cache, "moved", **options)
    assert "after step 6" in capsys.readouterr().err
    assert metric("moved") == pytest.approx(metric("unbroken"), rel=2e-4)
    assert tiny.distance(weights(moved.model), weights(unbroken.model)) < 1e-3


def note_memory(cache):
    def stepping(trainer, *arguments, step=Trainer.step):
        metrics = step(trainer, *arguments)
        held = [*trainer.student.parameters()]
        held += trainer.optimizer.moments().values()
        Path(f"{trainer.engine.sharded}{trainer.ranks.index}").write_text(str(sum(own_slice(x).nbytes for x in held)))
        return metrics

    Trainer.step = stepping
    run(cache, "whole", steps=1)
    run(cache, "sharded", steps=1, fsdp=True)
    run(cache, "sharded", steps=2, fsdp=True, extend=True)
    sys.exit(0)


def test_each_sharded_rank_holds_its_share_of_the_weights_and_the_optimiser(caches):
    succeed(2, partial(note_memory, caches["sampled"]))
    for rank in range(2):
        assert int(Path(f"True{rank}").read_text()) / int(Path(f"False{rank}").read_text()) == pytest.approx(0.5, 0.01)
    assert len(metric("sharded")) == 2


def test_several_ranks_are_refused_on_a_mac(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    for name, value in {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(TeacherCacheError, match="--device cpu"):
        Ranks("mps")
