import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import tiny
from teachercache import TeacherCacheError, sql
from teachercache.evaluate import CompareConfig, EvalConfig, compare, evaluate
from teachercache.evaluate.intervals import mean_interval
from teachercache.evaluate.scorer import Scorer
from teachercache.train import TrainConfig, train

DOGS = [("Dogs bark.", "Dog bark.")]


def score(model, pairs=tiny.PAIRS, results="results", **options):
    return evaluate(model, EvalConfig(pairs=pairs, device="cpu", **options), results)


def stored(where="true", results="results"):
    query = f"SELECT good_logprob, bad_logprob FROM pair_scores WHERE {where} ORDER BY benchmark, item"
    return [value for row in sql(query, results).to_pylist() for value in row.values()]


def ids(text):
    return tiny.tokenizer().encode(text)


@pytest.fixture
def scored(monkeypatch):
    """How many pairs each call of the scorer was given."""
    sizes = []
    logprobs = Scorer.logprobs

    def counting(scorer, spans, *rest):
        sizes.append(len(spans) // 2)
        return logprobs(scorer, spans, *rest)

    monkeypatch.setattr(Scorer, "logprobs", counting)
    return sizes


def test_each_convention_scores_its_own_tokens_and_is_recorded(teacher):
    model = tiny.load(teacher)
    pairs = tiny.write_pairs(Path("dogs.tsv"), DOGS)
    tokens = {"minicons": lambda text: [0, *ids(text)], "harness": lambda text: [0, *ids(f" {text}")], "paper": ids}
    assert score(teacher, pairs).convention == "minicons"
    for convention, encode in tokens.items():
        score(teacher, pairs, convention=convention)
        expected = [tiny.logprob(model, encode(text)) for text in DOGS[0]]
        assert stored(f"convention = '{convention}'") == pytest.approx(expected, abs=1e-3)


def test_a_tokenizer_that_adds_bos_or_has_none_gets_it_once(teacher):
    for name, options in {"adds": {"add_bos_token": True}, "lacks": {"bos_token": None}}.items():
        tiny.tokenizer(**options).save_pretrained(shutil.copytree(teacher, name))
        score(name, limit=1)
    score(teacher, limit=1, name="plain")
    assert stored("run = 'adds'") == stored("run = 'lacks'") == stored("run = 'plain'")


def test_the_paper_scores_only_linzens_verb(teacher):
    tiny.write_lines(Path("subj_agr_filtered.text"), ["the cats sleep here . <eos>"])
    tiny.write_lines(Path("subj_agr_filtered.gold"), ["2\tsleep\tsleeps\t0"])
    score(teacher, None, linzen=".", convention="paper")
    model = tiny.load(teacher)
    start = len(ids("the cats"))
    assert stored() == pytest.approx(
        [tiny.logprob(model, ids(f"the cats {verb}"), start) for verb in ("sleep", "sleeps")], abs=1e-3
    )


@pytest.mark.parametrize(("convention", "accuracy"), [("minicons", 0), ("paper", 0), ("harness", 1)])
def test_ties_are_counted_and_only_the_harness_calls_them_right(tc, teacher, convention, accuracy):
    constant = tiny.model()
    torch.nn.init.zeros_(constant.get_output_embeddings().weight)
    constant.save_pretrained(shutil.copytree(teacher, "constant"))
    same = tiny.write_pairs(Path("same.tsv"), [(line, line) for line in tiny.LINES[:30] if '"' not in line][:20])
    level = tiny.write_pairs(Path("level.tsv"), [("1 " * n + "2", "2 " * n + "1") for n in range(1, 21)])
    for model, pairs in ((teacher, same), ("constant", level)):
        shown = tc("eval", model, "--pairs", pairs, "--convention", convention).out
        assert shown.split()[-1] == "20"
    assert sql("SELECT n, accuracy, ties FROM scores").to_pylist() == [{"n": 20, "accuracy": accuracy, "ties": 20}] * 2


def test_the_table_agrees_with_the_stored_pairs(teacher):
    *phenomena, whole = score(teacher).scores
    query = "SELECT phenomenon, count(*), avg((good_logprob > bad_logprob)::INT) FROM pair_scores GROUP BY 1 ORDER BY 1"
    assert [(row.phenomenon, row.n, row.accuracy) for row in phenomena] == [
        tuple(row.values()) for row in sql(query).to_pylist()
    ]
    assert (whole.n, whole.partial) == (60, False)
    assert whole.low < whole.accuracy < whole.high


def test_only_what_is_missing_is_computed(teacher, scored):
    first = score(teacher, limit=3)
    assert (first.scores[-1].n, first.scores[-1].partial) == (18, True)
    whole = score(teacher)
    assert (score(teacher), score(teacher, limit=3)) == (whole, first)
    assert scored == [18, 42]
    score(teacher, results="at-once")
    assert stored() == pytest.approx(stored(results="at-once"), abs=1e-3)


def test_a_broken_scoring_resumes(teacher, scored, monkeypatch):
    monkeypatch.setattr("teachercache.evaluate.pairs.pair_scores.BLOCK", 25)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        logprobs = Scorer.logprobs
        patch.setattr(Scorer, "logprobs", lambda *arguments: 1 / 0 if scored else logprobs(*arguments))
        score(teacher)
    score(teacher)
    assert scored == [25, 25, 10]
    score(teacher, results="unbroken")
    assert stored() == stored(results="unbroken")


@pytest.mark.parametrize("edited", [[("a", "b"), ("c", "e")], [("a", "b")]])
def test_edited_pairs_replace_stored_scores_only_when_asked(teacher, edited):
    file = tiny.write_pairs(Path("p.tsv"), [("a", "b"), ("c", "d")])
    score(teacher, file)
    before = stored()
    with pytest.raises(TeacherCacheError, match="--rescore"):
        score(teacher, tiny.write_pairs(file, edited))
    assert stored() == before
    score(teacher, file, rescore=True)
    score(teacher, file, "fresh")
    assert stored() == stored(results="fresh") != before


def grouped(tasks=("a", "b"), size=200):
    """As in Zorro, each task lists like pairs together. A tiny model gets the first half right, and no other."""
    Path("zorro").mkdir(exist_ok=True)
    for task in tasks:
        lines = [line for i in range(size) for line in ("a a a a", "a")[:: 1 if i < 100 else -1]]
        tiny.write_lines(Path(f"zorro/{task}-x.txt"), lines)
    return "zorro"


def items(benchmark="zorro", run="%"):
    query = "SELECT task, item FROM pair_scores WHERE benchmark = ? AND run LIKE ? ORDER BY ALL"
    return [tuple(row.values()) for row in sql(query, parameters=[benchmark, run]).to_pylist()]


def test_a_limit_takes_a_sample_of_each_task_that_a_larger_one_contains(teacher):
    few = score(teacher, None, zorro=grouped(), limit=20, name="few").scores[-1]
    score(teacher, None, zorro="zorro", limit=50, name="more")
    assert few.n == 40
    assert few.low < 0.5 < few.high
    assert set(items(run="few")) < set(items(run="more"))
    both = compare("few", "more", CompareConfig(limit=5)).differences[-1]
    assert both.accuracy_b == score(teacher, None, zorro="zorro", limit=5, name="more").scores[-1].accuracy


def test_a_run_scores_the_same_sample_while_it_trains(caches, scored):
    train(TrainConfig(from_cache=caches["bucket"], steps=1, zorro=grouped(), eval_limit=20, name="run"))
    assert max(item for _, item in items()) > 100
    assert score("run", None, zorro="zorro", limit=20).scores[-1].n == 40
    assert scored == [40]


def test_stored_pairs_that_are_no_sample_are_kept_apart(teacher):
    score(teacher, None, zorro=grouped(size=20))
    first_pairs = items()
    sample = score(teacher, None, zorro=grouped(), limit=20).scores[-1]
    assert items("zorro-unsampled") == first_pairs
    assert len(items()) == sample.n == 40
    assert sample.low < 0.5 < sample.high


def test_a_task_that_has_grown_needs_only_its_new_pairs(teacher, scored):
    score(teacher, None, zorro=grouped(size=20))
    score(teacher, None, zorro=grouped(size=30))
    assert scored == [40, 20]
    assert len(items()) == 60


def other_merges(folder):
    saved = json.loads((folder / "tokenizer.json").read_text())
    saved["model"]["merges"] = saved["model"]["merges"][:10]
    (folder / "tokenizer.json").write_text(json.dumps(saved))


@pytest.mark.parametrize(
    "change",
    [
        lambda folder: tiny.save(folder, seed=1),
        lambda folder: tiny.tokenizer(bos_token="a").save_pretrained(folder),
        other_merges,
    ],
    ids=["weights", "start token", "merges"],
)
def test_a_replaced_model_is_scored_anew(teacher, change):
    folder = tiny.save(Path("model"))
    config = CompareConfig(pairs=tiny.PAIRS, limit=3)
    compare(folder, teacher, config)
    change(folder)
    with pytest.raises(TeacherCacheError, match="no pair scores of 'model@"):
        compare(folder, teacher)
    name = compare(folder, teacher, config).a
    assert score(folder, limit=3, results="fresh").scores == score(folder, limit=3).scores
    assert stored(f"run = '{name}'") == stored(results="fresh")
    assert stored(f"run = '{name}'") != stored("run = 'model'")


def test_a_chosen_name_stands_for_one_model():
    score(tiny.save(Path("model")), limit=1, name="mine")
    with pytest.raises(TeacherCacheError, match=r"the model or its tokenizer changed.*--name"):
        score(tiny.save(Path("model"), seed=1), limit=1, name="mine")
    assert score("model", limit=1, precision="bf16").run == "model@bf16"


def test_a_run_whose_model_was_replaced_does_not_show_its_old_scores(caches):
    run = train(TrainConfig(from_cache=caches["bucket"], steps=1, pairs=tiny.PAIRS, eval_limit=1, name="run"))
    tiny.save(run.model, seed=5)
    with pytest.raises(TeacherCacheError, match="was edited"):
        score("run", limit=1)
    with pytest.raises(TeacherCacheError, match="was edited"):
        compare("run", "run")


def test_a_run_is_scored_with_the_weights_that_it_published(caches):
    pairs = tiny.write_pairs(Path("dogs.tsv"), DOGS)
    run = train(TrainConfig(from_cache=caches["bucket"], steps=1, save_dtype="bf16", pairs=pairs, name="run"))
    score("run", pairs)
    published = tiny.load(run.model).float()
    assert stored() == pytest.approx([tiny.logprob(published, [0, *ids(text)]) for text in DOGS[0]], abs=1e-3)


def test_compare_is_paired(tc, teacher):
    other = tiny.save(Path("other"), seed=1)
    with pytest.raises(TeacherCacheError, match="no pair scores"):
        compare(teacher, other)
    result = compare(teacher, other, CompareConfig(pairs=tiny.PAIRS))
    a, b = (np.array(stored(f"run {test} 'other'")) for test in ("<>", "="))
    gain = (a[::2] > a[1::2]).astype(int) - (b[::2] > b[1::2])
    whole = result.differences[-1]
    assert (len(result.differences), whole.n, whole.difference) == (5, 60, pytest.approx(gain.mean()))
    assert gain.mean() != 0
    assert whole.low < whole.difference < whole.high
    assert compare(teacher, other) == result
    assert {(row.low, row.high) for row in compare(other, other).differences} == {(0, 0)}
    assert compare(teacher, other, CompareConfig(limit=2)).differences[-1].n == 12
    assert f"{100 * gain.mean():.1f}" in tc("compare", teacher, other).out.splitlines()[-1].split()


def test_the_paired_interval_is_the_bootstraps():
    resampled = np.random.default_rng(1).choice([1] * 60 + [-1] * 25 + [0] * 315, (5000, 400)).mean(1)
    assert mean_interval([1, -1, 0], [60, 25, 315]) == pytest.approx(np.quantile(resampled, [0.025, 0.975]), abs=0.004)
