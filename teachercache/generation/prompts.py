"""Prompts from a user's table, or from the seven data sets of Wadhwa et al."""

import heapq
import re
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import xxhash

from teachercache.errors import TeacherCacheError
from teachercache.generation.generate_options import GenerateConfig
from teachercache.runtime.terminal import count, say
from teachercache.text.chat.messages import Conversation, MalformedError
from teachercache.text.forms import CONTEXT, MESSAGES, Cells
from teachercache.text.readers.tables import Row, Source, find_sources, is_lines, read_rows

ALPACA_ROWS = 10_000
_COLUMNS = ("instruction", "prompt", "text")
_FIX = "Give the data set that --preset names, with its published columns."
_CODE = re.compile(
    r"```|\bdef \w+\(|#include|</\w+>|[;{]\s*$|\bc\+\+|\bc#|\b(python|java|javascript|typescript|html|css|sql|php|"
    r"regex|regular expression|programming|code snippet|source code|pseudo-?code)\b|"
    r"\b(write|create|implement|debug|generate) (a |an |the |this |some )?(function|program|code|algorithm)\b",
    re.IGNORECASE | re.MULTILINE,
)


class Prompt(NamedTuple):
    instruction: str  # what a student is given
    place: str  # the file and the row, for messages
    hint: str = ""  # what only the teacher is told after that
    ending: str = ""  # what follows the teacher's answer in the student's target
    conversation: Conversation | None = None  # where it is more than one question; `instruction` is then its text

    @property
    def request(self) -> str:
        return self.instruction + self.hint

    @property
    def asked(self) -> Conversation:
        return self.conversation or Conversation.asking(self.request)


class Reply(NamedTuple):
    text: str
    reasoning: str
    finish_reason: str | None  # as in OpenAI's API: stop, length, tool_calls, content_filter; or refusal


class _Table(NamedTuple):
    location: str
    sources: list[Source]


def read_prompts(location: str | None, config: GenerateConfig, out: Path | None = None) -> dict[int, Prompt]:
    """Read prompts in source order. Each key depends only on the prompt's text and how often it occurred before.

    The answers' file, `out`, is passed over where it lies among the prompts.
    """
    read, home = _PRESETS[config.preset] if config.preset else (_own, None)
    if not (location := location or home):
        raise TeacherCacheError(
            "Give the folder with Kaggle's rotten_tomatoes_movies.csv and rotten_tomatoes_critic_reviews.csv."
            if config.preset
            else "Give a table of prompts, or a --preset."
        )
    sources = find_sources(location)
    sources = [x for x in sources if not (out and isinstance(x, Path) and x.resolve() == out.resolve())]
    if not sources:
        raise TeacherCacheError(f"--out {out} is the file of the prompts. Choose another.")
    seen: Counter[int] = Counter()
    empty = 0

    def keyed() -> Iterator[tuple[int, int, Prompt]]:
        nonlocal empty
        for order, prompt in enumerate(read(_Table(location, sources), config)):
            if prompt.instruction.strip():
                seen[text := xxhash.xxh3_64_intdigest(prompt.instruction.encode())] += 1
                yield xxhash.xxh3_64_intdigest(f"{text} {seen[text]}".encode()), order, prompt
            else:
                empty += 1

    limit = min(config.limit or ALPACA_ROWS, ALPACA_ROWS) if config.preset == "alpaca" else config.limit
    chosen = sorted(heapq.nsmallest(limit, keyed()) if limit else keyed(), key=lambda entry: entry[1])
    if not chosen:
        raise TeacherCacheError(f"{location} holds no prompt. Fill it, or give another file.")
    say(f"{location}: {count(len(chosen), 'prompt')} from {count(seen.total() + empty, 'row')} ({empty:,} empty).")
    return {key: prompt for key, _, prompt in chosen}


def first_words(text: str, words: int) -> str:
    """Return the first `words` words of a text, keeping the whitespace between them."""
    last = next(islice(re.finditer(r"\S+", text), words - 1, None), None)
    return text[: last.end()] if last else text


def _rows(table: _Table, config: GenerateConfig, *columns: str) -> Iterator[Row]:
    return (row for source in table.sources for row in read_rows(source, columns, config.encoding))


def _own(table: _Table, config: GenerateConfig) -> Iterator[Prompt]:
    fix = "Name the column with --prompt-column."
    columns = [config.prompt_column] if config.prompt_column else (*MESSAGES, *_COLUMNS)
    for source in table.sources:
        for row in read_rows(source, [*columns, *CONTEXT], config.encoding):
            cells = Cells(row, set())
            column = (
                "text" if is_lines(source) else next(filter(row.find, columns), config.prompt_column or _COLUMNS[0])
            )
            if is_lines(source) or not row.find(column):
                yield Prompt(row.text(column, fix), row.place)
                continue
            try:
                yield _of_conversation(cells, next(filter(cells.has, columns), column), row.place)
            except MalformedError as error:
                raise error.at(row.place) from None


def _of_conversation(cells: Cells, column: str, place: str) -> Prompt:
    """The prompt for a conversation's last answer, which is dropped if the conversation has it."""
    messages = cells.messages(column) if column in MESSAGES else cells.prompt(column)
    while messages and messages[-1].role == "assistant":
        messages.pop()
    if not any(message.content.strip() for message in messages):
        return Prompt("", place)
    conversation = cells.conversation(messages)
    text = "\n\n".join(filter(None, (message.content for message in conversation.messages)))
    return Prompt(text, place, conversation=None if conversation == Conversation.asking(text) else conversation)


def _summaries(column: str, request: str, table: _Table, config: GenerateConfig) -> Iterator[Prompt]:
    for row in _rows(table, config, column):
        document = first_words(row.text(column, _FIX).strip(), config.document_words)
        yield Prompt(document and f"{request}\n\n{document}", row.place)


def _reviews(table: _Table, config: GenerateConfig) -> Iterator[Prompt]:
    """A prompt for each film that has a critics' consensus. The two tables are told apart by their columns."""
    films: dict[str, str] = {}
    reviews: dict[str, str] = {}
    for row in _rows(table, config, "rotten_tomatoes_link", "critics_consensus", "review_content"):
        film = row.text("rotten_tomatoes_link", _FIX)
        if row.find("critics_consensus"):
            if row.text("critics_consensus", _FIX).strip():
                films[film] = row.place
        elif review := row.text("review_content", _FIX).strip():
            reviews[film] = first_words(f"{reviews.get(film, '')}\n{review}", config.document_words)
    if not (films and reviews):
        raise TeacherCacheError(
            f"{table.location} lacks the table of films or that of reviews. Give a folder with both."
        )
    for film, place in films.items():
        if film in reviews:
            yield Prompt(f"Sum up these reviews of a film in one or two sentences.\n{reviews[film]}", place)


def _choices(column: str, table: _Table, config: GenerateConfig) -> Iterator[Prompt]:
    for row in _rows(table, config, column, "choices", "answerKey"):
        question = row.text(column, _FIX)
        try:
            choices = row.cells["choices"]
            options = {
                label: f"({label}) {text}" for label, text in zip(choices["label"], choices["text"], strict=True)
            }
        except (KeyError, TypeError, ValueError):
            raise TeacherCacheError(f"{row.place}: choices must hold the lists label and text. {_FIX}") from None
        right = options.get(row.text("answerKey", _FIX)) if config.explain else None
        yield _question("\n".join([question, *options.values()]), right, row, config)


def _quarel(table: _Table, config: GenerateConfig) -> Iterator[Prompt]:
    for row in _rows(table, config, "question", "answer_index"):
        right = {"0": "(A)", "1": "(B)"}.get(str(row.cells.get("answer_index")))
        yield _question(row.text("question", _FIX), right, row, config)


def _question(question: str, right: str | None, row: Row, config: GenerateConfig) -> Prompt:
    if not config.explain:
        return Prompt(question, row.place)
    if right is None:
        raise TeacherCacheError(f"{row.place}: no right answer is given. Use a split that has them, or --no-explain.")
    hint = f"\n\nThe right answer is {right}. Give the reasoning that leads to it, in a few sentences."
    return Prompt(question, row.place, hint, f"\nAnswer: {right}")


def _alpaca(table: _Table, config: GenerateConfig) -> Iterator[Prompt]:
    columns = ("instruction", "input", "output")
    for row in _rows(table, config, *columns):
        cells = [row.text(column, _FIX).strip() for column in columns]
        if not any(map(_CODE.search, cells)):
            yield Prompt("\n\n".join(filter(None, cells[:2])), row.place)


# Each preset's reader, and its data set on the Hub.
_PRESETS: dict[str, tuple[Callable[[_Table, GenerateConfig], Iterator[Prompt]], str | None]] = {
    "cnn-dailymail": (
        partial(_summaries, "article", "Summarise this news article in a few sentences."),
        "abisee/cnn_dailymail/3.0.0",
    ),
    "sumpubmed": (partial(_summaries, "text", "Write an abstract for this research article."), "Blaise-g/SumPubmed"),
    "rotten-tomatoes": (_reviews, None),
    "commonsenseqa": (partial(_choices, "question"), "tau/commonsense_qa"),
    "openbookqa": (partial(_choices, "question_stem"), "allenai/openbookqa/main"),
    "quarel": (_quarel, "community-datasets/quarel"),
    "alpaca": (_alpaca, "tatsu-lab/alpaca"),
}
