import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import tiny
from teachercache import TeacherCacheError
from teachercache.model import loading

LORA = {"transformer.h.0.attn.c_attn.lora_A.weight": torch.ones(2, 32)}


@pytest.fixture(autouse=True)
def _without_peft(monkeypatch):
    monkeypatch.setattr(loading, "is_peft_available", lambda: False)


@pytest.mark.parametrize("beside", ["its base", "a tokenizer", "nothing"])
def test_an_adapter_is_refused_with_the_way_to_merge_it(tc, teacher, corpus, beside):
    Path("tuned").mkdir()
    if beside == "its base":
        shutil.copytree(teacher, "tuned", dirs_exist_ok=True)
    elif beside == "a tokenizer":
        tiny.tokenizer().save_pretrained("tuned")
    Path("tuned/adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(teacher)}))
    save_file(LORA, "tuned/adapter_model.safetensors")
    for command in (["cache", "build", corpus, "--out", "out", "--teacher"], ["eval", "--pairs", tiny.PAIRS]):
        code, _, err = tc(*command, "tuned")
        assert code == 1 and "tuned holds a peft adapter" in err and "merge_and_unload" in err
    assert not Path("out").exists()


@pytest.mark.parametrize("load", [loading.load_config, loading.load_model, loading.load_encoder])
def test_an_adapter_on_the_hub_is_refused(monkeypatch, load):
    def no_config(name, **options):
        raise ValueError(f"Unrecognized model in {name}")

    monkeypatch.setattr(loading.AutoConfig, "from_pretrained", no_config)
    monkeypatch.setattr(loading, "file_exists", lambda name, file, revision: file == "adapter_config.json")
    with pytest.raises(TeacherCacheError, match="owner/tuned holds a peft adapter"):
        load("owner/tuned")


def test_unmerged_lora_weights_in_a_checkpoint_are_refused(teacher):
    weights = Path(shutil.copytree(teacher, "tuned"), "model.safetensors")
    save_file(load_file(teacher / weights.name) | LORA, weights)
    with pytest.raises(TeacherCacheError, match="LoRA weights that would be ignored"):
        loading.load_model("tuned")
