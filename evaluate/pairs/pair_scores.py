"""Scores the pairs that a model has no stored score for, and stores them a block at a time."""

import math
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

from teachercache.errors import TeacherCacheError
from teachercache.evaluate.eval_options import Convention
from teachercache.evaluate.pairs.benchmarks import Benchmark, Pair
from teachercache.evaluate.pairs.conventions import encode_pairs, is_right
from teachercache.evaluate.pairs.published import PUBLISHED
from teachercache.evaluate.scorer import Scorer
from teachercache.results.run_folder import RunFolder
from teachercache.runtime.hashes import fingerprint
from teachercache.runtime.terminal import progress

BLOCK = 2000  # pairs in a file, which is the most that a kill loses; prefixes are shared within one
_TABLE = "pair_scores"


class PairJob:
    """Scores one benchmark at one step of one model. Construction reads every pair, so bad input fails early.

    A task's stored pairs are always its first ones, so a count for each task says what is left to do.
    """

    def __init__(
        self,
        benchmark: Benchmark,
        convention: Convention,
        limit: int | None,
        folder: RunFolder,
        step: int,
        rescore: bool = False,
    ) -> None:
        self.benchmark, self.convention, self._limit = benchmark, convention, limit
        self._folder, self._step = folder, step
        prefix = _prefix(step, convention, benchmark.name)
        numbered = [file for file in folder.files(_TABLE) if re.fullmatch(rf"{prefix}-\d{{6}}", file.stem)]
        # Files after a missing one would break that rule, so their pairs are scored again.
        self._files = [file for place, file in enumerate(numbered) if file.stem == f"{prefix}-{place:06d}"]
        self.stranded = numbered[len(self._files) :]
        self.last_items: dict[str, int] = {}  # of the pairs that were asked for, by task
        stored = self._stored_hashes()
        sizes, change = self._survey(stored)
        if change and not rescore:
            raise TeacherCacheError(
                f"{change} since {folder.name!r} was scored on {benchmark.name!r}. Pass --rescore to replace those "
                "scores. To keep them, rename the file, or give `tc eval` another --name."
            )
        self._stale = bool(change)
        self._done = Counter({} if change else {task: len(hashes) for task, hashes in stored.items()})
        self.missing = sum(max(min(size, limit or size) - self._done[task], 0) for task, size in sizes.items())
        self.size = whole_size(benchmark.name, sizes)

    def check(self, scorer: Scorer) -> None:
        """Refuse pairs that exceed the context. A token is at least a byte, so only long pairs are tokenised."""
        for pair in self._pending() if scorer.context else ():
            if max(len(pair.good.encode()), len(pair.bad.encode())) + 4 > (scorer.context or 0):
                encode_pairs(scorer, [pair], self.benchmark.name, self.convention)

    def run(self, scorer: Scorer) -> None:
        """Score and store the missing pairs. The caller holds the folder's lock."""
        while self.stranded:
            self.stranded.pop().unlink()
        while self._stale and self._files:
            self._files.pop().unlink()
        pending, number = self._pending(), len(self._files)
        with progress(f"Scoring {self.benchmark.name}", self.missing, "pairs") as advance:
            while block := list(islice(pending, BLOCK)):
                rows = score_pairs(scorer, block, self.benchmark.name, self.convention, advance)
                store_scores(self._folder, self._step, number, rows, self.size)
                number += 1

    def _stored_hashes(self) -> dict[str, Sequence[int]]:
        hashes: dict[str, Any] = defaultdict(lambda: array("Q"))
        for file in self._files:
            for row in self._folder.read(_TABLE, file.stem):
                hashes[row["task"]].append(row["pair_hash"])
        return dict(hashes)

    def _survey(self, stored: dict[str, Sequence[int]]) -> tuple[Counter[str], str | None]:
        """The size of each task, and the first way in which the files differ from what was scored."""
        sizes: Counter[str] = Counter()
        change = None
        for pair in self.benchmark.read():
            place, hashes = sizes[pair.task], stored.get(pair.task, ())
            if not change and place < len(hashes) and hashes[place] != pair.hash:
                change = f"{pair.place} has changed"
            if self._limit is None or place < self._limit:
                self.last_items[pair.task] = pair.item
            sizes[pair.task] += 1
        for task, hashes in stored.items():
            left_out = task not in sizes and self.benchmark.name in PUBLISHED  # a folder may hold just some tasks
            if sizes[task] < len(hashes) and not left_out:
                change = change or f"The task {task!r} has lost pairs"
        return sizes, change

    def _pending(self) -> Iterator[Pair]:
        skip = self._done.copy()
        for pair in self.benchmark.first(self._limit):
            skip[pair.task] -= 1
            if skip[pair.task] < 0:
                yield pair


def whole_size(benchmark: str, sizes: Counter[str]) -> int:
    """The number of pairs that a score must cover to count as complete."""
    return max(sizes.total(), PUBLISHED[benchmark].pairs if benchmark in PUBLISHED else 0)


def score_pairs(
    scorer: Scorer,
    pairs: Sequence[Pair],
    benchmark: str,
    convention: Convention,
    advance: Callable[[float], None] = lambda _: None,
) -> list[dict[str, Any]]:
    """Score the pairs and return their rows of `pair_scores`."""
    spans = encode_pairs(scorer, pairs, benchmark, convention)
    logprobs = scorer.logprobs(spans, lambda share: advance(share * len(pairs)))
    return [
        {"convention": convention, "benchmark": benchmark, "phenomenon": pair.phenomenon, "task": pair.task}
        | {"item": pair.item, "good_logprob": good, "bad_logprob": bad}
        | {"correct": is_right(good, bad, convention), "pair_hash": pair.hash}
        for pair, good, bad in zip(pairs, logprobs[::2], logprobs[1::2], strict=True)
    ]


def store_scores(folder: RunFolder, step: int, number: int, rows: Sequence[dict[str, Any]], size: int) -> None:
    """Write the rows as file `number` of their benchmark, which has `size` pairs in all."""
    stem = f"{_prefix(step, rows[0]['convention'], rows[0]['benchmark'])}-{number:06d}"
    folder.write(_TABLE, stem, [row | {"step": step, "benchmark_pairs": size} for row in rows])


def forget_scores(folder: RunFolder, after_step: int, last_step: float = math.inf) -> None:
    """Delete the scores after a step and up to another, as when a run resumes from an earlier checkpoint."""
    for file in folder.files(_TABLE):
        if (step := file.name.partition("-")[0]).isdecimal() and after_step < int(step) <= last_step:
            file.unlink()


def _prefix(step: int, convention: str, benchmark: str) -> str:
    return f"{step:09d}-{fingerprint([convention, benchmark])}"
