from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import tiny
from teachercache import CacheConfig, PackedModel, TeacherCache, TeacherCacheError, build_cache
from teachercache.batches.batch import TeacherShape, collate
from teachercache.batches.targets import Sparse
from teachercache.losses.attention_loss import match_heads, match_layers
from teachercache.losses.fused import TokenLoss
from teachercache.model.finding import ModelSource
from teachercache.model.head import Head
from teachercache.model.teacher import LocalTeacher
from teachercache.train import LossConfig, distillation_loss

BOTH = LossConfig(kd="both")


def first_batch(folder, size=60):
    return next(iter(TeacherCache.open(folder).loader(size)))


def live(teacher, batch):
    return LocalTeacher(ModelSource(str(teacher)), torch.device("cpu"), layers=(0, 1)).targets(batch)


def losses_of(model, batch, config, **options):
    return distillation_loss(PackedModel(model)(batch, config.uses_attention), batch, config, **options)


def loss_and_gradient(model, batch, config):
    loss = losses_of(model, batch, config).loss
    return loss.item(), tiny.gradient(model, loss)


def assert_same(ours, expected, tolerance=1e-4):
    assert ours[0] == pytest.approx(expected[0], rel=tolerance)
    assert tiny.distance(ours[1], expected[1]) < tolerance


def one_by_one(model, batch):
    return [
        model(input_ids=ids[None], output_attentions=True) for ids in batch.input_ids[0].split(batch.lengths.tolist())
    ]


def logits_of(model, batch):
    return torch.cat([output.logits[0] for output in one_by_one(model, batch)])


def stored_kl(batch, tail, temperature, log_q):
    """Each position's KL by the formulas of docs/training.md, written without the library's targets."""
    ids = batch.top_ids[0]
    p = batch.top_logprobs[0].double().exp()
    mass = batch.tail_logmass[0].double().exp()[:, None]
    copies = torch.ones_like(p)
    log_q = log_q.double()  # how many tokens a slot stands for
    chosen = log_q.gather(1, ids)
    if tail == "sampled":
        drawn = batch.tail_logprobs[0].double().exp()
        weights = torch.maximum(drawn, batch.tail_threshold[0, :, None].exp())
        copies = torch.cat([copies, weights * mass / weights.sum(1, keepdim=True) / drawn], 1)
        p = torch.cat([p, drawn], 1)
        chosen = torch.cat([chosen, log_q.gather(1, batch.tail_ids[0])], 1)
    p = p ** (1 / temperature)
    if tail == "bucket":
        others = tiny.VOCAB - ids.shape[1]
        p = torch.cat([p, others * (mass / others) ** (1 / temperature)], 1)
        copies = torch.ones_like(p)
        chosen = torch.cat([chosen, (1 - chosen.exp().sum(1, keepdim=True)).log()], 1)
    p = p / (copies * p).sum(1, keepdim=True)
    return (copies * p * (p.log() - chosen)).sum(1)


@pytest.mark.parametrize("form", ["smooth", "sampled", "exact", "bucket"])
def test_a_copy_of_the_teacher_has_no_loss_until_the_targets_move(caches, teacher, form):
    batch = first_batch(caches[form])
    config = LossConfig(kd="logits" if form == "bucket" else "both")
    assert 1 in batch.lengths
    losses = losses_of(tiny.load(teacher), batch, config)
    assert abs(losses.logit_kl) < 2e-4
    assert (losses.attention_loss or 0) < 1e-4

    fields = ["top_ids", "top_logprobs", "tail_ids", "tail_logprobs", "hidden"]
    moved = {name: getattr(batch, name).roll(1, 1) for name in fields if getattr(batch, name) is not None}
    if config.uses_attention:
        moved["attention"] = batch.attention.roll(1, 0)
    losses = losses_of(tiny.load(teacher), replace(batch, **moved), config)
    assert losses.logit_kl > 0.1
    assert (losses.attention_loss or 1) > 0.1


@pytest.mark.parametrize("temperature", [0.5, 1, 2])
@pytest.mark.parametrize("tail", ["sampled", "bucket", "drop"])
@pytest.mark.parametrize("kind", ["gpt2", "gemma2", "granite", "phi"])
def test_fused_equals_a_dense_loss_on_the_stored_targets(caches, kind, tail, temperature, monkeypatch):
    monkeypatch.setattr("teachercache.model.head.CHUNK_LOGITS", 25 * tiny.VOCAB)
    student = tiny.model(kind, seed=1)
    batch = first_batch(caches["sampled"], 6)
    logits = logits_of(student, batch)
    kl = stored_kl(batch, tail, temperature, (logits.double() / temperature).log_softmax(-1)).mean()
    dense = F.cross_entropy(logits, batch.labels[0]) + 10 * temperature**2 * kl
    expected = dense.item(), tiny.gradient(student, dense)
    assert_same(loss_and_gradient(student, batch, LossConfig(tail=tail, temperature=temperature)), expected)


@pytest.mark.parametrize("temperature", [0.5, 1, 2])
def test_an_exact_cache_equals_the_papers_loss_with_a_live_teacher(caches, teacher, temperature):
    student = tiny.model(seed=1)
    model = tiny.load(teacher).requires_grad_(False)
    batch = first_batch(caches["exact"], 6)
    logits = logits_of(student, batch)
    log_q, log_p = ((x / temperature).log_softmax(-1) for x in (logits, logits_of(model, batch)))
    errors = [
        (ours - theirs).square().sum()
        for mine, its in zip(one_by_one(student, batch), one_by_one(model, batch), strict=True)
        for ours, theirs in zip(mine.attentions, its.attentions, strict=True)
    ]
    kl = F.kl_div(log_q, log_p, reduction="batchmean", log_target=True)
    dense = F.cross_entropy(logits, batch.labels[0]) + 10 * temperature**2 * kl + torch.stack(errors).mean()
    expected = (dense.item(), tiny.gradient(student, dense))
    config = LossConfig(kd="both", temperature=temperature)
    assert_same(loss_and_gradient(student, live(teacher, batch), config), expected)
    assert_same(loss_and_gradient(student, batch, config), expected, 2e-3)


def test_the_sampled_gradient_approaches_the_live_one_over_seeds(teacher):
    text = tiny.write_lines(Path("one.txt"), tiny.LINES[:1])
    student = tiny.model(seed=1)
    gradients = []
    for seed in range(12):
        build_cache(
            text, f"cache{seed}", CacheConfig(teacher=teacher, top_k=4, attention=False, hidden_bits=0, seed=seed)
        )
        batch = first_batch(f"cache{seed}")
        gradients.append(loss_and_gradient(student, batch, LossConfig())[1])
    truth = loss_and_gradient(student, live(teacher, batch), LossConfig())[1]
    typical = sum(tiny.distance(gradient, truth) for gradient in gradients) / 12
    assert tiny.distance(torch.stack(gradients).mean(0), truth) < typical / 2


def test_the_order_of_packing_and_the_padding_change_nothing(teacher, monkeypatch):
    student = tiny.model(seed=1)
    sentences = tiny.sentences([1, 30, 7, 12, 3])
    expected = loss_and_gradient(student, live(teacher, collate(sentences)), BOTH)
    assert_same(loss_and_gradient(student, live(teacher, collate(sentences[::-1])), BOTH), expected)
    monkeypatch.setattr("teachercache.model.layouts.MIN_WIDTH", 64)  # pads all to the longest
    assert_same(loss_and_gradient(student, live(teacher, collate(sentences)), BOTH), expected)


@pytest.mark.parametrize("options", [{}, {"kl_average": "sentences", "attention_scale": "mean"}])
def test_micro_batches_add_up_to_the_whole(teacher, options):
    student = tiny.model(seed=1)
    config = LossConfig(kd="both", **options)
    batch = live(teacher, tiny.batch([1, 19, 7, 13, 3, 17, 9, 11]))
    pieces = list(batch.split(20))
    assert [len(piece.lengths) for piece in pieces] == [2, 2, 2, 2]
    total = sum(losses_of(student, piece, config, whole=batch).loss for piece in pieces)
    assert_same((total.item(), tiny.gradient(student, total)), loss_and_gradient(student, batch, config))


def test_the_papers_other_averages(teacher):
    student = tiny.model(seed=1)
    batch = live(teacher, tiny.batch([2, 9]))
    losses = losses_of(student, batch, LossConfig(kd="both", kl_average="sentences", attention_scale="mean"))
    alone = [losses_of(student, piece, BOTH) for piece in batch.split(1)]
    kl, attention = (sum(getattr(x, name).item() for x in alone) for name in ("logit_kl", "attention_loss"))
    assert losses.logit_kl.item() == pytest.approx(kl / 2, rel=1e-4)
    assert losses.attention_loss.item() == pytest.approx(attention / (4 * (3 + 45)), rel=1e-4)


def test_a_prompt_has_no_targets(teacher):
    batch = live(teacher, collate([tiny.sentences([9])[0]._replace(target_start=4)]))
    scrambled = replace(batch, hidden=batch.hidden.clone(), attention=batch.attention.clone())
    scrambled.hidden[:, :4] = 0
    scrambled.attention[:10] = 0
    assert losses_of(tiny.model(seed=1), scrambled, BOTH) == losses_of(tiny.model(seed=1), batch, BOTH)


@pytest.mark.parametrize("tail", ["sampled", "bucket", "drop", "exact"])
def test_no_target_and_minus_infinity_stay_finite(caches, tail):
    student = tiny.model(seed=1)
    batch = first_batch(caches["exact"], 4)
    config = LossConfig(kd="both", tail=tail)
    loss, gradient = loss_and_gradient(student, replace(batch, labels=torch.full_like(batch.labels, -100)), config)
    assert loss == 0
    assert not gradient.any()

    for field in (batch.top_logprobs[..., 1:], batch.tail_logprobs, batch.tail_logmass, batch.tail_threshold):
        field.fill_(-torch.inf)
    banned = replace(batch.head, bias=torch.zeros(tiny.VOCAB).index_fill(0, torch.arange(9), -torch.inf))
    loss, gradient = loss_and_gradient(student, replace(batch, head=banned), config)
    assert 0 < loss < 1e3
    assert gradient.isfinite().all()


def test_no_tensor_grows_with_tokens_times_vocabulary(teacher, monkeypatch):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and tiny.VOCAB in result.shape:
                self.size = max(self.size, result.numel())
            return result

    monkeypatch.setattr("teachercache.model.head.CHUNK_LOGITS", 64 * tiny.VOCAB)
    student = tiny.model(seed=1)
    batch = live(teacher, tiny.batch([1024, 1024]))
    with Largest() as largest:
        loss_and_gradient(student, batch, LossConfig())
    assert largest.size == 64 * tiny.VOCAB


def test_a_plain_model_gives_the_same_losses(caches):
    student = tiny.model(seed=1)
    batch = first_batch(caches["sampled"], 6)
    output = student(batch.input_ids, position_ids=batch.position_ids, output_attentions=True, use_cache=False)
    loss = distillation_loss(output, batch, BOTH).loss
    assert_same((loss.item(), tiny.gradient(student, loss)), loss_and_gradient(student, batch, BOTH))


def test_bf16_stays_near_fp32(caches):
    student = tiny.model(seed=1, initializer_range=0.05)
    batch = first_batch(caches["sampled"])
    with torch.autocast("cpu", torch.bfloat16):
        output = PackedModel(student)(batch, attention=True)
    loss = distillation_loss(output, batch, BOTH).loss
    assert_same((loss.item(), tiny.gradient(student, loss)), loss_and_gradient(student, batch, BOTH), 2e-2)


@pytest.mark.parametrize("lead", [-60, 0, 12])
@pytest.mark.parametrize("distils", [True, False])
def test_logits_in_bf16_give_the_formulas_gradient_even_for_a_sure_student_and_tokens_named_twice(distils, lead):
    torch.manual_seed(0)
    ids = torch.randperm(301)[:40].view(8, 5)
    ids[:, 4] = ids[:, 3]
    labels = torch.where(torch.arange(8) % 4 > 0, ids[:, 0], 300)
    logits = torch.randn(8, 301).scatter_add(1, ids[:, :1], torch.full((8, 1), float(lead))).bfloat16()
    logprobs = torch.tensor([0.0, -7, -7, -8, -8]).log_softmax(-1).expand(8, -1)
    target = (lambda run: Sparse(ids[run], logprobs[run].exp(), logprobs[run])) if distils else None
    loss = TokenLoss(labels, torch.full((8,), 0.5), torch.full((8,), 2.0 * distils), target)
    # With these states the head's columns are the logits, and their gradients the tokens'.
    weight = logits.T.contiguous().requires_grad_()
    total, ce, kl = loss.fused(torch.eye(8), Head(weight), torch.bfloat16)
    exact = logits.double().requires_grad_()
    expected, expected_ce, expected_kl = loss.dense(exact)
    torch.testing.assert_close(ce.double(), expected_ce, rtol=0.01, atol=1e-5)
    torch.testing.assert_close(kl.double(), expected_kl, rtol=0.01, atol=1e-4)
    [ours], [theirs] = torch.autograd.grad(total, weight), torch.autograd.grad(expected, exact)
    assert ((ours.T - theirs).norm(dim=1) / theirs.norm(dim=1)).max() < 0.02


def test_layers_are_spread_evenly_unless_told():
    whole = TeacherShape(9, 12, tuple(range(12)))
    some = TeacherShape(9, 12, (5, 11))
    assert match_layers(12, whole) == [(i, i) for i in range(12)]
    assert match_layers(2, whole) == [(0, 5), (1, 11)]
    assert match_layers(6, some) == [(2, 5), (5, 11)]
    assert match_layers(2, some, "0:11") == [(0, 11)]
    with pytest.raises(TeacherCacheError, match="the targets have 5, 11"):
        match_layers(2, some, "0:3")


@pytest.mark.parametrize(
    ("rule", "expected"), [("pool", [[10, 20], [2, 6]]), ("mean", [[15], [4]]), ("1:3", [[20], [7]])]
)
def test_heads_are_averaged_unless_told(rule, expected):
    matched = match_heads(torch.tensor([[10.0, 20]]), torch.tensor([[1.0, 3, 5, 7]]), rule)
    assert [side[0].tolist() for side in matched] == expected


def test_similar_heads_are_found_in_any_order_and_in_any_batching(teacher):
    batch = live(teacher, tiny.batch([9, 4, 20]))
    config = LossConfig(kd="attention", head_map="similar")
    shuffled = replace(batch, attention=batch.attention[..., [2, 0, 3, 1]])
    assert losses_of(tiny.load(teacher), shuffled, config).attention_loss < 1e-8
    assert losses_of(tiny.load(teacher), shuffled, LossConfig(kd="attention")).attention_loss > 1
    other = tiny.model(seed=1, n_head=2)
    pieces = [losses_of(other, piece, config, whole=batch).attention_loss for piece in batch.split(1)]
    assert sum(pieces).item() == pytest.approx(losses_of(other, batch, config).attention_loss.item(), rel=1e-5)
