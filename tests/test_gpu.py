"""Each accelerator against the CPU, with random weights and no network."""

from pathlib import Path

import pytest
import torch

import tiny
from teachercache import CacheConfig, PackedModel, TeacherCache, build_cache, sql
from teachercache.generation import GenerateConfig, generate
from teachercache.model import attention
from teachercache.model.head import Head
from teachercache.train import TrainConfig, train
from teachercache.train.run.trainer import Trainer

pytestmark = pytest.mark.parametrize(
    "device",
    [
        pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")),
        pytest.param("mps", marks=pytest.mark.skipif(not torch.backends.mps.is_available(), reason="no MPS device")),
    ],
)


def test_a_build_gives_the_same_targets(device, caches, corpus, teacher):
    built = build_cache(corpus, "cache", CacheConfig(teacher=teacher, top_k=8, samples=8, exact=True, device=device))
    for ours, expected in zip(built, TeacherCache.open(caches["exact"]), strict=True):
        torch.testing.assert_close(ours.top_logprobs, expected.top_logprobs, atol=1e-2, rtol=0)
        torch.testing.assert_close(ours.probs(), expected.probs(), atol=2e-3, rtol=0)
        torch.testing.assert_close(ours.attention, expected.attention, atol=2e-3, rtol=0)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("bf16", 5e-2)])
@pytest.mark.parametrize("form", ["sampled", "smooth", "exact"])
def test_training_gives_the_same_losses(device, caches, form, precision, tolerance):
    options = {"from_cache": caches[form], "kd": "both", "steps": 6, "dropout": 0, "seed": 1}
    train(TrainConfig(name="a", device="cpu", precision="fp32", **options))
    train(TrainConfig(name="b", device=device, precision=precision, **options))
    losses = sql("SELECT value FROM metrics WHERE name = 'loss' ORDER BY run, step")["value"].to_pylist()
    assert losses[6:] == pytest.approx(losses[:6], rel=tolerance)


@pytest.mark.parametrize("kd", ["logits", "both"])
def test_graphs_give_the_same_losses_and_no_step_waits(device, caches, kd, monkeypatch, capsys):
    if device != "cuda":
        pytest.skip("only CUDA has graphs")
    options = {"from_cache": caches["exact"], "kd": kd, "steps": 16, "batch_size": 8, "dropout": 0, "seed": 1}
    step = Trainer.step

    def watched(trainer, number, *rest):
        torch.cuda.set_sync_debug_mode("error" if trainer.graphs is None and number > 1 else "default")
        try:
            return step(trainer, number, *rest)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Trainer, "step", watched)
    for name, graphs in [("a", False), ("b", True)]:
        train(TrainConfig(name=name, device=device, precision="fp32", graphs=graphs, **options))
    losses = sql("SELECT value FROM metrics WHERE name = 'loss' ORDER BY run, step")["value"].to_pylist()
    assert losses[16:] == pytest.approx(losses[:16], rel=1e-3)
    assert "without CUDA graphs" not in capsys.readouterr().err


def test_variable_length_attention_equals_rectangles(device, monkeypatch):
    if not attention._has_varlen(torch.device(device), torch.bfloat16, 8, 8):
        pytest.skip("this device has no variable-length kernel")
    model = PackedModel(tiny.model("llama").to(device))
    batch = tiny.batch([3, 70, 1]).to(device)

    def gradient():
        with torch.autocast(device, torch.bfloat16):
            return tiny.gradient(model, model(batch).hidden[..., 0].sum())

    ours = gradient()
    monkeypatch.setattr(attention, "_has_varlen", lambda *_: False)
    assert tiny.distance(ours, gradient()) < 0.1


@pytest.mark.parametrize("kind", ["gpt2", "qwen3", "mistral"])
def test_compiled_blocks_give_the_plain_gradient(device, kind):
    if device != "cuda":
        pytest.skip("only CUDA compiles")
    model = PackedModel(tiny.model(kind, initializer_range=0.05).to(device))
    batch = tiny.batch([3, 70, 1]).to(device)
    expected = tiny.gradient(model, model(batch).hidden[..., 0].sum())
    assert model.flat.compile(torch.bfloat16)
    with torch.autocast(device, torch.bfloat16):
        hidden = model(batch).hidden
    assert tiny.distance(tiny.gradient(model, hidden[..., 0].sum()), expected) < 0.05


def test_a_teachers_head_on_tensor_cores_loses_nothing(device):
    x, weight = (torch.randn(n, 256).bfloat16().float() for n in (64, 512))
    ours = Head(weight.to(device), bf16_values=True).logits(x.to(device)).cpu()
    assert tiny.distance(ours, x @ weight.T) < 1e-5


def test_generation_after_a_shared_prefix_gives_the_same_answers(device):
    model = tiny.save(Path("model"), "qwen3")
    prompts = tiny.write_lines(Path("prompts.txt"), [f"{tiny.LINES[0] * 9} {line}" for line in tiny.LINES[:9]])
    for name in ("cpu", device):
        generate(model, prompts, f"{name}.jsonl", GenerateConfig(temperature=0, max_new_tokens=4, device=name), name)
    assert Path(f"{device}.jsonl").read_bytes() == Path("cpu.jsonl").read_bytes()
