"""Stored pair scores by benchmark and phenomenon, with 95% intervals over pairs."""

from dataclasses import dataclass
from pathlib import Path

from teachercache.evaluate.eval_options import CompareConfig
from teachercache.evaluate.intervals import mean_interval, wilson
from teachercache.evaluate.pairs.benchmarks import Benchmark
from teachercache.evaluate.pairs.pair_scores import PairJob
from teachercache.evaluate.subject import Subject
from teachercache.results.views import sql

# Each query ends with a row for the whole benchmark, whose phenomenon is null.
_ACCURACY = """
SELECT phenomenon, count(*) AS n, count(*) FILTER (correct) AS hits,
       count(*) FILTER (good_logprob = bad_logprob) AS ties
FROM pair_scores JOIN (SELECT unnest($5) AS task, unnest($6::UBIGINT[]) AS last_hash) USING (task)
WHERE run = $1 AND step = $2 AND convention = $3 AND benchmark = $4 AND pair_hash <= last_hash
GROUP BY ROLLUP (phenomenon) ORDER BY phenomenon NULLS LAST
"""
_PAIRED = """
WITH shared AS (
    SELECT benchmark, task, a.phenomenon, a.correct AS a, b.correct AS b, a.benchmark_pairs
    FROM pair_scores a JOIN pair_scores b USING (convention, benchmark, task, item, pair_hash)
    WHERE a.run = $1 AND a.step = $2 AND b.run = $3 AND b.step = $4 AND convention = $5
      AND ($6::VARCHAR IS NULL OR (benchmark = $6 AND list_contains($7::VARCHAR[], task)))
    QUALIFY row_number() OVER (PARTITION BY benchmark, task ORDER BY pair_hash) <= $8
)
SELECT benchmark, phenomenon, count(*) AS n, max(benchmark_pairs) AS size,
       avg(a::INT) AS a, avg(b::INT) AS b, count(*) FILTER (a > b) AS only_a, count(*) FILTER (b > a) AS only_b
FROM shared GROUP BY benchmark, ROLLUP (phenomenon) ORDER BY benchmark, phenomenon NULLS LAST
"""


@dataclass(frozen=True)
class Score:
    benchmark: str
    phenomenon: str | None  # None for the whole benchmark
    n: int
    accuracy: float
    low: float
    high: float
    ties: int
    partial: bool  # whether some of the benchmark's pairs were left out


@dataclass(frozen=True)
class Difference:
    benchmark: str
    phenomenon: str | None
    n: int
    accuracy_a: float
    accuracy_b: float
    difference: float  # a − b
    low: float
    high: float
    partial: bool


def accuracies(subject: Subject, job: PairJob, results: str | Path) -> list[Score]:
    """Compute accuracies over only the pairs that the job asked for, even if more are stored."""
    name = job.benchmark.name
    last_hashes = {pair.task: pair.hash for pair in job.pairs}  # a sample is the lowest hashes of each task
    parameters = [subject.folder.name, subject.step, job.convention, name, list(last_hashes), [*last_hashes.values()]]
    rows = sql(_ACCURACY, results, parameters).to_pylist()
    partial = rows[-1]["n"] < job.benchmark.size
    return [
        Score(name, phenomenon, n, hits / n, *wilson(hits, n), ties, partial)
        for phenomenon, n, hits, ties in map(dict.values, rows)
    ]


def differences(
    a: Subject, b: Subject, config: CompareConfig, results: str | Path, benchmark: Benchmark | None
) -> list[Difference]:
    """Compute A − B on the pairs that both have scores for, in the tasks of one benchmark or else in all."""
    only = [benchmark.name, list(benchmark.tasks)] if benchmark else [None, None]
    parameters = [a.folder.name, a.step, b.folder.name, b.step, config.convention, *only, config.limit or 2**62]
    rows = sql(_PAIRED, results, parameters).to_pylist()
    partial = {row["benchmark"]: row["n"] < row["size"] for row in rows if row["phenomenon"] is None}
    found = []
    for name, phenomenon, n, _, ours, theirs, won, lost in map(dict.values, rows):
        low, high = mean_interval([1, -1, 0], [won, lost, n - won - lost])
        found.append(Difference(name, phenomenon, n, ours, theirs, (won - lost) / n, low, high, partial[name]))
    return found
