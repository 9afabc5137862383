"""The private names of other libraries that the source uses. Any release may drop one, so each has a test here."""

import ast
import bz2
import lzma
import re
from pathlib import Path

import pytest
import torch
from test_layout import MODULES

import tiny
from teachercache import TeacherCacheError
from teachercache.model.cpu import block_attention, matmul
from teachercache.text.readers.formats import open_file

TESTED = {"_attn_implementation", "_gradient_checkpointing_func", "_linear_pointwise", "_no_split_modules"}
TESTED |= {"_weight_conversions"}  # by the cut of a wrapper, in test_families.py
TESTED |= {"_reorder_linear_weight", "_buffer", "_trailing_error", "_softmax_backward_data"}
PUBLIC = {"_asdict", "_fields", "_replace"}  # those of named tuples


def test_the_source_uses_no_others():
    used = set()
    own = set()
    for node in (node for path in MODULES for node in ast.walk(ast.parse(path.read_bytes()))):
        match node:
            case ast.Attribute(ast.Name("self"), name, ast.Store()) | ast.FunctionDef(name):
                own.add(name)
            case ast.Attribute(ast.Name("self")):
                pass
            case ast.Attribute(attr=name) | ast.Call(ast.Name("getattr" | "hasattr"), [_, ast.Constant(name), *_]):
                used.add(name)
            case ast.Constant(str(name)) if name.count("_") > 1:
                used.add(name)
            case ast.ImportFrom(module=str(name)) | ast.alias(name):
                used.update(name.split("."))
    assert {name for name in used - (own - TESTED) - PUBLIC if re.fullmatch(r"_[a-zA-Z]\w+", name)} == TESTED


def test_a_config_says_which_attention_is_set():
    model = tiny.model()
    for name in ("sdpa", "eager"):
        model.set_attn_implementation(name)
        assert model.config._attn_implementation == name


def test_a_layer_checkpoints_through_the_function_that_it_holds():
    model = tiny.model().train()
    calls = []
    model.gradient_checkpointing_enable()
    for layer in model.transformer.h:
        assert callable(layer._gradient_checkpointing_func)
        layer._gradient_checkpointing_func = lambda run, *arguments: calls.append(run) or run(*arguments)
    model(torch.tensor([[1, 2]]))
    assert len(calls) == 2


def test_a_model_names_the_class_of_its_layers():
    assert set(tiny.model()._no_split_modules) == {"GPT2Block"}


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
def test_onednn_multiplies():
    x = torch.arange(6.0).view(2, 3)
    bias = torch.ones(2)
    assert torch.equal(matmul._onednn_linear(x, x, bias), x @ x.T + 1)


def test_softmax_has_a_backward_kernel():
    assert block_attention.check_block_attention()


@pytest.mark.parametrize(("name", "compress"), [("a.bz2", bz2.compress), ("a.xz", lzma.compress)])
def test_a_damaged_second_stream_is_not_taken_for_the_end(name, compress):
    Path(name).write_bytes(compress(b"one") + b"?" + compress(b"two")[1:])
    with pytest.raises(TeacherCacheError, match="cannot be decompressed"), open_file(Path(name), "rb") as file:
        file.read()
