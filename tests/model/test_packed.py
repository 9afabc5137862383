import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tiny
from teachercache import PackedModel, TeacherCacheError
from teachercache.batches.ragged import triangle
from teachercache.model.layouts import square_maps

LENGTHS = [1, 9, 40, 5, 1, 17]


def assert_same_as_one_by_one(model, lengths):
    batch = tiny.batch(lengths)
    with torch.no_grad():
        output = PackedModel(model)(batch, attention=True)
        logprobs = output.logits[0].log_softmax(-1).split(lengths)
    cells = torch.stack(list(output.maps.values()), 1).split([triangle(n) for n in lengths])
    for ids, ours, our_cells in zip(batch.input_ids[0].split(lengths), logprobs, cells, strict=True):
        expected, maps = tiny.alone(model, ids)
        torch.testing.assert_close(ours, expected, atol=2e-4, rtol=0)
        torch.testing.assert_close(square_maps(our_cells, len(ids)), maps, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["gpt2", "llama", "gpt_neox", "gemma2", "granite", "phi", "bloom", "phimoe"])
def test_packed_equals_one_by_one(kind):
    model = tiny.model(kind)
    assert PackedModel(model).packs == (kind not in ("bloom", "phimoe"))
    assert_same_as_one_by_one(model, LENGTHS)


@given(st.lists(st.integers(1, 70), min_size=1, max_size=10))
def test_any_lengths_pack(lengths):
    assert_same_as_one_by_one(tiny.model(), lengths)


@pytest.mark.parametrize("attention", [False, True])
@pytest.mark.parametrize("kind", ["gpt2", "llama", "gemma2", "bloom"])
def test_the_gradient_equals_that_of_one_by_one(kind, attention):
    model, batch = tiny.model(kind), tiny.batch(LENGTHS)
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


def test_the_wrapped_model_stays_usable():
    model = tiny.model()
    before, _ = tiny.alone(model, [1, 2, 3])
    PackedModel(model)(tiny.batch(LENGTHS))
    assert torch.equal(tiny.alone(model, [1, 2, 3])[0], before)


def test_a_model_without_attention_gives_logits_and_refuses_maps():
    model, batch = tiny.model("mamba"), tiny.batch([4, 7])
    expected = model(input_ids=batch.input_ids[:, 4:]).logits
    torch.testing.assert_close(PackedModel(model)(batch).logits[:, 4:], expected, atol=1e-4, rtol=0)
    with pytest.raises(TeacherCacheError, match="--no-attention"):
        PackedModel(model)(batch, attention=True)


def test_an_encoder_is_refused():
    with pytest.raises(TeacherCacheError, match="looks at later tokens"):
        PackedModel(tiny.model("bert"))
