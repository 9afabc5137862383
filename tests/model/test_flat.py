"""The flat blocks against the model's own modules."""

import copy

import pytest
import torch
from safetensors.torch import load_file

import tiny
from teachercache import PackedModel
from teachercache.generation.batching import with_slots
from teachercache.model import flat
from teachercache.model.cpu import matmul
from teachercache.model.loading import load_model
from teachercache.runtime import fast_paths

LENGTHS = [1, 9, 140, 5, 17]
KINDS = ["gpt2", "llama", "mistral", "qwen2", "qwen3", "smollm3"]


def varied(kind, **changes):
    """A model whose norms and biases are not the ones and zeros that would hide a swap."""
    model = tiny.model(kind, **changes)
    for weight in (x for x in model.parameters() if x.ndim == 1):
        weight.data += 0.3 * torch.randn_like(weight)
    return model


def outcome(packed, lengths=LENGTHS):
    batch = tiny.batch(lengths)
    logits = packed(batch).logits[0]
    return logits.detach(), tiny.gradient(packed, torch.nn.functional.cross_entropy(logits, batch.labels[0]))


def own_outcome(model, lengths=LENGTHS):
    batch = tiny.batch(lengths)
    logits = torch.cat([model(input_ids=ids[None]).logits[0] for ids in batch.input_ids[0].split(lengths)])
    return logits.detach(), tiny.gradient(model, torch.nn.functional.cross_entropy(logits, batch.labels[0]))


@pytest.mark.parametrize("kind", KINDS)
def test_they_give_the_models_own_logits_and_gradient(kind):
    model = varied(kind)
    expected = own_outcome(copy.deepcopy(model))
    packed = PackedModel(model)
    packed.blocks[0].register_forward_pre_hook(lambda *_: pytest.fail("ran the model's own layer"))
    for ours, plain in zip(outcome(packed), expected, strict=True):
        assert tiny.distance(ours, plain) < 1e-4


@pytest.mark.parametrize("kind", ["gpt2", "qwen3"])
def test_working_weights_in_bf16_give_the_fp32_masters_their_gradient_from_every_pass(kind):
    packed = PackedModel(varied(kind, initializer_range=0.05))
    _, expected = outcome(packed, [20, 7])
    packed.zero_grad()
    packed.hold_weights()
    batch = tiny.batch([20, 7])
    for piece in batch.split(20):
        with torch.autocast("cpu", torch.bfloat16):
            logits = packed(piece).logits[0]
        torch.nn.functional.cross_entropy(logits, piece.labels[0], reduction="sum").div(27).backward()
    assert {block.qkv.weight.dtype for block in packed.flat._held.values()} == {torch.bfloat16}
    assert tiny.distance(torch.cat([x.grad.flatten() for x in packed.parameters()]), expected) < 0.03


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
@pytest.mark.parametrize(("fewest", "freed"), [(1, True), (32 * 32 + 1, False)])
@torch.no_grad()
def test_a_model_that_only_decodes_holds_its_matrices_once(kind, fewest, freed, monkeypatch):
    monkeypatch.setattr(matmul, "MIN_WEIGHTS", fewest)  # the larger leaves attention's output map as it is
    packed = PackedModel(varied(kind).eval())
    batch = tiny.batch(LENGTHS)
    expected = packed(batch).logits
    packed.hold_weights(few_rows=True, consume=True)
    for _ in range(2):
        assert tiny.distance(packed(batch).logits, expected) < 1e-4
    assert {x.numel() == 0 for block in packed.blocks for x in block.parameters() if x.ndim == 2} == {freed}


def test_joined_weights_are_no_copy_follow_every_change_and_save_apart():
    model = varied("llama")
    packed = PackedModel(model)
    layer = model.model.layers[0]
    joined = packed.flat._weights(layer, torch.float32).qkv.weight
    assert joined.data_ptr() == layer.self_attn.q_proj.weight.data_ptr()
    layer.self_attn.k_proj.weight.data.mul_(2)
    layer.mlp.up_proj.weight = torch.nn.Parameter(torch.randn(48, 32))
    assert tiny.distance(outcome(packed)[0], own_outcome(model)[0]) < 1e-4
    model.save_pretrained("model")
    assert torch.equal(
        load_file("model/model.safetensors")["model.layers.0.mlp.up_proj.weight"], layer.mlp.up_proj.weight
    )


def test_a_layer_that_is_changed_after_wrapping_takes_the_plain_path():
    model = varied("llama")
    packed = PackedModel(model)
    mlp = model.model.layers[1].mlp
    mlp.forward = lambda x: 2 * type(mlp).forward(mlp, x)
    assert tiny.distance(outcome(packed)[0], own_outcome(model)[0]) < 1e-4


def test_blocks_that_differ_from_the_models_own_are_switched_off(monkeypatch, capsys):
    monkeypatch.setattr(flat, "_rotate", lambda x, *_: x)
    packed = PackedModel(varied("llama"))
    assert "going on without the flat blocks" in capsys.readouterr().err
    assert tiny.distance(outcome(packed)[0], own_outcome(packed.model)[0]) < 1e-4


@pytest.mark.parametrize(
    ("kind", "backend"), [pytest.param("qwen3", "inductor", marks=pytest.mark.slow), ("gpt2", "aot_eager")]
)
def test_compiled_blocks_give_the_same_and_no_new_length_compiles_again(monkeypatch, kind, backend):
    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda *x, **options: compile(*x, **options, backend=backend, fullgraph=True))
    monkeypatch.setattr(fast_paths, "_verdicts", {})
    torch.compiler.reset()
    packed = PackedModel(varied(kind))
    assert packed.flat.compile(torch.float32)
    with torch.compiler.set_stance("fail_on_recompile"):
        for lengths in ([3, 9], [32], [40, 8, 2]):
            for ours, plain in zip(outcome(packed, lengths), own_outcome(packed.model, lengths), strict=True):
                assert tiny.distance(ours, plain) < 1e-4


def test_a_compiler_that_is_wrong_is_not_used(monkeypatch, capsys):
    monkeypatch.setattr(torch, "compile", lambda function, **_: lambda x, *rest: function(x.flip(0), *rest))
    monkeypatch.setattr(fast_paths, "_verdicts", {})
    packed = PackedModel(varied("llama"))
    assert not packed.flat.compile(torch.float32)
    assert "going on without compiled blocks" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_wrong_blocks_are_found_in_bf16_too(kind, monkeypatch):
    assert PackedModel(varied(kind).bfloat16()).flat
    monkeypatch.setattr(flat, "dropout", lambda x, _: 2 * x * x.sign())
    assert not PackedModel(varied(kind).bfloat16()).flat


def test_rounding_costs_a_real_model_in_bf16_none_of_its_fast_paths():
    packed = with_slots(load_model("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.bfloat16))
    assert packed.packs
    assert packed.flat
