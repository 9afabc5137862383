"""Cuts of tiny random models. Parts that are planted dead must be the ones to go, and then nothing may change."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import tiny
from teachercache import TeacherCacheError
from teachercache.batches.batch import NO_TARGET
from teachercache.model.finding import ModelSource
from teachercache.model.head import Head
from teachercache.model.weights.placement import Placement
from teachercache.storage.work import Inputs
from teachercache.train import ShrinkConfig, plan_shape, shrink
from teachercache.train.shrinking import refitting, shrinker
from teachercache.train.shrinking.anatomy import find_anatomy, find_layers, matrix
from teachercache.train.shrinking.layer_search import LayerProbe
from teachercache.train.shrinking.shrinker import cut_model

WINDOWS = {"sliding_window": 6, "layer_types": ["sliding_attention"] * 3}
LLAMA = tiny.ARCHITECTURES["llama"] | {"pad_token_id": None}
FAMILIES = {
    "gpt2": {"n_embd": 32, "n_head": 4, "n_inner": 48, "scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": tiny.ARCHITECTURES["gpt_neox"],
    "llama": LLAMA | {"mlp_bias": True, "attention_bias": True},
    "mistral": LLAMA | {"sliding_window": 6},
    "ministral": LLAMA | WINDOWS | {"head_dim": 8},
    "qwen2": LLAMA | WINDOWS | {"use_sliding_window": True, "max_window_layers": 2},
    "qwen3": LLAMA | {"head_dim": 16, "num_key_value_heads": 4},
    "smollm3": LLAMA | {"no_rope_layers": [0, 0, 0]},
    "gemma": LLAMA | {"head_dim": 8, "num_key_value_heads": 1},
    "gemma2": tiny.ARCHITECTURES["gemma2"] | WINDOWS,
    "gemma3_text": LLAMA | WINDOWS | {"head_dim": 8},
}
IDS = torch.arange(1, 25)[None]


@pytest.fixture(autouse=True)
def _in_fp32(monkeypatch):
    monkeypatch.setattr("teachercache.train.shrinking.layer_search.has_fast_bf16", lambda _: False)


def configured(kind, **changes):
    options = FAMILIES.get(kind) or tiny.ARCHITECTURES[kind]
    common = {"vocab_size": tiny.VOCAB, "bos_token_id": 0, "eos_token_id": 0, "initializer_range": 0.3}
    return AutoConfig.for_model(kind, **common | options | {"num_hidden_layers": 3} | changes)


def made(kind, **changes):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(configured(kind, **changes), attn_implementation="eager")
    return model.eval().requires_grad_(False)


def cut(model, corpus, out="student", **options):
    model.save_pretrained("teacher")
    tiny.tokenizer(chat_template="{{ messages }}").save_pretrained("teacher")
    return shrink("teacher", corpus, out, ShrinkConfig(**{"calibration_tokens": 400, "device": "cpu"} | options))


def assert_same_logits(model, folder="student"):
    assert tiny.distance(tiny.load(folder)(IDS).logits.detach(), model(IDS).logits) < 1e-3


@pytest.mark.parametrize("kind", FAMILIES)
def test_dead_layers_neurons_and_heads_are_the_ones_cut(kind, corpus):
    model = made(kind)
    anatomy = find_anatomy(model.config)
    layers = find_layers(model)
    for parameter in layers[1].parameters():
        parameter.zero_()
    for layer, heads in ((layers[0], [0, 3]), (layers[2], [1, 2])):
        matrix(layer.get_submodule(anatomy.mlp_out))[torch.randperm(48)[:18]] = 0
        if anatomy.cuts_heads:
            matrix(layer.get_submodule(anatomy.attention_out)).unflatten(0, (4, -1))[heads] = 0
    result = cut(model, corpus, layers=2, mlp=30, heads=2 if anatomy.cuts_heads else None)
    assert result.layers == (0, 2)
    assert result.kl < 1e-5
    assert_same_logits(model)
    planned = plan_shape(model.config, ShrinkConfig(layers=2, mlp=30, heads=result.heads))
    assert result.parameters == planned.parameters == tiny.load("student").num_parameters() < model.num_parameters()


def test_a_whole_key_value_group_can_go(corpus):
    model = made("qwen2", num_attention_heads=8, num_key_value_heads=4)
    for layer, heads in zip(model.model.layers, ([0, 5, 6], [3, 4, 7], [1, 2, 7]), strict=True):
        matrix(layer.self_attn.o_proj).unflatten(0, (8, -1))[[x for x in range(8) if x not in heads]] = 0
    cut(model, corpus, heads=3)
    assert_same_logits(model)


def test_a_neuron_that_repeats_another_is_merged_into_it(corpus, monkeypatch):
    monkeypatch.setattr(refitting, "RIDGE", 0)
    model = made("gpt2")
    for layer in model.transformer.h:
        layer.mlp.c_fc.weight[:, 40:] = layer.mlp.c_fc.weight[:, :8]
    assert cut(model, corpus, mlp=40).kl < 1e-3


@pytest.mark.parametrize("parallel", [True, False])
def test_the_refit_makes_up_for_dropped_layers(parallel, corpus):
    """Layers 1 and 3 add a constant, which a bias of the other two can add in their place."""
    model = made("gpt_neox", num_hidden_layers=4, use_parallel_residual=parallel)
    for layer in model.gpt_neox.layers[1::2]:
        for parameter in layer.parameters():
            parameter.zero_()
        layer.mlp.dense_4h_to_h.bias.normal_(std=0.5)
    result = cut(model, corpus, layers=2)
    assert result.layers == (0, 2)
    teacher = model(IDS).logits
    del model.gpt_neox.layers[1::2]
    unfitted = tiny.distance(model(IDS, use_cache=False).logits, teacher)
    assert tiny.distance(tiny.load("student")(IDS).logits.detach(), teacher) < 0.7 * unfitted


def test_products_in_blocks_are_the_whole_products(monkeypatch):
    monkeypatch.setattr(refitting, "BLOCK", 5)
    x = torch.randn(50, 12)
    products = torch.zeros(12, 12)
    for part in x.split(30):
        refitting.add_products(products, part.T)
    difference = refitting.with_ridge(products, 50) - x.T @ x
    assert difference[0, 0] > 0
    assert torch.allclose(difference, difference[0, 0] * torch.eye(12), atol=1e-4)


def test_least_squares_agrees_with_the_dense_problem():
    torch.manual_seed(0)
    x = torch.randn(50, 12) @ torch.randn(12, 12)
    weights = torch.randn(12, 5)
    errors = torch.randn(50, 5)
    scales = torch.rand(5)
    gram = x.T @ x + 4 * torch.eye(12)
    inputs = torch.cat([x, 2 * torch.eye(12)])
    targets = torch.cat([x @ weights + errors, 2 * weights])

    def solved(kept):
        return torch.linalg.lstsq(inputs[:, kept], targets).solution

    def error(kept):
        return ((inputs[:, kept] @ solved(kept) - targets) * scales).norm()

    kept = list(range(12))
    while len(kept) > 6:  # the last input stands for the bias
        kept.remove(min(kept[:-1], key=lambda i: error([j for j in kept if j != i])))
    assert refitting.best_neurons(gram, x.T @ errors, weights, scales, 11, 5).tolist() == kept[:-1]
    assert torch.allclose(refitting.refit(gram, x.T @ errors, weights, torch.tensor(kept))[kept], solved(kept), 1e-3)


@pytest.mark.parametrize("kind", ["gpt2", "qwen3", "bloom"])
def test_a_size_is_never_exceeded_and_the_smallest_is_named(kind):
    config = configured(kind, num_hidden_layers=6)
    with pytest.raises(TeacherCacheError, match=r"--size 0\.01 cannot be reached") as refusal:
        plan_shape(config, ShrinkConfig(size=0.01))
    least = float(str(refusal.value).split()[-1].rstrip("."))
    with pytest.raises(TeacherCacheError, match="cannot be reached"):
        plan_shape(config, ShrinkConfig(size=least - 0.001))
    for size in (least, 0.8, 0.99, 1):
        shape = plan_shape(config, ShrinkConfig(size=size))
        assert size - (0.01 if shape.mlp else 0.15) < shape.parameters / shape.teacher_parameters <= size


def test_gpt2_at_the_size_of_distilgpt2():
    shape = plan_shape(AutoConfig.for_model("gpt2"), ShrinkConfig(size=0.66))
    assert (shape.layers, shape.mlp, shape.teacher_parameters) == (9, 1536, 124_439_808)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("gpt2", {}, "Give either --size"),
        ("gpt2", {"size": 0.9, "layers": 1}, "Give either --size"),
        ("gpt2", {"layers": 4}, "more than the model's 3"),
        ("gpt2", {"heads": 2}, "cannot express fewer than its 4 heads"),
        ("llama", {"heads": 3}, "Choose from: 1, 2, 4"),
        ("gemma2", {"heads": 3}, "Choose from: 1, 2, 4"),
        ("bloom", {"mlp": 8}, "only whole layers"),
    ],
)
def test_a_shape_that_cannot_be_made_is_refused(kind, options, message):
    with pytest.raises(TeacherCacheError, match=message):
        plan_shape(configured(kind), ShrinkConfig(**options))


@pytest.mark.parametrize("kind", ["bloom", "mamba"])
def test_other_architectures_lose_whole_layers_and_are_told(kind, corpus, capsys):
    model = made(kind)
    for parameter in find_layers(model)[1].parameters():
        parameter.zero_()
    assert cut(model, corpus, layers=2, calibration_tokens=64).layers == (0, 2)
    assert "Only whole layers" in capsys.readouterr().err
    assert_same_logits(model)


def test_a_layer_of_a_kind_that_its_place_needs_stays(corpus):
    """Only the first layer of this model has no experts, and it would cost least to drop."""
    experts = {"mlp_only_layers": [0], "num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8}
    config = AutoConfig.for_model("qwen3_moe", vocab_size=tiny.VOCAB, **LLAMA | experts)
    model = AutoModelForCausalLM.from_config(config).requires_grad_(False)
    for parameter in model.model.layers[0].parameters():
        parameter.zero_()
    assert cut(model, corpus, layers=1, calibration_tokens=64).layers == (0,)


def test_a_teacher_above_max_memory_is_cut_a_layer_at_a_time(corpus, monkeypatch):
    model = made("llama").bfloat16()
    whole = cut(model, corpus, "whole", layers=2, mlp=24)
    widened = []
    hidden = LayerProbe.hidden

    def note(probe, *arguments):
        if len(probe.layers) == 3:
            widened.append(sum(layer.mlp.up_proj.weight.dtype == torch.float32 for layer in probe.layers))
        return hidden(probe, *arguments)

    monkeypatch.setattr(LayerProbe, "hidden", note)
    streamed = cut(model, corpus, layers=2, mlp=24, max_memory="100KB")
    assert max(widened) == 1
    assert streamed.layers == whole.layers
    assert streamed.kl == pytest.approx(whole.kl, rel=0.05)


def test_the_command_writes_a_whole_model_once(tc, corpus, monkeypatch):
    monkeypatch.setattr("teachercache.train.shrinking.layer_search.has_fast_bf16", lambda _: True)
    model = made("llama").bfloat16()
    model.generation_config.repetition_penalty = 1.25
    first = cut(model, corpus, size=0.8)
    assert first.parameters <= 0.8 * model.num_parameters()
    assert first.kl > 0
    assert tiny.load("student").dtype == torch.bfloat16
    assert AutoTokenizer.from_pretrained("student").chat_template == "{{ messages }}"
    assert GenerationConfig.from_pretrained("student").repetition_penalty == 1.25

    written = Path("student/model.safetensors").stat().st_mtime_ns
    command = "shrink", "teacher", "--out", "student", "--calibration-tokens", 400, "--size"
    assert tc(*command, 0.8, corpus, "--json").json == json.loads(json.dumps(vars(first)))
    assert "--size was 0.8 and is now 0.9" in tc(*command, 0.9, corpus).err
    assert "the corpus changed" in tc(*command, 0.8, tiny.write_lines(Path("other.txt"), tiny.LINES[100:])).err
    model.lm_head.weight[0] += 1
    with pytest.raises(TeacherCacheError, match="the model changed"):
        cut(model, corpus, size=0.8)
    with pytest.raises(TeacherCacheError, match="teacher holds something that `tc shrink` did not write"):
        cut(model, corpus, "teacher", size=0.8)
    assert Path("student/model.safetensors").stat().st_mtime_ns == written


def test_a_cut_holds_no_path(corpus):
    teacher = tiny.save(Path("clients/north").absolute(), origin=str(Path("clients/base").absolute()))
    Path("clients/chat.jinja").write_text("{{ messages }}")
    config = ShrinkConfig(layers=1, calibration_tokens=64, chat_template="clients/chat.jinja")
    shrink(teacher, shutil.copy(corpus, "clients"), "student", config)
    assert [name for name, data in tiny.contents(Path("student")).items() if b"clients" in data] == []


@pytest.mark.parametrize(("out", "results"), [(".", "/elsewhere"), ("student", "student/results")])
def test_a_folder_that_cannot_be_published_is_refused_before_the_corpus_is_read(teacher, out, results):
    with pytest.raises(TeacherCacheError, match="Give --out a new folder inside it"):
        shrink(teacher, "absent.txt", out, ShrinkConfig(layers=1), results)


def live_cut(sequences, out="student", **shape):
    source = ModelSource("teacher")
    planned = plan_shape(source.config, ShrinkConfig(**shape))
    return cut_model(source.load(), source, planned, sequences, Path(out), Inputs({}, {}), Placement("cpu"))


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_the_live_cut_is_the_one_that_was_saved(kind, monkeypatch):
    tiny.save("teacher", kind, dtype=torch.bfloat16)
    with monkeypatch.context() as patch:
        patch.delattr(shrinker, "load_model")
        live, result = live_cut(tiny.sentences([9, 20, 14]), layers=1, mlp=24)
    loaded, again = live_cut([], layers=1, mlp=24)
    assert again == result
    assert live.dtype == torch.float32
    assert live.num_parameters() == loaded.num_parameters()
    assert all(parameter.requires_grad for parameter in live.parameters())
    with torch.no_grad():
        assert torch.equal(live(IDS).logits, loaded(IDS).logits)


@pytest.mark.parametrize(("rows", "target_start"), [(1, 0), (1, 2040), (3, 0), (3, 1500), (40, 0)])
def test_long_rows_cost_only_the_tokens_that_were_asked_for(rows, target_start):
    sequences = [row._replace(target_start=target_start) for row in tiny.sentences([2048] * rows)]
    fitting, ranking, held_out = shrinker._divide(sequences, 1024, torch.device("cpu"))
    for batches, least, most in (fitting, 896, 1152), (ranking, 2, 384), (held_out, 2, 128):
        assert least <= sum(batch.input_ids.numel() for batch in batches) <= most
        assert (batches[0].labels != NO_TARGET).any()


def test_an_interrupted_search_goes_on_where_it_stopped(monkeypatch):
    tiny.save("teacher", "llama", num_hidden_layers=4)
    sequences = tiny.sentences([9, 20, 14])
    measured = []
    mean_kls = Head.mean_kls

    def measure(head, teacher, students):
        measured.append(len(students))
        if len(measured) == 2:
            raise KeyboardInterrupt
        return mean_kls(head, teacher, students)

    monkeypatch.setattr(Head, "mean_kls", measure)
    with pytest.raises(KeyboardInterrupt):
        live_cut(sequences, layers=2)
    live_cut(sequences, layers=2)
    assert measured == [4, 3, 3, 1]  # the first round is not repeated, and the last is the held-out check
    live_cut(sequences, "unbroken", layers=2)
    assert tiny.contents(Path("student")) == tiny.contents(Path("unbroken"))
    assert sorted(path.name for path in Path().iterdir()) == ["student", "teacher", "unbroken"]
