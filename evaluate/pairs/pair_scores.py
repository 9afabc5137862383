"""Scores the pairs that a model has no stored score for, and stores them a block at a time."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from teachercache.errors import TeacherCacheError
from teachercache.evaluate.eval_options import CompareConfig, Convention
from teachercache.evaluate.pairs.benchmarks import Benchmark, Pair
from teachercache.evaluate.pairs.published import PUBLISHED
from teachercache.evaluate.scorer import Scorer, Span
from teachercache.results.run_folder import RunFolder
from teachercache.runtime.hashes import fingerprint
from teachercache.runtime.terminal import progress, say
from teachercache.text.tokens import start_token, token_ids

BLOCK = 2000  # pairs in a file, which is the most that a kill loses; prefixes are shared within one
_TABLE = "pair_scores"


class PairJob:
    """Scores one benchmark at one step of one model. Construction reads every pair, so bad input fails early.

    Pairs are scored in the order of `Benchmark.sample`, so what is stored is a fair sample even after a kill.
    """

    def __init__(self, benchmark: Benchmark, config: CompareConfig, folder: RunFolder, step: int) -> None:
        self.benchmark = benchmark
        self.convention = config.convention
        self.pairs = benchmark.sample(config.limit)
        self._folder = folder
        self._step = step
        prefix = _prefix(step, self.convention, benchmark.name)
        self._files = [file for file in folder.files(_TABLE) if file.match(f"{prefix}-??????.parquet")]
        stored: dict[str, dict[int, int]] = {}  # by task, each pair's item by its hash
        for file in self._files:
            for row in folder.read(_TABLE, file.stem):
                stored.setdefault(row["task"], {})[row["pair_hash"]] = row["item"]

        self._changed = _first_change(benchmark, stored)
        if self._changed and not config.rescore:
            raise TeacherCacheError(
                f"{self._changed} since {folder.name!r} was scored on {benchmark.name!r}. Pass --rescore to replace "
                "those scores. To keep them, rename the file, or give `tc eval` another --name."
            )
        # Stored pairs that are no sample of their task, as after the task has grown, would bias the view `scores`.
        self._unsampled = False
        for task, pairs in benchmark.tasks.items():
            done = stored.get(task, {}).keys()
            sample = pairs[: max(config.limit or len(pairs), len(done))]
            self._unsampled |= not done <= {pair.hash for pair in sample}
        if self._changed or self._unsampled:
            stored = {}
        self.missing = [pair for pair in self.pairs if pair.hash not in stored.get(pair.task, ())]

    def check(self, scorer: Scorer) -> None:
        """Refuse pairs that exceed the context. A token is at least a byte, so only long pairs are tokenised."""
        for pair in self.missing:
            if max(len(pair.good.encode()), len(pair.bad.encode())) + 4 > (scorer.context or math.inf):
                encode_pairs(scorer, [pair], self.benchmark.name, self.convention)

    def run(self, scorer: Scorer) -> None:
        """Score and store the missing pairs. The caller holds the folder's lock."""
        name = self.benchmark.name
        if self._unsampled and not self._changed:
            apart = f"{name}-unsampled"
            say(f"The stored scores on {name} are not of today's sample. They are kept as the benchmark {apart}.")
            rows = [row | {"benchmark": apart} for file in self._files for row in self._folder.read(_TABLE, file.stem)]
            store_scores(self._folder, self._step, 0, rows, self.benchmark.size)
        while self._files and (self._changed or self._unsampled):
            self._files.pop().unlink()
        first = int(self._files[-1].stem[-6:]) + 1 if self._files else 0
        with progress(f"Scoring {name}", len(self.missing), "pairs") as advance:
            for number, start in enumerate(range(0, len(self.missing), BLOCK), first):
                rows = score_pairs(scorer, self.missing[start : start + BLOCK], name, self.convention, advance)
                store_scores(self._folder, self._step, number, rows, self.benchmark.size)


def _first_change(benchmark: Benchmark, stored: dict[str, dict[int, int]]) -> str | None:
    """The first way in which a benchmark's files differ from what was scored."""
    for task, scored in stored.items():
        if task not in benchmark.tasks and benchmark.name in PUBLISHED:  # a folder may hold just some tasks
            continue
        pairs = {pair.item: pair for pair in benchmark.tasks.get(task, ())}
        for pair_hash, item in scored.items():
            if item not in pairs:
                return f"The task {task!r} has lost pairs"
            if pairs[item].hash != pair_hash:
                return f"{pairs[item].place} has changed"
    return None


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
        {
            "convention": convention,
            "benchmark": benchmark,
            "phenomenon": pair.phenomenon,
            "task": pair.task,
            "item": pair.item,
            "good_logprob": good,
            "bad_logprob": bad,
            "correct": good >= bad if convention == "harness" else good > bad,
            "pair_hash": pair.hash,
        }
        for pair, good, bad in zip(pairs, logprobs[::2], logprobs[1::2], strict=True)
    ]


def encode_pairs(scorer: Scorer, pairs: Sequence[Pair], benchmark: str, convention: Convention) -> list[Span]:
    """Tokenise the pairs as the convention does, alternating good and bad sentences."""
    tokenizer = scorer.tokenizer
    sentences = [(text, pair) for pair in pairs for text in (pair.good, pair.bad)]
    if convention != "paper":
        start = start_token(tokenizer)
        lead = " " if convention == "harness" else ""
        spans = [Span((start, *ids)) for ids in token_ids(tokenizer, [lead + text for text, _ in sentences])]
    elif benchmark == "linzen":  # Yamakoshi et al. score only the verb
        words = [text.split(" ")[: (pair.verb or 0) + 1] for text, pair in sentences]
        wholes = token_ids(tokenizer, [" ".join(each) for each in words])
        prefixes = token_ids(tokenizer, [" ".join(each[:-1]) for each in words])
        spans = [Span(tuple(ids), max(len(prefix), 1)) for ids, prefix in zip(wholes, prefixes, strict=True)]
    else:  # they add no BOS, and keep Zorro's line break
        end = "\n" if benchmark == "zorro" else ""
        spans = [Span(tuple(ids)) for ids in token_ids(tokenizer, [text + end for text, _ in sentences])]
    for span, (_, pair) in zip(spans, sentences, strict=True):
        if len(span.ids) <= (0 if convention == "paper" else 1):
            raise TeacherCacheError(f"{pair.place}: the model's tokenizer leaves a sentence empty. Remove the pair.")
        if scorer.context and len(span.ids) - 1 > scorer.context:
            raise TeacherCacheError(
                f"{pair.place}: a sentence needs {len(span.ids) - 1:,} positions, and the model's context has "
                f"{scorer.context:,}. Shorten or remove the pair."
            )
    return spans


def store_scores(folder: RunFolder, step: int, number: int, rows: Sequence[dict[str, Any]], size: int) -> None:
    """Write the rows as file `number` of their benchmark, which has `size` pairs in all."""
    stem = f"{_prefix(step, rows[0]['convention'], rows[0]['benchmark'])}-{number:06d}"
    folder.write(_TABLE, stem, [row | {"step": step, "benchmark_pairs": size} for row in rows])


def forget_scores(folder: RunFolder, after_step: int, last_step: float = math.inf) -> None:
    """Delete the scores after a step and up to another, as when a run resumes from an earlier checkpoint."""
    for file in folder.files(_TABLE):
        step = file.name.partition("-")[0]
        if step.isdecimal() and after_step < int(step) <= last_step:
            file.unlink()


def _prefix(step: int, convention: str, benchmark: str) -> str:
    return f"{step:09d}-{fingerprint([convention, benchmark])}"
