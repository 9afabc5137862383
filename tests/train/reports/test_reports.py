"""Reports of made-up results, whose right figures are known."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from teachercache import TeacherCacheError
from teachercache.results.run_folder import RunFolder
from teachercache.train import TrainConfig, report
from teachercache.train.reports.figures import difference


def store(name, right, step=2, pairs=10, seen=None, cache=None, **options):
    """A model with `right` of the first ten pairs of each task right. Without options it is the teacher."""
    folder = RunFolder("results", name)
    with folder.locked():
        if options:
            config = TrainConfig(teacher="teacher", steps=3, **options)
            row = config.model_dump(include={"kd", "sentences", "seed", "steps"})
            stored = json.dumps(config.model_dump() | {"cache": cache})
            folder.write("runs", "run", [row | {"status": "finished", "step": 3, "best_step": 2, "config": stored}])
            folder.write("metrics", "0", [{"step": i, "name": "ce", "value": 9 - i} for i in (1, 2, 3)])
            distances = dict.fromkeys(["logit_kl", "attention_loss", "averaged_attention_loss"], 1 / right)
            row = {"step": step, "teacher": "teacher", "convention": "minicons", "sentences": 201, **distances}
            folder.write("alignments", "b", [row])
            if config.kd == "both":  # on another benchmark too, which no other run has
                folder.write("alignments", "a", [row | {"sentences": 300, "logit_kl": 99.0}])
        else:
            folder.write("models", "model", [{"step": step, "model": name}])
        rows = [
            {"step": at, "convention": "minicons", "benchmark": benchmark, "phenomenon": "p", "task": task, "item": i}
            | {"pair_hash": i, "correct": at == step and i < right}
            for benchmark in ("blimp", "zorro")
            for task in ("a", "<b>$x")
            for at in (step, 3)
            for i in range(pairs)
        ]
        folder.write("pair_scores", "all", rows)
        texts = {"data_hash": "h", "window_size": 9, "texts": 8, "texts_in_training": seen}
        folder.write("perplexities", "a", [{"step": step, "perplexity": 100 / right, **texts}])


def table(name):
    with Path("out", f"{name}.csv").open() as file:
        return list(csv.DictReader(file))


def test_a_whole_study_gives_every_figure_with_the_right_numbers():
    store("teacher", 9, step=0, pairs=50)  # scored on more pairs than its students
    for seed in (0, 1):
        for kd, scores in {"none": (2, 5), "logits": (4, 8)}.items():
            for size, right in zip((100, 10_000), scores, strict=True):
                store(f"{kd}-{size}-{seed}", right + 2 * seed - 1, kd=kd, sentences=size, seed=seed)
    store("both", 7, kd="both", sentences=100)
    store("weak", 1, kd="logits", sentences=100, alpha_logits=0.1)
    made = report("out", targets={"zorro": 0.6})
    assert not made.missing
    assert len(made.figures) == 8
    assert all(path.stat().st_size > 5000 for path in made.figures)

    rows = {(row["method"], row["sentences"]): row for row in table("figure-2") if row["panel"] == "blimp"}
    figures = [float(rows["logits", "100"][name]) for name in ("value", "low", "high", "runs")]
    assert figures == pytest.approx([0.4, 0.3, 0.5, 2])
    assert float(rows["teacher: teacher", ""]["value"]) == 0.9
    assert rows["both", "100"]["low"] == ""
    places = [(row["panel"], row["method"], int(row["sentences"])) for row in table("figure-2") if row["sentences"]]
    assert places == sorted(places)
    assert {row["α"] for row in table("figure-s1")} == {"0.1", "10.0", ""}
    assert [float(row["value"]) for row in table("figure-s2") if row["method"] == "both"] == pytest.approx([1 / 7] * 3)
    assert {row["panel"] for row in table("figure-s3")} == {"a", "<b>$x"}
    assert {row["panel"] for row in table("figure-s4")} == {"p"}

    needs = {(x["measure"], x["source"], x["method"]): (x["sentences"], x["at_most"]) for x in made.needs}
    assert needs["zorro", "--target", "logits"] == (1000, False)  # halfway between the logarithms
    assert needs["zorro", "--target", "no distillation"] == (None, False)
    assert needs["zorro", "--target", "both"] == (100, True)
    assert needs["perplexity", "the best without distillation", "no distillation"] == (10_000, False)

    gaps = {(x["sentences"], x["method"], x["against"]): x for x in table("differences") if x["benchmark"] == "zorro"}
    assert len(gaps) == 4
    assert gaps["100", "both", "logits"]["low"] == ""
    gap = gaps["10000", "logits", "no distillation"]
    assert float(gap["low"]) < 0 < float(gap["difference"]) == pytest.approx(0.3)  # two seeds are too few


@pytest.mark.parametrize(("by_seed", "by_pair"), [(0.3, 0), (0, 2), (0.1, 1)])
def test_an_interval_covers_the_truth_whether_seeds_or_pairs_vary(by_seed, by_pair):
    rng = np.random.default_rng(0)

    def runs():
        return rng.logistic(rng.normal(0, by_seed, (3, 1)) + rng.normal(0, by_pair, 2000)) > 0

    _, low, high = np.array([difference(runs(), runs()) for _ in range(300)]).T
    assert 0.93 < np.mean((low < 0) & (high > 0)) < 0.995


def test_it_says_what_is_missing_and_keeps_unlike_runs_apart(tc):
    store("<script>", 3, kd="logits", sentences=10)
    store("hot", 5, kd="logits", sentences=10, temperature=2)
    RunFolder("results", "<script>x").write("runs", "run", [{"status": "failed"}])
    code, _, err = tc("report", "--out", "out")
    page = Path("out/index.html").read_text()
    assert code == 0
    assert not err
    assert "Figure 3" in page
    assert "several values of alpha_logits" in page
    assert "&lt;script&gt;x" in page
    assert "<script" not in page
    assert "No teacher has been scored" in page
    assert {row["method"] for row in table("figure-2")} == {"logits, temperature=1.0", "logits, temperature=2.0"}
    assert {row["method"] for row in tc("report", "--out", "out", "--runs", "h*", "--json").json["needs"]} <= {"logits"}
    assert [row["value"] for row in table("figure-2") if row["panel"] == "blimp"] == ["0.5"]


@pytest.mark.parametrize(
    ("caches", "labels"),
    [
        (
            [{"corpus": "a.txt", "cache.top_k": 4}, {"corpus": "b.txt", "cache.top_k": 4}],
            ["corpus=a.txt", "corpus=b.txt"],
        ),
        ([{"cache.top_k": 4}, {"cache.top_k": 4}], ["from_cache=hash-0", "from_cache=hash-1"]),
    ],
)
def test_caches_go_by_their_settings_and_seen_texts_are_named(caches, labels):
    for number, cache in enumerate(caches):
        store(
            f"run {number}", 3, seen=number, cache=cache, kd="logits", sentences=10, from_cache=f"caches/hash-{number}"
        )
    page = report("out").page.read_text()
    assert {row["method"] for row in table("figure-2")} == {f"logits, {label}" for label in labels}
    assert "from 0.0% to 12.5% of the held-out texts" in page


def test_bad_input_is_refused_and_writes_nothing(tc):
    with pytest.raises(TeacherCacheError, match="has no finished run"):
        report("out")
    store("run", 3, kd="none", sentences=10)
    assert "Choose from: blimp" in tc("report", "--out", "out", "--target", "blmip=0.5").err
    assert "from 0 to 1" in tc("report", "--out", "out", "--target", "blimp=60").err
    assert not Path("out").exists()
    Path("index.html").write_text("mine")
    assert "not a page that teachercache wrote" in tc("report", "--out", ".").err


def test_a_report_needs_no_torch():
    store("run", 3, kd="none", sentences=10)
    program = "import sys; from teachercache.train import report; report('out'); print(int('torch' in sys.modules))"
    assert json.loads(subprocess.check_output([sys.executable, "-c", program])) == 0
