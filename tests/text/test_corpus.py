import json
from pathlib import Path

import pytest

import tiny
from teachercache import TeacherCacheError
from teachercache.text.corpus import Corpus
from teachercache.text.text_options import TextOptions

TEMPLATE = (
    "<end>{% for turn in messages %}[{{ turn.role }}]{{ turn.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def read(path, tokenizer=None, limit=None, seed=0, **options):
    corpus = Corpus([path], tokenizer or tiny.tokenizer(), TextOptions(**options), limit, seed)
    return corpus, sorted(corpus.read(0, len(corpus)), key=lambda sentence: sentence.source_row)


def given_and_predicted(sentence):
    ids, start = sentence.arrays["input_ids"], sentence.target_start + 1
    return tiny.tokenizer().decode(ids[:start]), tiny.tokenizer().decode(ids[start:])


def pairs(*rows):
    lines = [json.dumps({"prompt": prompt, "completion": completion}) for prompt, completion in rows]
    return tiny.write_lines(Path("pairs.jsonl"), lines)


def test_empty_short_and_cut_rows_are_counted():
    path = tiny.write_lines(Path("a.txt"), ["The cat", "", "  ", "one", "the " * 50])
    corpus, sentences = read(path, max_length=8, min_words=2)
    assert corpus.counts.model_dump() == {"read": 5, "empty": 2, "short": 1, "cut": 1, "no_target": 0}
    assert [sentence.source_row for sentence in sentences] == [0, 4]
    assert len(sentences[1].arrays["input_ids"]) == 8
    assert "2 empty, 1 cut to 8 tokens" in corpus.describe()


@pytest.mark.parametrize(
    ("special", "bos", "expected"),
    [({}, True, ("<end>", "The cat")), ({"bos_token": None}, True, ("<end>", "The cat")), ({}, False, ("The", " cat"))],
)
def test_a_plain_row_gets_bos_and_no_eos(special, bos, expected):
    _, [sentence] = read(tiny.write_lines(Path("a.txt"), ["The cat"]), tiny.tokenizer(**special), bos=bos)
    assert given_and_predicted(sentence) == expected


@pytest.mark.parametrize(
    ("template", "given"), [(None, "<end>Who?\n"), (TEMPLATE, "<end>[user]Who?<end>\n[assistant]")]
)
def test_only_the_completion_and_its_eos_are_targets(template, given):
    _, [sentence] = read(pairs(("Who?", "The cat.")), tiny.tokenizer(chat_template=template))
    assert given_and_predicted(sentence) == (given, "The cat.<end>")


def test_a_row_cut_inside_its_prompt_is_skipped_and_counted():
    corpus, sentences = read(pairs(("the " * 30, "Yes."), ("Who?", "I")), max_length=12)
    assert ([sentence.source_row for sentence in sentences], corpus.counts.no_target) == ([1], 1)


def test_a_limit_is_a_seeded_sample_of_the_whole_corpus():
    path = tiny.write_lines(Path("a.txt"), tiny.LINES)

    def rows(limit, seed):
        return {sentence.source_row for sentence in read(path, limit=limit, seed=seed)[1]}

    assert rows(20, 0) < rows(50, 0) != rows(50, 1)
    assert min(rows(50, 0)) < 100 and max(rows(50, 0)) > 600


@pytest.mark.parametrize("content", ["", "\n \n"])
def test_an_empty_file_is_refused(content):
    Path("a.txt").write_text(content)
    with pytest.raises(TeacherCacheError, match=r"a\.txt is empty"):
        read("a.txt")


def test_a_file_of_carriage_returns_is_one_line_with_a_warning(capsys):
    Path("a.txt").write_bytes(b"The cat\rThe dog\r")
    assert len(Corpus(["a.txt"], tiny.tokenizer(), TextOptions())) == 1
    assert "a carriage return alone ends none" in capsys.readouterr().err
