"""The answers of students, candidates and controls: read, checked and made comparable."""

import heapq
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from teachercache.attribution.attribute_options import MethodOptions
from teachercache.errors import TeacherCacheError
from teachercache.generation.prompts import first_words
from teachercache.runtime.draws import Use, draw
from teachercache.runtime.terminal import count, say
from teachercache.text.chat.messages import MalformedError, is_whole
from teachercache.text.forms import FormReader
from teachercache.text.readers.sources import find_sources
from teachercache.text.readers.tables import is_lines
from teachercache.text.text_options import TextOptions

MIN_ANSWERS = 20
MAX_ANSWERS = 50_000
MAX_CHARACTERS = 200_000
COPY = 0.9  # a model with this share of another's very answers is the same file
_PROMPT_COLUMNS = ("instruction", "prompt", "question")
# Only a short answer is a refusal. A long one that opens so goes on to help.
_REFUSAL = re.compile(
    r"(?s)(?!.{300}).{0,80}\bI(?: cannot| can.t| won.t|(?: am|.m) (?:unable|not able) to) "
    r"(?:help|assist|provide|fulfill?|comply|answer)\b"
)


class Answer(NamedTuple):
    key: int  # the same for answers to the same prompt; where prompts are unknown, for those in the same row
    item: int  # its row in its file, from 0
    prompt: str | None
    text: str


@dataclass(frozen=True, eq=False)
class Answers:
    name: str
    rows: list[Answer]
    skipped: Counter[str] = field(default_factory=Counter)  # how many were "empty" and "refused"
    cut: frozenset[int] = frozenset()  # the items that ended at a limit of tokens

    @property
    def texts(self) -> list[str]:
        return [row.text for row in self.rows]

    @property
    def keys(self) -> np.ndarray:
        return np.array([row.key for row in self.rows], np.uint64)

    def find(self, keys: Sequence[int]) -> list[int]:
        """The index in `rows` of the first answer to each of these prompts."""
        places = {row.key: place for place, row in reversed(list(enumerate(self.rows)))}
        return [places[key] for key in keys]


@dataclass(frozen=True)
class Lineup:
    students: list[Answers]
    candidates: list[Answers]
    bases: list[Answers]  # of the model that the student started as, if they were given
    controls: list[Answers]  # of models that learnt from no candidate

    @property
    def suspects(self) -> list[Answers]:
        """The models that a method scores, all in the same way."""
        return [*self.students, *self.bases, *self.controls]

    @property
    def roles(self) -> dict[Answers, str]:
        groups = {"student": self.students, "candidate": self.candidates, "base": self.bases, "control": self.controls}
        return {answers: role for role, group in groups.items() for answers in group}

    @property
    def names(self) -> list[str]:
        return [candidate.name for candidate in self.candidates]


def shared_prompts(files: Sequence[Answers]) -> list[int]:
    """The keys of the prompts that every model answered."""
    if any(row.prompt is None for each in files for row in each.rows):
        return []
    return sorted(set.intersection(*(set(each.keys.tolist()) for each in files)))


def folds(keys: np.ndarray) -> np.ndarray:
    """Put each prompt in half 0 or 1 by its key alone, so that all models' answers to it land in the same half."""
    return draw(Use.FOLD, keys) % 2


def read_lineup(config: MethodOptions, *locations: Mapping[str, str | Path]) -> Lineup:
    """Read the files, by name, of the students, the candidates, the base model and the controls."""
    if len(locations[1]) < 2:
        raise TeacherCacheError(f"Give two or more candidates, each as --teacher NAME=FILE; got {len(locations[1])}.")
    groups = [[read_answers(name, location, config) for name, location in group.items()] for group in locations]
    files = [each for group in groups for each in group]
    if any(row.prompt is None for each in files for row in each.rows):
        # Files without prompts often list them in the same order, so a row's number is the best guess.
        for each in files:
            each.rows[:] = [row._replace(key=row.item) for row in each.rows]
    lineup = Lineup(*groups)

    # One control that is given many times would make any p-value small.
    texts = {each: set(each.texts) for each in files}
    for one, other in product(lineup.students + lineup.controls, files):
        if one is other or (one in lineup.students and other in lineup.students):
            continue
        if sum(text in texts[other] for text in one.texts) >= COPY * len(one.rows):
            raise TeacherCacheError(f"{one.name} and {other.name} hold the same answers. Give each model's own, once.")

    # A student on other prompts than its controls would stand out among them by its topics alone.
    if lineup.bases or lineup.controls:
        common = set.intersection(*(set(each.keys.tolist()) for each in lineup.suspects))
        if len(common) < MIN_ANSWERS:
            raise TeacherCacheError(
                f"The student shares {count(len(common), 'prompt')} with every --control and --base. "
                f"Have them answer the student's prompts, at least {MIN_ANSWERS}."
            )
        for each in lineup.suspects:
            each.rows[:] = [each.rows[place] for place in sorted(each.find(list(common)))]

    # A cut answer would resemble whoever writes least, so all answers to its prompt are cut to its length.
    words: dict[int, int] = {}
    for row in (row for each in files for row in each.rows if row.item in each.cut):
        words[row.key] = min(len(row.text.split()), words.get(row.key, MAX_CHARACTERS))
    for each in files:
        for place, row in enumerate(each.rows):
            if row.key in words:
                each.rows[place] = row._replace(text=first_words(row.text, words[row.key]))
    return lineup


def read_answers(name: str, location: str | Path, config: MethodOptions) -> Answers:
    skipped: Counter[str] = Counter()
    cut = set()

    def usable() -> Iterator[Answer]:
        for answer, ending in _rows(location, config):
            is_cut = str(ending).lower() in ("length", "max_tokens")
            if not (is_cut or is_whole(ending)) or _REFUSAL.match(answer.text):
                skipped["refused"] += 1
            elif not answer.text:
                skipped["empty"] += 1
            elif answer.item - skipped.total() >= MAX_ANSWERS and (config.limit or np.inf) > MAX_ANSWERS:
                raise TeacherCacheError(f"{location} has over {MAX_ANSWERS:,} answers. Use a sample: --limit 5000.")
            else:
                if is_cut:
                    cut.add(answer.item)
                yield answer

    if config.limit:  # drawn by prompt, so that every file's sample has the same ones
        rows = heapq.nsmallest(config.limit, usable(), lambda row: int(draw(Use.ANSWER_SAMPLE, row.key)[0]))
    else:
        rows = list(usable())
    tally = f"{count(len(rows), 'answer')} ({skipped['empty']:,} empty and {skipped['refused']:,} refused are skipped)"
    if len(rows) < MIN_ANSWERS:
        raise TeacherCacheError(f"{location} gives {tally}. Use at least {MIN_ANSWERS}; hundreds are better.")
    say(f"{location}: {tally}.")
    return Answers(name, sorted(rows, key=lambda row: row.item), skipped, frozenset(cut))


def _rows(location: str | Path, config: MethodOptions) -> Iterator[tuple[Answer, object]]:
    """Each row's answer and its `finish_reason`. Prompts are read as `tc generate` reads them."""
    columns = {"prompt_column": config.prompt_column, "completion_column": config.output_column}
    reader = FormReader(TextOptions(encoding=config.encoding, **columns))
    for item, row in enumerate(row for source in find_sources(location) for row in reader.rows(source)):
        plain = is_lines(row.source)
        text = row.text("text" if plain else config.output_column, "Name the column with --output-column.").strip()
        if config.max_words:
            text = first_words(text, config.max_words)
        if len(text) > MAX_CHARACTERS:
            raise TeacherCacheError(
                f"{row.place}: the answer has over {MAX_CHARACTERS:,} characters. Remove it, or pass --max-words."
            )
        prompt = ""
        if not plain and (config.prompt_column or any(map(row.find, _PROMPT_COLUMNS))):
            asked = reader.prompt(row)
            if isinstance(asked, MalformedError):
                raise asked.at(row.place)
            prompt = "\n\n".join(turn.content for turn in asked.messages if turn.role != "system").strip()
        key = xxhash.xxh3_64_intdigest(" ".join(prompt.split()).encode()) if prompt else item
        yield Answer(key, item, prompt or None, text), row.cells.get(row.find("finish_reason") or "finish_reason")
