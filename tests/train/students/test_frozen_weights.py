import json
import sys
from pathlib import Path

import pytest
import torch
from peft import PeftModel

import tiny
from runs import crash_at, metric, run, weights
from teachercache import PackedModel, TeacherCacheError
from teachercache.train import LossConfig, TrainConfig, distillation_loss, train
from teachercache.train.students.saving import add_lora

LORA = {"pretrained": True, "lora": 2, "lr": 1e-2, "warmup": 0, "schedule": "constant", "validate_on_start": False}


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_the_adapters_get_the_gradient_that_peft_gives_them(kind):
    add_lora(model := tiny.model(kind), 2, [])
    learnt = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    assert learnt
    assert all("lora_" in name for name in learnt)
    for parameter in learnt.values():
        torch.nn.init.normal_(parameter, std=0.1)
    batch = tiny.batch([5, 9])
    rows = [torch.from_numpy(x.arrays["input_ids"])[None] for x in tiny.sentences([5, 9])]
    ours = tiny.gradient(model, distillation_loss(PackedModel(model)(batch), batch, LossConfig(kd="none")).loss)
    plain = sum(model(ids, labels=ids).loss * (ids.numel() - 1) for ids in rows) / 14
    assert tiny.distance(ours, tiny.gradient(model, plain)) < 1e-4


@pytest.mark.parametrize(("kind", "options"), [("gpt2", {}), ("llama", {"save_dtype": "bf16"})])
def test_the_published_model_is_the_base_with_its_adapter_merged(caches, kind, options):
    base = tiny.save("base", kind, seed=1)
    model = run(caches["sampled"], student=base, **LORA | options).model
    merged = PeftModel.from_pretrained(tiny.load(base), model / "adapter").merge_and_unload()
    expected = torch.nn.utils.parameters_to_vector(merged.parameters()).detach()
    assert tiny.distance(weights(model), expected) < (3e-3 if options else 1e-6)
    assert tiny.distance(weights(base), expected) > 1e-2


def test_a_lora_run_resumes_and_extends_exactly(caches, held_out, monkeypatch):
    options = LORA | {"student": tiny.save("base", seed=1), "checkpoint_every": 2, "warmup": 0}
    unbroken = run(caches["sampled"], "unbroken", **options)
    crash_at(monkeypatch, 4)
    with pytest.raises(ZeroDivisionError):
        run(caches["sampled"], **options)
    assert torch.equal(weights(run(caches["sampled"], **options).model), weights(unbroken.model))
    run(caches["sampled"], steps=5, extend=True, **options)
    run(caches["sampled"], "longer", steps=5, **options)
    assert metric("run") == pytest.approx(metric("longer"), rel=1e-5)


def test_lora_needs_trained_weights_and_names_its_extra(caches, monkeypatch):
    with pytest.raises(TeacherCacheError, match="add --pretrained"):
        run(caches["sampled"], lora=2)
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(TeacherCacheError, match=r"\[peft\]"):
        run(caches["sampled"], **LORA)


@pytest.mark.parametrize("tied", [True, False])
def test_a_base_model_learns_to_end_a_turn_with_a_token_that_it_never_saw(tied):
    tokenizer = tiny.tokenizer(chat_template="{% for m in messages %}{{ m.content }}<eot>{% endfor %}")
    tokenizer.add_special_tokens({"extra_special_tokens": ["<eot>", *(f"<spare{i}>" for i in range(23))]})
    base = tiny.model("llama", vocab_size=len(tokenizer), tie_word_embeddings=tied)
    for table in (base.get_input_embeddings(), base.lm_head):
        table.weight.data[tiny.VOCAB :] = 0.01  # so no adapter can give one of them more than a 24th
    base.save_pretrained("base")
    tokenizer.save_pretrained("base")
    rows = [json.dumps({"prompt": f"Number {i}?", "completion": "Yes"}) for i in range(8)]
    options = {"student": "base", "kd": "none", "lora": 4, "lr": 0.03, "warmup": 0, "validate_on_start": False}
    student = train(TrainConfig(corpus=tiny.write_lines(Path("chats.jsonl"), rows), steps=30, **options)).model
    model = tiny.load(student)
    assert tiny.alone(model, tokenizer.encode("Number 3?<eot>Yes"))[0][-1, tiny.VOCAB].exp() > 0.5
    assert torch.equal(model.lm_head.weight[1 : tiny.VOCAB], base.lm_head.weight[1 : tiny.VOCAB])


@pytest.mark.parametrize("tied", [True, False])
def test_frozen_embeddings_and_head_are_published_as_they_were_even_after_a_crash(caches, monkeypatch, tied):
    base = tiny.save("base", "llama", seed=1, tie_word_embeddings=tied)
    options = LORA | {"lora": None, "freeze_embeddings": True, "student": base, "checkpoint_every": 2}
    unbroken = run(caches["sampled"], "unbroken", sampled_softmax=64, **options).model
    before, after = (tiny.load(model).state_dict() for model in (base, unbroken))
    unchanged = {name for name in before if torch.equal(before[name], after[name])}
    assert unchanged == {"model.embed_tokens.weight", "lm_head.weight"}
    crash_at(monkeypatch, 4)
    with pytest.raises(ZeroDivisionError):
        run(caches["sampled"], sampled_softmax=64, **options)
    assert torch.equal(weights(run(caches["sampled"], sampled_softmax=64, **options).model), weights(unbroken))


@pytest.mark.parametrize(
    ("options", "fix"), [({"pretrained": False}, "add --pretrained"), ({"retokenize": True}, "Leave out --freeze-emb")]
)
def test_embeddings_that_were_never_trained_cannot_be_frozen(caches, options, fix):
    with pytest.raises(TeacherCacheError, match=fix):
        run(caches["sampled"], student=tiny.save("base"), freeze_embeddings=True, **options)
