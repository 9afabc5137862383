"""A mark: what it does to each kind of target, what it gives away, and the test that finds it."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import tiny
from teachercache import CacheConfig, RepairConfig, TeacherCacheError, build_cache, repair_cache
from teachercache.attribution.methods import mark_test
from teachercache.attribution.methods.mark_test import judge_mark
from teachercache.generation import GenerateConfig, generate
from teachercache.model.constraints import token_bytes
from teachercache.model.marks import TARGET_STRENGTH, Mark, marked_top_k
from teachercache.train import TrainConfig, train

KEY = b"a secret of more than sixteen bytes"


@pytest.fixture(autouse=True)
def _key(monkeypatch):
    Path("mark.key").write_bytes(KEY)
    monkeypatch.setattr(mark_test, "LINES", 40)


def signs():
    return torch.from_numpy(Mark("mark.key").signs(token_bytes(tiny.tokenizer())))


def other_mark(number):
    Path("other.key").write_bytes(b"%016d" % number)
    return Mark("other.key")


@pytest.mark.parametrize("tail", [{"exact": True}, {"hidden_bits": 8}, {"hidden_bits": 0}])
def test_every_tail_moves_by_the_signs_and_the_cache_does_not_give_them_away(corpus, tail):
    teacher = tiny.save(Path("teacher"), "llama")
    options = {"teacher": teacher, "attention": False, "top_k": 8, "samples": tiny.VOCAB} | tail
    marked = build_cache(corpus, "marked", CacheConfig(mark="mark.key", **options))
    plain = build_cache(corpus, "plain", CacheConfig(**options))
    moved = torch.cat([ours.probs().log() - theirs.probs().log() for ours, theirs in zip(marked, plain, strict=True)])
    assert (moved.mean(0) * signs()).mean() == pytest.approx(TARGET_STRENGTH, rel=0.15)
    assert not any(KEY in data or b"mark.key" in data for data in tiny.contents(Path("marked")).values())
    if marked.head:
        assert marked.head.bias is None
        guess = torch.cat([record.probs().log() for record in marked]).mean(0)
        assert abs(np.corrcoef(guess, signs())[0, 1]) < 0.2


def test_a_top_k_alone_moves_as_the_whole_distribution_would():
    logits = torch.randn(5, 6, generator=torch.Generator().manual_seed(0))
    shifts = torch.tensor([1.0, -1, 1, -1, 1, 0])
    logprobs = logits.log_softmax(-1)
    top, ids = logprobs[:, :5].topk(5)
    ids, top, rest = marked_top_k(shifts, ids, top, logprobs[:, 5])
    expected = (logits + shifts).log_softmax(-1)
    assert torch.equal(ids, expected[:, :5].argsort(descending=True))
    torch.testing.assert_close(
        torch.cat([top, rest[:, None]], 1), expected.gather(1, torch.nn.functional.pad(ids, (0, 1), value=5))
    )


def test_a_marked_cache_goes_on_only_with_its_key(corpus, teacher):
    build_cache(corpus, "cache", CacheConfig(teacher=teacher, mark="mark.key"))
    before = tiny.contents(Path("cache/parts"))
    with pytest.raises(TeacherCacheError, match="the key of --mark changed"):
        build_cache(corpus, "cache", CacheConfig(teacher=teacher))
    Path("cache/parts/00000/manifest.json").write_text("")
    with pytest.raises(TeacherCacheError, match="the key of --mark changed"):
        repair_cache("cache")
    repair_cache("cache", RepairConfig(mark="mark.key"))
    assert tiny.contents(Path("cache/parts")) == before


def test_a_student_of_marked_targets_is_found_from_its_weights_and_one_of_plain_targets_is_not(tc, corpus, teacher):
    found = {}
    for name, mark in [("marked", "mark.key"), ("plain", None)]:
        build_cache(corpus, f"{name}-cache", CacheConfig(teacher=teacher, mark=mark, attention=False))
        recipe = {"alpha_ce": 0, "steps": 30, "lr": 1e-3, "dropout": 0, "warmup": 0, "validate_on_start": False}
        train(TrainConfig(from_cache=f"{name}-cache", student=teacher, name=name, **recipe))
        outcome = tc(
            "attribute", "--mark", "mark.key", "--student-model", name, "--teacher-model", f"t={teacher}", "--json"
        )
        found[name] = outcome.json
        assert KEY.decode() not in outcome.out + outcome.err
    assert (found["marked"]["verdict"], found["plain"]["verdict"]) == ("t", None)
    assert found["marked"]["p_value"] < 1e-6
    assert "one in a thousand" in Path(found["marked"]["report"]).read_text()
    assert not any(KEY in data for data in tiny.contents(Path("results")).values())


def test_marked_answers_lean_toward_the_signs_and_are_never_taken_for_plain_ones(teacher):
    prompts = tiny.write_lines(Path("prompts.txt"), tiny.LINES[:60])
    leans = []
    for name, mark in [("plain", None), ("marked", "mark.key")]:
        generate(teacher, prompts, f"{name}.jsonl", GenerateConfig(mark=mark, temperature=1, max_new_tokens=24))
        texts = [
            json.loads(line)["output"].replace("\ufffd", "") for line in Path(f"{name}.jsonl").read_bytes().splitlines()
        ]
        leans.append(signs()[[token for ids in tiny.tokenizer()(texts)["input_ids"] for token in ids]].mean())
    assert leans[1] > leans[0] + 0.15


def test_the_mark_is_found_in_text_alone(tc):
    words = [f" w{'abcdefghij'[i % 10]}{'abcdefghij'[i // 10 % 10]}{'abcdefghij'[i // 100]}" for i in range(600)]
    random = np.random.default_rng(0)
    for name, strength in [("teacher", 0), ("marked", 0.2), ("plain", 0)]:
        weights = np.exp(strength * Mark("mark.key").signs(word.encode() for word in words)) / np.arange(10, 610)
        texts = ("A" + "".join(random.choice(words, 100, p=weights / weights.sum())) for _ in range(200))
        tiny.write_lines(Path(f"{name}.jsonl"), [json.dumps({"output": text}) for text in texts])
    for name, verdict in [("marked", "t"), ("plain", None)]:
        flags = ["--mark", "mark.key", "--student", f"{name}.jsonl", "--teacher", "t=teacher.jsonl", "--json"]
        assert tc("attribute", *flags).json["verdict"] == verdict


def test_other_keys_give_no_more_small_p_values_than_chance_whatever_the_suspect():
    random = np.random.default_rng(0)
    teacher = {b"%d" % i: 1 / (i + 1) for i in range(300)}
    suspect = {token: count * np.exp(random.standard_cauchy() % 20) for token, count in teacher.items()}
    p_values = np.array([judge_mark(other_mark(n), suspect, {"t": teacher}, False).p_value for n in range(400)])
    assert 0 < (p_values < 0.3).mean() < 0.3
    assert (p_values < 0.01).mean() < 0.01


@pytest.mark.parametrize(("key", "cause"), [("short.key", "16 bytes"), ("my-secret-passphrase", "needs a file")])
def test_a_bad_key_is_refused_and_not_repeated(tc, corpus, teacher, key, cause):
    Path("short.key").write_bytes(b"short")
    outcome = tc("cache", "build", corpus, "--teacher", teacher, "--out", "cache", "--mark", key)
    assert cause in outcome.err
    assert key not in outcome.err
