import json
import math
import shutil
from pathlib import Path

import pytest
import torch

import tiny
from teachercache import CacheConfig, TeacherCacheError, build_cache, sql
from teachercache.evaluate import EvalConfig, evaluate
from teachercache.evaluate.scorer import Scorer
from teachercache.train import TrainConfig, train


def ids(text):
    return [0, *tiny.tokenizer().encode(text)]


def perplexity(model, lines):
    return evaluate(model, EvalConfig(perplexity=tiny.write_lines(Path("held-out.txt"), lines))).perplexity


def blimp(tasks):
    Path("blimp").mkdir()
    for number, lines in enumerate(tasks):
        rows = [json.dumps({"sentence_good": line, "sentence_bad": line[::-1]}) for line in lines]
        tiny.write_lines(Path(f"blimp/task{number}.jsonl"), rows)
    return "blimp"


def test_perplexity_and_bits_per_byte_follow_from_the_logprobs(teacher, monkeypatch):
    monkeypatch.setattr("teachercache.evaluate.perplexity.BLOCK_BYTES", 100)
    lines = [*tiny.LINES[:8], tiny.LINES[0], "a", "Ça va, 犬?"]
    model = tiny.load(teacher)
    config = EvalConfig(perplexity=tiny.write_lines(Path("a.txt"), ["", *lines, " "]))
    row = evaluate(teacher, config).perplexity
    nats = -sum(tiny.logprob(model, ids(line)) for line in lines)
    tokens = sum(len(ids(line)) - 1 for line in lines)
    assert (row["texts"], row["tokens"], row["texts_in_training"]) == (11, tokens, None)
    assert row["perplexity"] == pytest.approx(math.exp(nats / tokens), rel=1e-4)
    assert row["bits_per_byte"] == pytest.approx(nats / math.log(2) / len("".join(lines).encode()), rel=1e-4)
    monkeypatch.setattr(Scorer, "logprobs", lambda *_: pytest.fail("computed again"))
    assert [evaluate(teacher, config).perplexity] == [row] == sql("FROM perplexities").to_pylist()


def test_a_text_longer_than_the_context_is_scored_whole():
    model = tiny.save(Path("short"), n_positions=16)
    text = " ".join(tiny.LINES[:5])
    file = tiny.write_lines(Path("a.txt"), [text])
    tokens = ids(text)
    plain = tiny.load(model)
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
def test_held_out_lines_that_a_run_trained_on_are_left_out_and_counted(caches, corpus, teacher, source):
    data = {"from_cache": caches["bucket"]} if source == "cache" else {"corpus": corpus, "teacher": teacher}
    train(TrainConfig(**data, kd="none", steps=2, name="all"))
    train(TrainConfig(**data, kd="none", steps=1, batch_size=5, name="begun"))
    mixed = perplexity("all", [*tiny.LINES[50:70], tiny.LINES[50]])
    clean = perplexity("all", tiny.LINES[57:70])
    assert (mixed["texts"], mixed["texts_in_training"]) == (21, 8)
    assert mixed["tokens"] == clean["tokens"]
    assert mixed["perplexity"] == pytest.approx(clean["perplexity"])
    assert perplexity("all", tiny.LINES[:5])["perplexity"] is None
    assert evaluate("begun", EvalConfig(perplexity=corpus)).perplexity["texts_in_training"] == 5


def test_a_long_text_is_left_out_if_any_of_its_windows_was_trained_on(teacher):
    book = " ".join(tiny.LINES[:20])
    corpus = tiny.write_lines(Path("book.txt"), [book])
    train(TrainConfig(corpus=corpus, teacher=teacher, kd="none", max_length=16, steps=1, batch_size=2, name="run"))
    assert perplexity("run", [book, tiny.LINES[30]])["texts_in_training"] == 1


def test_rows_of_a_cache_that_a_run_trained_on_are_left_out(caches, teacher):
    train(TrainConfig(from_cache=caches["bucket"], kd="none", steps=2, name="run"))
    rows = {}
    for name, lines in {"mixed": tiny.LINES[50:70], "clean": tiny.LINES[57:70]}.items():
        config = CacheConfig(teacher=teacher, exact=True, attention=False)
        build_cache(tiny.write_lines(Path(f"{name}.txt"), lines), name, config)
        rows[name] = evaluate("run", EvalConfig(from_cache=name)).agreement
    assert rows["mixed"]["tokens"] == rows["clean"]["tokens"]
    assert rows["mixed"]["kl"] == pytest.approx(rows["clean"]["kl"], rel=1e-3)


def test_rows_that_are_marked_as_bad_are_skipped_and_counted(teacher, capsys):
    rows = [{"prompt": "Say.", "completion": line, "label": i < 2} for i, line in enumerate(tiny.LINES[:5])]
    file = tiny.write_lines(Path("kto.jsonl"), map(json.dumps, rows))
    assert evaluate(teacher, EvalConfig(perplexity=file)).perplexity["texts"] == 2
    assert "Skipped rows of kto.jsonl: 3 " in capsys.readouterr().err


def test_a_folder_of_splits_gives_its_held_out_file(teacher):
    Path("set").mkdir()
    for split, lines in {"train": tiny.LINES[:9], "test": tiny.LINES[9:12]}.items():
        tiny.write_lines(Path(f"set/{split}.jsonl"), [json.dumps({"text": line}) for line in lines])
    assert evaluate(teacher, EvalConfig(perplexity="set")).perplexity["texts"] == 3


def test_a_long_answer_loses_no_target(teacher):
    row = {"prompt": " ".join(tiny.LINES[:9]), "completion": " ".join(tiny.LINES[9:30])}
    file = tiny.write_lines(Path("long.jsonl"), [json.dumps(row)])
    whole = evaluate(teacher, EvalConfig(perplexity=file)).perplexity
    assert evaluate(teacher, EvalConfig(perplexity=file, window=16)).perplexity["tokens"] == whole["tokens"]
    assert whole["bytes"] == len(row["completion"].encode())


def test_alignment_equals_a_dense_computation(teacher):
    student = tiny.save(Path("student"), seed=1)
    lines = tiny.LINES[:6]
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
    assert row["sentences"] == 6
    assert abs(row["logit_kl"]) < 1e-4
    assert row["attention_loss"] < 1e-4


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
    file = Path("swapped/tokenizer.json")
    saved = json.loads(file.read_text())
    vocab = saved["model"]["vocab"]
    vocab.update(a=vocab["b"], b=vocab["a"])
    file.write_text(json.dumps(saved))
    with pytest.raises(TeacherCacheError, match="token by token"):
        evaluate("swapped", EvalConfig(blimp=blimp([tiny.LINES[:3]]), teacher=teacher))


def test_a_sample_of_the_texts_is_the_same_for_every_model(teacher, held_out):
    config = EvalConfig(perplexity=held_out, perplexity_texts=5)
    ours, theirs = (evaluate(model, config).perplexity for model in (teacher, tiny.save("other", seed=1)))
    assert (ours["texts"], ours["data_hash"]) == (5, theirs["data_hash"])
    assert ours["perplexity"] != theirs["perplexity"]
