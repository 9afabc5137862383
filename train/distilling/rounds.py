"""On-policy rounds: the student answers, the teacher is cached on those answers, and the same run goes on with them."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice, pairwise
from pathlib import Path

import numpy as np

from teachercache.batches.batch import NO_TARGET, Batch
from teachercache.cache.reader import TeacherCache
from teachercache.generation.batching import Draft
from teachercache.generation.decoder import Decoder
from teachercache.generation.generate_options import GenerateConfig
from teachercache.model.constraints import Constraint
from teachercache.model.packed import PackedModel
from teachercache.model.prefixes import SAMPLE_ROWS
from teachercache.options import Role
from teachercache.runtime.draws import Use, permutation
from teachercache.runtime.files import write_whole
from teachercache.runtime.terminal import count, say, silenced
from teachercache.text.sequences import Sequences, read_sequences
from teachercache.text.text_layout import TextLayout
from teachercache.train.run.feed import Feed
from teachercache.train.train_options import ResolvedConfig

NEW_SHARE = 0.25  # new answers for each row of a round's steps. They fill half of the rows, so each is seen twice
ANSWER_TOKENS = 256
OPENING_TOKENS = 8  # of a plain text, from which the student goes on
ANSWER_COST = 2.5  # a token of generation, in tokens of a forward pass
STEP_COST = 128  # a step of generation beside that, however few answers it has


@dataclass(frozen=True)
class Rounds:
    number: int
    teach: Callable[[Sequences, Path], TeacherCache]  # caches the teacher on some rows, in a folder
    teacher_parameters: int
    constraint: Constraint | None = None

    def slowdown(self, student: PackedModel, training_cost: float) -> float:
        """How many times as long the run takes with them. A token of training costs so many of a forward pass."""
        cost = ANSWER_COST + self.teacher_parameters / student.model.num_parameters()
        return 1 + self.number / (self.number + 1) * NEW_SHARE * cost / training_cost

    def overhead(self, answer_tokens: float) -> float:
        """What they cost in a run of any length, in tokens of a forward pass. A round lasts as its longest answer."""
        return self.number * min(2 * answer_tokens, ANSWER_TOKENS) * STEP_COST


class OnPolicyFeed(Feed):
    """The steps fall into equal stretches. Each but the first mixes a round's answers with the fixed rows."""

    def __init__(self, fixed: Feed, rounds: Rounds, student: PackedModel, layout: TextLayout, folder: Path) -> None:
        super().__init__(fixed.sources, fixed.rows, fixed.ranks, fixed.teacher)
        self._rounds = rounds
        self._student = student
        self._layout = layout
        self._folder = folder

    def from_step(self, done: int, config: ResolvedConfig) -> Iterator[tuple[Batch, ...]]:
        edges = np.linspace(0, config.steps, self._rounds.number + 2, dtype=int).tolist()
        for number, (start, stop) in enumerate(pairwise(edges)):
            if stop <= max(done, start):
                continue
            feed = Feed(self.sources, self.rows, self.ranks, self.teacher)
            if number:
                cache = self._cache(number, max(round(NEW_SHARE * (stop - start) * config.batch_size), 1), config.seed)
                weights = [*map(len, self.rows), self.size]
                feed = Feed([*self.sources, cache], [*self.rows, range(len(cache))], self.ranks, self.teacher, weights)
            yield from islice(feed.from_step(max(done, start), config), stop - max(done, start))

    def _cache(self, number: int, rows: int, seed: int) -> TeacherCache:
        """A round's cache. Its answers are stored, so a run that resumes inside the round has the same ones."""
        answers = self._folder / f"round-{number}.jsonl"
        if not answers.exists():
            say(f"Round {number} of {self._rounds.number}: the student writes {count(rows, 'answer')}.")
            write_whole(answers, "".join(map(_as_line, self._answers(number, rows, seed))).encode())
        with silenced():
            layout = self._layout.changed(targets="assistant", **dict.fromkeys(self._layout.options.names(Role.COLUMN)))
            return self._rounds.teach(read_sequences([answers], layout), self._folder / f"round-{number}")

    def _answers(self, number: int, rows: int, seed: int) -> list[Draft]:
        places = [(source, row) for source, kept in zip(self.sources, self.rows, strict=True) for row in kept]
        drafts = []
        for key, index in enumerate(np.resize(permutation(len(places), Use.ANSWER_SAMPLE, seed, number), rows)):
            source, record = places[index]
            [row] = source.read(record, record + 1, ())
            prompt = row.arrays["input_ids"][
                : row.target_start + 1 if row.target_start else min(OPENING_TOKENS, row.length)
            ]
            room = min(ANSWER_TOKENS, self._layout.options.max_length - len(prompt))
            drafts.append(Draft(number * rows + key, prompt.tolist(), room, self._layout.stop_ids, False))
        sample = [draft.prompt for draft in drafts[:SAMPLE_ROWS]]
        config = GenerateConfig(temperature=1, seed=seed)
        decoder = Decoder(self._student.eval().model, config, sample, self._rounds.constraint)
        for first in range(0, rows, decoder.group):
            list(decoder.finish(drafts[first : first + decoder.group]))
        return drafts


def _as_line(draft: Draft) -> str:
    labels = [NO_TARGET] * len(draft.prompt) + draft.tokens
    return json.dumps({"input_ids": draft.prompt + draft.tokens, "labels": labels}) + "\n"
