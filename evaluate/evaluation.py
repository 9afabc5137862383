"""`tc eval` and `tc compare` as functions."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from teachercache.errors import TeacherCacheError
from teachercache.evaluate.agreement import AgreementJob
from teachercache.evaluate.alignment import AlignmentJob
from teachercache.evaluate.eval_options import CompareConfig, EvalConfig
from teachercache.evaluate.pairs.benchmarks import Benchmark, find_benchmarks
from teachercache.evaluate.pairs.pair_scores import PairJob
from teachercache.evaluate.pairs.summary import Difference, Score, accuracies, differences
from teachercache.evaluate.perplexity import PerplexityJob
from teachercache.evaluate.subject import Subject
from teachercache.evaluate.task_scores import TaskJob
from teachercache.model.finding import with_inputs_found
from teachercache.runtime.terminal import say
from teachercache.storage.work import BusyError


@dataclass(frozen=True)
class Evaluation:
    run: str
    step: int
    convention: str
    scores: list[Score]
    perplexity: dict[str, Any] | None  # its row of `perplexities`
    alignment: dict[str, Any] | None  # its row of `alignments`
    agreement: dict[str, Any] | None = None  # its row of `agreements`
    task: dict[str, Any] | None = None  # the fields of `TaskScores`, and the `page`


@dataclass(frozen=True)
class Comparison:
    a: str
    b: str
    convention: str
    differences: list[Difference]


def evaluate(
    model: str | Path, config: EvalConfig, results: str | Path = "results", *, seen: np.ndarray | None = None
) -> Evaluation:
    """Score a run, a folder or a Hub id. What is stored already is not computed again.

    Perplexity also leaves out the texts whose `perplexity.text_hashes` are in `seen`.
    """
    check_measures(config)
    benchmarks = find_benchmarks(config, config.encoding)
    subject = Subject(str(model), config, results, config.name, config.revision)
    perplexity = None if config.perplexity is None else PerplexityJob(config.perplexity, config, subject, seen)
    aligns = config.alignment or config.teacher is not None
    alignment = AlignmentJob(benchmarks[0], with_inputs_found(config, results), subject) if aligns else None
    agreement = None if config.from_cache is None else AgreementJob(config.from_cache, subject)
    task = None if config.test is None else TaskJob(config.test, config, subject, results)
    with _scored(subject, benchmarks, config) as jobs:
        measures = [job.run() if job else None for job in (perplexity, alignment, agreement, task)]
    scores = [score for job in jobs for score in accuracies(subject, job, results)]
    return Evaluation(subject.folder.name, subject.step, config.convention, scores, *measures)


def check_measures(config: EvalConfig) -> None:
    """Refuse a config that no model could be scored with. It reads no file."""
    if config.pairs or any(folder is not None for folder in (config.blimp, config.zorro, config.linzen)):
        return
    if config.alignment or config.teacher is not None:
        raise TeacherCacheError(
            "Alignment is measured on the good sentences of minimal pairs. Give --blimp, --zorro, --linzen or --pairs."
        )
    if config.perplexity is None and config.from_cache is None and config.test is None:
        raise TeacherCacheError(
            "Nothing to score. Give --test, --blimp, --zorro, --linzen, --pairs, --perplexity or --from-cache."
        )


def compare(
    a: str | Path, b: str | Path, config: CompareConfig | None = None, results: str | Path = "results"
) -> Comparison:
    """Compare two models' accuracy (A − B). Score the config's benchmarks first; with none, use stored scores."""
    config = config or CompareConfig()
    benchmarks = find_benchmarks(config, config.encoding)
    first = Subject(str(a), config, results)
    second = Subject(str(b), config, results)
    for subject in (first, second):
        if benchmarks:
            with _scored(subject, benchmarks, config):
                subject.unload()
            continue
        if subject.folder.files("pair_scores") and Path(subject.source.name).exists():  # it may have been replaced
            subject.identify()
            subject.unload()
        if not subject.folder.files("pair_scores"):
            raise TeacherCacheError(
                f"{results} holds no pair scores of {subject.folder.name!r}. Check the name, or give --blimp, "
                "--zorro, --linzen or --pairs to score it now."
            )
    asked: Sequence[Benchmark | None] = benchmarks or [None]
    rows = [row for benchmark in asked for row in differences(first, second, config, results, benchmark)]
    if not rows:
        raise TeacherCacheError(
            f"{first.folder.name!r} and {second.folder.name!r} have no scored pair in common under --convention "
            f"{config.convention}. Give --blimp, --zorro, --linzen or --pairs to score both now."
        )
    return Comparison(first.folder.name, second.folder.name, config.convention, rows)


@contextmanager
def _scored(subject: Subject, benchmarks: Sequence[Benchmark], config: CompareConfig) -> Iterator[list[PairJob]]:
    """Check all input, then take the subject's lock and score. Bad input leaves nothing behind."""
    identity = subject.identify()
    folder = subject.folder
    files = folder.files("pair_scores")
    jobs = [PairJob(benchmark, config, folder, subject.step) for benchmark in benchmarks]
    for job in jobs:
        if job.missing:
            job.check(subject.scorer)
    with folder.locked():
        if folder.files("pair_scores") != files:
            raise BusyError(f"Another process has just scored {folder.name!r}. Run the same command again.")
        if identity:
            subject.claim(identity)
        for job in jobs:
            if job.missing:
                job.run(subject.scorer)
            else:
                say(f"Using the stored scores of {folder.name!r} on {job.benchmark.name}.")
        yield jobs
