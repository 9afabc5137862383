"""`tc report` as a function: each figure as an image and a table, and one page that holds them all."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from teachercache.errors import TeacherCacheError
from teachercache.results.rendering import check_replaceable, write_page, write_table
from teachercache.runtime.files import write_whole
from teachercache.train.reports.figures import Chart, Contrast, Need, Point, charts, contrasts, sentences_needed
from teachercache.train.reports.plots import draw
from teachercache.train.reports.study import MODES, StudyResults

_NEEDS = "sentences-needed.csv"
_DIFFERENCES = "differences.csv"


@dataclass(frozen=True)
class Report:
    page: Path
    figures: list[Path]  # each has its table beside it, as .csv
    missing: dict[str, str]  # what was not drawn, and what it needs
    needs: list[dict[str, Any]]  # the rows of sentences-needed.csv


def report(
    out: str | Path, results: str | Path = "results", runs: str = "*", targets: Mapping[str, float] | None = None
) -> Report:
    """Report on finished runs that match `runs`. `targets` gives a score to reach, by benchmark or `perplexity`."""
    out = Path(out).expanduser()
    page = out / "index.html"
    study = StudyResults(results, runs)
    every = charts(study)
    needs = sentences_needed(every[0], targets or {})
    order = sorted(study.runs.values(), key=lambda run: (list(MODES).index(run.kd), run.method))
    methods = list(dict.fromkeys(run.method for run in order))
    needs.sort(key=lambda need: methods.index(need.method))
    images = {chart.stem: draw(chart, methods) for chart in every if chart.points}
    differences = contrasts(study, methods)
    compared: dict[tuple[int, str, str], dict[str, Contrast]] = {}
    for each in differences:
        compared.setdefault(each[:3], {})[each.benchmark] = each
    tables: dict[str, tuple[Sequence[str], Sequence[Sequence[Any]]]] = {_NEEDS: (Need._fields, needs)}
    tables |= {_DIFFERENCES: (Contrast._fields, differences)} if differences else {}
    tables |= {f"{chart.stem}.csv": _table(chart) for chart in every if chart.points}
    _make_room(page, every, {*tables, *(f"{stem}.png" for stem in images)})
    levels: dict[tuple[str, float, str], dict[str, Need]] = {}
    for need in needs:
        levels.setdefault(need[:3], {})[need.method] = need
    scored = {each.run for each in study.overall}
    write_page(
        page,
        "teachercache.train.reports",
        "report.html",
        study=study,
        methods=list(dict.fromkeys(need.method for need in needs)),
        charts=every,
        images=images,
        levels=dict(sorted(levels.items(), key=lambda item: item[0][0])),
        compared=compared,
        unscored=[name for name in study.runs if name not in scored],
        seeds=min((point.runs for point in every[0].points), default=0),
    )
    for stem, image in images.items():  # after the page, which says that they are ours
        write_whole(out / f"{stem}.png", image)
    for name, table in tables.items():
        write_table(out / name, *table)
    missing = {chart.title: chart.needs for chart in every if not chart.points}
    return Report(page, [out / f"{stem}.png" for stem in images], missing, [need._asdict() for need in needs])


def _make_room(page: Path, every: Sequence[Chart], wanted: set[str]) -> None:
    """Remove the files of an earlier page that are not wanted again. Refuse to write over any other file."""
    check_replaceable(page)
    earlier = page.read_bytes() if page.exists() else b""
    marks = {_NEEDS: "Distilling logits and attention", _DIFFERENCES: f'href="{_DIFFERENCES}"'}  # in a file's page
    marks |= {f"{chart.stem}.{kind}": f'href="{chart.stem}.csv"' for chart in every for kind in ("png", "csv")}
    ours = {name for name, mark in marks.items() if mark.encode() in earlier}
    for file in map(page.with_name, sorted(wanted - ours)):
        if file.exists():
            raise TeacherCacheError(f"{file} exists, and `tc report` did not write it. Choose another --out.")
    for name in ours - wanted:
        page.with_name(name).unlink(missing_ok=True)


def _table(chart: Chart) -> tuple[list[str], list[Sequence[Any]]]:
    teachers = [(x.panel, f"teacher: {x.run}", None, x.value, None, None, 1) for x in chart.teachers]
    return ["panel", "method", chart.x, *Point._fields[3:]], [*sorted(chart.points, key=lambda x: x[:3]), *teachers]
