"""A prefix that runs once against rows that each run whole."""

import json
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch

import tiny
from teachercache import CacheConfig, PackedModel, build_cache
from teachercache.evaluate.agreement import measure_agreement
from teachercache.evaluate.scorer import Scorer, Span
from teachercache.generation import GenerateConfig, generate
from teachercache.model import prefixes
from teachercache.model.prefixes import Prefix

SYSTEM = " ".join(tiny.LINES[:12])
# Most rows share all of it, one a part and one nothing.
PROMPTS = [*(f"{SYSTEM} {line[:n]}" for n, line in enumerate(tiny.LINES[20:40], 1)), SYSTEM[:99], "Why?"]
KINDS = ["gpt2", "qwen3", "mistral", "gemma2"]  # the last two have a window, and the last a soft cap


@contextmanager
def counting():
    """Yields how many tokens each pass embeds."""
    passes = []

    def note(module, inputs):
        if isinstance(module, torch.nn.Embedding) and len(module.weight) == tiny.VOCAB:
            passes.append(inputs[0].numel())

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        yield passes


def build(teacher):
    rows = (
        json.dumps({"prompt": prompt, "completion": line}) for prompt, line in zip(PROMPTS, tiny.LINES, strict=False)
    )
    return build_cache(tiny.write_lines(Path("rows.jsonl"), rows), "cache", CacheConfig(teacher=teacher, exact=True))


@pytest.mark.parametrize("kind", KINDS)
def test_a_build_runs_it_once_and_stores_the_same_targets_and_none_for_prompts(kind):
    model = tiny.load(tiny.save(Path("teacher"), kind))
    with counting() as passes:
        cache = build("teacher")
    assert sum(passes) < cache.manifest.tokens / 3
    for record in cache:
        mask = record.target_mask
        expected = tiny.alone(model, record.input_ids[:-1])[0][mask]
        torch.testing.assert_close(record.top_logprobs[mask], expected.topk(32).values, atol=5e-3, rtol=1e-3)
        assert not record.top_ids[~mask].any()
    top = torch.cat([record.top_logprobs[record.target_mask] for record in cache]).exp().sum(1)
    assert cache.info()["top_k_mass"] == pytest.approx(top.mean().item(), abs=1e-3)
    assert cache.show(0)["positions"][0]["predictions"] == []

    packed = PackedModel(model)
    with counting() as passes:
        assert measure_agreement(packed, cache, torch.device("cpu")).kl < 1e-4
    assert sum(passes) < cache.manifest.tokens / 3


@pytest.mark.parametrize("kind", KINDS)
def test_scoring_runs_it_once(kind):
    model = tiny.model(kind)
    rows = tiny.tokenizer()(PROMPTS)["input_ids"]
    spans = [Span((0, *ids, *answer), len(ids) + 1) for ids in rows for answer in [(5, 6, 7), (5, 9)]]
    scorer = Scorer(PackedModel(model), tiny.tokenizer(), budget=64)
    with counting() as passes:
        ours = scorer.logprobs(spans)
    assert sum(passes) < sum(map(len, rows)) / 4
    assert ours == pytest.approx([tiny.logprob(model, *span) for span in spans], abs=1e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_generation_runs_it_once_and_gives_the_same_answers(kind, monkeypatch):
    model = tiny.save(Path("model"), kind, eos_token_id=list(range(25)))
    prompts = tiny.write_lines(Path("prompts.txt"), PROMPTS)
    config = GenerateConfig(temperature=0, max_new_tokens=6, batch_size=4)
    with counting() as shared:
        generate(model, prompts, "shared.jsonl", config, "a")
    monkeypatch.setattr(prefixes, "LEAST_SAVING", 2)
    with counting() as whole:
        generate(model, prompts, "whole.jsonl", config, "b")
    assert sum(shared) < sum(whole) / 3
    assert Path("shared.jsonl").read_bytes() == Path("whole.jsonl").read_bytes()


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([[1, 2, 3, 4], [1, 2, 3, 5], [1, 2, 3, 6], [7, 8]], [1, 2, 3]),
        ([[1, 9], [1, 2, 3, 4, 5, 6], [1, 2, 3, 4, 5, 7]], [1, 2, 3, 4, 5]),
        ([[1, *range(n, n + 20)] for n in range(2, 9)], None),
        ([[1, 2, 3]], None),
        ([], None),
    ],
)
def test_the_prefix_is_the_one_that_saves_most(rows, expected):
    prefix = Prefix.of(PackedModel(tiny.model()), list(map(np.array, rows)), sum(map(len, rows)))
    assert (prefix and prefix.ids.tolist()) == expected
