"""Each accelerator against the CPU, with random weights and no network."""

import pytest
import torch

from teachercache import CacheConfig, TeacherCache, build_cache, sql
from teachercache.train import TrainConfig, train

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
@pytest.mark.parametrize("form", ["sampled", "exact"])
def test_training_gives_the_same_losses(device, caches, form, precision, tolerance):
    options = {"from_cache": caches[form], "kd": "both", "steps": 6, "dropout": 0, "seed": 1}
    train(TrainConfig(name="a", device="cpu", precision="fp32", **options))
    train(TrainConfig(name="b", device=device, precision=precision, **options))
    losses = sql("SELECT value FROM metrics WHERE name = 'loss' ORDER BY run, step")["value"].to_pylist()
    assert losses[6:] == pytest.approx(losses[:6], rel=tolerance)
