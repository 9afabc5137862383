"""The numbers of each figure and table of the report, or which runs a figure still needs."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations, pairwise
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from teachercache.errors import TeacherCacheError
from teachercache.evaluate.intervals import mean_interval
from teachercache.train.reports.study import MODES, PERPLEXITY, StudyResults, Value

SENTENCES = "sentences"
CURVES = {"ce": "training CE", "val_ce": "validation CE"}
PAPER_SIZE = 100_000  # of its Figure 3


class Point(NamedTuple):
    panel: str
    method: str
    x: float | str
    value: float  # the mean of its runs
    low: float | None = None
    high: float | None = None
    runs: int = 1


@dataclass(frozen=True)
class Chart:
    stem: str
    title: str
    x: str
    points: list[Point]
    needs: str  # what to run where there are no points
    teachers: list[Value] = field(default_factory=list)
    banded: bool = True  # or a point for each run


class Need(NamedTuple):
    measure: str
    level: float
    source: str  # of the level
    method: str
    sentences: int | None  # None where no size reached the level
    at_most: bool  # the smallest size reached it already


class Contrast(NamedTuple):
    sentences: int
    method: str
    against: str
    benchmark: str
    difference: float
    low: float | None  # None with a single seed
    high: float | None


def charts(study: StudyResults) -> list[Chart]:
    def by_size(stem: str, title: str, values: Sequence[Value], needs: str) -> Chart:
        runs = study.of_runs(values)
        points = summarise(Point(each.panel, run.method, run.sentences, each.value) for run, each in runs if run.usual)
        return Chart(stem, title, SENTENCES, points, needs, [each for each in values if each.run in study.teachers])

    scores = "Score the runs with tc eval, or give the sweep an [eval] table"
    phenomena = study.accuracies("phenomenon", "blimp")
    return [
        by_size("figure-2", "Figure 2. Scores by the size of the corpus", study.overall, f"{scores}."),
        _modes(study),
        _weights(study),
        by_size("figure-s2", "Figure S2. Distance from the teacher", study.alignments, f"{scores}, with alignment."),
        by_size("figure-s3", "Figure S3. BLiMP by task", study.accuracies("task", "blimp"), f"{scores}, with blimp."),
        by_size("figure-s4", "Figure S4. BLiMP by phenomenon", phenomena, f"{scores}, with blimp."),
        by_size("figure-s5", "Figure S5. Zorro by task", study.accuracies("task", "zorro"), f"{scores}, with zorro."),
        _curves(study),
    ]


def summarise(points: Iterable[Point]) -> list[Point]:
    """Average the runs at each point. With two or more, add the 95% percentile bootstrap interval of the mean."""
    groups = defaultdict(list)
    for point in points:
        groups[point[:3]].append(point.value)
    means = []
    for (panel, method, x), values in groups.items():
        low, high = mean_interval(values) if len(values) > 1 else (None, None)
        means.append(Point(panel, method, x, float(np.mean(values)), low, high, len(values)))
    return means


def sentences_needed(chart: Chart, targets: Mapping[str, float]) -> list[Need]:
    """Find where each method reaches a target in Figure 2. Defaults: the best undistilled mean, and the teacher."""
    lines: dict[str, dict[str, list[Point]]] = defaultdict(lambda: defaultdict(list))
    for point in sorted(chart.points, key=lambda point: point.x):
        lines[point.panel][point.method].append(point)
    if unknown := sorted(set(targets) - set(lines)):
        known = ", ".join(lines) or "none"
        raise TeacherCacheError(f"--target {unknown[0]}: no run has that score. Choose from: {known}.")
    needs = []
    for measure, methods in lines.items():
        sign = -1 if measure == PERPLEXITY else 1
        plain = [sign * x.value for name, line in methods.items() if name.startswith(MODES["none"]) for x in line]
        levels = {"the best without distillation": sign * max(plain)} if plain else {}
        levels |= {each.run: each.value for each in chart.teachers if each.panel == measure}
        for source, level in ({"--target": targets[measure]} if measure in targets else levels).items():
            for name, line in methods.items():
                needs.append(Need(measure, level, source, name, *_crossing(line, level, sign)))
    return needs


def _crossing(line: Sequence[Point], level: float, sign: int) -> tuple[int | None, bool]:
    """Find the size at which the means first reach the level, interpolating linearly in log size."""
    if sign * line[0].value >= sign * level:
        return int(line[0].x), True
    for a, b in pairwise(line):
        if sign * b.value >= sign * level:
            share = (level - a.value) / (b.value - a.value)
            return round(math.exp((1 - share) * math.log(float(a.x)) + share * math.log(float(b.x)))), False
    return None, False


def _modes(study: StudyResults) -> Chart:
    scored = [(run, each) for run, each in study.of_runs(study.overall) if run.usual]
    sizes = Counter(run.sentences for run, _ in scored if run.kd == "both")
    size = max(sizes, key=lambda each: (sizes[each], each == PAPER_SIZE, each), default=None)
    points = [Point(each.panel, run.method, run.method, each.value) for run, each in scored if run.sentences == size]
    title = "Figure 3. Both losses together" + (f", at {size:,} sentences" if size else "")
    teachers = [each for each in study.overall if each.run in study.teachers]
    return Chart("figure-3", title, "mode", points, 'Train and score a run with kd = "both".', teachers, banded=False)


def _weights(study: StudyResults) -> Chart:
    points = []
    teachers = []
    sizes = {}
    for kd in ("logits", "attention"):
        scored = [(run, each) for run, each in study.of_runs(study.overall) if run.kd == kd]
        tried = Counter(size for size, _ in {(run.sentences, run.options[f"alpha_{kd}"]) for run, _ in scored})
        size = max(tried, key=lambda each: (tried[each], each), default=0)
        if tried[size] > 1:
            sizes[kd] = size
            for run, each in (pair for pair in scored if pair[0].sentences == size):
                points.append(Point(f"{kd}: {each.panel}", run.method, run.options[f"alpha_{kd}"], each.value))
            teachers += [x._replace(panel=f"{kd}: {x.panel}") for x in study.overall if x.run in study.teachers]
    title = "Figure S1. The weight α" + "".join(f", of {kd} at {size:,} sentences" for kd, size in sizes.items())
    needs = "Train and score runs of one size with several values of alpha_logits or alpha_attention."
    return Chart("figure-s1", title, "α", points, needs, teachers, banded=False)


def _curves(study: StudyResults) -> Chart:
    points = []
    for row in sorted(study.curves, key=lambda x: (x["name"] not in CURVES, x["name"], study.runs[x["run"]].sentences)):
        run = study.runs[row["run"]]
        metric = CURVES.get(row["name"], row["name"].removeprefix("accuracy_"))
        if run.usual:
            points.append(Point(f"{metric}: {run.sentences:,} sentences", run.method, row["step"], row["value"]))
    return Chart("learning-curves", "Learning curves", "step", summarise(points), "Train a run.")


def contrasts(study: StudyResults, methods: Sequence[str]) -> list[Contrast]:
    """Each method against each earlier one of another mode, at the same size."""
    found = []
    for benchmark in study.pairs if len({run.kd for run in study.runs.values()}) > 1 else ():
        groups: dict[int, dict[str, list[np.ndarray]]] = defaultdict(lambda: defaultdict(list))
        modes = {}
        for name, correct in study.answers(benchmark).items():
            run = study.runs.get(name)
            if run and run.usual:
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
    mean = float(by_pair.mean())
    samples = [np.mean(ours, 1), np.mean(theirs, 1), by_pair]
    sizes = np.array([len(sample) for sample in samples])
    if sizes.min() < 2:
        return mean, None, None
    variances = np.array([sample.var(ddof=1) for sample in samples]) / sizes
    total = variances.sum()
    radius = float(stdtrit(total**2 / (variances**2 / (sizes - 1)).sum(), 0.975) * total**0.5) if total else 0.0
    return mean, mean - radius, mean + radius
