"""The reverse KL and Jensen-Shannon against their dense formulas."""

from dataclasses import replace

import pytest
import torch
from torch.distributions import Categorical, kl_divergence
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import tiny
from runs import metric, run
from teachercache import PackedModel, TeacherCache, TeacherCacheError, sql
from teachercache.model.finding import ModelSource
from teachercache.model.teacher import LocalTeacher
from teachercache.train import LossConfig, distillation_loss


@pytest.fixture(scope="module")
def live(teacher):
    return LocalTeacher(ModelSource(str(teacher)), torch.device("cpu"))


def formula(divergence, ours, theirs):
    """Each position's divergence, from both models' logits."""
    shared = min(ours.shape[1], theirs.shape[1])
    if divergence == "reverse":
        kl = kl_divergence(Categorical(logits=ours[:, :shared]), Categorical(logits=theirs[:, :shared]))
        return kl - ours.softmax(-1)[:, :shared].sum(-1).log()
    p = F.pad(theirs[:, :shared].softmax(-1), (0, ours.shape[1] - shared))
    q = ours.softmax(-1)
    if divergence == "forward":
        return (torch.special.xlogy(p, p) - p * q.log()).sum(-1)
    entropy = torch.special.entr
    return (entropy((p + q) / 2) - (entropy(p) + entropy(q)) / 2).sum(-1)


@pytest.mark.parametrize("divergence", ["forward", "reverse", "jsd"])
@pytest.mark.parametrize(
    ("kind", "vocab_size", "temperature", "alpha_ce"),
    [("gpt2", 400, 1, 0), ("gemma2", 400, 2, 1), ("phi", 450, 0.5, 0.3), ("granite", 390, 2, 0)],
)
def test_each_divergence_equals_its_dense_formula(
    live, teacher, monkeypatch, divergence, kind, vocab_size, temperature, alpha_ce
):
    monkeypatch.setattr("teachercache.model.head.CHUNK_LOGITS", 5 * vocab_size)
    student = tiny.model(kind, seed=1, vocab_size=vocab_size)
    plain = tiny.batch([12])
    batch = live.targets(replace(plain, input_ids=plain.input_ids % 390, labels=plain.labels % 390))
    ours, theirs = (model(batch.input_ids).logits[0].double() for model in (student, tiny.load(teacher)))
    term = formula(divergence, ours / temperature, theirs.detach() / temperature).mean()
    expected = alpha_ce * F.cross_entropy(ours, batch.labels[0]) + 10 * temperature**2 * term
    gradient = tiny.gradient(student, expected)
    config = LossConfig(divergence=divergence, temperature=temperature, alpha_ce=alpha_ce)
    for output in (PackedModel(student)(batch), student(batch.input_ids)):  # fused, and through autograd
        losses = distillation_loss(output, batch, config)
        assert (losses.loss.item(), losses.logit_kl.item()) == pytest.approx((expected.item(), term.item()), rel=1e-4)
        assert tiny.distance(tiny.gradient(student, losses.loss), gradient) < 1e-4


@pytest.mark.parametrize("divergence", ["reverse", "jsd"])
def test_no_tensor_grows_with_tokens_times_vocabulary_and_a_banned_token_stays_finite(live, monkeypatch, divergence):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and tiny.VOCAB in result.shape:
                self.size = max(self.size, result.numel())
            return result

    monkeypatch.setattr("teachercache.model.head.CHUNK_LOGITS", 64 * tiny.VOCAB)
    student = tiny.model(seed=1)
    batch = live.targets(tiny.batch([128, 128]))
    banned = torch.zeros(tiny.VOCAB).index_fill(0, torch.arange(9), -torch.inf)
    batch = replace(batch, head=replace(batch.head, bias=banned))
    with Largest() as largest:
        loss = distillation_loss(PackedModel(student)(batch), batch, LossConfig(divergence=divergence)).loss
        gradient = tiny.gradient(student, loss)
    assert largest.size == 64 * tiny.VOCAB
    assert loss.isfinite()
    assert gradient.isfinite().all()


@pytest.mark.parametrize(("divergence", "name"), [("reverse", "logit_reverse_kl"), ("jsd", "logit_jsd")])
def test_a_run_records_its_divergence_under_its_own_name(caches, divergence, name):
    options = {"validation": caches["exact"], "validation_sentences": 8, "validate_every": 4, "sentences": 4}
    run(caches["exact"], divergence=divergence, alpha_ce=0, lr=1e-2, dropout=0, **options)
    names = sql("SELECT DISTINCT name FROM metrics WHERE name LIKE '%logit%'")["name"].to_pylist()
    assert set(names) == {name, f"val_{name}"}
    assert metric("run", name)[-1] < metric("run", name)[0]


def test_targets_of_a_few_tokens_are_refused(caches):
    for cache, options, fix in [
        ("sampled", {"tail": "auto"}, "sampled has only a few exactly. Build the cache with --exact"),
        ("exact", {"validation": caches["bucket"]}, "bucket has only a few"),
        ("exact", {"tail": "drop"}, "Leave out --tail"),
    ]:
        with pytest.raises(TeacherCacheError, match=fix):
            run(caches[cache], divergence="reverse", **options)
    batch = next(iter(TeacherCache.open(caches["sampled"]).loader(2)))
    with pytest.raises(TeacherCacheError, match="the batch has only a few"):
        distillation_loss(PackedModel(tiny.model())(batch), batch, LossConfig(divergence="jsd"))
