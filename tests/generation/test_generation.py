import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import TopPLogitsWarper

import tiny
import writers
from teachercache import TeacherCacheError, sql
from teachercache.generation import GenerateConfig, batching, decoder, generate, local
from teachercache.generation.prompts import read_prompts
from teachercache.model.cpu import pages
from teachercache.train import TrainConfig, train

PROMPTS = tiny.LINES[:9]


def answer(model, out="out.jsonl", prompts=PROMPTS, **options):
    config = GenerateConfig(**{"max_new_tokens": 8, "device": "cpu"} | options)
    generate(model, tiny.write_lines(Path("prompts.txt"), prompts), out, config, f"{out}-results")
    return [json.loads(line) for line in Path(out).read_bytes().splitlines()]


@pytest.mark.parametrize("kind", ["gpt2", "llama", "gemma2", "bloom"])
def test_a_batch_continues_each_prompt_as_the_model_does(kind):
    folder = tiny.save(Path("model"), kind)
    model = tiny.load(folder)
    tokenizer = tiny.tokenizer()
    assert bool(batching.with_slots(model)) == (kind != "bloom")
    for row, prompt in zip(answer(folder, temperature=0, batch_size=4), PROMPTS, strict=True):
        ids = [0, *tokenizer.encode(f"{prompt}\n")]
        new = []
        while len(new) < 8 and (token := int(tiny.alone(model, ids + new)[0][-1].argmax())):
            new.append(token)
        ending = "length" if len(new) == 8 else "stop"
        assert row == {"instruction": prompt, "output": tokenizer.decode(new).strip(), "finish_reason": ending}


@pytest.mark.parametrize(("fast", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_a_bf16_checkpoint_runs_in_bf16_only_where_that_is_fast_and_has_fp32_logits(fast, dtype, monkeypatch):
    monkeypatch.setattr("teachercache.model.teacher.has_fast_bf16", lambda _: fast)
    monkeypatch.setattr("teachercache.model.cpu.matmul.MIN_WEIGHTS", 1)
    model = tiny.model("llama").bfloat16()
    model.save_pretrained("model")
    tiny.tokenizer().save_pretrained("model")
    seen = []
    monkeypatch.setattr(decoder, "next_tokens", lambda logits, *_: seen.append(logits) or logits.argmax(-1))
    assert local.LocalModel("model", GenerateConfig(device="cpu"), "results")._model.dtype == dtype
    answer("model", prompts=PROMPTS[:1])
    [logits] = seen[0]
    assert not torch.equal(logits, logits.bfloat16().float())
    expected = tiny.alone(model.float().eval(), [0, *tiny.tokenizer().encode(f"{PROMPTS[0]}\n")])[0][-1]
    assert torch.nn.functional.kl_div(logits.log_softmax(-1), expected, log_target=True, reduction="sum") < 0.01


@pytest.mark.parametrize("opening", ["", "The same few words open all of these. "])
@pytest.mark.parametrize("kind", ["gpt2", "mistral", "gemma2"])
def test_pages_give_the_answers_of_plain_attention(kind, opening, monkeypatch):
    folder = tiny.save(Path("model"), kind)
    prompts = [opening + line for line in PROMPTS]
    expected = answer(folder, prompts=prompts, batch_size=4)
    monkeypatch.setenv("TEACHERCACHE_PLAIN_CPU", "1")
    assert answer(folder, "plain.jsonl", prompts, batch_size=4) == expected


def test_answers_of_white_space_are_reported_and_not_blamed_on_the_limit(teacher, monkeypatch, capsys):
    [newline] = tiny.tokenizer().encode("\n")
    monkeypatch.setattr(decoder, "next_tokens", lambda logits, *_: torch.full((len(logits),), newline))
    answer(teacher)
    said = capsys.readouterr().err
    assert "9 are only white space" in said
    assert "--max-new-tokens" not in said


def test_samples_depend_on_the_seed_and_not_on_the_batch(teacher):
    rows = answer(teacher)
    assert answer(teacher, "b.jsonl", batch_size=2) == rows
    assert answer(teacher, "c.jsonl", seed=1) != rows
    some = answer(teacher, "d.jsonl", limit=4)
    assert len(some) == 4
    assert some == [row for row in rows if row in some]
    first, second = answer(teacher, "e.jsonl", ["Again"] * 2)
    assert first != second


@pytest.mark.parametrize(
    ("options", "expected"),
    [({"temperature": 1}, [0.1, 0, 0.3, 0.6]), ({"temperature": 0.5}, [1 / 46, 0, 9 / 46, 36 / 46]),
     ({"temperature": 1, "top_p": 0.8}, [0, 0, 1 / 3, 2 / 3])],
)  # fmt: skip
def test_tokens_are_drawn_from_the_tempered_distribution(options, expected):
    logits = torch.tensor([0.1, 0, 0.3, 0.6]).log().repeat(8000, 1)
    chosen = decoder.next_tokens(logits, np.arange(8000, dtype=np.uint64), 0, GenerateConfig(**options))
    assert (chosen.bincount() / 8000).tolist() == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("top_p", [1e-9, 0.3, 0.99])
def test_the_nucleus_is_that_of_transformers(top_p):
    logits = 2 * torch.randn(30, 200, generator=torch.Generator().manual_seed(0))
    assert torch.equal(decoder.nucleus(logits.softmax(-1), top_p) > 0, TopPLogitsWarper(top_p)(None, logits).isfinite())


def test_refilled_slots_give_the_answers_of_padded_batches(monkeypatch):
    teacher = tiny.save(Path("model"), "llama", eos_token_id=list(range(25)))
    monkeypatch.setattr(pages, "PAGE", 2)
    prompts = [line[:n] for n, line in enumerate(PROMPTS, 1)]
    ours = answer(teacher, batch_size=3, prompts=prompts)
    assert {row["finish_reason"] for row in ours} >= {"stop", "length"}
    monkeypatch.setattr(decoder, "with_slots", lambda *_, **__: None)
    monkeypatch.setattr(decoder, "LOOP_CHECK", 3)
    assert answer(teacher, "plain.jsonl", prompts) == ours


def test_a_broken_generation_resumes(teacher, monkeypatch):
    monkeypatch.setattr("teachercache.generation.answering.SEGMENT", 4)
    unbroken = answer(teacher, "whole.jsonl", batch_size=2)
    ended = []
    reply = local.LocalModel._reply

    def failing(model, draft):
        ended.append(draft)
        return 1 / 0 if len(ended) == 6 else reply(model, draft)

    monkeypatch.setattr(local.LocalModel, "_reply", failing)
    with pytest.raises(ZeroDivisionError):
        answer(teacher, batch_size=2)
    assert not Path("out.jsonl").exists()
    assert answer(teacher, batch_size=2) == unbroken
    assert len(ended) == len(PROMPTS) + 1
    assert sql("FROM generations", "out.jsonl-results").num_rows == len(PROMPTS)


def test_replaced_weights_give_new_answers():
    first = answer(tiny.save(Path("model")), prompts=PROMPTS[:1])
    assert answer(tiny.save(Path("model"), seed=1), prompts=PROMPTS[:1]) != first


def scripted(monkeypatch, token_at):
    """Make every model say `token_at(places)`. Token 0 ends an answer."""
    monkeypatch.setattr(decoder, "next_tokens", lambda _, __, places, ___: torch.tensor(token_at(places.astype(int))))


def test_an_answer_is_whole_by_default_and_a_huge_context_costs_nothing(monkeypatch):
    scripted(monkeypatch, lambda places: np.where(places < 300, 33, 0))
    model = tiny.save(Path("model"), "llama", num_hidden_layers=1, max_position_embeddings=2**40)
    [row] = answer(model, prompts=["Go"], max_new_tokens=None)
    assert row["output"] == tiny.tokenizer().decode([33] * 300)
    assert row["finish_reason"] == "stop"


@pytest.mark.parametrize(("period", "ending"), [(3, "loop"), (300, "length")])
def test_a_model_that_never_stops_ends_when_it_loops_or_fills_its_context(monkeypatch, period, ending):
    monkeypatch.setattr(batching, "LOOP_TOKENS", 32)
    monkeypatch.setattr(batching, "LOOP_CHECK", 8)
    scripted(monkeypatch, lambda places: 33 + places % period)
    [row] = answer(tiny.save(Path("model"), n_positions=48), prompts=["Go"], max_new_tokens=None)
    assert row["finish_reason"] == ending


@pytest.mark.parametrize("packs", [True, False])
def test_each_prompt_gets_the_room_that_it_leaves(monkeypatch, packs):
    scripted(monkeypatch, lambda places: 33 + 0 * places)
    if not packs:
        monkeypatch.setattr(decoder, "with_slots", lambda *_, **__: None)
    rows = answer(tiny.save(Path("model"), n_positions=12), prompts=["#", "#" * 6, "#" * 20], max_new_tokens=99)
    assert [len(row["output"]) for row in rows] == [9, 4, 0]
    assert [row["finish_reason"] for row in rows] == ["length", "length", "request_refused"]


def test_a_run_answers_as_it_was_taught(tc, teacher):
    template = "{% for m in messages %}[{{ m.content }}]{% endfor %}"
    tiny.tokenizer(chat_template=template).save_pretrained(shutil.copytree(teacher, "start"))
    taught = [{"instruction": "The cat", "output": "sleeps."}, {"instruction": "A dog", "output": "ran home."}]
    columns = {"prompt_column": "instruction", "completion_column": "output"}
    options = {"kd": "none", "steps": 60, "lr": 1e-2, "dropout": 0, "precision": "fp32", "name": "pupil"}
    train(TrainConfig(corpus=writers.save(Path("taught.jsonl"), taught), teacher="start", **columns, **options))
    assert tc("generate", "taught.jsonl", "--model=pupil", "--out=said.jsonl", "--temperature=0", "--json").json
    said = [json.loads(line)["output"] for line in Path("said.jsonl").read_text().splitlines()]
    assert said == ["[sleeps.]", "[ran home.]"]


def test_a_job_in_which_no_prompt_fits_fails(teacher):
    with pytest.raises(TeacherCacheError, match=r"prompts.txt, line 1: .*context of 1,024"):
        answer(teacher, prompts=["x " * 1100])


def test_every_column_of_a_layout_is_in_the_prompt():
    row = {"system": "Be brief.", "instruction": "Name it.", "input": "A fruit", "output": "A pear."}
    [prompt] = read_prompts(str(writers.save(Path("set.jsonl"), [row])), GenerateConfig()).values()
    assert [message.content for message in prompt.asked.messages] == ["Be brief.", "Name it.\n\nA fruit"]


CHOICES = {"choices": {"label": ["A", "B"], "text": ["sea", "sky"]}, "answerKey": "B"}


@pytest.mark.parametrize(
    ("preset", "row", "instruction", "ending"),
    [
        ("cnn-dailymail", {"article": "one two\nthree four"}, "few sentences.\n\none two\nthree", ""),
        ("sumpubmed", {"text": "cells divide"}, "article.\n\ncells divide", ""),
        ("commonsenseqa", {"question": "Where?"} | CHOICES, "Where?\n(A) sea\n(B) sky", "\nAnswer: (B) sky"),
        ("openbookqa", {"question_stem": "Where?"} | CHOICES, "Where?\n(A) sea\n(B) sky", "\nAnswer: (B) sky"),
        ("quarel", {"question": "Which? (A) ice (B) sand", "answer_index": 0}, "(B) sand", "\nAnswer: (A)"),
        ("alpaca", {"instruction": "Translate.", "input": "Hola", "output": "Hello"}, "Translate.\n\nHola", ""),
    ],
)
def test_presets_make_prompts_and_only_a_teacher_sees_the_answer(preset, row, instruction, ending):
    file = str(writers.save(Path("set.jsonl"), [row]))
    [prompt] = read_prompts(file, GenerateConfig(preset=preset, document_words=3)).values()
    assert prompt.instruction.endswith(instruction)
    assert prompt.ending == ending
    assert (f"right answer is {ending[9:]}" in prompt.request) == bool(ending)
    [plain] = read_prompts(file, GenerateConfig(preset=preset, document_words=3, explain=False)).values()
    assert plain.request == prompt.instruction
    assert plain.ending == ""


def test_rotten_tomatoes_joins_its_two_tables():
    Path("rt").mkdir()
    Path("rt/movies.csv").write_text("rotten_tomatoes_link,critics_consensus\nm/a,Good\nm/b,\nm/c,Dull\n")
    Path("rt/reviews.csv").write_text("rotten_tomatoes_link,review_content\nm/a,Fun.\nm/b,Bad.\nm/a,\nm/a,Witty.\n")
    [prompt] = read_prompts("rt", GenerateConfig(preset="rotten-tomatoes")).values()
    assert prompt.instruction.endswith("\n\nFun.\nWitty.")


def test_alpaca_is_cut_to_ten_thousand_rows_without_code():
    rows = [{"instruction": f"Name river {i}.", "input": "", "output": "The Nile."} for i in range(10_050)]
    code = ["def add(a, b):", "```\nls\n```", "int x = 1;", "Use Python for it.", "<p>Hi</p>"]
    rows += [{"instruction": f"Code {i}.", "input": "", "output": text} for i in range(20) for text in code]
    prompts = read_prompts(str(writers.save(Path("alpaca.jsonl"), rows)), GenerateConfig(preset="alpaca"))
    assert Counter(prompt.instruction[:4] for prompt in prompts.values()) == {"Name": 10_000}
