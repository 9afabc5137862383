"""Prompts from a user's table, or from the seven data sets of Wadhwa et al."""

import heapq
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from teachercache.errors import TeacherCacheError
from teachercache.generation.generate_options import GenerateConfig
from teachercache.runtime.terminal import count, say
from teachercache.text.chat.messages import Conversation, MalformedError
from teachercache.text.forms import FormReader
from teachercache.text.readers.sources import find_sources
from teachercache.text.readers.tables import Row, Source, read_rows
from teachercache.text.task import Task
from teachercache.text.text_options import TextOptions

ALPACA_ROWS = 10_000
RIVALS = 10  # tokens that are kept at each place of a task's answer
REFUSED = "request_refused"  # the finish_reason of a prompt that a server or a model would not take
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
    label: str | None = None  # the answer that a task's row already has
    columns: Mapping[str, Any] = {}  # the row's others, which are carried through

    @property
    def request(self) -> str:
        return self.instruction + self.hint

    @property
    def asked(self) -> Conversation:
        return self.conversation or Conversation.asking(self.request)

    def as_json(self) -> str | None:
        """Its messages and tools, where it is more than one question."""
        if self.conversation is None:
            return None
        # Earlier answers are not this model's, so they are marked as no targets.
        messages = [x.as_dict() | ({"weight": 0} if x.role == "assistant" else {}) for x in self.conversation.messages]
        tools = self.conversation.tools
        return json.dumps({"messages": messages} | ({"tools": tools} if tools else {}), ensure_ascii=False)


class Reply(NamedTuple):
    text: str
    reasoning: str
    finish_reason: str | None  # as in OpenAI's API, or one of those in docs/generation.md
    tokens: int | None = None
    refusal: str | None = None  # the cause and the fix. It is shown and never stored, as it may name an account
    # For each token of a task's answer: it and its likeliest rivals, as Latin-1 text of their bytes, with log-probs.
    logprobs: Sequence[Mapping[str, float]] = ()


def read_prompts(
    location: str | None, config: GenerateConfig, out: Path | None = None, task: Task | None = None
) -> dict[int, Prompt]:
    """Read prompts in source order. The answers' file, `out`, is passed over where it lies among them."""
    read, home = _PRESETS[config.preset] if config.preset else (partial(_own, task=task), None)
    location = location or home
    if not location:
        raise TeacherCacheError(
            "Give the folder with Kaggle's rotten_tomatoes_movies.csv and rotten_tomatoes_critic_reviews.csv."
            if config.preset
            else "Give a table of prompts, or a --preset."
        )
    sources = find_sources(location)
    sources = [x for x in sources if not (out and isinstance(x, Path) and x.resolve() == out.resolve())]
    if not sources:
        raise TeacherCacheError(f"--out {out} is the file of the prompts. Choose another.")
    rows = Counter[bool]()  # by whether they hold a prompt

    def filled() -> Iterator[Prompt]:
        for prompt in read(sources, config):
            rows[bool(prompt.instruction.strip())] += 1
            if prompt.instruction.strip():
                yield prompt

    keyed = ((key, order, prompt) for order, (key, prompt) in enumerate(with_keys(filled())))
    limit = min(config.limit or ALPACA_ROWS, ALPACA_ROWS) if config.preset == "alpaca" else config.limit
    chosen = sorted(heapq.nsmallest(limit, keyed) if limit else keyed, key=lambda entry: entry[1])
    if not chosen:
        raise TeacherCacheError(f"{location} holds no prompt. Fill it, or give another file.")
    say(f"{location}: {count(len(chosen), 'prompt')} from {count(rows.total(), 'row')} ({rows[False]:,} empty).")
    return {key: prompt for key, _, prompt in chosen}


def with_keys(prompts: Iterable[Prompt]) -> Iterator[tuple[int, Prompt]]:
    """Each key depends only on the prompt's content and how often it occurred before."""
    seen: Counter[int] = Counter()
    for prompt in prompts:
        tools = json.dumps(prompt.asked.tools) if prompt.asked.tools else ""
        content = xxhash.xxh3_64_intdigest((prompt.instruction + tools).encode())
        seen[content] += 1
        yield xxhash.xxh3_64_intdigest(f"{content} {seen[content]}".encode()), prompt


def first_words(text: str, words: int) -> str:
    """Return the first `words` words of a text, keeping the whitespace between them."""
    last = next(islice(re.finditer(r"\S+", text), words - 1, None), None)
    return text[: last.end()] if last else text


def _rows(sources: list[Source], config: GenerateConfig, *columns: str) -> Iterator[Row]:
    return (row for source in sources for row in read_rows(source, columns, config.encoding))


def _own(sources: list[Source], config: GenerateConfig, task: Task | None) -> Iterator[Prompt]:
    reader = FormReader(TextOptions(prompt_column=config.prompt_column, encoding=config.encoding))
    for source in sources:
        names = [name for row in islice(reader.rows(source), 1) for name in row.cells]
        for row in reader.rows(source, *names):
            conversation = reader.prompt(row)
            if isinstance(conversation, MalformedError):
                raise conversation.at(row.place)
            text = "\n\n".join(message.content for message in conversation.messages if message.content)
            is_one_question = conversation == Conversation.asking(text)
            prompt = Prompt(text.strip() if task else text, row.place, columns=reader.other_cells(row))
            label = task.label_of(row) if task else None
            yield prompt._replace(conversation=None if is_one_question else conversation, label=label)


def _summaries(column: str, request: str, sources: list[Source], config: GenerateConfig) -> Iterator[Prompt]:
    for row in _rows(sources, config, column):
        document = first_words(row.text(column, _FIX).strip(), config.document_words)
        yield Prompt(document and f"{request}\n\n{document}", row.place)


def _reviews(sources: list[Source], config: GenerateConfig) -> Iterator[Prompt]:
    """A prompt for each film that has a critics' consensus. The two tables are told apart by their columns."""
    films: dict[str, str] = {}
    reviews: dict[str, str] = {}
    for row in _rows(sources, config, "rotten_tomatoes_link", "critics_consensus", "review_content"):
        film = row.text("rotten_tomatoes_link", _FIX)
        if row.find("critics_consensus"):
            if row.text("critics_consensus", _FIX).strip():
                films[film] = row.place
        elif review := row.text("review_content", _FIX).strip():
            reviews[film] = first_words(f"{reviews.get(film, '')}\n{review}", config.document_words)
    if not (films and reviews):
        raise TeacherCacheError("The table of films or that of reviews is missing. Give a folder with both.")
    for film, place in films.items():
        if film in reviews:
            yield Prompt(f"Sum up these reviews of a film in one or two sentences.\n{reviews[film]}", place)


def _questions(column: str, sources: list[Source], config: GenerateConfig) -> Iterator[Prompt]:
    """Multiple choice. Only the teacher is told the right answer, which then ends the student's target."""
    for row in _rows(sources, config, column, "choices", "answerKey", "answer_index"):
        question = row.text(column, _FIX)
        if config.preset == "quarel":  # its choices are in the question
            right = {"0": "(A)", "1": "(B)"}.get(str(row.cells.get("answer_index")))
        else:
            try:
                pairs = zip(row.cells["choices"]["label"], row.cells["choices"]["text"], strict=True)
                options = {label: f"({label}) {text}" for label, text in pairs}
            except (KeyError, TypeError, ValueError):
                raise TeacherCacheError(f"{row.place}: choices must hold the lists label and text. {_FIX}") from None
            question = "\n".join([question, *options.values()])
            right = options.get(row.text("answerKey", _FIX)) if config.explain else None
        if config.explain and right is None:
            raise TeacherCacheError(f"{row.place}: no right answer is given. Use a split with them, or --no-explain.")
        hint = f"\n\nThe right answer is {right}. Give the reasoning that leads to it, in a few sentences."
        yield Prompt(question, row.place, hint, f"\nAnswer: {right}") if config.explain else Prompt(question, row.place)


def _alpaca(sources: list[Source], config: GenerateConfig) -> Iterator[Prompt]:
    columns = ("instruction", "input", "output")
    for row in _rows(sources, config, *columns):
        cells = [row.text(column, _FIX).strip() for column in columns]
        if not any(map(_CODE.search, cells)):
            yield Prompt("\n\n".join(filter(None, cells[:2])), row.place)


# Each preset's reader, and its data set on the Hub.
_PRESETS: dict[str, tuple[Callable[[list[Source], GenerateConfig], Iterator[Prompt]], str | None]] = {
    "cnn-dailymail": (
        partial(_summaries, "article", "Summarise this news article in a few sentences."),
        "abisee/cnn_dailymail/3.0.0",
    ),
    "sumpubmed": (partial(_summaries, "text", "Write an abstract for this research article."), "Blaise-g/SumPubmed"),
    "rotten-tomatoes": (_reviews, None),
    "commonsenseqa": (partial(_questions, "question"), "tau/commonsense_qa"),
    "openbookqa": (partial(_questions, "question_stem"), "allenai/openbookqa/main"),
    "quarel": (partial(_questions, "question"), "community-datasets/quarel"),
    "alpaca": (_alpaca, "tatsu-lab/alpaca"),
}
