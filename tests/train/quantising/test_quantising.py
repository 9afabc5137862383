"""Blocks against the `gguf` package's own unpacking, the rounding, and the whole job in llama.cpp."""

import copy
import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, GGUFWriter
from gguf.quants import dequantize, quantize
from transformers.pytorch_utils import Conv1D

import tiny
from families import needs_llama_cpp
from teachercache.batches.batch import collate
from teachercache.batches.ragged import TokenSequence
from teachercache.model.loading import load_model
from teachercache.model.packed import PackedModel
from teachercache.train import DistilConfig, distil
from teachercache.train.distilling import gguf_job, planning
from teachercache.train.quantising import blocks, own_text
from teachercache.train.quantising.codes import best_codes, round_matrix
from teachercache.train.quantising.gguf_student import Counterpart, GgufStudent, QuantisedLinear
from teachercache.train.quantising.rounding import Rounder, sensitivities
from teachercache.train.shrinking.anatomy import find_layers, matrix
from teachercache.train.shrinking.refitting import with_ridge


def random_blocks(kind):
    packed = np.random.default_rng(0).integers(256, size=(40, GGML_QUANT_SIZES[kind][1]), dtype=np.uint8)
    scales = torch.randn(len(blocks.SCALES[kind.name]), 40, 1, generator=torch.Generator().manual_seed(0))
    blocks.write_scales(packed, kind, scales)
    return packed


@pytest.mark.parametrize("name", blocks.SCALES)
def test_a_weight_is_its_scales_times_their_multiples_bit_for_bit(name):
    kind = GGMLQuantizationType[name]
    packed = random_blocks(kind)
    multiples = blocks.multiples(packed, kind)
    scales = blocks.read_scales(packed, kind).float()[..., None]
    ours = sum(x * shared * own for x, (shared, own) in zip(scales, multiples, strict=True)).flatten(1)
    assert name not in blocks.CODES or sum(x.nbytes for pair in multiples for x in pair) < 1.3 * ours.numel()
    assert np.array_equal(ours.numpy(), dequantize(packed, kind))


@pytest.mark.parametrize("name", blocks.CODES)
def test_any_codes_unpack_to_their_places_on_any_grid_that_can_be_stored(name):
    kind = GGMLQuantizationType[name]
    packed = random_blocks(kind)
    torch.manual_seed(0)
    before = blocks.read_grids(packed, kind)
    assert tiny.distance(blocks.storable(packed, kind, before), before) < 1e-5
    grids = blocks.storable(packed, kind, before * torch.randn_like(before))
    levels = blocks.levels(kind)
    codes = torch.randint(len(levels), (40, GGML_QUANT_SIZES[kind][0]))
    blocks.write_grids(packed, kind, grids)
    blocks.write_codes(packed, kind, codes)
    expected = grids[0, ..., None] * levels[codes].view(*grids.shape[1:], -1) + grids[1:].sum(0)[..., None]
    assert (levels.diff() > 0).all()
    assert tiny.distance(torch.from_numpy(dequantize(packed, kind)), expected.flatten(1)) < 1e-6


def rounded(weight, gram, steps, levels):
    """On grids of 16 weights that have these steps to choose from."""
    grids = torch.tensor(steps)[:, None].expand(len(weight) // 16, 1, -1, weight.shape[1])
    codes, chosen = best_codes(weight, gram, grids, levels)
    return chosen[:, 0].repeat_interleave(16, 0) * levels[codes.long()]


@pytest.mark.parametrize("name", ["Q4_0", "IQ4_NL"])
def test_with_unrelated_inputs_each_weight_takes_the_nearest_level_of_its_groups_best_grid(name):
    torch.manual_seed(0)
    weight = torch.randn(48, 30)
    levels = blocks.levels(GGMLQuantizationType[name])
    steps = [x / -float(levels[0]) for x in (0, 1.5, -2, 3)]
    points = torch.tensor(steps)[:, None] * levels
    errors = (weight[..., None, None] - points).square().amin(-1).view(3, 16, 30, -1).sum(1).amin(-1)
    ours = (rounded(weight, torch.eye(48), steps, levels) - weight).square().view(3, 16, 30).sum(1)
    assert tiny.distance(ours, errors) < 1e-5


def test_rounding_makes_up_for_its_errors_where_inputs_are_correlated(monkeypatch):
    torch.manual_seed(0)
    x = torch.randn(4000, 8) @ torch.randn(8, 80) + 0.3 * torch.randn(4000, 80)
    weight = torch.randn(80, 30)
    gram = with_ridge((x.T @ x).triu(), len(x))

    def error(gram, steps=(0.5,)):
        return (x @ (rounded(weight, gram, steps, torch.arange(-8.0, 8)) - weight)).square().mean().item()

    at_once = error(gram)
    assert error(gram, (0.45, 0.5, 0.55)) < 0.8 * at_once < 0.4 * error(torch.eye(80))
    monkeypatch.setattr("teachercache.train.quantising.codes.COLUMNS", 32)
    assert error(gram) == pytest.approx(at_once, rel=0.02)


@pytest.mark.parametrize("name", blocks.CODES)
def test_weights_that_a_type_holds_exactly_are_rounded_to_themselves(name):
    kind = GGMLQuantizationType[name]
    packed = random_blocks(kind)
    weight = blocks.unpack(packed, kind).view(20, -1)
    blocks.write_codes(packed, kind, torch.zeros(40, GGML_QUANT_SIZES[kind][0]))
    round_matrix(weight.T, torch.eye(weight.shape[1]) + 0.1, packed, kind)
    assert tiny.distance(blocks.unpack(packed, kind).view(20, -1), weight) < 1e-5


def quantised_map(name):
    kind = GGMLQuantizationType[name]
    packed = random_blocks(kind)
    rows = torch.randperm(20, generator=torch.Generator().manual_seed(0))
    tensor = SimpleNamespace(data=packed, tensor_type=kind)
    return QuantisedLinear(tensor, rows, None), tensor, rows


@pytest.mark.parametrize("name", ["Q2_K", "Q3_K", "Q4_K", "Q4_0", "IQ2_XS"])
def test_a_map_multiplies_by_the_weights_that_it_writes(name):
    module, tensor, rows = quantised_map(name)
    torch.manual_seed(0)
    module.changes.data.normal_(std=0.01)
    before = tensor.data.copy()
    with torch.no_grad():
        module.write_scales(tensor)
    weight = torch.from_numpy(dequantize(tensor.data, tensor.tensor_type)).view(len(rows), -1)[rows]
    x = torch.randn(5, weight.shape[1])
    assert not np.array_equal(tensor.data, before)
    assert tiny.distance(module(x).detach(), x @ weight.T) < 1e-5


def test_a_token_is_weighed_by_its_own_gradient_with_or_without_checkpointing(monkeypatch):
    monkeypatch.setattr("teachercache.train.quantising.rounding.has_fast_bf16", lambda _: False)
    monkeypatch.setattr("teachercache.train.quantising.rounding.next_tokens", lambda logits, *_: logits.argmax(-1))
    model = tiny.model("llama", hidden_size=64, intermediate_size=20).eval()
    name = "model.layers.0.mlp.up_proj"
    model.set_submodule(name, quantised_map("Q4_0")[0].requires_grad_(False))
    rows = [np.arange(1, 7), np.arange(9, 18)]
    expected = []
    for ids in rows:
        seen = []
        with model.get_submodule(name).register_forward_hook(lambda _, __, output, seen=seen: seen.append(output)):
            loss = -model(torch.from_numpy(ids[None, :-1])).logits.log_softmax(-1).amax(-1).sum()
        expected.append(torch.autograd.grad(loss, seen)[0][0].norm(dim=1))
    batches = [collate([TokenSequence(0, 0, 0, {"input_ids": ids})]) for ids in rows]
    for checkpointed in (False, True):
        found = sensitivities(copy.deepcopy(model), batches, checkpointed)[name]
        assert tiny.distance(torch.cat(found), torch.cat(expected)) < 1e-3


def write_q4_0(model, file):
    """Round the layers' maps to the nearest level, and give their counterparts."""
    inside = set(find_layers(model).modules())
    maps = {name: x for name, x in model.named_modules() if x in inside and isinstance(x, torch.nn.Linear | Conv1D)}
    writer, kind = GGUFWriter(file, "llama"), GGMLQuantizationType.Q4_0
    for name, module in maps.items():
        writer.add_tensor(name, quantize(matrix(module).detach().T.contiguous().numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return {f"{name}.weight": Counterpart(name, torch.arange(matrix(x).shape[1]), 0) for name, x in maps.items()}


@pytest.mark.parametrize(
    ("kind", "packs", "options"),
    [
        ("llama", True, {"intermediate_size": 128}),
        ("llama", False, {"intermediate_size": 128}),
        ("gpt2", True, {}),
        ("granite", True, {"intermediate_size": 128, "residual_multiplier": 0.2}),
    ],
)
def test_a_layers_last_map_makes_up_for_the_rounding_before_it(monkeypatch, kind, packs, options):
    monkeypatch.setattr(PackedModel, "_probe_packing", lambda _: packs)
    teacher = tiny.model(kind, initializer_range=0.2, **options)
    rows = np.random.default_rng(0).integers(16, size=(200, 20))
    batches = [collate([TokenSequence(0, 0, 0, {"input_ids": x[i % 5 :]}) for i, x in enumerate(rows[8:])])]
    unseen = torch.from_numpy(rows[:8])

    def error(file):
        counterparts = write_q4_0(teacher, file)
        weights = sensitivities(GgufStudent(copy.deepcopy(teacher), file, counterparts).model, batches, False)
        Rounder(copy.deepcopy(teacher), file, counterparts, batches, weights).round_all()
        student = GgufStudent(copy.deepcopy(teacher), file, counterparts).model
        return (student(unseen).logits - teacher(unseen).logits).square().mean().item()

    refitted = error(Path("refitted.gguf"))
    monkeypatch.setattr("teachercache.train.quantising.rounding.find_anatomy", lambda _: None)
    assert refitted < 0.8 * error(Path("plain.gguf"))


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(planning, "seconds_a_token", lambda *_: 1e-6)
    monkeypatch.setattr(planning, "MOST_EPOCHS", 2)
    monkeypatch.setattr(gguf_job, "WRITING_SHARE", 0)
    monkeypatch.setattr(own_text, "TOKENS", 24)


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize(("kind", "gguf", "width"), [("llama", "Q3_K_M", 256), ("gpt2", "iq4_nl", 64)])
def test_what_was_trained_is_what_is_written_and_it_beats_llama_quantize(tc, quick, monkeypatch, kind, gguf, width):
    shape = {"n_embd": width} if kind == "gpt2" else {"hidden_size": width, "intermediate_size": width}
    teacher = tiny.save(Path("clients/north/teacher").absolute(), kind, initializer_range=width**-0.5, **shape)
    trained = {}
    save = GgufStudent.save

    def noting(student, folder):
        save(student, folder)
        maps = {name: x for name, x in student.model.named_modules() if isinstance(x, QuantisedLinear)}
        weights = {student._counterparts[f"{name}.weight"]: x.unpacked().detach().T for name, x in maps.items()}
        trained[(folder / "model.gguf").read_bytes()] = weights

    monkeypatch.setattr(GgufStudent, "save", noting)
    command = ["distil", teacher, tiny.write_lines(Path("text.txt"), tiny.LINES), "--gguf", gguf, "--out", "student"]
    result = tc(*command, "--json").json
    files = result["files"]
    assert files["student"]["kl"] < files["llama-quantize"]["kl"]
    assert files["student"]["bytes"] == files["llama-quantize"]["bytes"]
    assert {line.count("|") for line in Path("student/README.md").read_text().splitlines() if "|" in line} == {6}
    data = Path("student/model.gguf").read_bytes()
    assert str(Path.cwd()).encode() not in data
    assert data != Path("results/runs", result["run"], "gguf/rounded.gguf").read_bytes()
    tensors = {tensor.name: tensor for tensor in GGUFReader("student/model.gguf").tensors}
    assert len(trained[data]) >= 8
    for (name, rows, _), weight in trained[data].items():
        assert np.array_equal(dequantize(tensors[name].data, tensors[name].tensor_type)[rows], weight.numpy())

    ids = torch.tensor([[1, 2, 3]])
    assert tiny.distance(load_model("student")(ids).logits.detach(), tiny.load(teacher)(ids).logits.detach()) < 0.5
    assert tc(*command, "--json").json == result


@pytest.mark.slow
@needs_llama_cpp
def test_with_no_corpus_the_teacher_writes_and_a_worse_file_is_never_published(quick, monkeypatch):
    teacher = tiny.save(Path("teacher"), "llama", intermediate_size=64, initializer_range=0.1)
    monkeypatch.setattr("teachercache.train.quantising.rounding.round_matrix", lambda x, *rest: round_matrix(-x, *rest))
    result = distil(teacher, [], "student", DistilConfig(gguf="Q4_0"))
    [written] = Path("results/caches").glob("written-*")
    assert len({json.dumps(row) for row in written.read_text().splitlines()}) == 64
    assert "did not beat llama-quantize" in result.failure
    assert Path("student/model.gguf").read_bytes() == Path("results/runs", result.run, "gguf/theirs.gguf").read_bytes()


@pytest.mark.slow
@needs_llama_cpp
def test_with_a_size_the_quantised_student_comes_last(quick):
    teacher = tiny.save(Path("teacher"), "llama", num_hidden_layers=4, intermediate_size=512, initializer_range=0.1)
    corpus = tiny.write_lines(Path("text.txt"), tiny.LINES[:200])
    result = distil(teacher, corpus, "student", DistilConfig(gguf="Q4_0", size=0.7))
    assert sum(x.n_elements for x in GGUFReader("student/model.gguf").tensors) == result.student.parameters
    assert result.student.parameters <= 0.7 * result.teacher.parameters
    assert "## Quantised" in Path("student/README.md").read_text()
