import json
from pathlib import Path

import pytest
from gguf import GGUFReader

import families
import tiny
from families import needs_llama_cpp
from teachercache import TeacherCacheError
from teachercache.train import export
from teachercache.train.exporting.llama_cpp import served


def test_missing_programs_give_the_command_that_installs_them(tc, teacher, monkeypatch):
    monkeypatch.setenv("PATH", "")
    outcome = tc("export", teacher, "--gguf", "Q8_0", "--out", "model.gguf")
    assert outcome.code == 1
    assert "micromamba create" in outcome.err


@needs_llama_cpp
def test_an_unknown_type_and_a_file_that_exists_are_refused_before_the_work():
    with pytest.raises(TeacherCacheError, match=r"no such type.*Q4_K_M"):
        export("absent", "Q4", "model.gguf")
    Path("model.gguf").write_text("mine")
    with pytest.raises(TeacherCacheError, match="exists"):
        export("absent", "Q8_0", "model.gguf")


@pytest.mark.slow
@needs_llama_cpp
def test_a_quantised_file_has_the_token_that_its_template_ends_a_turn_with(tc):
    tokenizer = tiny.tokenizer(chat_template="{% for m in messages %}{{ m.content }}<over>{% endfor %}")
    tokenizer.add_special_tokens({"extra_special_tokens": ["<over>"]})
    tiny.model("llama", vocab_size=len(tokenizer), intermediate_size=64, initializer_range=0.1).save_pretrained("model")
    tokenizer.save_pretrained("model")
    assert tc("export", "model", "--gguf", "q8_0", "--out", "model.gguf", "--json").json["type"] == "Q8_0"
    assert "Q8_0" in {tensor.tensor_type.name for tensor in GGUFReader("model.gguf").tensors}
    with served(Path("model.gguf"), 64) as server:
        assert (
            server.ask("completion", prompt="Hello", logit_bias=[[tiny.VOCAB, 1e4]], n_predict=4)["stop_type"] == "eos"
        )


@pytest.mark.slow
@needs_llama_cpp
def test_a_model_that_llama_cpp_runs_otherwise_gives_no_file():
    """llama.cpp takes every fourth layer of SmolLM3 to have no rotation, whatever the config says."""
    families.save("SmolLM3")
    config = Path("teacher/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"no_rope_layers": [0, 0, 0, 1, 0, 0]}))
    with pytest.raises(TeacherCacheError, match="the unquantised file has a KL"):
        export("teacher", "Q8_0", "model.gguf")
    assert [path.name for path in Path().iterdir()] == ["teacher"]
