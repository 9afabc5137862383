"""`tc report` as a function: each figure as an image and a table, and one page that holds them all."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from teachercache.errors import TeacherCacheError
from teachercache.results.rendering import check_replaceable, write_image, write_page, write_table
from teachercache.train.reports.contrasts import Contrast, contrasts
from teachercache.train.reports.figures import Chart, Need, Point, charts, sentences_needed
from teachercache.train.reports.plots import draw
from teachercache.train.reports.study import MODES, StudyResults

_NEEDS, _DIFFERENCES = "sentences-needed.csv", "differences.csv"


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
    out, study = Path(out).expanduser(), StudyResults(results, runs)
    page, every = out / "index.html", charts(study)
    needs = sentences_needed(every[0], targets or {})
    order = sorted(study.runs.values(), key=lambda run: (list(MODES).index(run.kd), run.method))
    methods = list(dict.fromkeys(run.method for run in order))
    needs.sort(key=lambda need: methods.index(need.method))
    images = {chart.stem: draw(chart, methods) for chart in every if chart.points}
    differences = contrasts(study, methods)
    compared: dict[tuple[int, str, str], dict[str, Contrast]] = {}
    for each in differences:
        compared.setdefault(each[:3], {})[each.benchmark] = each
    _make_room(page, every, bool(differences))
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
    for chart in (chart for chart in every if chart.points):  # after the page, which says that they are ours
        write_image(out / f"{chart.stem}.png", images[chart.stem])
        write_table(out / f"{chart.stem}.csv", ["panel", "method", chart.x, *Point._fields[3:]], _rows(chart))
    write_table(out / _NEEDS, Need._fields, needs)
    if differences:
        write_table(out / _DIFFERENCES, Contrast._fields, differences)
    missing = {chart.title: chart.needs for chart in every if not chart.points}
    return Report(page, [out / f"{stem}.png" for stem in images], missing, [need._asdict() for need in needs])


def _make_room(page: Path, every: Sequence[Chart], differences: bool) -> None:
    """Remove the figures that an earlier page links to. Refuse to write over any other file."""
    check_replaceable(page)
    earlier = page.read_bytes() if page.exists() else b""
    ours, wanted = {_NEEDS} if b"Distilling logits and attention" in earlier else set(), {_NEEDS}
    ours |= {_DIFFERENCES} if f'href="{_DIFFERENCES}"'.encode() in earlier else set()
    wanted |= {_DIFFERENCES} if differences else set()
    for chart in every:
        files = {f"{chart.stem}.png", f"{chart.stem}.csv"}
        ours |= files if f'href="{chart.stem}.csv"'.encode() in earlier else set()
        wanted |= files if chart.points else set()
    for file in map(page.with_name, sorted(wanted - ours)):
        if file.exists():
            raise TeacherCacheError(f"{file} exists, and `tc report` did not write it. Choose another --out.")
    for name in ours - wanted:
        page.with_name(name).unlink(missing_ok=True)


def _rows(chart: Chart) -> list[Sequence[Any]]:
    teachers = [(x.panel, f"teacher: {x.run}", None, x.value, None, None, 1) for x in chart.teachers]
    return [*sorted(chart.points, key=lambda point: point[:3]), *teachers]
