import math
from dataclasses import asdict

import numpy as np
import pytest
import torch

import tiny
from teachercache import PackedModel, TeacherCache
from teachercache.evaluate.agreement import measure_agreement
from teachercache.evaluate.intervals import interval, resampled_token_means, wilson

CPU = torch.device("cpu")


def test_agreement_equals_a_dense_computation(caches, teacher):
    cache = TeacherCache.open(caches["exact"])
    student = tiny.model(seed=1)
    reference = tiny.load(teacher)
    rows = [record.input_ids for record in cache]
    log_p = torch.cat([tiny.alone(reference, ids[:-1])[0] for ids in rows])
    log_q = torch.cat([tiny.alone(student, ids[:-1])[0] for ids in rows])
    labels = torch.cat([torch.as_tensor(ids[1:]) for ids in rows])

    found = measure_agreement(PackedModel(student), cache, CPU)

    assert found.tokens == len(labels)
    assert found.perplexity == pytest.approx(math.exp(torch.nn.functional.nll_loss(log_q, labels)), rel=1e-3)
    assert found.kl == pytest.approx(float((log_p.exp() * (log_p - log_q)).sum(1).mean()), rel=1e-2)
    assert found.top1_agreement == pytest.approx(float((log_p.argmax(1) == log_q.argmax(1)).float().mean()))
    assert found.perplexity_low < found.perplexity < found.perplexity_high
    assert found.kl_low < found.kl < found.kl_high
    assert found.top1_low <= found.top1_agreement <= found.top1_high


def test_a_model_in_training_is_scored_without_dropout_or_gradients(caches):
    cache = TeacherCache.open(caches["bucket"])
    model = PackedModel(tiny.model(seed=1))
    expected = measure_agreement(model, cache, CPU)
    model.train()
    assert measure_agreement(model, cache, CPU) == expected
    assert all(weight.requires_grad and weight.grad is None for weight in model.parameters())


def test_the_command_stores_and_shows_the_same_figures(tc, caches):
    student = tiny.save("student", seed=1)
    expected = measure_agreement(PackedModel(tiny.model(seed=1)), TeacherCache.open(caches["bucket"]), CPU)
    shown = tc("eval", student, "--from-cache", caches["bucket"]).out
    stored = tc("eval", student, "--from-cache", caches["bucket"], "--json").json["agreement"]
    assert f"{expected.kl_low:.4g} to {expected.kl_high:.4g}" in shown
    assert {name: stored[name] for name in asdict(expected)} == pytest.approx(asdict(expected))


@pytest.mark.parametrize("lengths", [[64] * 100, [6400], [64] * 2000])
def test_an_interval_allows_for_tokens_that_move_together(lengths):
    independent = np.random.default_rng(0).normal(size=sum(lengths) // 64)
    means = resampled_token_means(np.repeat(independent, 64)[:, None], np.array(lengths))
    [low], [high] = interval(means)
    assert means[0, 0] == pytest.approx(independent.mean())
    assert high - low == pytest.approx(2 * 1.96 / math.sqrt(len(independent)), rel=0.25)


def test_one_short_sequence_still_has_an_interval():
    [low], [high] = interval(resampled_token_means(np.arange(40.0)[:, None], np.array([40])))
    assert low < 19.5 < high


def test_wilsons_interval_has_its_published_values():
    assert wilson(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)  # Newcombe (1998)
    assert wilson(0, 20) == pytest.approx((0, 0.1611), abs=1e-4)
