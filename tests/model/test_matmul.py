import os

import pytest
import torch
from torch.nn import functional as F

import tiny
from teachercache import PackedModel
from teachercache.model.cpu import allocator, kernels, matmul
from teachercache.model.cpu.kernels import add_tied_rows_in_place
from teachercache.train import LossConfig, distillation_loss


@pytest.mark.skipif(not hasattr(torch.ops.mkldnn, "_linear_pointwise"), reason="this torch has no oneDNN")
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_onednn_gives_the_same_loss_and_gradient(kind, monkeypatch):
    model = PackedModel(tiny.model(kind))
    batch = tiny.batch([3, 20, 1])
    monkeypatch.setattr(matmul, "MIN_WEIGHTS", 1)

    def run(onednn):
        monkeypatch.setattr(matmul, "_min_outputs", lambda: 0 if onednn else torch.inf)
        with torch.profiler.profile() as profile:
            loss = distillation_loss(model(batch), batch, LossConfig(kd="none")).loss
        calls = sum(event.name == "mkldnn::_linear_pointwise" for event in profile.events())
        return loss.item(), tiny.gradient(model, loss), calls

    (loss, gradient, calls) = run(True)
    (plain_loss, plain_gradient, plain_calls) = run(False)
    assert calls >= 8
    assert plain_calls == 0
    assert loss == pytest.approx(plain_loss, rel=1e-5)
    assert tiny.distance(gradient, plain_gradient) < 1e-4


@pytest.mark.parametrize("broken", [lambda *_: torch.ops.mkldnn.gone, lambda x, weight, bias: x @ weight.T + 1])
def test_a_private_call_that_is_gone_or_wrong_is_not_used(broken, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": "AMD", "avx512_f": True})
    monkeypatch.setattr(matmul, "_onednn_linear", broken)
    monkeypatch.setattr(matmul, "_min_outputs", matmul._min_outputs.__wrapped__)
    x = torch.randn(3, 256)
    weight = torch.randn(256, 256)
    assert torch.equal(matmul.linear(x, weight), torch.nn.functional.linear(x, weight))


def test_one_switch_turns_every_cpu_trick_off(monkeypatch):
    monkeypatch.setenv("TEACHERCACHE_PLAIN_CPU", "1")
    monkeypatch.setattr(matmul, "_min_outputs", lambda: 0)
    monkeypatch.setattr(matmul, "MIN_WEIGHTS", 1)
    monkeypatch.setattr(matmul, "_onednn_linear", lambda *_: pytest.fail("used oneDNN"))
    monkeypatch.setattr(kernels._Gelu, "apply", lambda *_: pytest.fail("used the fast GELU"))
    monkeypatch.setattr(allocator.ctypes, "CDLL", lambda *_: pytest.fail("called mallopt"))
    monkeypatch.delenv("THP_MEM_ALLOC_ENABLE", raising=False)
    allocator.tune_torch()
    allocator.keep_large_blocks()
    model = PackedModel(tiny.model()).train()
    batch = tiny.batch([5])
    add_tied_rows_in_place(model.model)
    distillation_loss(model(batch), batch, LossConfig(kd="none")).loss.backward()
    assert "THP_MEM_ALLOC_ENABLE" not in os.environ
    assert not model.model.get_input_embeddings()._forward_hooks


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize("biased", [False, True])
def test_prepacked_weights_multiply_as_plain_ones_do(biased):
    x = torch.randn(5, 256)
    weight = torch.randn(256, 300).T
    bias = torch.randn(300) if biased else None
    packed = matmul.prepacked(weight)
    assert packed.is_mkldnn
    torch.testing.assert_close(matmul.linear(x, packed, bias), F.linear(x, weight, bias), atol=1e-3, rtol=0)
