"""A task: constrained answers, a cache of bare rows, scores, and the whole job."""

import csv
import json
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from transformers import AutoTokenizer, GenerationConfig

import chats
import tiny
from families import needs_llama_cpp
from teachercache import CacheConfig, TeacherCache, TeacherCacheError, build_cache, sql
from teachercache.evaluate.task_scores import TaskTest
from teachercache.generation import GenerateConfig, generate
from teachercache.text.task import Example, Task
from teachercache.train import DistilConfig, distil, export
from teachercache.train.distilling import planning, task_job
from teachercache.train.exporting.llama_cpp import served
from teachercache.train.shrinking.vocabulary import cut_vocabulary

PROMPT = "Say where it belongs."
CHOICES = ["north", "nowhere", "south"]
TASK = {"system": "prompt.txt", "examples": "examples.csv", "choices": ",".join(CHOICES)}
SCHEMA = {"type": "object", "properties": {"a": {"enum": ["x", "y"]}, "b": {"type": "boolean"}}}
SCHEMA |= {"required": ["a", "b"], "additionalProperties": False}
INPUTS = list(dict.fromkeys(line[:12].strip() for line in tiny.LINES))[:48]


def table(name, header, rows):
    with Path(name).open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return name


@pytest.fixture(autouse=True)
def _task(monkeypatch):
    Path("prompt.txt").write_text(PROMPT)
    Path("schema.json").write_text(json.dumps(SCHEMA))
    table("examples.csv", ["text", "label"], [["Ice", "north"], ["Sand", "south"]])
    table("inputs.csv", ["id", "text"], enumerate(INPUTS))
    chats.teacher("teacher")
    monkeypatch.setattr(task_job, "RECIPE", planning.RECIPE | {"lr": 1e-2, "warmup_steps": 0})
    monkeypatch.setattr(planning, "STEP_TOKENS", 128)
    monkeypatch.setattr(planning, "MOST_EPOCHS", 6)
    monkeypatch.setattr(planning, "seconds_a_token", lambda *_: 1e-6)


def lines(file="answers.jsonl"):
    return [json.loads(line) for line in Path(file).read_bytes().splitlines()]


def constrained(text, answer):
    """The prompted teacher's distribution at each token of an answer, over the tokens that can still spell a choice."""
    tokenizer = AutoTokenizer.from_pretrained("teacher")
    turns = [{"role": "system", "content": PROMPT}, *chats.turns("Ice", "north", "Sand", "south", text)]
    prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    spelt = {choice: tokenizer.encode(f"{choice}<|end|>") for choice in CHOICES}
    ids = spelt[answer]
    logprobs = tiny.alone(tiny.load("teacher"), prompt + ids[:-1])[0][-len(ids) :]
    allowed = torch.full_like(logprobs, -torch.inf)
    for place in range(len(ids)):
        allowed[place, [each[place] for each in spelt.values() if each[:place] == ids[:place]]] = 0
    return (logprobs + allowed).softmax(-1), ids


def assert_holds_the_constrained_teacher(cache):
    for record in list(cache)[:8]:
        row = cache.tokenizer.decode(record.input_ids)
        text, answer = row.removeprefix("<|user|>").removesuffix("<|end|>").split("<|end|>\n<|assistant|>")
        assert text in INPUTS
        expected, ids = constrained(text, answer)
        assert expected.argmax(-1).tolist() == ids
        torch.testing.assert_close(record.probs()[record.target_mask], expected, atol=2e-3, rtol=0)


def test_a_cache_has_bare_rows_with_the_targets_of_the_prompted_and_constrained_teacher():
    generate("teacher", "inputs.csv", "answers.jsonl", GenerateConfig(**TASK))
    assert [(row["id"], row["instruction"]) for row in lines()] == [(str(i), text) for i, text in enumerate(INPUTS)]
    assert_holds_the_constrained_teacher(build_cache("answers.jsonl", "cache", CacheConfig(teacher="teacher", **TASK)))
    assert not any(PROMPT.encode() in data for data in tiny.contents(Path("cache")).values())
    Path("prompt.txt").write_text("Another prompt.")
    with pytest.raises(TeacherCacheError, match="other inputs"):
        build_cache("answers.jsonl", "cache", CacheConfig(teacher="teacher", **TASK))


def test_a_label_is_kept_as_the_answer_and_as_the_target():
    rows = [[text, CHOICES[i % 3]] for i, text in enumerate(INPUTS[:6])]
    generate(
        "teacher", table("some.csv", ["text", "label"], [*rows, ["New", ""]]), "answers.jsonl", GenerateConfig(**TASK)
    )
    assert [row["output"] for row in lines()[:6]] == [label for _, label in rows]
    assert sql("FROM generations").num_rows == 1
    for record in build_cache("answers.jsonl", "cache", CacheConfig(teacher="teacher", **TASK)):
        assert torch.equal(record.top_ids[record.target_mask, 0], record.input_ids[1:][record.target_mask])


@pytest.mark.parametrize("packs", [True, False])
def test_every_answer_fits_a_schema(packs, monkeypatch):
    if not packs:
        monkeypatch.setattr("teachercache.generation.decoder.with_slots", lambda *_, **__: None)
    generate("teacher", "inputs.csv", "answers.jsonl", GenerateConfig(schema="schema.json", temperature=2, limit=12))
    valid = {json.dumps({"a": a, "b": b}) for a in "xy" for b in (True, False)}
    assert len({row["output"] for row in lines()}) > 1
    assert {row["output"] for row in lines()} <= valid


def test_scores_count_fields_validity_agreement_and_answers_that_do_not_end():
    labels = ['{"a": "x", "b": true}'] * 4
    test = TaskTest([Example(str(i), label, "") for i, label in enumerate(labels)], Task(schema=SCHEMA))
    test.teacher = [labels[0], '{"a": "y", "b": true}', labels[0], labels[0]]
    said = [
        ('{"b":true,"a":"x"}', "stop"),
        ('{"a": "y", "b": true}', "stop"),
        ('{"a": "x"}', "stop"),
        ('{"a', "length"),
    ]
    scores = test.score("student", [{"output": text, "finish_reason": ending} for text, ending in said])
    assert (scores.accuracy, scores.field_accuracy, scores.validity) == (0.25, 0.5, 0.5)
    assert (scores.agreement, scores.unfinished, scores.fields) == (0.5, 0.25, {"a": 0.5, "b": 0.5})
    assert scores.intervals["accuracy"] == pytest.approx((0.046, 0.699), abs=1e-3)


def test_one_command_makes_a_student_that_needs_no_prompt(tc, monkeypatch):
    tests = [[f"<b>{text}", CHOICES[i % 3]] for i, text in enumerate(INPUTS[:9])] + [[INPUTS[0], "north"]]
    table("test.csv", ["text", "label"], tests)
    chats.teacher("small", seed=1, initializer_range=0.02)
    flags = [word for name, value in TASK.items() for word in (f"--{name}", value)]
    command = [
        "distil",
        "teacher",
        "inputs.csv",
        *flags,
        "--test",
        "test.csv",
        "--student",
        "small",
        "--out",
        "student",
    ]
    outcome = tc(*command, "--json")
    result = outcome.json
    assert outcome.err.index("The teacher is poor at this task") < outcome.err.index("[2/4]")
    assert (result["start"]["validity"], result["student"]["validity"], result["student"]["rows"]) == (0, 1, 10)
    right = [constrained(text, label)[0].argmax(-1).tolist() == constrained(text, label)[1] for text, label in tests]
    assert result["teacher"]["accuracy"] == sum(right) / 10

    answers = Path("results/runs", result["run"], "answers")
    assert_holds_the_constrained_teacher(TeacherCache.open(answers / "validation"))
    assert INPUTS[0] not in [
        row["instruction"] for name in ("train", "validation") for row in lines(answers / f"{name}.jsonl")
    ]
    assert sql("SELECT role, count(*) AS n FROM task_answers GROUP BY role")["n"].to_pylist() == [10] * 3
    assert "<b>" not in Path(result["page"]).read_text()
    assert "teacher's probabilities" in ModelCard.load("student/README.md").text
    assert "The teacher is poor" in ModelCard.load("student/README.md").text
    assert GenerationConfig.from_pretrained("student").top_k == 1

    scored = tc("eval", result["run"], "--test", "test.csv", "--json").json["task"]
    assert (scored["accuracy"], scored["agreement"]) == (result["student"]["accuracy"], result["student"]["agreement"])
    assert tc("eval", "teacher", "--test", "test.csv", *flags, "--json").json["task"]["accuracy"] == sum(right) / 10
    monkeypatch.setattr("teachercache.generation.decoder.Decoder.finish", lambda *_: pytest.fail("answered again"))
    assert tc(*command, "--json").json["student"] == result["student"]


def test_a_student_with_another_tokenizer_is_cut_in_its_vocabulary_too():
    whole = tiny.load(tiny.save(Path("small"), "llama", initializer_range=0.02, tie_word_embeddings=True))
    result = distil("teacher", "inputs.csv", "student", DistilConfig(**TASK, student="small", size=0.8))
    tokenizer = AutoTokenizer.from_pretrained("student")
    assert result.student.parameters == tiny.load("student").num_parameters() <= 0.8 * whole.num_parameters()
    assert len(tokenizer) == tiny.load("student").config.vocab_size < tiny.VOCAB
    assert result.teacher.accuracy is None
    before, after = (
        sql("SELECT value FROM metrics WHERE name = 'val_loss' ORDER BY step")["value"][i] for i in (0, -1)
    )
    assert after.as_py() < 0.8 * before.as_py()


def test_the_answers_of_an_earlier_job_cost_no_time(monkeypatch):
    monkeypatch.setattr(task_job, "TEACHER_SHARE", 0)
    monkeypatch.setattr(task_job, "FEWEST_INPUTS", 12)
    runs = [distil("teacher", "inputs.csv", f"s{n}", DistilConfig(**TASK, student="teacher", seed=n)) for n in (0, 1)]
    rows = [sum(len(lines(x)) for x in Path("results/runs", run.run, "answers").glob("*.jsonl")) for run in runs]
    assert rows[1] - rows[0] == 12


def test_a_cut_vocabulary_reads_any_text_and_predicts_kept_text_as_before():
    model = tiny.model("llama")
    before = tiny.tokenizer().encode(tiny.LINES[0])
    expected = model(torch.tensor([before])).logits[0][:, before]
    tokenizer = cut_vocabulary(model, tiny.tokenizer(), before, 0)
    after = tokenizer.encode(tiny.LINES[0])
    assert len(tokenizer) < 300
    assert tokenizer.convert_ids_to_tokens(after) == tiny.tokenizer().convert_ids_to_tokens(before)
    torch.testing.assert_close(model(torch.tensor([after])).logits[0][:, after], expected)
    for text in (*tiny.LINES[1:9], "Zürich 東京 🙂\t"):
        assert tokenizer.decode(tokenizer.encode(text)) == text


def test_rounds_serve_a_task():
    chats.teacher("small", seed=1, initializer_range=0.02)
    result = distil("teacher", "inputs.csv", "student", DistilConfig(**TASK, student="small", rounds=1))
    cache = TeacherCache.open(Path("results/runs", result.run, "rounds/round-1"))
    record = cache[0]
    text, answer = cache.tokenizer.decode(record.input_ids)[8:-7].split("<|end|>\n<|assistant|>")
    torch.testing.assert_close(record.probs()[record.target_mask], constrained(text, answer)[0], atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("header", "options", "cause"),
    [
        (["prompt"], {}, r"no answer beside it(?s:.*)tc distil TEACHER inputs.csv --system"),
        (["text", "system"], {}, r"no answer beside it(?s:.*)tc distil TEACHER inputs.csv --system"),
        (["text", "system"], TASK, "this row has a system prompt"),
        (["text", "label"], TASK, "line 2: its label 'A cat' is not among --choices"),
        (["text"], TASK | {"system": "Sort these."}, "no such file"),
        (["text"], TASK | {"schema": "schema.json"}, "not both"),
        (["text"], {"schema": "prompt.txt"}, "not a JSON Schema"),
        (["text"], TASK | {"test": "inputs.csv"}, "no row with a label"),
        (["text"], {"test": "inputs.csv"}, "are for a task"),
        (["text"], TASK, "needs 20 inputs"),
        (["text"], TASK | {"endpoint": "http://127.0.0.1:1/v1"}, "Give a --student"),
    ],
)
def test_bad_input_is_refused_before_the_teacher_answers(header, options, cause):
    with pytest.raises(TeacherCacheError, match=cause):
        distil(
            "teacher", table("bad.csv", header, [["A cat"] * len(header)]), "student", DistilConfig(size=0.9, **options)
        )
    assert not Path("results/runs").exists()


@pytest.mark.slow
@needs_llama_cpp
def test_llama_cpps_server_teaches_with_its_probabilities_and_a_cut_student_exports():
    tiny.save(Path("served"), "llama", initializer_range=0.1)
    tiny.save(Path("small"), "llama", initializer_range=0.02, tie_word_embeddings=True)
    export("served", "F32", "teacher.gguf")
    with served(Path("teacher.gguf"), 256) as server:
        config = DistilConfig(**TASK, student="small", size=0.8, endpoint=f"{server.url}/v1")
        result = distil("teacher", "inputs.csv", "student", config)
    card = Path("student/README.md").read_text()
    assert result.teacher.validity == 1
    assert "teacher's probabilities" in card
    assert server.url not in card
    assert export("student", "F32", "student.gguf").kl < 1e-3
