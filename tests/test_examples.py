import runpy
import sys
from pathlib import Path

import pytest
import torch

import tiny
from teachercache import PackedModel, TeacherCache
from teachercache.train import distillation_loss

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize("name", ["plain_loop", "hf_trainer"])
def test_an_example_moves_its_student_towards_the_teacher(name, caches, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name, str(caches["sampled"]), "student"])
    torch.manual_seed(1)
    runpy.run_path(f"{EXAMPLES}/{name}.py")
    batch = next(iter(TeacherCache.open(caches["sampled"]).loader(60)))
    start, end = (distillation_loss(PackedModel(m)(batch), batch) for m in (tiny.model(seed=1), tiny.load("student")))
    assert 0.9 * start.logit_kl < end.logit_kl < start.logit_kl
