import pytest
import torch

import tiny
from runs import crash_at, metric, run, weights
from teachercache import PackedModel, TeacherCache
from teachercache.train import LossConfig, distillation_loss


def learn(student, batch, **options):
    loss = distillation_loss(student(batch), batch, LossConfig(**options)).loss
    return loss.item(), tiny.gradient(student, loss)


def first_batch(folder, size):
    return next(iter(TeacherCache.open(folder).loader(size, attention=False)))


@pytest.mark.parametrize(("kind", "vocab_size"), [("gpt2", 448), ("granite", 400), ("phi", 400)])
@pytest.mark.parametrize("form", ["sampled", "smooth", "exact", "bucket"])
def test_a_sample_of_every_token_gives_the_whole_softmax(caches, form, kind, vocab_size, monkeypatch):
    monkeypatch.setattr("teachercache.losses.sampled_softmax.SHORTLISTS", 100)
    student = PackedModel(tiny.model(kind, seed=1, vocab_size=vocab_size))
    batch = first_batch(caches[form], 2)
    (loss, gradient) = learn(student, batch, sampled_softmax=10**12)
    (expected, plain) = learn(student, batch)
    assert loss == pytest.approx(expected, rel=1e-5)
    assert tiny.distance(gradient, plain) < 1e-4


@pytest.mark.parametrize(("form", "kd"), [("sampled", "logits"), ("smooth", "logits"), ("sampled", "none")])
def test_the_mean_of_many_samples_is_near_the_whole_gradient(caches, form, kd):
    student = PackedModel(tiny.model(seed=1))
    batch = first_batch(caches[form], 1)
    expected, plain = learn(student, batch, kd=kd)
    losses, gradients = zip(*(learn(student, batch, kd=kd, sampled_softmax=64) for _ in range(60)), strict=True)
    assert sum(losses) / 60 == pytest.approx(expected, rel=0.02)
    assert tiny.distance(torch.stack(gradients).mean(0), plain) < min(0.1, tiny.distance(gradients[0], plain) / 2)


def test_validation_is_whole_and_a_run_resumes_exactly(caches, monkeypatch):
    options = {"validation": caches["exact"], "validate_every": 4, "batch_size": 1, "checkpoint_every": 2}
    for name, samples in [("whole", None), ("sampled", 64)]:
        run(caches["sampled"], name, lr=0, sampled_softmax=samples, **options)
    assert metric("whole", "val_loss") == metric("sampled", "val_loss")
    assert metric("whole") != metric("sampled")
    unbroken = run(caches["sampled"], "unbroken", sampled_softmax=64, **options)
    crash_at(monkeypatch, 4)
    with pytest.raises(ZeroDivisionError):
        run(caches["sampled"], sampled_softmax=64, **options)
    assert torch.equal(weights(run(caches["sampled"], sampled_softmax=64, **options).model), weights(unbroken.model))
