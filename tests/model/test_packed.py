import copy
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tiny
from teachercache import PackedModel, TeacherCacheError
from teachercache.batches.ragged import triangle
from teachercache.model.layouts import square_maps

LENGTHS = [1, 9, 40, 5, 1, 17]


@pytest.fixture(scope="module")
def gpt2():
    return PackedModel(tiny.model())


def assert_same_as_one_by_one(packed, lengths):
    batch = tiny.batch(lengths)
    with torch.no_grad():
        output = packed(batch, attention=True)
        logprobs = output.logits[0].log_softmax(-1).split(lengths)
    cells = torch.stack(list(output.maps.values()), 1).split([triangle(n) for n in lengths])
    for ids, ours, our_cells in zip(batch.input_ids[0].split(lengths), logprobs, cells, strict=True):
        expected, maps = tiny.alone(packed.model, ids)
        torch.testing.assert_close(ours, expected, atol=2e-4, rtol=0)
        torch.testing.assert_close(square_maps(our_cells, len(ids)), maps, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["gpt2", "llama", "gpt_neox", "gemma2", "granite", "phi", "bloom", "phimoe"])
def test_packed_equals_one_by_one(kind):
    packed = PackedModel(tiny.model(kind))
    assert packed.packs == (kind not in ("bloom", "phimoe"))
    assert_same_as_one_by_one(packed, LENGTHS)


@given(lengths=st.lists(st.integers(1, 70), min_size=1, max_size=6))
def test_any_lengths_pack(gpt2, lengths):
    assert_same_as_one_by_one(gpt2, lengths)


@pytest.mark.parametrize("attention", [False, True])
@pytest.mark.parametrize("kind", ["gpt2", "llama", "gemma2", "bloom"])
def test_the_gradient_equals_that_of_one_by_one(kind, attention):
    model = tiny.model(kind)
    batch = tiny.batch(LENGTHS)
    packed = PackedModel(model)(batch, attention).logits[0]
    plain = torch.cat([model(input_ids=ids[None]).logits[0] for ids in batch.input_ids[0].split(LENGTHS)])
    ours, expected = (
        tiny.gradient(model, torch.nn.functional.cross_entropy(logits, batch.labels[0])) for logits in (packed, plain)
    )
    assert tiny.distance(ours, expected) < 1e-4


def test_maps_are_taken_before_dropout():
    model = PackedModel(tiny.model(attn_pdrop=0.5).train())
    maps = square_maps(model(tiny.batch([12]), attention=[1]).maps[1][:, None], 12)
    torch.testing.assert_close(maps.sum(-1), torch.ones(1, 4, 12))


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_the_wrapped_model_still_generates_saves_and_copies(implementation):
    model = tiny.model("llama")
    model.set_attn_implementation(implementation)
    ids = torch.tensor([[1, 2, 3]])
    answer = model.generate(ids, max_new_tokens=3)
    model.save_pretrained("before")
    PackedModel(model)(tiny.batch(LENGTHS))
    model.save_pretrained("after")
    assert torch.equal(model.generate(ids, max_new_tokens=3), answer)
    assert tiny.contents(Path("after")) == tiny.contents(Path("before"))
    assert model.config._attn_implementation == implementation

    twin = copy.deepcopy(model)
    expected = PackedModel(model)(tiny.batch(LENGTHS)).hidden
    for parameter in model.parameters():
        parameter.data.zero_()
    assert torch.equal(PackedModel(twin)(tiny.batch(LENGTHS)).hidden, expected)


def test_a_pass_installs_no_hook_and_patches_no_module(monkeypatch):
    packed = PackedModel(tiny.model("llama")).train()
    for method in ("register_forward_pre_hook", "register_forward_hook", "__setattr__"):
        monkeypatch.setattr(torch.nn.Module, method, None)
    monkeypatch.setattr(type(packed.model), "set_attn_implementation", None)
    assert packed(tiny.batch([5])).hidden.shape == (1, 5, 32)


def test_a_head_that_is_replaced_after_wrapping_is_the_one_used():
    packed = PackedModel(tiny.model())
    packed.model.resize_token_embeddings(408, mean_resizing=False)
    batch = tiny.batch([5])
    torch.testing.assert_close(packed(batch).logits, packed.model(batch.input_ids).logits, atol=1e-4, rtol=0)


def test_a_model_without_attention_gives_logits_and_refuses_maps():
    model = tiny.model("mamba")
    batch = tiny.batch([4, 7])
    expected = model(input_ids=batch.input_ids[:, 4:]).logits
    torch.testing.assert_close(PackedModel(model)(batch).logits[:, 4:], expected, atol=1e-4, rtol=0)
    with pytest.raises(TeacherCacheError, match="--no-attention"):
        PackedModel(model)(batch, attention=True)


def test_an_encoder_is_refused():
    with pytest.raises(TeacherCacheError, match="looks at later tokens"):
        PackedModel(tiny.model("bert"))
