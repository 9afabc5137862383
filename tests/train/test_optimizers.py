import math

import pytest
import torch

import tiny
from runs import crash_at, metric, run, weights
from teachercache import TeacherCacheError
from teachercache.train.optimizer import Muon, Optimizer, hidden_matrices, learning_rate
from teachercache.train.train_options import OptimizerOptions


@pytest.mark.parametrize(
    ("schedule", "after_the_warmup"),
    [
        ("constant", [1] * 8),
        ("linear", [n / 9 for n in range(8, 0, -1)]),
        ("cosine", [(1 + math.cos(math.pi * n / 9)) / 2 for n in range(1, 9)]),
        ("wsd", [1] * 5 + [0.75, 0.5, 0.25]),
    ],
)
def test_each_schedule_has_its_shape(schedule, after_the_warmup):
    config = OptimizerOptions(lr=1, warmup=0.2, schedule=schedule, cooldown=0.3)
    assert [learning_rate(config, step, 10) for step in range(1, 11)] == pytest.approx([0.5, 1, *after_the_warmup])
    assert learning_rate(config, 1, 1) == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(16, 48), (48, 16)])
def test_muon_takes_the_steps_of_torchs(shape, dtype):
    torch.manual_seed(0)
    start = torch.randn(shape)
    ours, theirs = (torch.nn.Parameter(start.clone()) for _ in range(2))
    muon = Muon([ours], 0.1, 0.2, dtype)
    reference = torch.optim.Muon([theirs], 0.1, 0.2, adjust_lr_fn="match_rms_adamw")
    for _ in range(4):
        ours.grad = theirs.grad = torch.randn(shape)
        muon.step()
        reference.step()
    assert tiny.distance(ours.detach() - start, theirs.detach() - start) < 0.03  # torch's rounds to bf16


@pytest.mark.parametrize(("kind", "in_a_layer"), [("gpt2", 4), ("llama", 7)])
def test_muon_takes_the_matrices_inside_the_layers(kind, in_a_layer):
    model = tiny.model(kind)
    names = [name for name, parameter in model.named_parameters() if parameter in hidden_matrices(model)]
    assert len(names) == 2 * in_a_layer
    assert all("attn" in name or "mlp" in name for name in names)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
@pytest.mark.parametrize("on", ["all", "matrices"])
def test_the_decay_can_spare_norms_and_biases(optimizer, on):
    model = tiny.model()
    parameters = dict(model.named_parameters())
    for parameter in parameters.values():
        parameter.data.fill_(1)
        parameter.grad = torch.zeros_like(parameter)
    config = OptimizerOptions(optimizer=optimizer, weight_decay=0.5, weight_decay_on=on)
    Optimizer(parameters, config, model).step(1)
    for name, parameter in parameters.items():
        spared = on == "matrices" and ("ln_" in name or "bias" in name)
        assert parameter.unique().tolist() == [1 if spared else 0.5], name


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_resumed_run_equals_an_unbroken_one(caches, monkeypatch, optimizer):
    options = {"optimizer": optimizer, "schedule": "linear", "weight_decay_on": "matrices", "checkpoint_every": 2}
    options |= {"lr": 1e-2, "sentences": 4, "dropout": 0}
    unbroken = run(caches["sampled"], "unbroken", **options)
    assert metric("unbroken", "lr") == pytest.approx([1e-2, 0.75e-2, 0.5e-2, 0.25e-2])
    assert metric("unbroken")[-1] < 0.9 * metric("unbroken")[0]
    crash_at(monkeypatch, 4)
    with pytest.raises(ZeroDivisionError):
        run(caches["sampled"], **options)
    assert torch.equal(weights(run(caches["sampled"], **options).model), weights(unbroken.model))


def test_pure_distillation_validates_on_ce_only_where_there_is_nothing_else(caches, held_out):
    for name, validation in {"text": held_out, "cache": caches["bucket"]}.items():
        run(caches["sampled"], name, alpha_ce=0, steps=1, sentences=8, validation=validation)
        assert metric(name)[0] == pytest.approx(10 * metric(name, "logit_kl")[0])
    assert metric("text", "val_loss") == pytest.approx(metric("text", "val_ce"))
    assert metric("cache", "val_loss")[0] == pytest.approx(10 * metric("cache", "val_logit_kl")[0])


@pytest.mark.parametrize(
    ("options", "fault"),
    [
        ({"alpha_ce": 0, "kd": "none"}, "no term"),
        ({"alpha_ce": 0, "alpha_logits": 0}, "no term"),
        ({"cooldown": 0.5}, "Add --schedule wsd"),
    ],
)
def test_options_that_would_do_nothing_are_refused(options, fault):
    with pytest.raises(TeacherCacheError, match=fault):
        run("cache", **options)
