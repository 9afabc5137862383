from pathlib import Path

import pytest
import torch

import tiny
import writers
from teachercache import CacheConfig, TeacherCacheError, build_cache, sql
from teachercache.attribution import AttributeConfig, attribute
from teachercache.attribution.features.answers import read_answers
from teachercache.attribution.methods import logits
from teachercache.attribution.methods.gains import Openings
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


def test_an_answer_is_scored_per_byte_after_its_prompt(base):
    rows = [{"instruction": f"Question {i}?", "output": "The café is open."} for i in range(20)]
    openings = Openings([read_answers("a", writers.save(Path("a.jsonl"), rows), AttributeConfig())])
    source, encode = ModelSource(base), tiny.tokenizer().encode
    found = openings.logprobs(Scorer.frozen(source.load(), source.tokenizer, "cpu"), source)
    prompt, model = [0, *encode(f"{openings.prompts[3]}\n")], tiny.load(base)
    whole = tiny.logprob(model, prompt + encode("The café is open."))
    assert found[3, 0] == pytest.approx((whole - tiny.logprob(model, prompt)) / 18, rel=1e-4)


def test_the_teacher_of_logits_leads_in_their_test_from_weights_and_caches_alike(base, candidates):
    teachers = {name: tiny.save(f"model-{name}", seed=seed) for seed, name in enumerate("abc", 5)}
    suspect = tuned("suspect", base, lines := tiny.LINES[:40], teachers["b"])
    build_cache(tiny.write_lines(Path("lines.txt"), lines), "cache", CacheConfig(teacher=teachers["b"], top_k=32))
    texts, cached = logits.cached_guesses(logits.TeacherCache.open("cache"))
    live = logits.top_guesses(Scorer.frozen(tiny.load(teachers["b"]), tiny.tokenizer(), "cpu"), texts)
    assert cached.keys() == live.keys()
    assert all(max(cached[x].values()) == pytest.approx(max(live[x].values()), abs=0.01) for x in cached)

    models = [f"a={teachers['a']}", "b=cache"]
    config = AttributeConfig(student_model=suspect, base_model=base, teacher_model=models, limit=20)
    result = attribute(None, candidates, config)
    lows = {row.candidate: row.low for row in result.evidence if row.test == "logits"}
    assert lows.keys() == {"a", "b"} and lows["b"] > 0
    assert set(result.probabilities) == set(candidates)
