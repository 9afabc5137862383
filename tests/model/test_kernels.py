"""Each fast kernel against the plain one."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

import tiny
from teachercache import PackedModel
from teachercache.cache.sampling import largest
from teachercache.model import attention, flat
from teachercache.model.cpu import block_attention, kernels, matmul
from teachercache.model.cpu.kernels import add_tied_rows_in_place
from teachercache.model.head import Head
from teachercache.train import LossConfig, distillation_loss


@pytest.mark.parametrize("p", [0.1, 0.5, 0.9])
def test_dropout_drops_its_share_independently_and_keeps_the_mean(p):
    torch.manual_seed(0)
    x = torch.ones(250_001, 4, requires_grad=True)  # each draw of 64 bits serves one row
    y = kernels.dropout(x, p)
    dropped = (y == 0).float()
    torch.testing.assert_close(dropped.mean(0), torch.full([4], p), atol=0.004, rtol=0)
    torch.testing.assert_close(dropped.T.corrcoef(), torch.eye(4), atol=0.01, rtol=0)
    assert y.max().item() == pytest.approx(1 / (1 - p), rel=1e-3)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)
    assert torch.equal(kernels.dropout(x, 0), x)


def test_a_packed_model_drops_where_the_plain_one_does(monkeypatch):
    model = tiny.model(attn_pdrop=0.2, embd_pdrop=0.3, resid_pdrop=0.4)
    batch = tiny.batch([5])
    rates = []
    packed = PackedModel(model).train()
    for module in (kernels, flat):
        monkeypatch.setattr(module, "dropout", lambda x, p: rates.append(p) or x)
    packed(batch)
    assert rates == [0.3, *[0.2, 0.4, 0.4] * 2]


def test_gelu_has_torchs_values_and_slopes():
    x = torch.cat([torch.linspace(-12, 12, 999), torch.tensor([-1e6, 1e6])]).requires_grad_()
    ours = kernels.gelu(x)
    expected = F.gelu(x, approximate="tanh")
    assert type(ours.grad_fn) is not type(expected.grad_fn)
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (ours, expected)))


@given(st.integers(1, 20), st.integers(20, 9000), st.integers(0, 99))
def test_largest_is_topk(k, width, seed):
    values = torch.randn(3, width, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    values[0] = values[0].sort().values  # all in the last columns
    for ours, expected in zip(largest(values, k), values.topk(k), strict=True):
        assert torch.equal(ours, expected)


@pytest.mark.parametrize(("size", "onednn", "width"), [(128, False, 128), (401, False, 448), (401, True, 401)])
def test_aligned_logits_give_the_same_distribution(size, onednn, width, monkeypatch):
    monkeypatch.setattr(matmul, "_min_outputs", lambda: 0 if onednn else torch.inf)  # whatever this CPU prefers
    head = Head(torch.randn(size, 8), torch.randn(size), 0.5, 3.0)
    hidden = torch.randn(5, 8)
    probs = head.aligned_logits(hidden).softmax(-1)
    torch.testing.assert_close(probs[:, :size], head.logits(hidden).softmax(-1))
    assert probs.shape[1] == width
    assert not probs[:, size:].any()


def test_a_label_too_unlikely_for_fp32_keeps_its_loss():
    model = tiny.model()
    batch = tiny.batch([9])
    model.lm_head.weight.data *= 100
    expected = -tiny.alone(model, batch.input_ids[0])[0].gather(1, batch.labels.T)
    assert expected.max() > 200
    loss = distillation_loss(PackedModel(model)(batch), batch, LossConfig(kd="none")).loss
    assert loss.item() == pytest.approx(expected.mean().item(), rel=1e-5)


@pytest.mark.parametrize(("kind", "changes"), [("gpt2", {}), ("llama", {"tie_word_embeddings": True}), ("gemma2", {})])
def test_tied_rows_added_in_place_give_the_same_gradient(kind, changes):
    student = PackedModel(tiny.model(kind, **changes))
    batch = tiny.batch([30, 200, 4])  # ids repeat

    def gradient():
        return tiny.gradient(student, distillation_loss(student(batch), batch, LossConfig(kd="none")).loss)

    expected = gradient()
    add_tied_rows_in_place(student.model)
    assert tiny.distance(gradient(), expected) < 1e-5


def test_variable_length_attention_is_called_as_torch_documents_it(monkeypatch):
    """The kernel needs a GPU. This stands in for it, so the test covers what it is given and not the kernel."""
    calls = []

    def varlen_attn(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, *, scale, window_size, enable_gqa):
        lengths = cu_seq_q.diff().tolist()
        calls.append((lengths, cu_seq_k.dtype, max_q, max_k, window_size))
        pieces = zip(*(x.transpose(0, 1).split(lengths, 1) for x in (query, key, value)), strict=True)
        outputs = [
            F.scaled_dot_product_attention(*piece, is_causal=True, scale=scale, enable_gqa=enable_gqa)
            for piece in pieces
        ]
        return torch.cat(outputs, 1).transpose(0, 1)

    model = PackedModel(tiny.model("llama"))
    batch = tiny.batch([3, 20, 1])
    expected = model(batch).hidden
    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", varlen_attn)
    monkeypatch.setattr(attention, "_has_varlen", lambda *_: True)
    torch.testing.assert_close(model(batch).hidden, expected, atol=1e-4, rtol=1e-4)
    assert calls == [([3, 20, 1], torch.int32, 20, 20, (-1, 0))] * 2


@pytest.mark.parametrize(("length", "key_heads", "offset"), [(1, 4, 0), (9, 2, 0), (20, 1, 0), (20, 2, 40)])
def test_attention_in_bf16_has_the_formulas_output_and_gradient(monkeypatch, length, key_heads, offset):
    monkeypatch.setattr(block_attention, "QUERIES", 8)
    monkeypatch.setattr(block_attention, "SHORT", 0)
    torch.manual_seed(0)
    query, key, value, pull = (torch.randn(3, n, length, 16).bfloat16() for n in (4, key_heads, key_heads, 4))
    query[..., 0] = key[..., 0] = offset  # 40 adds 400 to every score, where bf16 moves in steps of 2
    inputs = [x.requires_grad_() for x in (query, key, value)]
    plain = F.scaled_dot_product_attention(*(x.float() for x in inputs), is_causal=True, enable_gqa=True)
    monkeypatch.setattr(block_attention, "trusted", lambda *_: True)
    monkeypatch.setattr(block_attention, "_plain", lambda *_: pytest.fail("used torch's kernel"))
    ours = block_attention.causal_attention(*inputs, 0.25)
    assert tiny.distance(ours.detach().float(), plain.detach()) < 0.01
    gradients = (torch.cat([x.flatten() for x in torch.autograd.grad(y, inputs, pull)]).float() for y in (ours, plain))
    assert tiny.distance(*gradients) < 0.02


@pytest.mark.parametrize(("length", "error"), [(20, 0.02), (150, 0.1)])  # in blocks, a few near ties become ties
def test_attention_scores_as_large_as_pythias_keep_their_gradient(length, error):
    torch.manual_seed(0)
    query, key, value, pull = torch.randn(4, 3, 4, length, 16).bfloat16()
    inputs = [x.requires_grad_() for x in (query * 1e5, key.clone(), value.clone())]
    ours = torch.autograd.grad(block_attention.causal_attention(*inputs, 0.25), inputs, pull)
    plain = F.scaled_dot_product_attention(*(x.float() for x in inputs), is_causal=True)
    assert all(x.isfinite().all() for x in ours)
    assert tiny.distance(ours[2].float(), torch.autograd.grad(plain, inputs[2], pull.float())[0].float()) < error


def test_operands_that_bf16_holds_multiply_as_in_fp32():
    x, weight = (torch.randn(n, 256).bfloat16().float() for n in (64, 512))
    assert tiny.distance(Head(weight, bf16_values=True).logits(x), (x.double() @ weight.double().T).float()) < 1e-6
    assert torch.backends.mkldnn.matmul.fp32_precision == "none"
