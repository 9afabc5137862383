"""Conversations from a file to a student that answers and stops."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

import chats
import tiny
from teachercache import CacheConfig, TeacherCache, TeacherCacheError, build_cache, repair_cache, sql
from teachercache.evaluate import EvalConfig, evaluate
from teachercache.generation import GenerateConfig, generate
from teachercache.train import TrainConfig, train

ROWS = [{"messages": chats.turns("Fruit?", "A pear.", f"And {i}?", "A fig.")} for i in range(8)]
BUILD = {"exact": True, "top_k": 8, "samples": 8, "attention": True}
LEARN = {
    "kd": "none",
    "steps": 60,
    "batch_size": 4,
    "lr": 5e-3,
    "max_grad_norm": 1,
    "dropout": 0,
    "precision": "fp32",
    "device": "cpu",
}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    root = tmp_path_factory.mktemp("chat")
    teacher = chats.teacher(root / "teacher")
    path = chats.write(ROWS, root / "chats.jsonl")
    build_cache(path, root / "cache", CacheConfig(teacher=teacher, **BUILD))
    return root


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def test_a_cache_keeps_which_positions_are_targets_and_shows_them(built, tc):
    cache = TeacherCache.open(built / "cache")
    record = cache[0]
    found = chats.answers(record.input_ids.tolist(), record.target_mask)
    assert [cache.tokenizer.decode(answer) for _, answer in found] == ["A pear.<|end|>", "A fig.<|end|>"]
    assert record.target_start == len(found[0][0]) - 1
    assert record.target_mask.dtype == torch.bool
    assert sum(int((batch.labels != -100).sum()) for batch in cache.loader(3)) == 8 * 15
    assert cache.info()["rows"]["targets"] == 8 * 15
    shown = [line.split(maxsplit=1) for line in tc("cache", "show", built / "cache", 0).out.splitlines()]
    assert ["target", "A pear.<|end|>"] in shown
    assert ["context", "<|user|>Fruit?<|end|>"] in shown


def test_a_lost_manifest_is_restored_with_the_layout_of_its_parts(built):
    shutil.copytree(built / "cache", "cache")
    Path("cache/manifest.json").unlink()
    build_cache(built / "chats.jsonl", "cache", CacheConfig(teacher=built / "teacher", **BUILD))
    assert tiny.contents(Path("cache")) == tiny.contents(built / "cache")


def test_a_cache_trains_like_a_live_teacher_and_counts_targets(built):
    options = {"kd": "both", "steps": 3, "batch_size": 4, "precision": "fp32", "device": "cpu", "seed": 1}
    train(TrainConfig(name="cached", from_cache=built / "cache", **options))
    train(TrainConfig(name="live", corpus=built / "chats.jsonl", teacher=built / "teacher", **options))
    query = "SELECT list(value ORDER BY step) AS values FROM metrics WHERE name = ? GROUP BY run"
    cached, live = sql(query, parameters=["loss"])["values"].to_pylist()
    assert cached == pytest.approx(live, rel=1e-3)
    assert sql(query, parameters=["tokens"])["values"].to_pylist() == [[60] * 3] * 2


@pytest.mark.parametrize("student", [None, "tiny", "config", "base"])
def test_any_student_answers_and_stops_with_plain_transformers(built, student):
    options = {"student": student}
    if student == "config":
        Path("small.json").write_text(json.dumps({"model_type": "gpt2", "n_embd": 32, "n_head": 2, "n_layer": 1}))
        options = {"student": "small.json"}
    elif student == "base":  # pretrained, with no template, another EOS and two tokens more
        own = chats.tokenizer(None, eos_token="<bos>")
        own.add_tokens(["<mine>", "<also mine>"])
        tiny.model("llama", vocab_size=len(own), initializer_range=0.02).save_pretrained("base")
        own.save_pretrained("base")
        options |= {"pretrained": True}
    folder = train(TrainConfig(from_cache=built / "cache", **LEARN | options)).model
    model = tiny.load(folder)
    words = AutoTokenizer.from_pretrained(folder)
    prompt = words.apply_chat_template(chats.turns("Fruit?"), add_generation_prompt=True, return_tensors="pt")
    answer = model.generate(**prompt, max_new_tokens=20, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    assert words.decode(answer) == "A pear.<|end|>"
    stops = words.convert_tokens_to_ids(["<eos>", "<|end|>"])
    assert model.generation_config.eos_token_id == model.config.eos_token_id == stops
    assert model.generation_config.temperature == 0.6
    assert ("<mine>" in words.get_vocab()) == (student == "base")


def test_another_template_and_its_variables_reach_the_student_and_its_reasoning_is_kept_apart(built):
    Path("thinking.jinja").write_text(chats.THINKING)
    rows = [{"instruction": "Fruit?", "reasoning": "Hm.", "output": "A pear."}] * 4
    config = CacheConfig(
        teacher=built / "teacher", chat_template="thinking.jinja", template_var=["thinking=true"], attention=False
    )
    build_cache(chats.write(rows), "cache", config)
    Path("thinking.jinja").unlink()
    shutil.rmtree("cache/teacher")
    assert repair_cache("cache")
    run = train(TrainConfig(from_cache="cache", student="tiny", **LEARN))
    served = AutoTokenizer.from_pretrained(run.model).apply_chat_template(
        chats.turns("Q"), tokenize=False, add_generation_prompt=True
    )
    assert served == "<|user|>Q<|end|>\n<|assistant|><think>\n"
    assert generate(run.run, "chats.jsonl", "out.jsonl", GenerateConfig(temperature=0)).endings == {"stop": 4}
    assert lines("out.jsonl") == [row | {"finish_reason": "stop"} for row in rows]
    with pytest.raises(TeacherCacheError, match="has no such variable"):
        build_cache("chats.jsonl", "other", CacheConfig(teacher=built / "teacher", template_var=["role_=true"]))


def test_plain_text_starts_with_the_models_bos_where_its_tokenizer_names_none(corpus):
    teacher = chats.teacher("teacher", bos_token_id=chats.tokenizer().convert_tokens_to_ids("<bos>"))
    cache = build_cache(corpus, "cache", CacheConfig(teacher=teacher, limit=1))
    assert cache.tokenizer.decode(cache[0].input_ids[:1]) == cache.tokenizer.bos_token == "<bos>"


def test_a_space_as_the_separator_loses_no_letter_of_the_answer(teacher):
    path = chats.write([{"prompt": "Where do they grow?", "completion": "the pears grow on trees."}] * 4)
    run = train(TrainConfig(corpus=path, teacher=teacher, student="tiny", separator=" ", **LEARN))
    generate(run.run, path, "out.jsonl", GenerateConfig(temperature=0))
    assert lines("out.jsonl")[0]["output"] == "the pears grow on trees."


def test_generation_answers_a_conversations_last_question_and_its_file_trains(built):
    rows = [ROWS[0] | {"prompt": "Fruit?"}, {"system": "Be brief.", "instruction": "Name it.", "input": "A fruit"}]
    result = generate(
        built / "teacher", chats.write(rows), "out.jsonl", GenerateConfig(max_new_tokens=3, temperature=0)
    )
    chat, alpaca = answers = lines("out.jsonl")
    assert [turn["content"] for turn in chat["messages"]] == ["Fruit?", "A pear.", "And 0?", chat["output"]]
    assert alpaca["instruction"] == "Be brief.\n\nName it.\n\nA fruit"
    assert result.endings == {"length": 2}
    model = tiny.load(built / "teacher")
    words = chats.tokenizer()
    for answer in answers:
        prompt = words.apply_chat_template(answer["messages"][:-1], add_generation_prompt=True, return_tensors="pt")
        expected = model.generate(**prompt, max_new_tokens=3, do_sample=False)[0, -3:]
        assert answer["output"] == words.decode(expected, skip_special_tokens=True).strip()
    whole = chats.corpus(chats.write([chat, *(answer | {"finish_reason": "stop"} for answer in answers)]))
    assert whole.counts.unwanted == {"ended by length": 1}
    assert {text for _, text in chats.texts(whole)} >= {answer["output"] + "<|end|>" for answer in answers}


def test_perplexity_kl_and_agreement_are_over_the_targets(built, tc):
    student = chats.teacher("student", seed=1)
    model = tiny.load(student)
    teacher = tiny.load(built / "teacher")
    sums = torch.zeros(4)
    for record in TeacherCache.open(built / "cache"):
        log_q, log_p = (tiny.alone(each, record.input_ids[:-1])[0][record.target_mask] for each in (model, teacher))
        wrong = -log_q.gather(1, record.input_ids[1:][record.target_mask, None]).sum()
        agreed = (log_q.argmax(1) == log_p.argmax(1)).sum()
        sums += torch.tensor([len(log_q), wrong, (log_p.exp() * (log_p - log_q)).sum(), agreed])
    tokens, wrong, kl, agreed = sums.tolist()
    scored = tc("eval", student, "--perplexity", built / "chats.jsonl", "--from-cache", built / "cache", "--json").json
    for row in (scored["perplexity"], scored["agreement"]):
        assert row["tokens"] == tokens
        assert row["perplexity"] == pytest.approx(math.exp(wrong / tokens), rel=1e-4)
    assert scored["perplexity"]["bytes"] == 8 * len("A pear.A fig.")
    assert scored["agreement"]["kl"] == pytest.approx(kl / tokens, rel=1e-3)
    assert scored["agreement"]["top1_agreement"] == pytest.approx(agreed / tokens)
    own = evaluate(built / "teacher", EvalConfig(from_cache=built / "cache")).agreement
    assert own["top1_agreement"] == 1
    assert abs(own["kl"]) < 1e-4


def test_perplexity_scores_the_completions_of_pairs(built):
    scored = evaluate(
        built / "teacher", EvalConfig(perplexity=chats.write([{"prompt": "Fruit?", "completion": "A pear."}]))
    )
    words = chats.tokenizer()
    ids = words("<|user|>Fruit?<|end|>\n<|assistant|>A pear.<|end|>")["input_ids"]
    expected = tiny.logprob(tiny.load(built / "teacher"), ids, len(ids) - 8)
    assert scored.perplexity["perplexity"] == pytest.approx(math.exp(-expected / 8), rel=1e-4)


def test_perplexity_follows_a_template_that_is_given(built):
    path = chats.write([{"dialog": chats.turns("Q", "<think>\nHm.\n</think>\n\nA")}])
    teacher = built / "teacher"
    given = [{}, {"chat_template": chats.THINKING, "template_var": ["thinking=true"]}]
    scored = (evaluate(teacher, EvalConfig(perplexity=path, messages_column="dialog", **each)) for each in given)
    own, opened = (each.perplexity["tokens"] for each in scored)
    assert own - opened == len("<think>\n")
