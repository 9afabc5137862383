from pathlib import Path

import numpy as np
import pytest
import torch

import tiny
import writers
from teachercache import TeacherCacheError, sql
from teachercache.attribution import AttributeConfig, attribute
from teachercache.attribution.features.answers import read_answers
from teachercache.attribution.methods.gains import RARE, Phrases, Usage, predict
from teachercache.model.finding import ModelSource


def tuned(folder, base, habits):
    """A copy of the base after a few steps on a writer's answers."""
    model = tiny.load(base)
    tokenizer = tiny.tokenizer()
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    texts = [f"{row['instruction']}\n{row['output']}" for row in writers.answers(habits, "taught", range(200, 230))]
    rows = [[0, *tokenizer.encode(text)] for text in texts]
    ids = torch.tensor([row[: min(map(len, rows))] for row in rows])
    for _ in range(20):
        torch.nn.functional.cross_entropy(model(ids).logits[:, :-1].mT, ids[:, 1:]).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def base():
    return tiny.save("base", seed=1, initializer_range=0.05)


def test_a_tuned_model_is_traced_and_a_wrong_base_is_refused(base, candidates):
    suspect = tuned("clients/suspect", base, "c")
    control = [f"x={tuned('control', base, 'z')}"]
    config = AttributeConfig(student_model=suspect, base_model=base, control=control, limit=30)
    result = attribute(None, candidates, config)
    assert (result.method, result.likeliest, result.answers) == ("weights", "c", 30)
    assert (result.p_value, result.verdict) == (0.5, None)
    assert "clients" not in result.report.read_text(encoding="utf-8")
    assert sql("SELECT student, likeliest FROM verdicts").to_pylist() == [{"student": "suspect", "likeliest": "c"}]
    for wrong, fault in [(tiny.save("other", seed=2), "not tuned from this base"), (suspect, "the same weights")]:
        with pytest.raises(TeacherCacheError, match=fault):
            attribute(None, candidates, AttributeConfig(student_model=suspect, base_model=wrong))


def test_an_answer_is_scored_after_its_prompt_against_plain_transformers(base):
    rows = [{"instruction": f"Question {i}?", "output": "The café is open."} for i in range(20)]
    answers = read_answers("a", writers.save(Path("a.jsonl"), rows), AttributeConfig())
    losses, (counts, twin) = predict(ModelSource(base), [answers, answers], answers.keys.tolist(), "cpu")
    prompt = [0, *tiny.tokenizer().encode("Question 3?\n")]
    answer = tiny.tokenizer().encode("The café is open.")
    with torch.no_grad():
        probs = tiny.load(base)(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1].softmax(-1)
    assert losses[3] == pytest.approx([-float(probs[range(len(answer)), answer].log().sum())] * 2, rel=1e-4)
    assert counts.observed[3].sum() == 2 * len(answer)
    assert np.array_equal(counts.expected, twin.expected)
    singles = counts.expected[3, : len(set(answer))]
    assert sorted(singles) == pytest.approx(sorted(probs[:, list(set(answer))].sum(0).tolist()), rel=1e-3)


def test_a_pair_is_expected_only_after_its_first_token():
    phrases = Phrases([(1, 2), (1, 2), (2, 1)])
    assert phrases.tokens == [2, 1]
    counts = phrases.counts([1, 2, 9], np.array([[0.5, 0.1], [0.2, 0.3], [0.1, 0.1]]))
    assert counts == pytest.approx([0.8, 0.5, 0.5, 0.3])


def test_a_misfit_measures_the_rates_and_not_the_noise():
    observed = np.random.default_rng(0).poisson(0.5, (400, 1000)).astype("f4")

    def misfit(rate):
        return Usage(observed, np.full_like(observed, rate), np.full(400, 50)).misfit(np.full(400, 1 / 400))

    assert misfit(0.6) == pytest.approx(1000 * 0.002**2 / (0.011 + RARE), rel=0.15)
    assert misfit(0.5) < misfit(0.6) / 30
