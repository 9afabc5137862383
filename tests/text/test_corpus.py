import json
from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import chats
import tiny
from teachercache import TeacherCacheError
from teachercache.text.corpus import Corpus, take
from teachercache.text.sequences import read_sequences
from teachercache.text.text_layout import TextLayout
from teachercache.text.text_options import TextOptions
from teachercache.text.tokens import Piece, windows

TEMPLATE = (
    "<end>{% for turn in messages %}[{{ turn.role }}]{{ turn.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def read(path, tokenizer=None, limit=None, seed=0, **options):
    corpus = read_sequences([path], TextLayout(tokenizer or tiny.tokenizer(), TextOptions(**options)), limit, seed)
    return corpus, sorted(corpus.read(0, len(corpus)), key=lambda sentence: sentence.source_row)


def given_and_predicted(sentence):
    ids = sentence.arrays["input_ids"]
    start = sentence.target_start + 1
    return tiny.tokenizer().decode(ids[:start]), tiny.tokenizer().decode(ids[start:])


def pairs(*rows):
    lines = [json.dumps({"prompt": prompt, "completion": completion}) for prompt, completion in rows]
    return tiny.write_lines(Path("pairs.jsonl"), lines)


def test_empty_short_and_cut_rows_are_counted():
    path = tiny.write_lines(Path("a.txt"), ["The cat", "", "  ", "one", "the " * 50])
    corpus, sentences = read(path, max_length=8, min_words=2, long_rows="cut")
    assert corpus.counts.model_dump(include={"read", "empty", "short", "cut"}) == {
        "read": 5,
        "empty": 2,
        "short": 1,
        "cut": 1,
    }
    assert [sentence.source_row for sentence in sentences] == [0, 4]
    assert len(sentences[1].arrays["input_ids"]) == 8
    assert "2 empty, 1 under 2 words, 1 cut to 8 tokens" in corpus.describe()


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
    corpus, sentences = read(pairs(("the " * 30, "Yes."), ("Who?", "I")), max_length=12, long_rows="cut")
    assert ([sentence.source_row for sentence in sentences], corpus.counts.no_target) == ([1], 1)


def test_a_limit_is_a_seeded_sample_of_the_whole_corpus():
    path = tiny.write_lines(Path("a.txt"), tiny.LINES)

    def rows(limit, seed):
        return {sentence.source_row for sentence in read(path, limit=limit, seed=seed)[1]}

    assert rows(20, 0) < rows(50, 0) != rows(50, 1)
    assert min(rows(50, 0)) < 100
    assert max(rows(50, 0)) > 600


@pytest.mark.parametrize("content", ["", "\n \n"])
def test_an_empty_file_is_refused(content):
    Path("a.txt").write_text(content)
    with pytest.raises(TeacherCacheError, match=r"a\.txt is empty"):
        read("a.txt")


@given(st.lists(st.integers(1, 30), min_size=1, max_size=7), st.integers(2, 40), st.booleans(), st.data())
def test_windows_have_each_target_once_after_its_own_context(runs, max_length, bos, data):
    overlap = data.draw(st.integers(0, max_length - 2))
    edges = [1 + sum(runs[:i]) for i in range(len(runs) + 1)]
    spans = [range(a, b) for a, b in pairwise(edges)][(len(runs) + 1) % 2 :: 2]
    found = []
    for window in windows(Piece(list(range(edges[-1])), spans), max_length, overlap, 0 if bos else None):
        text = window.ids[bos:]  # each id is its own place
        assert len(window.ids) <= max_length
        assert text == list(range(text[0], text[-1] + 1))
        assert window.targets[0].start >= 1
        assert window.ids[0] == 0 or not bos
        first = window.ids[window.targets[0].start]
        assert first - text[0] >= min(overlap, first - bos)
        found += [window.ids[place] for span in window.targets for place in span]
    assert found == [place for span in spans for place in span]


def test_a_cut_says_what_it_loses_and_splitting_loses_nothing():
    documents = [" ".join(tiny.LINES[i : i + 300]) for i in range(0, 600, 100)]
    path = tiny.write_lines(Path("a.txt"), documents)
    tokenizer = tiny.tokenizer()
    total = sum(len(tokenizer(text)["input_ids"]) for text in documents)
    cut, _ = read(path, max_length=128, long_rows="cut")
    assert cut.counts.targets_lost == pytest.approx(total - 6 * 127, rel=0.05)
    assert f"which loses {1 - 6 * 127 / total:.0%} of the targets" in cut.describe()

    split, sequences = read(path, max_length=100, overlap=20)
    assert split.counts.targets == total
    assert split.longest == 99
    assert len({sequence.source_row for sequence in split.read(0, 8)}) > 2  # windows are shuffled, not only documents
    ours = sorted(token for each in sequences for token in each.arrays["input_ids"][each.target_start + 1 :].tolist())
    assert ours == sorted(token for text in documents for token in tokenizer(text)["input_ids"])


def test_a_whole_file_is_one_document_with_its_line_breaks():
    Path("docs").mkdir()
    Path("docs/a.md").write_bytes(b"\xef\xbb\xbf# Cats\r\n\r\n" + b"The cat sat.\r\n" * 40)
    Path("docs/b.txt").write_text("One\nTwo")
    corpus, sequences = read("docs", whole_files=True)
    assert [given_and_predicted(each)[1] for each in sequences] == ["# Cats\n\n" + "The cat sat.\n" * 40, "One\nTwo"]
    assert corpus.layout.options.max_length == 2048


def test_text_that_has_its_bos_gets_no_second_one():
    _, [sequence] = read(tiny.write_lines(Path("a.txt"), ["<end>The cat"]))
    assert given_and_predicted(sequence) == ("<end>", "The cat")


def test_passages_hold_all_of_the_text_and_any_stretch_draws_on_each_kind_by_its_size():
    books = [" ".join(f"{line} {number}" for line in tiny.LINES * 3) for number in range(4)]
    lines = [f"{line} {number}" for line in tiny.LINES for number in range(6)]
    corpus = Corpus([tiny.write_lines(Path("a.txt"), books + lines)], TextOptions())
    passages = corpus.passages()
    read = [passage for _, passage in corpus.read(passages)]
    assert "".join(passage.content for passage in read) == "".join(books + lines)
    assert max(len(passage.content) for passage in read) < 2200
    quarter, _ = take(passages, passages["characters"].sum() / 4)
    of_books = quarter[quarter["source_row"] < 4]
    assert set(of_books["source_row"]) == {0, 1, 2, 3}
    assert of_books["characters"].sum() / quarter["characters"].sum() == pytest.approx(2 / 3, abs=0.1)


@pytest.mark.parametrize("form", ["lines", "conversations at each length"])
def test_what_is_taken_leaves_no_copy_behind(form):
    path = tiny.write_lines(Path("a.txt"), tiny.LINES[:50] * 4)
    if form != "lines":
        path = chats.write(
            [{"messages": chats.turns(x, "I", *["Who?", "I"] * n)} for n in range(4) for x in tiny.LINES[:50]]
        )
    taken, rest = take(Corpus([path], TextOptions()).passages(), 0, least=10)
    assert len(set(taken["source_row"] % 50)) == len(taken) == 10
    assert len(rest) == 160
    assert set(taken["source_row"] % 50).isdisjoint(rest["source_row"] % 50)


def test_a_file_that_changes_between_the_two_readings_is_refused():
    corpus = Corpus([tiny.write_lines(Path("a.txt"), ["One", "Two"])], TextOptions())
    for lines in (["One"], ["One", "Three"]):
        tiny.write_lines(Path("a.txt"), lines)
        with pytest.raises(TeacherCacheError, match="changed while it was being read"):
            list(corpus.read(corpus.rows()))


@pytest.mark.parametrize("options", [{"overlap": 4, "long_rows": "cut"}, {"overlap": 7, "max_length": 8}])
def test_an_overlap_needs_windows_with_room_for_a_target(options):
    with pytest.raises(TeacherCacheError, match="needs --long-rows split, and may be up to"):
        read(pairs(("Who?", "I")), **options)
