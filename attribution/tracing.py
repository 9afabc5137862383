"""`tc attribute` as a function."""

import heapq
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from teachercache.attribution import pages
from teachercache.attribution.attribute_options import AttributeConfig, by_name, groups_of
from teachercache.attribution.features.answers import Answers, read_answers, read_lineup
from teachercache.attribution.features.tagging import TEMPLATE_LENGTH
from teachercache.attribution.inquiry import Inquiry, inquire
from teachercache.attribution.methods.verdict import Finding
from teachercache.attribution.pages import drawings
from teachercache.errors import TeacherCacheError
from teachercache.results.jobs import Job
from teachercache.results.rendering import check_replaceable, write_page
from teachercache.runtime.hashes import fingerprint

_NOT_WORDS = {"XX", "NFP", "SYM", "HYPH", "LS", "ADD"}


@dataclass(frozen=True)
class Attribution(Finding):
    run: str
    method: str
    answers: int  # of the student's; from weights, the prompts that were scored
    empty: int  # answers that were skipped, in all files
    refused: int  # likewise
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
    if (student is None) == (config.student_model is None):
        raise TeacherCacheError("Give either the suspect's answers, as --student FILE, or a --student-model.")
    if config.mark:
        return _find_mark(config.mark, student, teachers, config, results, page)
    if (config.student_model is None) != (config.base_model is None):
        raise TeacherCacheError("--base-model and --student-model go together, or judge answers with --student.")
    if student is None and (config.method != "combined" or config.base is not None):
        raise TeacherCacheError("--method and --base are for a suspect's answers. Leave them out with --student-model.")
    if config.teacher_model and config.method != "perplexity":
        raise TeacherCacheError("--teacher-model is only for --mark and --method perplexity. Leave it out.")
    groups = groups_of(config.group or (), teachers)
    controls = by_name("--control", config.control or ())
    if both := sorted(controls.keys() & teachers.keys()):
        raise TeacherCacheError(f"{both[0]!r} is both a --teacher and a --control. Give it as one of them.")

    suspect = str(student or config.student_model)
    name = Path(suspect).resolve().name if Path(suspect).name in ("", "..") else Path(suspect).name  # a page is shared
    if config.base_model:
        from teachercache.attribution.methods.gains import weigh  # only this route needs torch

        method = "weights"
        lineup = read_lineup(config, {}, teachers, {}, {})
        weighing = weigh([suspect, *controls.values()], config.base_model, lineup.candidates, config, results)
        lineup = replace(lineup, students=[Answers(name, [])], controls=[Answers(each, []) for each in controls])
    else:
        method = config.method
        lineup = read_lineup(config, {name: suspect}, teachers, {"base": config.base} if config.base else {}, controls)
        weighing = None
    inquiry = inquire("attribute", lineup, [method], config, results, groups, weighing=weighing)
    [finding] = inquiry.findings[method]
    shown: dict[str, Any] = {"method": method, "finding": finding, "groups": groups}
    shown["leads"] = drawings.leads(finding.evidence, list(finding.scores))
    shown["examples"] = list(_shared_templates(inquiry, finding.likeliest)) if inquiry.tags else []
    page = (page or inquiry.folder.path / "report.html").absolute()
    with inquiry.folder.locked(wait=True):
        write_page(page, pages.__name__, "report.html", run=inquiry.folder.name, inquiry=inquiry, **shown)
    return Attribution(
        **vars(finding),
        run=inquiry.folder.name,
        method=method,
        answers=weighing.prompts if weighing else len(lineup.students[0].rows),
        empty=sum(each.skipped["empty"] for each in lineup.roles),
        refused=sum(each.skipped["refused"] for each in lineup.roles),
        report=page,
    )


def _find_mark(
    keyfile: str,
    student: str | Path | None,
    teachers: Mapping[str, str | Path],
    config: AttributeConfig,
    results: str | Path,
    page: Path | None,
) -> Attribution:
    from teachercache.attribution.methods.mark_test import expected_counts, judge_mark, word_counts  # these need torch
    from teachercache.model.marks import Mark

    mark = Mark(keyfile)
    models = by_name("--teacher-model", config.teacher_model or (), "NAME=MODEL")
    if (not teachers or models) if student else (not models or teachers):
        raise TeacherCacheError(
            "--mark compares like with like: --student FILE with the unmarked teacher's answers as --teacher "
            "NAME=FILE, or --student-model MODEL with --teacher-model NAME=MODEL."
        )
    suspect = str(student or config.student_model)
    if student:
        files = [read_answers(name, file, config) for name, file in [("student", student), *teachers.items()]]
        counts = [word_counts(each.texts) for each in files]
    else:
        files = []
        counts = [expected_counts(model, config, results) for model in (suspect, *models.values())]
    finding = judge_mark(mark, counts[0], dict(zip(teachers or models, counts[1:], strict=True)), bool(student))
    inputs = {"the key": mark.fingerprint, "the counts": fingerprint([str(sorted(each.items())) for each in counts])}
    job = Job(results, "attribute", config.name, config, inputs)
    name = Path(suspect).resolve().name
    page = (page or job.folder.path / "report.html").absolute()
    with job.folder.locked(wait=True):
        job.claim()
        job.folder.write("verdicts", "mark-0", [vars(finding) | {"method": "mark", "student": name}])
        write_page(page, pages.__name__, "mark.html", run=job.folder.name, suspect=name, finding=finding)
    read: dict[str, Any] = {why: sum(each.skipped[why] for each in files) for why in ("empty", "refused")}
    read["answers"] = len(files[0].rows) if files else 0
    return Attribution(**vars(finding) | read, run=job.folder.name, method="mark", report=page)


def _shared_templates(inquiry: Inquiry, name: str) -> Iterator[dict[str, Any]]:
    """Figure 4 of Wadhwa et al.: templates that the student and one candidate use far more than the others do."""
    lineup = inquiry.lineup
    files = [lineup.students[0], *sorted(lineup.candidates, key=lambda each: each.name != name)]
    counts = [Counter(template for tagged in inquiry.tags[each] for template in tagged.templates()) for each in files]
    totals = [max(each.total(), 1) for each in counts]
    rates = {}  # in 10,000 templates, since answers differ in length
    for template, uses in sorted(counts[0].items()):
        words = sum(tag[:1].isalpha() and tag not in _NOT_WORDS for tag in template.split())
        ours, theirs, *others = (1e4 * each[template] / total for each, total in zip(counts, totals, strict=True))
        if uses > 2 and words >= TEMPLATE_LENGTH - 1 and min(ours, theirs) > max(others):  # markup makes poor examples
            rates[template] = ours, theirs, max(others)
    for template in heapq.nlargest(4, rates, lambda template: min(rates[template][:2]) - rates[template][2]):
        quotes = []  # the words before the template in its sentence, its own, and those after it
        for each in files[:2]:
            found = ((x.words, at, span) for x in inquiry.tags[each] for run, at, span in x.runs() if run == template)
            text, first, sentence = next(found)
            last = first + TEMPLATE_LENGTH
            quotes.append([text[sentence.start : first], text[first:last], text[last : sentence.stop]])
        yield {"template": template, "rates": rates[template], "quotes": quotes}
