"""The tail that a quantised hidden state gives, and which caches and runs get it."""

from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

import tiny
from runs import metric, run
from teachercache import CacheConfig, PackedModel, TeacherCache, build_cache, sql
from teachercache.batches.hidden_codes import pack, unpack
from teachercache.cache.whitening import Whitening
from teachercache.model.head import Head
from teachercache.runtime.ranks import Ranks
from teachercache.train import LossConfig, TrainConfig, distillation_loss
from teachercache.train.run.feed import Feed

ERRORS = {2: 0.4, 4: 0.12, 8: 0.012}  # relative, as for a normal variable


@given(st.sampled_from(list(ERRORS)), st.floats(0.01, 100), st.integers(0, 99))
def test_states_come_back_within_their_rounding_and_unshrunk(bits, size, seed):
    states = size * torch.randn(40, 64, generator=torch.Generator().manual_seed(seed))
    stored = pack(states, bits)
    back = unpack(stored, bits).float()
    assert stored.shape == (40, 8 * bits + 2)
    assert tiny.distance(back, states) < ERRORS[bits]
    assert float((back * states).sum() / states.square().sum()) == pytest.approx(1, abs=0.03)


def test_a_huge_dimension_that_the_head_hardly_reads_costs_nothing():
    torch.manual_seed(0)
    sizes = torch.tensor([300.0, *[1] * 29])
    head = Head(torch.randn(500, 30) / sizes + 5)
    hidden = torch.randn(20, 30) * sizes
    whitening = Whitening(head)
    logits = whitening.head.to(torch.float32).logits(unpack(pack(whitening(hidden), 8), 8))
    assert (logits.log_softmax(-1) - head.logits(hidden).log_softmax(-1)).abs().mean() < 0.1


@pytest.mark.parametrize(("kind", "bits"), [("gpt2", 2), ("gpt2", 4), ("gemma2", 8), ("granite", 8), ("phi", 8)])
def test_the_top_k_and_the_tails_mass_are_exact_and_the_rest_is_near(corpus, kind, bits):
    teacher = tiny.save(Path("teacher"), kind)
    config = CacheConfig(teacher=teacher, top_k=4, samples=0, attention=False, hidden_bits=bits, limit=6)
    for record in build_cache(corpus, "cache", config):
        true = tiny.alone(tiny.load(teacher), record.input_ids[:-1])[0]
        probs = record.probs()
        torch.testing.assert_close(probs.gather(1, record.top_ids), true.exp().topk(4).values, atol=0, rtol=5e-3)
        assert F.kl_div(probs.log(), true, reduction="batchmean", log_target=True) < 2 * ERRORS[bits] ** 2


@pytest.mark.parametrize("temperature", [1, 2])
@pytest.mark.parametrize("vocab_size", [tiny.VOCAB, tiny.VOCAB + 48])
def test_a_smooth_cache_gives_nearly_the_exact_ones_gradient(caches, vocab_size, temperature):
    student = tiny.model(seed=1, vocab_size=vocab_size)
    gradients = {}
    for form in ("exact", "smooth", "sampled"):
        batch = next(iter(TeacherCache.open(caches[form]).loader(6)))
        loss = distillation_loss(PackedModel(student)(batch), batch, LossConfig(temperature=temperature)).loss
        gradients[form] = tiny.gradient(student, loss)
    assert tiny.distance(gradients["smooth"], gradients["exact"]) < 0.01
    assert tiny.distance(gradients["sampled"], gradients["exact"]) > 0.05


@pytest.mark.parametrize(
    ("tail", "epochs", "read"),
    [("auto", 3, False), ("auto", 4, True), ("smooth", 1, True), ("sampled", 4, False), ("bucket", 4, False)],
)
def test_hidden_states_are_read_only_for_a_tail_that_needs_them(caches, tail, epochs, read):
    cache = TeacherCache.open(caches["smooth"])
    feed = Feed([cache], [range(len(cache))], Ranks("cpu"), cache.teacher)
    [batch] = next(feed.from_step(0, TrainConfig(tail=tail, batch_size=len(cache), steps=epochs)))
    assert (batch.hidden_codes is not None) == read


def test_a_run_says_which_metrics_are_estimates(caches, capsys):
    def estimates(name):
        [row] = sql("SELECT config->'estimates' AS names FROM runs WHERE run = ?", parameters=[name])["names"]
        return row.as_py()

    still = {"lr": 0, "steps": 1, "dropout": 0, "sentences": 4}
    run(caches["smooth"], "true", tail="smooth", **still)
    assert "Estimated" not in capsys.readouterr().err
    assert estimates("true") == "[]"
    run(caches["smooth"], "sampled", tail="sampled", validation=caches["sampled"], **still)
    assert "Estimated from a sample: loss, logit_kl, val_loss, val_logit_kl." in capsys.readouterr().err
    assert "logit_kl" in estimates("sampled")
    assert metric("sampled", "logit_kl") != pytest.approx(metric("true", "logit_kl"), rel=1e-3)


def test_a_run_on_a_sample_also_gives_its_true_kl(caches):
    still = {"lr": 0, "dropout": 0, "sentences": 8}
    run(caches["smooth"], "whole", **still, steps=1, batch_size=8, tail="smooth")
    run(caches["smooth"], "sampled", **still, steps=11, batch_size=4, tail="sampled")
    assert metric("sampled", "train_logit_kl") == pytest.approx(metric("whole", "logit_kl"), rel=1e-4)
