from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tiny
from teachercache import CacheConfig, TeacherCacheError, build_cache, sql
from teachercache.batches.loader import Loader, apportion, steps
from teachercache.batches.ragged import TokenSequence
from teachercache.train import TrainConfig, train


class Numbers:
    block_size = 4
    teacher = None

    def read(self, start, stop, arrays):
        return [TokenSequence(i, i, 0, {"input_ids": np.zeros(2, int)}) for i in range(start, stop)]


def order(sizes, batch_size, weights=None, done=0, count=1, rank=0, ranks=1):
    loaders = [Loader(Numbers(), size, batch_size, 3, rank=rank, ranks=ranks) for size in sizes]
    taken = islice(steps(loaders, weights, done), count)
    return [[(source, i) for source, batch in enumerate(step) for i in batch.indices.tolist()] for step in taken]


SIZES = st.lists(st.integers(1, 40), min_size=1, max_size=3)


@given(SIZES, st.integers(1, 16))
def test_without_weights_each_epoch_has_each_record_once(sizes, batch_size):
    count = -(-sum(sizes) // batch_size)
    for epoch in (0, 2):
        taken = order(sizes, batch_size, done=epoch * count, count=count)
        assert sorted(x for step in taken for x in step) == [
            (s, i) for s, size in enumerate(sizes) for i in range(size)
        ]


@given(SIZES, st.integers(1, 16), st.integers(2, 3), st.data())
def test_resuming_and_any_number_of_ranks_give_the_same_steps(sizes, batch_size, ranks, data):
    weights = data.draw(st.lists(st.integers(1, 9), min_size=len(sizes), max_size=len(sizes)))
    whole = order(sizes, batch_size, weights, count=9)
    shares = [order(sizes, batch_size, weights, done=5, count=4, rank=rank, ranks=ranks) for rank in range(ranks)]
    assert [sorted(x for share in step for x in share) for step in zip(*shares, strict=True)] == [
        *map(sorted, whole[5:])
    ]


def test_weights_set_the_shares_and_a_small_source_repeats_evenly():
    taken = order([6, 90], 8, [3, 1], count=10)
    assert all(Counter(source for source, _ in step) == {0: 6, 1: 2} for step in taken)
    assert Counter(i for step in taken for source, i in step if source == 0) == dict.fromkeys(range(6), 10)


@given(st.integers(0, 10**6), st.lists(st.integers(1, 10**18), min_size=1, max_size=8))
def test_each_share_is_its_weights_part_of_what_is_left(total, weights):
    shares = apportion(total, weights)
    for i, weight in enumerate(weights):
        assert shares[i] == (total - sum(shares[:i])) * weight // sum(weights[i:])


def test_the_shares_of_a_step_are_worked_out_once_for_all_sources(monkeypatch):
    totals = []
    monkeypatch.setattr(
        "teachercache.batches.loader.apportion",
        lambda total, weights: totals.append(total) or apportion(total, weights),
    )
    [step] = order([8] * 30, 32, range(1, 31))
    assert len(step) == 32
    assert len(totals) <= len(set(totals)) + 1  # and once for how far each reads ahead


def metric(run, name):
    return sql("SELECT value FROM metrics WHERE run = ? AND name = ? ORDER BY step", parameters=[run, name])[
        "value"
    ].to_pylist()


def test_caches_of_any_k_and_tail_train_as_one_corpus(caches, held_out, teacher, tc):
    build_cache(held_out, "bucket", CacheConfig(teacher=teacher, top_k=3, samples=0, hidden_bits=0, attention=False))
    sources = {"a": caches["exact"], "b": "bucket", "c": caches["sampled"]}
    still = ["--lr", 0, "--dropout", 0, "--seed", 1, "--precision", "fp32"]
    for name, cache in sources.items():
        tc("train", "--from-cache", cache, "--name", name, "--batch-size", 60, *still)
    flags = [word for cache in sources.values() for word in ("--from-cache", cache)]
    assert tc("train", *flags, "--name", "all", *still, "--json").json["steps"] == 5

    def total(run, name):
        return float(np.dot(metric(run, name), metric(run, "tokens")))

    assert sum(metric("all", "tokens")) == sum(sum(metric(name, "tokens")) for name in sources)
    for term in ("ce", "logit_kl"):
        assert total("all", term) == pytest.approx(sum(total(name, term) for name in sources), rel=1e-4)
    assert "--mix was None and is now '3,1,1'" in tc("train", *flags, "--name", "all", *still, "--mix", "3,1,1").err


@pytest.mark.parametrize(
    ("other", "options", "cause"),
    [
        ("bucket", {"mix": "1"}, "a weight above 0 for each"),
        ("bucket", {"mix": "1,0"}, "a weight above 0 for each"),
        ("bucket", {"kd": "both"}, "no attention maps"),
        ("bucket", {"sentences": 1}, "each must give one"),
        ("exact", {}, "names a cache twice"),
        ("strange", {}, "another tokenizer"),
    ],
)
def test_caches_that_cannot_be_mixed_are_refused(caches, corpus, other, options, cause):
    if other == "strange":
        words = tiny.tokenizer()
        words.add_tokens(["<more>"])
        words.save_pretrained(tiny.save("teacher", vocab_size=401))
        build_cache(corpus, "strange", CacheConfig(teacher="teacher", limit=2))
    with pytest.raises(TeacherCacheError, match=cause):
        train(TrainConfig(from_cache=[caches["exact"], caches.get(other, other)], **options))
    assert not Path("results").exists()
