from pathlib import Path

import tiny
from runs import run
from teachercache import CacheConfig
from teachercache.train import ShrinkConfig, demo


def test_the_demo_reports_what_it_measured_and_keeps_an_earlier_releases_runs(tc, caches, monkeypatch):
    teacher = tiny.save("teacher", n_positions=64)
    monkeypatch.setattr(demo, "CACHE", CacheConfig(teacher=teacher, attention=False, limit=16, max_length=32))
    monkeypatch.setattr(demo, "CUT", ShrinkConfig(size=0.8, calibration_tokens=256, max_length=32))
    monkeypatch.setattr(demo, "STEPS", 1)
    alone, distilled, own = rows = tc("demo", "--json").json
    assert [row["run"] for row in rows] == ["demo-none", "demo-logits", teacher]
    assert distilled["kl_to_teacher"] < alone["kl_to_teacher"] and own["percent_pairs_right"] > 0

    run(caches["sampled"], "demo-none", student="tiny", steps=1, results="old")
    before, told = tiny.contents(Path("old/runs/demo-none")), tc("demo", "--results", "old")
    assert tiny.contents(Path("old/runs/demo-none")) == before and told.out.count(demo.PROMPTS[0]) == 3
    assert "demo-logits-cut" in told.out and "The teacher did not lower" in told.err  # a random one knows no English
