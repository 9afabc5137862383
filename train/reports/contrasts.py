"""Differences in accuracy between modes, with intervals that cover both the seeds and the pairs."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy.stats import t as student

from teachercache.train.reports.study import StudyResults


class Contrast(NamedTuple):
    sentences: int
    method: str
    against: str
    benchmark: str
    difference: float
    low: float | None  # None with a single seed
    high: float | None


def contrasts(study: StudyResults, methods: Sequence[str]) -> list[Contrast]:
    """Each method against each earlier one of another mode, at the same size."""
    found = []
    for benchmark in study.pairs if len({run.kd for run in study.runs.values()}) > 1 else ():
        groups: dict[int, dict[str, list[np.ndarray]]] = defaultdict(lambda: defaultdict(list))
        modes = {}
        for name, correct in study.answers(benchmark).items():
            if (run := study.runs.get(name)) and run.usual:
                groups[run.sentences][run.method].append(correct)
                modes[run.method] = run.kd
        for size, runs in groups.items():
            for against, method in combinations([each for each in methods if each in runs], 2):
                if modes[method] != modes[against]:
                    found.append(Contrast(size, method, against, benchmark, *difference(runs[method], runs[against])))
    return sorted(found, key=lambda x: (x.sentences, methods.index(x.against), methods.index(x.method)))


def difference(ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray]) -> tuple[float, float | None, float | None]:
    """The difference of two groups of runs, each run a vector of right and wrong, with its 95% interval.

    The variances from each group's seeds and from the pairs add up, with Satterthwaite's degrees of freedom. A
    bootstrap of three seeds would be far too narrow.
    """
    by_pair = np.mean(ours, 0) - np.mean(theirs, 0)
    samples, mean = [np.mean(ours, 1), np.mean(theirs, 1), by_pair], float(by_pair.mean())
    sizes = np.array([len(sample) for sample in samples])
    if sizes.min() < 2:
        return mean, None, None
    variances = np.array([sample.var(ddof=1) for sample in samples]) / sizes
    if not (total := variances.sum()):
        return mean, mean, mean
    reach = float(student.ppf(0.975, total**2 / (variances**2 / (sizes - 1)).sum()) * total**0.5)
    return mean, mean - reach, mean + reach
