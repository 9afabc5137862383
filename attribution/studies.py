"""`tc attribute-study` as a function: the tables and figures of Wadhwa et al., for students with known teachers."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score, roc_curve
from sklearn.preprocessing import scale

from teachercache.attribution.attribute_options import Method, StudyConfig
from teachercache.attribution.features.answers import folds, read_lineup
from teachercache.attribution.inquiry import Inquiry, inquire
from teachercache.attribution.methods.scores import CLASSIFIERS, SIMILARITIES, obstacle
from teachercache.attribution.pages import drawings
from teachercache.attribution.pages.verdict_page import PAGES
from teachercache.errors import TeacherCacheError
from teachercache.evaluate.intervals import interval, keyed_weights
from teachercache.results.rendering import check_replaceable, write_image, write_page, write_table
from teachercache.runtime.draws import Use, draw
from teachercache.runtime.terminal import say

SUPPORTS = (50, 200, 1000, 2000)
_NEEDS = {
    "figure-2": "Figure 2 needs --method perplexity.",
    "figure-3": "Figure 3 needs --method cosine or bertscore, and students of two teachers.",
    "figure-5": "Figure 5 needs --method cosine.",
}


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[Sequence[Any]]


@dataclass(frozen=True)
class Study:
    run: str
    tables: dict[str, Table]  # by the stem of its CSV file
    page: Path


def study(
    students: Sequence[tuple[str, str | Path]],
    teachers: Mapping[str, str | Path],
    out: str | Path,
    config: StudyConfig | None = None,
    results: str | Path = "results",
) -> Study:
    """Evaluate the methods on (teacher name, answers file) students. Write a page, tables and plots to `out`."""
    config, page = config or StudyConfig(), Path(out).expanduser().absolute() / "index.html"
    check_replaceable(page)
    if not page.exists() and any(page.parent.glob("*")):
        raise TeacherCacheError(f"--out {out} holds other files. Choose an empty folder.")
    if unknown := sorted(set(config.method or ()) - set(get_args(Method))):
        raise TeacherCacheError(f"--method {unknown[0]!r} is unknown. Choose from: {', '.join(get_args(Method))}.")
    named = _name_students(students, teachers)
    lineup = read_lineup({name: file for name, (_, file) in named.items()}, teachers, config)
    obstacles = {} if config.method else {method: obstacle(method, lineup, config) for method in get_args(Method)}
    methods = list(dict.fromkeys(config.method or [method for method, fault in obstacles.items() if not fault]))
    for fault in (missing := list(filter(None, obstacles.values()))):
        say(f"Left out: {fault}")
    truth = {name: teacher for name, (teacher, _) in named.items()}
    inquiry = inquire("attribute-study", lineup, methods, config, results, truth)
    outcomes = _Outcomes(inquiry, list(truth.values()))
    tables = {stem: table for stem, table in outcomes.tables() if table.rows}
    figures = {stem: (title, image) for stem, title, image in outcomes.figures()}
    for needs in (needs for stem, needs in _NEEDS.items() if stem not in figures):
        say(f"Not drawn: {needs}")
        missing.append(needs)
    shown = {"tables": tables, "figures": figures, "missing": missing, "chance": 1 / len(teachers)}
    write_page(page, PAGES, "study.html", run=inquiry.folder.name, **shown)
    for stem, table in tables.items():
        write_table(page.with_name(f"{stem}.csv"), table.header, table.rows)
    for stem, (_, image) in figures.items():
        write_image(page.with_name(f"{stem}.svg"), image)
    return Study(inquiry.folder.name, tables, page)


def _name_students(
    students: Sequence[tuple[str, str | Path]], teachers: Mapping[str, Any]
) -> dict[str, tuple[str, str | Path]]:
    if not students:
        raise TeacherCacheError("A study needs students. Give each as --student TEACHER=FILE.")
    named = {}
    for number, (teacher, file) in enumerate(students):
        if teacher not in teachers:
            raise TeacherCacheError(f"--student: {teacher!r} is no candidate. Use: {', '.join(teachers)}.")
        siblings = [i for i, (other, _) in enumerate(students) if other == teacher]
        label = f"student {siblings.index(number) + 1}" if len(siblings) > 1 else "student"
        named[f"{label} of {teacher}"] = teacher, file
    return named


class _Outcomes:
    """Builds a study's tables and plots from all students' scores and their true teachers."""

    def __init__(self, inquiry: Inquiry, teachers: list[str]) -> None:
        self._inquiry, self._teachers, self._names = inquiry, teachers, inquiry.lineup.names
        self._students = [student.name for student in inquiry.lineup.students]
        self._complete = [method for method, scores in inquiry.scores.items() if scores[0].candidates == self._names]

    def tables(self) -> Iterator[tuple[str, Table]]:
        scores, findings = self._inquiry.scores, self._inquiry.findings
        measures = [method for method in SIMILARITIES if method in scores]
        means = [
            [student, name, *(float(scores[method][i].values[:, j].mean()) for method in measures)]
            for i, student in enumerate(self._students if measures else ())
            for j, name in enumerate(self._names)
        ]
        yield "table-1", Table("Table 1: mean similarity", ["student", "candidate", *measures], [*means])

        title, header = "Table 2: accuracy on single answers", ["method", "answers", "accuracy", "low", "high"]
        yield "table-2", Table(title, header, [self._accuracy(method) for method in self._complete])

        hits = {method: self._hits(method)[0] for method in CLASSIFIERS if method in scores}
        supports = [n for n in SUPPORTS if n <= min(map(len, hits.values()), default=0)]
        rows = [[method, *(float(each[:n].mean()) for n in supports)] for method, each in hits.items() if supports]
        title = "Table 3: accuracy by the number of test answers"
        yield "table-3", Table(title, ["method", *map(str, supports)], [*rows])

        counts = []
        for method, each in findings.items():
            pairs = list(zip(each, self._teachers, strict=True))
            right, silent = sum(f.verdict == t for f, t in pairs), sum(f.verdict is None for f in each)
            counts.append([method, right, len(each) - right - silent, silent, sum(t in f.shortlist for f, t in pairs)])
        header = ["method", "right", "wrong name", "no name", "teacher shortlisted"]
        yield "verdicts", Table("Verdicts on whole students", header, [*counts])

    def figures(self) -> Iterator[tuple[str, str, bytes]]:
        scores = self._inquiry.scores
        if each := scores.get("perplexity"):
            rows = zip(self._students, self._teachers, each, strict=True)
            image = drawings.perplexities({name: (t, np.exp(-s.values)) for name, t, s in rows}, each[0].candidates)
            yield "figure-2", "Figure 2: perplexity under each candidate, the true teacher in blue", image
        if len(set(self._teachers)) > 1 and (measures := [method for method in SIMILARITIES if method in scores]):
            image = drawings.roc_curves({method: self._curves(method) for method in measures})
            yield "figure-3", "Figure 3: one teacher against the rest, from similarity alone", image
        if each := scores.get("cosine"):
            means = [(s.values.mean(0), self._names.index(t)) for s, t in zip(each, self._teachers, strict=True)]
            bars = [(values[true], np.delete(values, true).mean()) for values, true in means]
            image = drawings.true_and_other(dict(zip(self._students, bars, strict=True)))
            yield "figure-5", "Figure 5: similarity to the true teacher and to the others", image
        if self._complete:
            panels = {method: np.stack([s.votes.mean(0) for s in scores[method]]) for method in self._complete}
            image = drawings.grids(panels, self._students, self._names, "the candidate that an answer goes to")
            yield "confusion", "Confusion matrices", image

    def _keys(self, method: str) -> np.ndarray:
        pairs = zip(self._inquiry.lineup.students, self._inquiry.scores[method], strict=True)
        return np.concatenate([student.keys[scores.places] for student, scores in pairs])

    def _hits(self, method: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the true teacher's share of each answer's vote, and the prompt keys. Any prefix is balanced."""
        pairs = zip(self._inquiry.scores[method], self._teachers, strict=True)
        hits = np.concatenate([scores.votes[:, self._names.index(teacher)] for scores, teacher in pairs])
        order = np.argsort(draw(Use.ANSWER_SAMPLE, keys := self._keys(method)), kind="stable")
        return hits[order], keys[order]

    def _accuracy(self, method: str) -> Sequence[Any]:
        hits, keys = self._hits(method)
        return [method, len(hits), float(hits.mean()), *interval(keyed_weights(keys) @ hits).tolist()]

    def _curves(self, method: str) -> dict[str, tuple[np.ndarray, np.ndarray, float]]:
        """Each teacher's ROC curve, from a regression on similarity to it, fitted on the other half of the prompts."""
        each, half = self._inquiry.scores[method], folds(self._keys(method), 2) == 0
        values = scale(np.concatenate([scores.values for scores in each]))
        truth = np.repeat(self._teachers, [len(scores.places) for scores in each])
        curves = {}
        for name in dict.fromkeys(self._teachers):
            feature, taught, odds = values[:, [self._names.index(name)]], truth == name, np.empty(len(truth))
            for test in (half, ~half):
                odds[test] = LogisticRegression().fit(feature[~test], taught[~test]).decision_function(feature[test])
            false, true, _ = roc_curve(taught, odds)
            curves[name] = false, true, float(roc_auc_score(taught, odds))
        return curves
