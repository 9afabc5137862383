import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import GPT2Config

import families
import tiny
from teachercache import CacheConfig, PackedModel, TeacherCacheError, build_cache
from teachercache.model import loading
from teachercache.model.finding import ModelSource
from teachercache.model.fingerprints import weights_fingerprint
from teachercache.model.loading import load_config, load_model, load_tokenizer
from teachercache.model.model_files import save_model
from teachercache.model.teacher import LocalTeacher
from teachercache.model.weights import hub_kernels, quantised
from teachercache.train import TrainConfig, train

LORA = {"transformer.h.0.attn.c_attn.lora_A.weight": torch.ones(2, 32)}


def test_unmerged_lora_weights_in_a_checkpoint_are_refused(teacher):
    weights = Path(shutil.copytree(teacher, "tuned"), "model.safetensors")
    save_file(load_file(teacher / weights.name) | LORA, weights)
    with pytest.raises(TeacherCacheError, match="LoRA weights that would be ignored"):
        loading.load_model("tuned")


@pytest.mark.parametrize(
    ("value", "shared"),
    [
        ("/home/ann/clients/north", "north"),
        ("~/clients/north/", "north"),
        ("../clients/north", "north"),
        ("data/clients/north", "north"),
        ("C:\\clients\\north", "north"),
        ("clients/north", "north"),  # which exists
        ("openai-community/gpt2", "openai-community/gpt2"),
        ("clients/*.txt", "*.txt"),
        ("s3://key@bucket/clients/north?signature=a/b", "north"),
        ("owner/data:train", "owner/data:train"),
        ("Answer yes/no, and say why?", "Answer yes/no, and say why?"),
        (r".*\.q_proj", r".*\.q_proj"),
    ],
)
def test_a_saved_model_has_only_the_last_name_of_a_path(value, shared):
    Path("clients/north").mkdir(parents=True)
    model = tiny.model(origin={"all": [value]})
    model.generation_config.origin = value
    save_model(model, tiny.tokenizer(origin=value, pad_token="/pad/me"), Path("out"))
    files = {file.stem: json.loads(file.read_text()) for file in Path("out").glob("*config.json")}
    assert files["config"]["origin"] == {"all": [shared]}
    assert files["generation_config"]["origin"] == shared
    assert files["tokenizer_config"]["origin"] == shared
    assert files["tokenizer_config"]["pad_token"] == "/pad/me"


def test_an_adapter_names_its_base_as_a_folder_and_without_the_path():
    peft = pytest.importorskip("peft")
    base = tiny.save(Path("clients/north").absolute(), "llama")
    peft.get_peft_model(tiny.load(base), peft.LoraConfig(r=1)).save_pretrained("out/adapter")
    save_model(tiny.load(base), tiny.tokenizer(), Path("out"))
    assert [name for name, data in tiny.contents(Path("out")).items() if b"clients" in data] == []
    assert peft.PeftConfig.from_pretrained("out/adapter").base_model_name_or_path == "./north"


def test_only_the_user_or_their_own_program_may_fetch_a_kernel(teacher, monkeypatch):
    kernels = pytest.importorskip("kernels")
    from transformers.integrations import hub_kernels as theirs

    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    for module, name in (kernels, "get_kernel"), (theirs, "get_kernel_hub"):
        monkeypatch.setattr(module, name, lambda repo_id, **_: repo_id)
    monkeypatch.setattr(kernels.LayerRepository, "load", lambda repository: repository)
    hub_kernels.guard_hub_kernels.__wrapped__()
    for fetch in kernels.get_kernel, theirs.get_kernel, kernels.LayerRepository.load:
        assert fetch("owner/kernel") == "owner/kernel"
        model = LocalTeacher(ModelSource(str(teacher)), "cpu")
        model.model.model.get_input_embeddings().register_forward_pre_hook(
            lambda *_, fetch=fetch: fetch("owner/kernel") and None
        )
        with pytest.raises(TeacherCacheError, match=r"owner/kernel.* set USE_HUB_KERNELS=1"):
            model.targets(tiny.batch([3]))
        with monkeypatch.context() as patch:
            patch.setenv("USE_HUB_KERNELS", "1")
            assert model.targets(tiny.batch([3])).hidden is not None


@pytest.mark.parametrize("method", ["fp8", "mxfp4"])
def test_a_checkpoint_whose_kernels_lie_on_the_hub_is_unpacked_on_a_gpu_too(method, monkeypatch):
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    config = GPT2Config(quantization_config={"quant_method": method})
    assert quantised.quantizer_of("model", config) is None
    assert config.quantization_config["dequantize"]


@pytest.mark.parametrize("max_memory", [None, "1kB"])
def test_an_fp8_checkpoint_is_unpacked_whole_or_streamed(max_memory):
    model = tiny.model("llama", intermediate_size=64)
    model.config.quantization_config = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    stored = dict(model.state_dict())
    for name in [name for name in stored if name.endswith("proj.weight")]:
        weight = stored[name]
        stored[name] = (4 * weight).to(torch.float8_e4m3fn)
        stored[f"{name}_scale_inv"] = torch.full([n // 16 for n in weight.shape], 0.25)
        weight.copy_(stored[name].float() / 4)
    model.config.dtype = torch.float32
    model.config.save_pretrained("fp8")
    save_file(stored, "fp8/model.safetensors", {"format": "pt"})
    batch = tiny.batch([9])
    teacher = LocalTeacher(ModelSource("fp8"), "cpu", max_memory=max_memory)
    assert tiny.distance(teacher.head.logits(teacher.targets(batch).hidden), model(batch.input_ids).logits.data) < 1e-4
    assert teacher.fingerprint == weights_fingerprint(model)


def with_settings(folder, file="config.json", **changes):
    path = Path(folder, file)
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return str(folder)


STALE = {
    "training": {"use_cache": False, "gradient_checkpointing": True, "return_dict": False, "output_attentions": True},
    "remote code that is now built in": {"auto_map": {"AutoModelForCausalLM": "modeling_old.Old"}},
    "a merge of QLoRA": {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}},
    "a head that was trained apart": {"tie_word_embeddings": True},
    "a head that was tied": {"tie_word_embeddings": False},
}


@pytest.mark.parametrize("left_by", STALE)
def test_the_weights_decide_over_stale_settings_and_none_is_saved(left_by):
    tied = left_by == "a head that was tied"
    expected = tiny.load(tiny.save(Path("model"), "llama", tie_word_embeddings=tied))
    model = load_model(with_settings("model", **STALE[left_by]))
    assert PackedModel(model).flat
    save_model(model, tiny.tokenizer(), Path("saved"))
    ids = torch.tensor([[1, 2, 3]])
    assert torch.equal(tiny.load("saved")(ids).logits, expected(ids).logits)
    saved = json.loads(Path("saved/config.json").read_text())
    assert [key for key, value in STALE[left_by].items() if saved.get(key) == value] == []


def test_side_files_and_a_template_in_json_reach_a_student_through_a_cache(corpus):
    teacher = tiny.save(Path("teacher"), "llama")
    template = "{% for m in messages %}{{ m.content }}<end>{% endfor %}"
    (teacher / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    (teacher / "tokenizer.model").write_bytes(b"pieces")
    (teacher / "preprocessor_config.json").write_text("{}")
    with_settings(teacher, "tokenizer_config.json", add_bos_token=False, additional_special_tokens=["<end>"])
    build_cache(corpus, "cache", CacheConfig(teacher=teacher))
    shutil.rmtree(teacher)
    student = train(TrainConfig(from_cache="cache", steps=1)).model
    assert (student / "tokenizer.model").read_bytes() == b"pieces"
    assert (student / "chat_template.jinja").read_text() == template
    assert not (student / "preprocessor_config.json").exists()  # since it is a text model
    settings = json.loads((student / "tokenizer_config.json").read_text())
    assert (settings["add_bos_token"], settings["additional_special_tokens"]) == (False, ["<end>"])


def test_a_wrapper_is_saved_with_its_processor():
    families.save("Gemma 4")
    Path("teacher/processor_config.json").write_text("{}")
    save_model(load_model("teacher"), load_tokenizer("teacher"), Path("saved"))
    assert Path("saved/processor_config.json").exists()


def test_a_student_that_cannot_generate_is_not_published(corpus, teacher, monkeypatch):
    monkeypatch.setattr("transformers.GPT2LMHeadModel.generate", lambda *_, **__: [][0])
    with pytest.raises(TeacherCacheError, match="cannot generate"):
        train(TrainConfig(corpus=corpus, teacher=teacher, steps=1, name="run"))
    assert not Path("results/runs/run/model").exists()


def test_a_gated_model_names_both_steps(monkeypatch):
    def refuse(*_, **__):
        raise OSError("You are trying to access a gated repo.")  # as transformers words it

    monkeypatch.setattr("transformers.AutoConfig.from_pretrained", refuse)
    monkeypatch.setattr("teachercache.model.loading.find_adapter", lambda *_: None)
    with pytest.raises(TeacherCacheError, match=r"Accept its licence at https://huggingface\.co/a/b.*hf auth login"):
        load_config("a/b")
