import pytest
import torch

import tiny
from teachercache import PackedModel, products
from teachercache.train import LossConfig, distillation_loss


@pytest.mark.skipif(not hasattr(torch.ops.mkldnn, "_linear_pointwise"), reason="this torch has no oneDNN")
@pytest.mark.parametrize("kind", ["gpt2", "llama", "phi", "bloom"])
def test_onednn_gives_the_same_loss_and_gradient(kind, monkeypatch):
    model, batch = PackedModel(tiny.model(kind)), tiny.batch([3, 20, 1])
    monkeypatch.setattr(products, "MIN_WEIGHTS", 1)

    def run(onednn):
        monkeypatch.setattr(products, "_fewest_outputs", lambda: 0 if onednn else torch.inf)
        with torch.profiler.profile() as profile:
            loss = distillation_loss(model(batch), batch, LossConfig(kd="none")).loss
        calls = sum(event.name == "mkldnn::_linear_pointwise" for event in profile.events())
        return loss.item(), tiny.gradient(model, loss), calls

    (loss, gradient, calls), (plain_loss, plain_gradient, plain_calls) = run(True), run(False)
    assert calls >= 8 and plain_calls == 0
    assert loss == pytest.approx(plain_loss, rel=1e-5)
    assert tiny.distance(gradient, plain_gradient) < 1e-4
