"""A long row loses no target, keeps its question in view, and is tokenised in pieces that give the same ids."""

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

import chats
import tiny
from teachercache.text import tokens
from teachercache.text.chat.messages import Conversation, Message
from teachercache.text.text_layout import TextLayout
from teachercache.text.text_options import TextOptions

TEXT = " ".join(tiny.LINES)


def watch(tokenizer):
    """Record the length of each text that is tokenised from now on."""
    lengths = []

    class Watched(type(tokenizer)):
        def __call__(self, texts, **options):
            lengths.extend(map(len, texts))
            return super().__call__(texts, **options)

    tokenizer.__class__ = Watched
    return lengths


@pytest.mark.parametrize(
    ("row", "ending"),
    [
        ({"text": TEXT[:5000]}, ""),
        ({"prompt": "Q", "completion": TEXT[:5000]}, "<|end|>"),
        ({"question": TEXT[-3000:], "answer": TEXT[:5000]}, "<|end|>"),
        ({"messages": chats.turns("Q", TEXT[:5000])}, "<|end|>"),
    ],
    ids=["document", "strings", "question", "conversation"],
)
def test_no_target_is_lost_by_default(row, ending):
    answers = [answer for _, answer in chats.texts(chats.corpus(chats.write([row])))]
    assert len(answers) > 2
    assert sorted("".join(answers)) == sorted(TEXT[:5000] + ending)


@pytest.mark.parametrize("question", ["Why?", "Sum up: " + "x" * 500 + " Be brief."], ids=["short", "long"])
@pytest.mark.parametrize("overlap", [0, 40])
def test_each_window_of_an_answer_has_both_ends_of_its_prompt_and_the_words_before_it(question, overlap):
    words = chats.tokenizer()
    answer = " ".join(map(str, range(200)))
    layout = TextLayout(words, TextOptions(max_length=128, overlap=overlap))
    [encoded] = layout.encode([Conversation((Message("user", question), Message("assistant", answer)))])
    written = ""
    for piece in encoded.pieces:
        before = words.decode(piece.ids[: piece.targets[0].start])
        assert len(piece.ids) <= 128
        assert before.startswith(f"<|user|>{question[:8]}")
        assert f"{question[-9:]}<|end|>\n<|assistant|>" in before
        assert before.endswith(written[-max(overlap, 16) :])
        written += words.decode(piece.ids[piece.targets[0].start :])
    assert written == answer + "<|end|>"


def with_a_space_in_front():
    """A tokenizer of SentencePiece's kind, to which the start of a piece looks like the start of a word."""
    bpe = Tokenizer(models.BPE(unk_token="?"))
    bpe.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    bpe.train_from_iterator(
        tiny.LINES[:200], trainers.BpeTrainer(vocab_size=200, special_tokens=["?"], show_progress=False)
    )
    return PreTrainedTokenizerFast(tokenizer_object=bpe)


@pytest.mark.parametrize("make", [tiny.tokenizer, with_a_space_in_front])
@pytest.mark.parametrize(
    "text",
    [TEXT[:12_000], TEXT[:15_000].replace(" ", ""), "x" + "the" * 4000, "猫が😀  \n" * 2000, " " * 12_000],
    ids=["words", "no space", "repeats", "not ASCII", "spaces"],
)
def test_a_long_text_is_tokenised_in_pieces_that_give_the_same_ids(make, text, monkeypatch):
    monkeypatch.setattr(tokens, "_PIECE", 4001)
    words = make()
    expected = words(text, add_special_tokens=False)["input_ids"]
    lengths = watch(words)
    assert tokens.token_ids(words, ["A cat", text])[1] == expected
    assert max(lengths) <= 4001


def test_each_turn_of_a_conversation_is_tokenised_once():
    words = chats.tokenizer()
    messages = tuple(Message(**each) for each in chats.turns(*(f"{i} {TEXT[:200]}" for i in range(20))))
    lengths = watch(words)
    [encoded] = TextLayout(words, TextOptions(max_length=5000)).encode([Conversation(messages)])
    assert len(encoded.pieces) == 1
    assert sum(lengths) < 1.3 * 20 * 200
