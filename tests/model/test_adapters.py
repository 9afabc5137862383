"""Adapters and quantised checkpoints, against what peft and transformers give for them."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import tiny
from teachercache import CacheConfig, TeacherCacheError, build_cache
from teachercache.model import loading
from teachercache.model.finding import ModelSource
from teachercache.model.model_files import save_model
from teachercache.model.teacher import LocalTeacher, load_to_generate
from teachercache.model.weights import adapters, quantised
from teachercache.model.weights.placement import Placement

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
BATCH = tiny.batch([9])


def adapt(base, vocab_size=None, **settings):
    """Save an adapter of the base in `tuned`, and give peft's logits."""
    model = tiny.load(base)
    if vocab_size:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, **{"target_modules": "all-linear"} | settings)).eval()
    with torch.no_grad():
        for parameter in (x for x in model.parameters() if x.requires_grad):
            parameter.add_(0.1 * torch.randn_like(parameter))
        model.save_pretrained("tuned")
        return model(BATCH.input_ids).logits[0]


def logits(teacher):
    return teacher.head.logits(teacher.targets(BATCH).hidden[0])


def edit(file, **changes):
    Path(file).write_text(json.dumps(json.loads(Path(file).read_text()) | changes))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("gpt2", {"target_modules": ["c_attn", "lm_head"]}),  # a head that is tied to the embeddings
        ("llama", {}),
        ("llama", {"modules_to_save": ["lm_head", "embed_tokens"], "vocab_size": 404}),
    ],
)
def test_an_adapter_gives_pefts_logits_whole_streamed_or_merged(kind, settings):
    expected = adapt(tiny.save("base", kind), **settings)
    source = ModelSource("tuned")
    whole, streamed = (LocalTeacher(source, "cpu", max_memory=cap) for cap in (None, "1kB"))
    save_model(source.load(), source.tokenizer, Path("merged"))
    for found in (logits(whole), logits(streamed), tiny.load("merged")(BATCH.input_ids).logits[0].detach()):
        assert tiny.distance(found, expected) < 1e-4
    assert whole.fingerprint == streamed.fingerprint
    assert not Path("merged/adapter_config.json").exists()


@pytest.mark.parametrize("settings", [{"use_dora": True}, {"modules_to_save": ["input_layernorm"]}])
def test_an_adapter_that_needs_its_bases_weights_is_not_streamed(settings):
    expected = adapt(tiny.save("base", "llama"), **settings)
    assert tiny.distance(logits(LocalTeacher(ModelSource("tuned"), "cpu")), expected) < 1e-4
    with pytest.raises(TeacherCacheError, match="Only a plain LoRA"):
        LocalTeacher(ModelSource("tuned"), "cpu", max_memory="1kB")


def test_a_cache_knows_its_adapter_again_beside_its_base_and_notices_a_change(corpus, teacher):
    adapt(teacher)
    build_cache(corpus, "cache", CacheConfig(teacher="tuned", limit=3))
    shutil.copytree(teacher, "tuned", dirs_exist_ok=True)
    edit("tuned/adapter_config.json", base_model_name_or_path="gone")
    assert len(build_cache(corpus, "cache", CacheConfig(teacher="tuned", limit=3))) == 3
    edit("tuned/adapter_config.json", lora_alpha=99)
    with pytest.raises(TeacherCacheError, match="the teacher's checkpoint"):
        build_cache(corpus, "cache", CacheConfig(teacher="tuned", limit=3))


def test_an_adapter_that_cannot_be_used_says_why(teacher, monkeypatch):
    adapt(teacher)
    edit("tuned/adapter_config.json", target_modules=["c_attn"])
    with pytest.raises(TeacherCacheError, match="does not fit"):
        loading.load_model("tuned")
    Path("tuned/adapter_model.safetensors").rename("tuned/adapter_model.bin")
    with pytest.raises(TeacherCacheError, match="--allow-pickle"):
        loading.load_model("tuned")
    edit("tuned/adapter_config.json", base_model_name_or_path="/no/such/base")
    with pytest.raises(TeacherCacheError, match=r"tuned is an adapter.* /no/such/base"):
        loading.load_model("tuned")
    monkeypatch.setattr(adapters, "is_peft_available", lambda: False)
    monkeypatch.setattr(adapters, "file_exists", lambda name, file, revision: file == "adapter_config.json")
    for name in ("tuned", "owner/tuned"):
        for load in (loading.load_config, loading.load_model, loading.load_encoder):
            with pytest.raises(TeacherCacheError, match=r"pip install 'teachercache\[peft\]'"):
                load(name)


def test_an_adapter_on_a_quantised_bf16_base_runs_in_any_precision():
    pytest.importorskip("bitsandbytes")
    expected = adapt(tiny.save("base", "llama", hidden_size=64, initializer_range=0.05))
    settings = {"quantization_config": BitsAndBytesConfig(load_in_8bit=True), "dtype": torch.bfloat16}
    AutoModelForCausalLM.from_pretrained("base", **settings).save_pretrained("small")
    edit("tuned/adapter_config.json", base_model_name_or_path="small")
    teachers = [LocalTeacher(ModelSource("tuned"), "cpu", precision) for precision in ("auto", "fp32", "fp16")]
    assert len({teacher.fingerprint for teacher in teachers}) == 1
    models = [load_to_generate(ModelSource("tuned"), Placement()), loading.load_model("tuned", dtype=torch.float32)]
    with torch.no_grad():
        found = [*map(logits, teachers), *(model(BATCH.input_ids).logits[0] for model in models)]
    assert [tiny.distance(x, expected) for x in found] == pytest.approx([0] * 5, abs=0.05)


@pytest.mark.parametrize(("kind", "bits"), [("llama", 8), ("gpt2", 4)])
def test_a_quantised_checkpoint_runs_is_fingerprinted_and_can_be_trained(kind, bits, monkeypatch):
    pytest.importorskip("bitsandbytes")
    tiny.save("base", kind, hidden_size=64, initializer_range=0.05)
    settings = BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, bnb_4bit_quant_type="nf4")
    AutoModelForCausalLM.from_pretrained("base", quantization_config=settings).save_pretrained("small")
    with torch.no_grad():
        expected = tiny.load("small")(BATCH.input_ids).logits[0]
    teacher = LocalTeacher(ModelSource("small"), "cpu")
    save_model(loading.load_model("small"), tiny.tokenizer(), Path("plain"))
    assert tiny.distance(logits(teacher), expected) < 5e-3
    assert tiny.distance(tiny.load("plain")(BATCH.input_ids).logits[0].detach(), expected) < 2e-2

    tensors = load_file("small/model.safetensors")
    scale = next(name for name in tensors if name.endswith(("SCB", ".absmax")))
    save_file(tensors | {scale: 2 * tensors[scale]}, "scaled", {"format": "pt"})
    Path("scaled").replace("small/model.safetensors")
    changed = LocalTeacher(ModelSource("small"), "cpu").fingerprint
    assert changed != teacher.fingerprint
    assert changed.split("+")[0] == teacher.fingerprint.split("+")[0]

    with pytest.raises(TeacherCacheError, match="cannot be streamed"):
        LocalTeacher(ModelSource("small"), "cpu", max_memory="1kB")
    monkeypatch.setattr(quantised, "is_bitsandbytes_available", lambda: False)
    with pytest.raises(TeacherCacheError, match=r"pip install 'teachercache\[bitsandbytes\]'"):
        loading.load_model("small")
    edit("small/config.json", quantization_config={"quant_method": "unheard-of"})
    with pytest.raises(TeacherCacheError, match="quantised with unheard-of"):
        loading.load_model("small")
