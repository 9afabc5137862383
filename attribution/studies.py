"""`tc attribute-study` as a function: the tables and figures of Wadhwa et al., for students with known teachers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score, roc_curve
from sklearn.preprocessing import scale

from teachercache.attribution import pages
from teachercache.attribution.attribute_options import Method, StudyConfig
from teachercache.attribution.features.answers import folds, read_lineup
from teachercache.attribution.inquiry import Inquiry, inquire
from teachercache.attribution.methods.scores import CLASSIFIERS, SIMILARITIES, obstacle
from teachercache.attribution.pages import drawings
from teachercache.errors import TeacherCacheError
from teachercache.evaluate.intervals import interval, keyed_weights
from teachercache.results.rendering import check_replaceable, write_page, write_table
from teachercache.runtime.draws import Use, draw
from teachercache.runtime.files import write_whole
from teachercache.runtime.terminal import say

SUPPORTS = (50, 200, 1000, 2000)
_FIGURES = {  # a title, and what it needs
    "figure-2": ("Figure 2: perplexity under each candidate, the true teacher in blue", "--method perplexity"),
    "figure-3": ("Figure 3: one teacher against the rest", "--method cosine or bertscore, and two teachers' students"),
    "figure-5": ("Figure 5: similarity to the true teacher and to the others", "--method cosine"),
    "confusion": ("Confusion: the candidate that each answer goes to", "one of the paper's methods"),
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
    config = config or StudyConfig()
    page = Path(out).expanduser().absolute() / "index.html"
    check_replaceable(page)
    if not page.exists() and any(page.parent.glob("*")):
        raise TeacherCacheError(f"--out {out} holds other files. Choose an empty folder.")
    if unknown := sorted(set(config.method or ()) - set(get_args(Method))):
        raise TeacherCacheError(f"--method {unknown[0]!r} is unknown. Choose from: {', '.join(get_args(Method))}.")
    if not students:
        raise TeacherCacheError("A study needs students. Give each as --student TEACHER=FILE.")
    taught_by = [teacher for teacher, _ in students]
    files = {}
    for number, (teacher, file) in enumerate(students):
        if teacher not in teachers:
            raise TeacherCacheError(f"--student: {teacher!r} is no candidate. Use: {', '.join(teachers)}.")
        ordinal = f" {taught_by[: number + 1].count(teacher)}" if taught_by.count(teacher) > 1 else ""
        files[f"student{ordinal} of {teacher}"] = file
    lineup = read_lineup(config, files, teachers, {}, {})

    obstacles = {} if config.method else {method: obstacle(method, lineup, config) for method in get_args(Method)}
    methods = list(dict.fromkeys(config.method or [method for method, fault in obstacles.items() if not fault]))
    truth = dict(zip(files, taught_by, strict=True))
    inquiry = inquire("attribute-study", lineup, methods, config, results, {}, truth)
    every_table = _tables(inquiry, truth)
    tables = {stem: table for stem, table in every_table.items() if table.rows}
    images = _figures(inquiry, truth)
    missing = [fault for fault in obstacles.values() if fault]
    missing += [f"{x[0].partition(':')[0]} needs {x[1]}." for stem, x in _FIGURES.items() if stem not in images]
    for fault in missing:
        say(f"Left out: {fault}")

    figures = {_FIGURES[stem][0]: image for stem, image in images.items()}
    shown = {"tables": tables, "figures": figures, "missing": missing, "chance": 1 / len(teachers)}
    write_page(page, pages.__name__, "study.html", run=inquiry.folder.name, **shown)
    for name in [*(f"{stem}.csv" for stem in every_table), *(f"{stem}.svg" for stem in _FIGURES)]:
        page.with_name(name).unlink(missing_ok=True)  # an earlier study's file would pass as this one's
    for stem, table in tables.items():
        write_table(page.with_name(f"{stem}.csv"), table.header, table.rows)
    for stem, image in images.items():
        write_whole(page.with_name(f"{stem}.svg"), image)
    return Study(inquiry.folder.name, tables, page)


def _tables(inquiry: Inquiry, truth: Mapping[str, str]) -> dict[str, Table]:
    names = inquiry.lineup.names
    measures = [method for method in SIMILARITIES if method in inquiry.scores]
    means = Table("Table 1: mean similarity", ["student", "candidate", *measures], [])
    for i, student in enumerate(truth if measures else ()):
        for j, name in enumerate(names):
            means.rows.append([student, name, *(float(inquiry.scores[x][i].values[:, j].mean()) for x in measures)])

    accuracy = Table("Table 2: accuracy on single answers", ["method", "answers", "accuracy", "low", "high"], [])
    shuffled = {}  # each classifier's hits, by prompt, so that any prefix has as many of each student
    for method, scores in inquiry.scores.items():
        pairs = zip(scores, truth.values(), strict=True)
        hits = np.concatenate([each.votes[:, names.index(teacher)] for each, teacher in pairs])
        keys = np.concatenate([each.keys for each in scores])
        accuracy.rows.append([method, len(hits), float(hits.mean()), *interval(keyed_weights(keys) @ hits).tolist()])
        if method in CLASSIFIERS:
            shuffled[method] = hits[np.argsort(draw(Use.ANSWER_SAMPLE, keys), kind="stable")]

    supports = [n for n in SUPPORTS if n <= min(map(len, shuffled.values()), default=0)]
    growth = Table("Table 3: accuracy by the number of test answers", ["method", *map(str, supports)], [])
    if supports:
        growth.rows.extend([method, *(float(hits[:n].mean()) for n in supports)] for method, hits in shuffled.items())

    whole = Table("Whole students", ["method", "students", "teacher likeliest", "teacher shortlisted"], [])
    for method, findings in inquiry.findings.items():
        found = list(zip(findings, truth.values(), strict=True))
        first = sum(finding.likeliest == teacher for finding, teacher in found)
        whole.rows.append([method, len(found), first, sum(teacher in finding.shortlist for finding, teacher in found)])
    return {"table-1": means, "table-2": accuracy, "table-3": growth, "verdicts": whole}


def _figures(inquiry: Inquiry, truth: Mapping[str, str]) -> dict[str, bytes]:
    names = inquiry.lineup.names
    scores = {method: dict(zip(truth, each, strict=True)) for method, each in inquiry.scores.items()}
    images = {}
    if "perplexity" in scores:
        values = {student: (truth[student], np.exp(-each.values)) for student, each in scores["perplexity"].items()}
        images["figure-2"] = drawings.perplexities(values, names)
    measures = [method for method in SIMILARITIES if method in scores]
    if measures and len(set(truth.values())) > 1:
        images["figure-3"] = drawings.roc_curves({method: _curves(inquiry, method, truth) for method in measures})
    if "cosine" in scores:
        bars = {}
        for student, each in scores["cosine"].items():
            true = names.index(truth[student])
            bars[student] = each.values[:, true].mean(), np.delete(each.values, true, 1).mean()
        images["figure-5"] = drawings.true_and_other(bars)
    if scores:
        panels = {method: np.stack([each.votes.mean(0) for each in found.values()]) for method, found in scores.items()}
        images["confusion"] = drawings.grids(panels, list(truth), names)
    return images


def _curves(inquiry: Inquiry, method: str, truth: Mapping[str, str]) -> dict[str, tuple[np.ndarray, np.ndarray, float]]:
    """Each teacher's ROC curve, from a regression on similarity to it, fitted on the other half of the prompts."""
    half = folds(np.concatenate([scores.keys for scores in inquiry.scores[method]])) == 0
    values = scale(np.concatenate([scores.values for scores in inquiry.scores[method]]))
    teachers = np.repeat(list(truth.values()), [len(scores.rows) for scores in inquiry.scores[method]])
    curves = {}
    for name in dict.fromkeys(truth.values()):
        feature = values[:, [inquiry.lineup.names.index(name)]]
        taught = teachers == name
        odds = np.empty(len(taught))
        for test in (half, ~half):
            odds[test] = LogisticRegression().fit(feature[~test], taught[~test]).decision_function(feature[test])
        false, true, _ = roc_curve(taught, odds)
        curves[name] = false, true, float(roc_auc_score(taught, odds))
    return curves
