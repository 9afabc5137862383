"""Each family through building, training, cutting and generating, and its student in other runtimes.

The table in docs/serving.md is what these tests find.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import families
import tiny
from families import needs_llama_cpp
from teachercache import CacheConfig, PackedModel, TeacherCacheError, build_cache
from teachercache.generation import GenerateConfig, generate
from teachercache.model.loading import load_config, load_model, load_tokenizer
from teachercache.train import (
    LossConfig,
    ShrinkConfig,
    TrainConfig,
    distillation_loss,
    export,
    plan_shape,
    shrink,
    train,
)

ROOT = Path(__file__).parents[1]
LINES = ["I", "A cat.", " ".join(tiny.LINES[:3]), *tiny.LINES[3:8]]  # on both sides of every window and limit
TABLE = {
    row[0]: dict(zip(["runs", "cut", "transformers 4", "llama.cpp"], row[1:], strict=True))
    for line in (ROOT / "docs" / "serving.md").read_text().splitlines()
    if (row := [cell.strip() for cell in line.split("|")[1:-1]]) and row[0] in families.FAMILIES
}
each_family = pytest.mark.parametrize("name", families.FAMILIES)


def logprobs(model, ids):
    return model(input_ids=torch.as_tensor(ids)[None], use_cache=False).logits[0].log_softmax(-1)


def cut_student():
    config = load_config("teacher")
    whole = plan_shape(config, ShrinkConfig(size=1))
    options = {"layers": whole.layers - 1, "mlp": whole.mlp and whole.mlp // 2, "calibration_tokens": 128}
    options["heads"] = 2 if config.model_type in ("qwen2", "qwen3") else None
    return shrink("teacher", tiny.write_lines(Path("text.txt"), tiny.LINES[:40]), "cut", ShrinkConfig(**options))


@each_family
def test_building_training_and_generating_equal_the_models_own_pass(name):
    model = families.save(name)
    text = tiny.write_lines(Path("lines.txt"), LINES)
    cache = build_cache(text, "cache", CacheConfig(teacher="teacher", exact=True, attention=False))
    [batch] = cache.loader(len(LINES))
    rows = batch.input_ids[0].split(batch.lengths.tolist())
    expected = torch.cat([logprobs(model, ids) for ids in rows])
    torch.testing.assert_close(batch.top_logprobs[0], expected.topk(32).values, atol=5e-3, rtol=1e-3)

    student = PackedModel(load_model("teacher"))
    ours = tiny.gradient(student, distillation_loss(student(batch), batch, LossConfig(kd="none")).loss)
    assert tiny.distance(ours, tiny.gradient(model, torch.nn.functional.nll_loss(expected, batch.labels[0]))) < 1e-3
    assert TABLE[name]["runs"] == ("flat" if student.flat else "packed" if student.packs else "padded")

    tokenizer = load_tokenizer("teacher")
    generate("teacher", text, "answers.jsonl", GenerateConfig(temperature=0, max_new_tokens=4))
    for line, row in zip(LINES[:4], Path("answers.jsonl").read_bytes().splitlines(), strict=False):
        ids = [0, *tokenizer.encode(f"{line}\n")]
        new = []
        with torch.no_grad():
            while len(new) < 4 and (token := int(logprobs(model, ids + new)[-1].argmax())):
                new.append(token)
        assert json.loads(row)["output"] == tokenizer.decode(new).strip()


@each_family
def test_a_cut_keeps_the_kinds_of_layer_and_generates(name):
    teacher = families.save(name).config
    cut = cut_student()  # which itself compares the saved model with the one that was cut
    student = AutoModelForCausalLM.from_pretrained("cut")
    assert TABLE[name]["cut"].startswith("layers, neurons" if cut.mlp else "layers")
    assert cut.parameters < cut.teacher_parameters
    for key in ("layer_types", "no_rope_layers"):
        theirs, ours = (getattr(config.get_text_config(), key, None) or [] for config in (teacher, student.config))
        assert set(ours) == set(theirs)
        assert ours == theirs[: len(ours)] or name in ("Gemma 4", "LFM2", "Granite 4", "Nemotron-H")
    ids = [1, 2, 3]
    written = student.generate(torch.tensor([ids]), max_new_tokens=3, do_sample=False, eos_token_id=-1, pad_token_id=0)
    assert logprobs(student, written[0])[2:-1].argmax(-1).tolist() == written[0, 3:].tolist()


def trained_student(name):
    families.save(name)
    cut_student()
    return train(
        TrainConfig(corpus="text.txt", teacher="teacher", student="cut", steps=2, validate_on_start=False)
    ).model


IN_TRANSFORMERS_4 = """
import json, sys, torch, transformers
assert transformers.__version__.startswith("4.")
from transformers import AutoModelForCausalLM, AutoTokenizer
for folder in sys.argv[2:]:
    try:
        ids = AutoTokenizer.from_pretrained(folder)(sys.argv[1], return_tensors="pt").input_ids
        logits = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")(ids, use_cache=False).logits
        print(json.dumps([ids[0].tolist(), logits[0, -1].log_softmax(-1).tolist()]))
    except Exception as error:
        print(json.dumps(repr(error)[:300]))
"""


@pytest.mark.slow
@needs_llama_cpp
@each_family
def test_a_cut_and_trained_student_is_the_same_in_llama_cpp_or_is_refused(name):
    student = trained_student(name)
    if TABLE[name]["llama.cpp"] == "equal":
        assert export(student, "F32", "student.gguf").kl < 1e-3
        return
    with pytest.raises(TeacherCacheError, match=r"llama\.cpp could not"):
        export(student, "F32", "student.gguf")
    assert not Path("student.gguf").exists()


@pytest.mark.slow
def test_cut_and_trained_students_read_alike_in_transformers_4(monkeypatch, tmp_path):
    older = Path(os.environ.get("TRANSFORMERS_4", ROOT / ".venv" / "transformers-4"))
    if not older.exists():
        pytest.skip("needs `make runtimes`")
    students = {}
    for number, name in enumerate(families.FAMILIES):
        (tmp_path / str(number)).mkdir()
        monkeypatch.chdir(tmp_path / str(number))
        students[name] = trained_student(name)
    command = [sys.executable, "-c", IN_TRANSFORMERS_4, LINES[2], *students.values()]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(older)}, stdout=subprocess.PIPE, check=True)
    found = {}
    for (name, folder), reply in zip(students.items(), map(json.loads, done.stdout.splitlines()), strict=True):
        if isinstance(reply, str):
            found[name] = "lacks the family" if "does not recognize this architecture" in reply else reply
            continue
        ids, theirs = reply
        ours = logprobs(tiny.load(folder), ids)[-1]
        same = ids == load_tokenizer(str(folder)).encode(LINES[2]) and torch.allclose(
            ours, torch.tensor(theirs), atol=1e-3
        )
        found[name] = "equal" if same else "differs"
    assert {name: x for name, x in found.items() if x != TABLE[name]["transformers 4"]} == {}


def test_a_hybrid_attends_without_a_square_of_weights():
    packed = PackedModel(families.save("LFM2"))
    with torch.no_grad(), torch.profiler.profile(record_shapes=True) as profile:
        packed(tiny.batch([200]))
    assert not [event.name for event in profile.events() if [200, 200] in [x[-2:] for x in event.input_shapes]]


@pytest.mark.parametrize("name", ["Qwen 3.5", "LFM2", "Gemma 4"])
def test_too_few_layers_for_a_familys_kinds_are_refused(name):
    families.save(name)
    with pytest.raises(TeacherCacheError, match="several kinds of layer"):
        plan_shape(load_config("teacher"), ShrinkConfig(layers=1))
