import re
from pathlib import Path

import pytest
import torch

import tiny
from teachercache import CacheConfig, TeacherCacheError, build_cache
from teachercache.cache import plan
from teachercache.model.finding import ModelSource
from teachercache.model.teacher import LocalTeacher
from teachercache.model.weights import placement
from teachercache.model.weights.placement import Placement


def held(model):
    return sum(x.nbytes for x in model.parameters() if not x.is_meta)


@pytest.mark.parametrize(
    ("kind", "stored", "precision"),
    [
        ("gpt2", torch.float32, "auto"),
        ("llama", torch.bfloat16, "fp32"),
        ("gemma2", torch.bfloat16, "auto"),
        ("phimoe", torch.float32, "auto"),  # whose experts are converted as they load
        ("mamba", torch.float32, "auto"),
    ],
)
def test_a_streamed_teacher_gives_the_same_targets_and_fingerprint(kind, stored, precision):
    tiny.model(kind, num_hidden_layers=4).to(stored).save_pretrained("teacher", max_shard_size="60KB")
    whole = LocalTeacher(ModelSource("teacher"), "cpu", precision)
    cap = held(whole.model) - 1
    streamed = LocalTeacher(ModelSource("teacher"), "cpu", precision, max_memory=str(cap))
    batch = tiny.batch([3, 9])
    assert tiny.distance(streamed.targets(batch).hidden, whole.targets(batch).hidden) < 1e-5  # one has flat blocks
    assert held(streamed.model) < cap
    assert streamed.fingerprint == whole.fingerprint
    assert not streamed.replayable


def test_a_teacher_that_does_not_fit_is_streamed_unasked_into_the_same_cache(corpus, teacher, monkeypatch, capsys):
    config = CacheConfig(teacher=teacher, limit=9, exact=True)
    whole = build_cache(corpus, "whole", config)
    monkeypatch.setattr(placement, "free_bytes", lambda _: 1000)
    streamed = build_cache(corpus, "streamed", config)
    assert re.search(r"2 layers \(.*\) streamed from disk", capsys.readouterr().err)
    assert streamed.manifest.identity == whole.manifest.identity
    for ours, theirs in zip(streamed, whole, strict=True):
        assert tiny.distance(ours.probs(), theirs.probs()) < 1e-3


def test_scores_and_answers_are_the_same_when_streamed(tc, teacher):
    prompts = tiny.write_lines(Path("prompts.txt"), tiny.LINES[:2])
    found = []
    for name, flags in {"whole": [], "streamed": ["--max-memory", "1kB"]}.items():
        flags = [*flags, "--results", name]
        scored = tc("eval", teacher, "--perplexity", prompts, "--json", *flags)
        answered = tc("generate", prompts, "--model", teacher, "--out", f"{name}.jsonl", "--max-new-tokens", 2, *flags)
        assert answered.code == 0, answered.err
        assert ("streamed from" in scored.err) == ("streamed from" in answered.err) == (name == "streamed")
        found.append([scored.json["perplexity"]["perplexity"], Path(f"{name}.jsonl").read_text()])
    assert found[0] == [pytest.approx(found[1][0], rel=1e-5), found[1][1]]


def test_passes_and_parts_grow_with_the_streamed_weights(corpus, teacher, small_parts, monkeypatch):
    for module in (placement, plan):
        monkeypatch.setattr(module, "token_budget", lambda _: 2)
    monkeypatch.setattr(plan, "PART_PASSES", 100)
    config = CacheConfig(teacher=teacher, attention=False)
    whole, streamed = (plan.plan_build(corpus, config.model_copy(update={"max_memory": x})) for x in (None, "1kB"))
    assert whole.teacher_pass.teacher.budget == 2 < streamed.teacher_pass.teacher.budget
    assert whole.manifest.part_size == 16 < streamed.manifest.part_size


@pytest.fixture
def gpus(monkeypatch):
    """Two cards with no bf16 and 200 kB free, and a host with 100 kB."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(placement, "has_fast_bf16", lambda _: False)
    monkeypatch.setattr(placement, "free_bytes", lambda device: 200_000 if device.type == "cuda" else 100_000)


@pytest.mark.parametrize(
    ("device", "cap", "layers", "places"),
    [
        ("auto", None, 1, [0]),
        ("auto", None, 5, [0, 1]),
        ("auto", None, 12, [0, 1, "cpu", "disk"]),
        ("cuda:1", None, 2, [1, "cpu"]),
        ("cuda", "120kB", 12, [0, 1, "cpu", "disk"]),
    ],
)
def test_layers_fill_the_gpus_then_the_host_then_the_disk(device, cap, layers, places, request):
    model = tiny.model("llama", num_hidden_layers=layers).to("meta")
    request.getfixturevalue("gpus")
    found = Placement(device, cap).device_map(model)
    assert set(found.values()) == set(places)
    sizes = dict.fromkeys(places, 0)
    for name, x in model.named_parameters():
        [place] = [place for part, place in found.items() if not part or name.startswith(f"{part}.")]
        sizes[place] += x.nbytes
    assert all(size <= (120_000 if cap else 150_000) for place, size in sizes.items() if place != "disk")
    assert found.get("lm_head", found.get("")) == places[0]


def test_a_gpu_that_emulates_bf16_runs_a_bf16_teacher_in_fp16(gpus):
    assert Placement("cuda").precision_for(torch.bfloat16) == "fp16"
    assert Placement("cuda", precision="bf16").precision_for(torch.bfloat16) == "bf16"
    assert Placement("cpu").precision_for(torch.bfloat16) == "bf16"


@pytest.mark.parametrize("size", ["lots", "-1GB", "1,5GB", "20 gigs", ""])
def test_a_size_that_cannot_be_read_is_refused(size):
    with pytest.raises(TeacherCacheError, match=r"--max-memory .* such as 20GB"):
        CacheConfig(max_memory=size)
