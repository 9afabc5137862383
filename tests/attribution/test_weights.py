from pathlib import Path

import numpy as np
import pytest
import torch

import tiny
import writers
from teachercache import CacheConfig, TeacherCache, TeacherCacheError, build_cache, sql
from teachercache.attribution import AttributeConfig, attribute
from teachercache.attribution.features.answers import read_answers
from teachercache.attribution.methods.gains import Openings
from teachercache.attribution.methods.logits import Matching, Rows
from teachercache.attribution.methods.phrases import RARE, Phrases, Usage
from teachercache.evaluate.scorer import Scorer
from teachercache.model.finding import ModelSource


def tuned(folder, base, texts, teacher=None):
    """A copy of the base after a few steps on the texts, or on a teacher's logits for them."""
    model, tokenizer = tiny.load(base), tiny.tokenizer()
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    rows = [[0, *tokenizer.encode(text)] for text in texts]
    ids = torch.tensor([row[: min(map(len, rows))] for row in rows])
    with torch.no_grad():
        targets = tiny.load(teacher)(ids).logits[:, :-1].softmax(-1).mT if teacher else ids[:, 1:]
    for _ in range(20):
        torch.nn.functional.cross_entropy(model(ids).logits[:, :-1].mT, targets).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def base():
    return tiny.save("base", seed=1, initializer_range=0.05)


def test_a_tuned_model_is_traced_and_a_wrong_base_is_refused(base, candidates):
    texts = [f"{row['instruction']}\n{row['output']}" for row in writers.answers("c", "taught", range(200, 230))]
    suspect = tuned("suspect", base, texts)
    result = attribute(None, candidates, AttributeConfig(student_model=suspect, base_model=base, limit=30))
    assert (result.method, result.verdict, result.answers) == ("weights", "c", 30)
    assert "points to c" in result.report.read_text(encoding="utf-8")
    assert sql("SELECT student, likeliest FROM verdicts").to_pylist() == [{"student": "suspect", "likeliest": "c"}]
    for wrong, fault in [(tiny.save("other", seed=2), "not tuned from this base"), (suspect, "the same weights")]:
        with pytest.raises(TeacherCacheError, match=fault):
            attribute(None, candidates, AttributeConfig(student_model=suspect, base_model=wrong))


def test_an_answer_is_scored_after_its_prompt_against_plain_transformers(base):
    rows = [{"instruction": f"Question {i}?", "output": "The café is open."} for i in range(20)]
    openings = Openings([read_answers("a", writers.save(Path("a.jsonl"), rows), AttributeConfig())] * 2)
    source, encode = ModelSource(base), tiny.tokenizer().encode
    losses, (counts, twin) = openings.predict(Scorer.frozen(source.load(), source.tokenizer, "cpu"), source)
    prompt, answer = [0, *encode(f"{openings.prompts[3]}\n")], encode("The café is open.")
    with torch.no_grad():
        probs = tiny.load(base)(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1].softmax(-1)
    assert losses[3] == pytest.approx([-float(probs[range(len(answer)), answer].log().sum())] * 2, rel=1e-4)
    assert counts.observed[3].sum() == 2 * len(answer) and np.array_equal(counts.expected, twin.expected)
    singles = counts.expected[3, : len(set(answer))]
    assert sorted(singles) == pytest.approx(sorted(probs[:, list(set(answer))].sum(0).tolist()), rel=1e-3)


def test_a_pair_is_expected_only_after_its_first_token():
    phrases = Phrases([("a", "b"), ("a", "b"), ("b", "a")])
    assert phrases.tokens == ["b", "a"]
    assert phrases.expected("abz", np.array([[0.5, 0.1], [0.2, 0.3], [0.1, 0.1]])) == pytest.approx(
        [0.8, 0.5, 0.5, 0.3]
    )
    assert phrases.observed("aba", "baz").tolist() == [1, 1, 1, 1]


def test_a_misfit_measures_the_rates_and_not_the_noise():
    rng, keys, lengths = np.random.default_rng(0), np.arange(400, dtype=np.uint64), np.full(400, 50)
    observed = rng.poisson(0.5, (400, 1000)).astype("f4")
    right, wrong = (Usage(observed, np.full_like(observed, rate), lengths).misfit(keys)[0] for rate in (0.5, 0.6))
    assert wrong == pytest.approx(1000 * 0.002**2 / (0.011 + RARE), rel=0.15) and right < wrong / 30


def test_a_cache_and_its_teacher_expect_the_same_counts_beside_another_tokenizer(base):
    build_cache(tiny.write_lines(Path("lines.txt"), tiny.LINES[:40]), "cache", CacheConfig(teacher=base, exact=True))
    cached, source = Rows.cached(cache := TeacherCache.open("cache")), ModelSource(base)
    live, other = Rows.tokenised(source, cached.texts), tiny.tokenizer().train_new_from_iterator(tiny.LINES, 280)
    coarse = Rows(other, [[0, *other.encode(text)] for text in cached.texts])
    assert coarse.predicted != live.predicted
    matching = Matching([live, cached, coarse])
    counts = matching.of_model(live, Scorer.frozen(source.load(), source.tokenizer, "cpu"))
    assert counts.sum() > 1 and matching.of_cache(cached, cache) == pytest.approx(counts, abs=1e-3)
    with pytest.raises(TeacherCacheError, match="caches of one corpus"):
        Matching([live, Rows.tokenised(source, [f"Zebra {line}" for line in cached.texts])])


@pytest.mark.parametrize("teacher", ["b", None])
def test_a_student_of_logits_is_named_and_one_of_the_text_alone_is_not(base, candidates, teacher):
    teachers = {name: tiny.save(f"model-{name}", seed=seed) for seed, name in enumerate("abc", 5)}
    suspect = tuned("suspect", base, lines := tiny.LINES[:40], teachers.get(teacher))
    build_cache(tiny.write_lines(Path("lines.txt"), lines), "cache", CacheConfig(teacher=teachers["b"]))
    models = [f"a={teachers['a']}", "b=cache", f"c={teachers['c']}"]
    config = AttributeConfig(student_model=suspect, base_model=base, teacher_model=models, limit=20)
    result = attribute(None, candidates, config)
    assert result.verdict == teacher and (teacher is None or result.summary.startswith("By the test of logits"))
    assert {row.test for row in result.evidence} - {"gain"} == {"likelihood", "phrases", "logits", "overall"}
    assert set(result.probabilities) == set(candidates)
