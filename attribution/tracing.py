"""`tc attribute` as a function."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from teachercache.attribution.attribute_options import AttributeConfig
from teachercache.attribution.features.answers import read_lineup
from teachercache.attribution.inquiry import inquire
from teachercache.attribution.methods.verdict import Finding
from teachercache.attribution.pages.verdict_page import write_report
from teachercache.results.rendering import check_replaceable
from teachercache.runtime.terminal import say


@dataclass(frozen=True)
class Attribution(Finding):
    run: str
    method: str
    answers: int  # of the student's
    empty: int  # answers that were skipped, in all files
    report: Path


def attribute(
    student: str | Path,
    teachers: Mapping[str, str | Path],
    config: AttributeConfig | None = None,
    results: str | Path = "results",
) -> Attribution:
    """Judge a student's answers against those of the candidates, which `teachers` gives by name."""
    config = config or AttributeConfig()
    page = None if config.report is None else Path(config.report).expanduser()
    if page:
        check_replaceable(page)
    if config.base is not None and config.method != "combined":
        say(f"Warning: --method {config.method} makes no use of --base. The default method does.")
    lineup = read_lineup({Path(student).name or str(student): student}, teachers, config.base, config)
    inquiry = inquire("attribute", lineup, [config.method], config, results)
    page = (page or inquiry.folder.path / "report.html").absolute()
    with inquiry.folder.locked(wait=True):
        write_report(page, inquiry, config.method)
    return Attribution(
        **vars(inquiry.findings[config.method][0]),
        run=inquiry.folder.name,
        method=config.method,
        answers=len(lineup.students[0].rows),
        empty=sum(answers.empty for answers in lineup.roles),
        report=page,
    )
