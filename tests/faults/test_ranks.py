"""Several processes on one job, with the environment that torchrun gives them."""

import os
import signal
from functools import partial
from pathlib import Path

import pytest

import tiny
from children import on_ranks
from teachercache import CacheConfig, TeacherCache, TeacherCacheError, build_cache, sql
from teachercache.train.run.trainer import Trainer


def stop_the_last_rank_at(number):
    def stepping(trainer, current, *rest, step=Trainer.step):
        if current == number and trainer.ranks.index == trainer.ranks.count - 1:
            os.kill(os.getpid(), signal.SIGTERM)
        return step(trainer, current, *rest)

    Trainer.step = stepping


def note_reads():
    def reading(cache, start, stop, arrays, read=TeacherCache.read):
        if "slot_ids" in arrays:
            with Path(f"read{os.environ['RANK']}").open("a") as file:
                file.writelines(f"{record}\n" for record in range(start, stop))
        return read(cache, start, stop, arrays)

    TeacherCache.read = reading


def test_a_run_resumes_on_other_numbers_of_ranks_with_the_same_losses(tc, caches):
    train = ["train", "--from-cache", caches["sampled"], "--kd", "both", "--steps", 12, "--batch-size", 7]
    train += ["--dropout", 0, "--seed", 1, "--lr", 1e-3, "--precision", "fp32", "--device", "cpu", "--name"]
    tc(*train, "unbroken")
    for ranks, step in [(2, 3), (1, 6)]:
        ended = on_ranks(ranks, *train, "moved", prepare=partial(stop_the_last_rank_at, step))
        assert [code for code, _ in ended] == [130] * ranks
        assert f"checkpoint at step {step}" in ended[0][1]
    assert [code for code, _ in on_ranks(3, *train, "moved")] == [0] * 3
    losses = sql("SELECT value FROM metrics WHERE name = 'loss' ORDER BY run, step")["value"].to_pylist()
    assert losses[:12] == pytest.approx(losses[12:], rel=1e-4)


def test_each_rank_reads_only_its_share(teacher, small_parts):
    build_cache(tiny.write_lines(Path("a.txt"), tiny.LINES[:128]), "cache", CacheConfig(teacher=teacher))
    ended = on_ranks(2, "train", "--from-cache", "cache", "--steps", 2, "--device", "cpu", prepare=note_reads)
    assert [code for code, _ in ended] == [0, 0]
    first, second = (set(Path(f"read{rank}").read_text().split()) for rank in range(2))
    assert min(len(first), len(second)) >= 32
    assert not first & second


def test_a_build_under_a_launcher_shards_itself(teacher, small_parts):
    text = tiny.write_lines(Path("a.txt"), tiny.LINES[:320])
    ended = on_ranks(2, "cache", "build", text, "--out", "shared", "--teacher", teacher, "--device", "cpu")
    whole = build_cache(text, "whole", CacheConfig(teacher=teacher, device="cpu"))
    assert tiny.contents(Path("shared/parts")) == tiny.contents(Path("whole/parts"))
    assert [(code, "top-k mass" in log) for code, log in ended] == [(0, True), (0, False)]
    written = [int(log.split("Cached ")[1].split()[0].replace(",", "")) for _, log in ended]
    assert sum(written) == whole.manifest.tokens  # none twice


def test_the_missing_shards_are_named(tc, corpus, teacher, small_parts):
    build_cache(corpus, "cache", CacheConfig(teacher=teacher), "1/3")
    assert "missing shards --shard 0/3, 2/3" in " ".join(tc("cache", "info", "cache").out.split())
    with pytest.raises(TeacherCacheError, match="--shard 0/3, 2/3"):
        TeacherCache.open("cache")
