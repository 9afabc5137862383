"""The answers of students, candidates and a base model, read and checked."""

import heapq
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from teachercache.attribution.attribute_options import AttributeConfig, MethodOptions, by_name, groups_of
from teachercache.errors import TeacherCacheError
from teachercache.generation.prompts import first_words
from teachercache.runtime.draws import Use, draw
from teachercache.runtime.hashes import fingerprint
from teachercache.runtime.terminal import count, say
from teachercache.text.readers.tables import is_lines, read_location

MIN_ANSWERS, MAX_ANSWERS, MAX_CHARACTERS = 20, 50_000, 200_000
COPY = 0.9  # a student with this share of a candidate's very answers is that candidate's file
_PROMPT = "instruction"
_WORD = re.compile(r"[^\W\d_]+")
# These make up about a fifth of English text, and are rare in other languages.
_ENGLISH = frozenset(re.findall(r"\w+", "the and to that with you your this it are be can from which they or not has"))


class Answer(NamedTuple):
    key: int  # the same for answers to the same prompt; where prompts are unknown, for those in the same row
    item: int  # its row in its file, from 0
    prompt: str | None
    text: str


@dataclass(frozen=True, eq=False)
class Answers:
    name: str
    rows: list[Answer]
    empty: int = 0

    @property
    def texts(self) -> list[str]:
        return [row.text for row in self.rows]

    @property
    def keys(self) -> np.ndarray:
        return np.array([row.key for row in self.rows], np.uint64)

    @property
    def has_prompts(self) -> bool:
        return all(row.prompt is not None for row in self.rows)

    @property
    def seems_english(self) -> bool:
        """Whether the answers are mostly English. Those too short to judge are ignored."""
        long = [words for text in self.texts if sum(map(len, words := _WORD.findall(text[:1000].lower()))) >= 40]
        foreign = sum(sum(word in _ENGLISH for word in words) < 0.03 * len(words) for words in long)
        return foreign <= len(long) / 2 or len(long) < len(self.rows) / 10

    def find(self, keys: Sequence[int]) -> list[int]:
        """Return the index in `rows` of the first answer to each of these prompts."""
        places = {row.key: place for place, row in reversed(list(enumerate(self.rows)))}
        return [places[key] for key in keys]


@dataclass(frozen=True)
class Lineup:
    students: list[Answers]
    candidates: list[Answers]
    bases: list[Answers] = field(default_factory=list)  # the base model's, if they were given
    controls: list[Answers] = field(default_factory=list)  # of models that are known not to be the teacher
    groups: dict[str, str] = field(default_factory=dict)  # by candidate

    @property
    def roles(self) -> dict[Answers, str]:
        groups = {"student": self.students, "candidate": self.candidates, "base": self.bases, "control": self.controls}
        return {answers: role for role, group in groups.items() for answers in group}

    @property
    def names(self) -> list[str]:
        return [candidate.name for candidate in self.candidates]

    @property
    def fingerprint(self) -> str:
        return fingerprint([[role, each.name, fingerprint(each.rows)] for each, role in self.roles.items()])

    def shared_keys(self, student: Answers) -> list[int]:
        """The prompts that the student and every candidate answered."""
        files = [student, *self.candidates]
        if not all(each.has_prompts for each in files):
            return []
        return sorted(set.intersection(*({row.key for row in each.rows} for each in files)))


def folds(keys: np.ndarray, number: int) -> np.ndarray:
    """Assign each prompt to a fold by its key alone, so that all models' answers to it land in the same fold."""
    return draw(Use.FOLD, keys) % number


def read_lineup(
    students: Mapping[str, str | Path], teachers: Mapping[str, str | Path], config: MethodOptions
) -> Lineup:
    if len(teachers) < 2:
        raise TeacherCacheError(
            f"Attribution compares candidates, and got {len(teachers)}. Give two or more, each as --teacher NAME=FILE; "
            "a few unrelated models make the verdict surer."
        )
    given = config if isinstance(config, AttributeConfig) else AttributeConfig()
    controls, makers = by_name("--control", given.control or ()), groups_of(given.group or (), teachers)
    if both := sorted(controls.keys() & teachers.keys()):
        raise TeacherCacheError(f"{both[0]!r} is both a --teacher and a --control. Give it as one of them.")
    if len(makers) == len(teachers) and len(set(makers.values())) == 1 and not controls:
        raise TeacherCacheError("All candidates are in one --group. Add a candidate or a --control from outside it.")
    groups = [
        [read_answers(name, location, config) for name, location in group.items()]
        for group in (students, teachers, {} if given.base is None else {"base model": given.base}, controls)
    ]
    if not all(each.has_prompts for group in groups for each in group):
        groups = [[_keyed_by_row(each) for each in group] for group in groups]
    lineup = Lineup(groups[0], groups[1], groups[2], groups[3], makers)
    for student in lineup.students:
        for other in lineup.candidates + lineup.bases + lineup.controls:
            theirs = set(other.texts)
            if sum(text in theirs for text in student.texts) >= COPY * len(student.rows):
                raise TeacherCacheError(
                    f"The student {student.name} and {other.name!r} hold the same answers. "
                    "Give each model's own answers, in a file of its own."
                )
    return lineup


def _keyed_by_row(answers: Answers) -> Answers:
    """Key answers by row number. Files without prompts often list them in the same order, so it is the best guess."""
    return replace(answers, rows=[row._replace(key=row.item) for row in answers.rows])


def read_answers(name: str, location: str | Path, config: MethodOptions) -> Answers:
    empty = total = 0

    def filled() -> Iterator[Answer]:
        nonlocal empty, total
        for row in _rows(location, config):
            total += 1
            if not row.text:
                empty += 1
            elif row.item - empty >= MAX_ANSWERS and (config.limit or MAX_ANSWERS + 1) > MAX_ANSWERS:
                raise TeacherCacheError(f"{location} has over {MAX_ANSWERS:,} answers. Use a sample: --limit 5000.")
            else:
                yield row

    def lot(row: Answer) -> int:
        return int(draw(Use.ANSWER_SAMPLE, row.key)[0])

    rows = heapq.nsmallest(config.limit, filled(), lot) if config.limit else list(filled())
    if len(rows) < MIN_ANSWERS:
        raise TeacherCacheError(
            f"{location} gives {count(len(rows), 'answer')} ({empty:,} empty), and that is too few. "
            f"Use at least {MIN_ANSWERS}; a verdict usually takes several hundred."
        )
    say(f"{location}: {count(len(rows), 'answer')} from {count(total, 'row')} ({empty:,} empty and skipped).")
    return Answers(name, sorted(rows, key=lambda row: row.item), empty)


def _rows(location: str | Path, config: MethodOptions) -> Iterator[Answer]:
    column = config.prompt_column or _PROMPT
    for item, row in enumerate(read_location(location, [config.output_column, column], config.encoding)):
        plain = is_lines(row.source)
        text = row.text("text" if plain else config.output_column, "Name the column with --output-column.").strip()
        text = first_words(text, config.max_words) if config.max_words else text
        if len(text) > MAX_CHARACTERS:
            raise TeacherCacheError(
                f"{row.place}: the answer has over {MAX_CHARACTERS:,} characters. Remove it, or pass --max-words."
            )
        known = not plain and (config.prompt_column or row.find(column))
        prompt = row.text(column, "Name the column with --prompt-column.").strip() if known else ""
        key = xxhash.xxh3_64_intdigest(" ".join(prompt.split()).encode()) if prompt else item
        yield Answer(key, item, prompt or None, text)
