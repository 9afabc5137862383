"""A teacher is loaded once, and then changes its precision and gives copies of its weights."""

import pytest
import torch

import tiny
from teachercache.model.finding import ModelSource
from teachercache.model.teacher import LocalTeacher

BATCH = tiny.batch([3, 9])


def saved(dtype):
    tiny.model("llama", initializer_range=0.05).to(dtype).save_pretrained("teacher")
    return ModelSource("teacher")


@pytest.mark.parametrize(
    ("stored", "fast", "most_kl", "expected"),
    [
        (torch.float32, True, 0.01, "bf16"),
        (torch.float32, True, -1, "fp32"),
        (torch.float32, False, 0.01, "fp32"),
        (torch.float16, True, 0.01, "bf16"),
        (torch.bfloat16, True, -1, "bf16"),
        (torch.bfloat16, False, 0.01, "fp32"),
    ],
)
def test_the_fastest_precision_gives_what_a_teacher_loaded_in_it_gives(stored, fast, most_kl, expected, monkeypatch):
    monkeypatch.setattr("teachercache.model.teacher.has_fast_bf16", lambda _: fast)
    monkeypatch.setattr("teachercache.model.teacher.MOST_ROUNDING_KL", most_kl)
    source = saved(stored)
    switched = LocalTeacher(source, "cpu")
    fresh = LocalTeacher(source, "cpu", expected)
    monkeypatch.delattr(ModelSource, "load")
    assert switched.use_fastest_precision(BATCH) == expected
    assert torch.equal(switched.targets(BATCH).hidden, fresh.targets(BATCH).hidden)
    assert switched.weights_dtype == fresh.weights_dtype


@pytest.mark.parametrize(
    ("stored", "max_memory"), [(torch.float32, None), (torch.bfloat16, None), (torch.bfloat16, "1kB")]
)
def test_the_weights_are_a_separate_plain_model(stored, max_memory, monkeypatch):
    teacher = LocalTeacher(saved(stored), "cpu", max_memory=max_memory)
    before = teacher.targets(BATCH).hidden
    if not max_memory:
        monkeypatch.delattr(ModelSource, "load")
    weights = teacher.weights()
    assert torch.equal(weights.float()(BATCH.input_ids).logits, tiny.load("teacher").float()(BATCH.input_ids).logits)
    for parameter in weights.parameters():
        parameter.data.zero_()
    assert torch.equal(teacher.targets(BATCH).hidden, before)
