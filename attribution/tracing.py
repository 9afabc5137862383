"""`tc attribute` as a function."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from teachercache.attribution.attribute_options import AttributeConfig
from teachercache.attribution.features.answers import Answers, read_lineup
from teachercache.attribution.inquiry import inquire
from teachercache.attribution.methods.verdict import Finding
from teachercache.attribution.pages.verdict_page import write_report
from teachercache.errors import TeacherCacheError
from teachercache.results.rendering import check_replaceable
from teachercache.runtime.terminal import say


@dataclass(frozen=True)
class Attribution(Finding):
    run: str
    method: str
    answers: int  # of the student's; from weights, the prompts that were scored
    empty: int  # answers that were skipped, in all files
    report: Path


def attribute(
    student: str | Path | None,
    teachers: Mapping[str, str | Path],
    config: AttributeConfig | None = None,
    results: str | Path = "results",
) -> Attribution:
    """Judge a student against the candidates, whose answers `teachers` gives by name.

    `student` is a file of its answers, or None if the config gives its weights.
    """
    config = config or AttributeConfig()
    page = None if config.report is None else Path(config.report).expanduser()
    if page:
        check_replaceable(page)
    _check_route(student, config)
    if student is None:
        from teachercache.attribution.weighing import weigh  # only this route needs torch

        method, lineup = "weights", read_lineup({}, teachers, config)
        weighing = weigh(lineup, config, results)
        lineup = replace(lineup, students=[Answers(str(config.student_model), [])])
    else:
        method, weighing = config.method, None
        lineup = read_lineup({Path(student).name or str(student): student}, teachers, config)
    inquiry = inquire("attribute", lineup, [method], config, results, weighing=weighing)
    page = (page or inquiry.folder.path / "report.html").absolute()
    with inquiry.folder.locked(wait=True):
        write_report(page, inquiry, method)
    return Attribution(
        **vars(inquiry.findings[method][0]),
        run=inquiry.folder.name,
        method=method,
        answers=weighing.signals.shared if weighing else len(lineup.students[0].rows),
        empty=sum(answers.empty for answers in lineup.roles),
        report=page,
    )


def _check_route(student: str | Path | None, config: AttributeConfig) -> None:
    if (student is None) == (config.student_model is None):
        raise TeacherCacheError(
            "Give either the suspect's answers, as --student FILE, or its weights, as --student-model."
        )
    if (config.student_model is None) != (config.base_model is None):
        raise TeacherCacheError(
            "--student-model and --base-model go together. Give both, or judge answers with --student."
        )
    if student is None and (config.method != "combined" or config.base is not None):
        raise TeacherCacheError("--method and --base are for a suspect's answers. Leave them out with --student-model.")
    for name in ("base", "group", "control"):
        if getattr(config, name) is not None and config.method != "combined":
            say(f"Warning: --method {config.method} makes no use of --{name}. The default method does.")
