import json
import math
import shutil
from pathlib import Path

import pytest
import torch

import tiny
from teachercache import TeacherCacheError, sql
from teachercache.evaluate import EvalConfig, evaluate
from teachercache.evaluate.scorer import Scorer
from teachercache.train import TrainConfig, train


def ids(text):
    return [0, *tiny.tokenizer().encode(text)]


def blimp(tasks):
    Path("blimp").mkdir()
    for number, lines in enumerate(tasks):
        rows = [json.dumps({"sentence_good": line, "sentence_bad": line[::-1]}) for line in lines]
        tiny.write_lines(Path(f"blimp/task{number}.jsonl"), rows)
    return "blimp"


def test_perplexity_and_bits_per_byte_follow_from_the_logprobs(teacher, monkeypatch):
    monkeypatch.setattr("teachercache.evaluate.perplexity.BLOCK_BYTES", 100)
    lines, model = [*tiny.LINES[:8], tiny.LINES[0], "a", "Ça va, 犬?"], tiny.load(teacher)
    config = EvalConfig(perplexity=tiny.write_lines(Path("a.txt"), ["", *lines, " "]))
    row = evaluate(teacher, config).perplexity
    nats, tokens = -sum(tiny.logprob(model, ids(line)) for line in lines), sum(len(ids(line)) - 1 for line in lines)
    assert (row["texts"], row["tokens"], row["texts_in_training"]) == (11, tokens, None)
    assert row["perplexity"] == pytest.approx(math.exp(nats / tokens), rel=1e-4)
    assert row["bits_per_byte"] == pytest.approx(nats / math.log(2) / len("".join(lines).encode()), rel=1e-4)
    monkeypatch.setattr(Scorer, "logprobs", lambda *_: pytest.fail("computed again"))
    assert [evaluate(teacher, config).perplexity] == [row] == sql("FROM perplexities").to_pylist()


def test_a_text_longer_than_the_context_is_scored_whole():
    model, text = tiny.save(Path("short"), n_positions=16), " ".join(tiny.LINES[:5])
    file, tokens, plain = tiny.write_lines(Path("a.txt"), [text]), ids(text), tiny.load(model)
    row = evaluate(model, EvalConfig(perplexity=file)).perplexity
    nats = -tiny.logprob(plain, tokens[:17])
    for start in range(17, len(tokens), 8):
        stop = min(start + 8, len(tokens))
        nats -= tiny.logprob(plain, tokens[stop - 17 : stop], 17 - (stop - start))
    assert row["tokens"] == len(tokens) - 1 > 48
    assert row["perplexity"] == pytest.approx(math.exp(nats / row["tokens"]), rel=1e-4)
    with pytest.raises(TeacherCacheError, match="16 or less"):
        evaluate(model, EvalConfig(perplexity=file, window=17))


@pytest.mark.parametrize("source", ["cache", "text"])
def test_held_out_lines_that_a_run_trained_on_are_counted(caches, corpus, teacher, source):
    data = {"from_cache": caches["bucket"]} if source == "cache" else {"corpus": corpus, "teacher": teacher}
    train(TrainConfig(**data, kd="none", steps=2, name="all"))
    train(TrainConfig(**data, kd="none", steps=1, batch_size=5, name="begun"))
    train(TrainConfig(**data, kd="none", steps=1, name="some", sentences=7))
    held_out = tiny.write_lines(Path("a.txt"), [*tiny.LINES[50:70], tiny.LINES[50]])
    assert evaluate("all", EvalConfig(perplexity=held_out)).perplexity["texts_in_training"] == 8
    for run, rows in {"some": 7, "begun": 5}.items():
        assert evaluate(run, EvalConfig(perplexity=corpus)).perplexity["texts_in_training"] == rows


def test_alignment_equals_a_dense_computation(teacher):
    student, lines = tiny.save(Path("student"), seed=1), tiny.LINES[:6]
    row = evaluate(student, EvalConfig(blimp=blimp([lines[:3], lines[3:]]), teacher=teacher)).alignment
    (log_p, theirs), (log_q, ours) = (
        zip(*(tiny.alone(model, ids(line)[:-1]) for line in lines), strict=True)
        for model in map(tiny.load, (teacher, student))
    )
    kl = torch.nn.functional.kl_div(torch.cat(log_q), torch.cat(log_p), log_target=True, reduction="batchmean")
    gaps = [a - b for a, b in zip(ours, theirs, strict=True)]
    assert row["logit_kl"] == pytest.approx(float(kl), rel=1e-3)
    assert row["attention_loss"] == pytest.approx(float(sum(gap.square().sum() for gap in gaps)) / 2 / 6, rel=1e-3)
    averaged = sum(gap.mean((0, 1)).square().sum() for gap in gaps) / 6
    assert row["averaged_attention_loss"] == pytest.approx(float(averaged), rel=1e-3)


def test_a_teacher_is_aligned_with_itself_on_three_items_a_task(teacher):
    row = evaluate(teacher, EvalConfig(blimp=blimp([tiny.LINES[:9], tiny.LINES[9:20]]), teacher=teacher)).alignment
    assert row["sentences"] == 6 and abs(row["logit_kl"]) < 1e-4 and row["attention_loss"] < 1e-4


def test_alignment_takes_three_of_each_task_of_a_users_pairs_in_any_order(teacher):
    rows = [
        json.dumps({"task": "ab"[number % 2], "sentence_good": line, "sentence_bad": line[::-1]})
        for number, line in enumerate(tiny.LINES[:20])
    ]
    config = EvalConfig(pairs=[tiny.write_lines(Path("own.jsonl"), rows)], teacher=teacher)
    assert evaluate(teacher, config).alignment["sentences"] == 6


def test_alignment_needs_the_same_tokens(teacher):
    tokenizer = tiny.tokenizer()
    tokenizer.save_pretrained(shutil.copytree(teacher, "swapped"))
    saved = json.loads((file := Path("swapped/tokenizer.json")).read_text())
    vocab = saved["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    file.write_text(json.dumps(saved))
    with pytest.raises(TeacherCacheError, match="token by token"):
        evaluate("swapped", EvalConfig(blimp=blimp([tiny.LINES[:3]]), teacher=teacher))


def test_a_sample_of_the_texts_is_the_same_for_every_model(teacher, held_out):
    config = EvalConfig(perplexity=held_out, perplexity_texts=5)
    ours, theirs = (evaluate(model, config).perplexity for model in (teacher, tiny.save("other", seed=1)))
    assert (ours["texts"], ours["data_hash"]) == (5, theirs["data_hash"]) and ours["perplexity"] != theirs["perplexity"]
