"""`tc attribute` and `tc attribute-study`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from teachercache.attribution.attribute_options import AttributeConfig, StudyConfig, by_name, split_names
from teachercache.cli.flags import Json, Results, flags_from
from teachercache.runtime.terminal import print_json, print_table, printable, say

if TYPE_CHECKING:
    from teachercache.attribution.methods.verdict import Finding

app = typer.Typer()

Teachers = Annotated[list[str], typer.Option(metavar="NAME=FILE", help="A candidate's answers. Give two or more.")]
MoreTeachers = Annotated[list[str] | None, typer.Argument(metavar="[NAME=FILE]...", help="More candidates.")]


@app.command()
@flags_from(AttributeConfig)
def attribute(
    config: AttributeConfig,
    student: Annotated[str, typer.Option(metavar="FILE", help="The suspect model's answers.")],
    teacher: Teachers,
    more: MoreTeachers = None,
    results: Results = Path("results"),
    json: Json = False,
) -> None:
    """Say which candidate taught a student, or that the text cannot tell. Writes an HTML report.

    Example: tc attribute --student suspect.jsonl --teacher a=a.jsonl --teacher b=b.jsonl --teacher c=c.jsonl
    """
    from teachercache.attribution import tracing

    result = tracing.attribute(student, by_name("--teacher", teacher + (more or [])), config, results)
    if json:
        return print_json(asdict(result))
    print(printable(result.summary), end="\n\n")
    if result.evidence:
        _print_evidence(result)
    print(printable(f"Run: {result.run}"), printable(f"Report: {result.report}"), sep="\n")


def _print_evidence(finding: "Finding") -> None:
    """Print a row for each candidate: its lead in each test, and the interval of its overall lead."""
    from teachercache.attribution.methods.verdict import PLAIN_TESTS

    leads = {(row.candidate, row.test): row.lead for row in finding.evidence}
    tests = list(dict.fromkeys(row.test for row in finding.evidence))
    rows = [
        (
            row.candidate,
            *(f"{leads[row.candidate, test]:6.3f}" for test in tests),
            f"{row.low:6.3f} to {row.high:6.3f}",
            "yes" if row.candidate in finding.shortlist else "",
        )
        for row in sorted(finding.evidence, key=lambda row: -row.lead)
        if row.test == "overall"
    ]
    print_table(["candidate", *tests, "95% interval", "shortlisted"], rows)
    margin = f"above {finding.margin:g}, with its interval" if finding.margin else "whose interval is"
    print(f"\nA name needs an overall lead {margin} above 0.")
    if finding.outcome == "undecided" and len(tests) > 1:
        plain = " and in ".join(test for test in PLAIN_TESTS if test in tests)
        print(f"A candidate stays listed unless one rival surely leads it by that margin in {plain}.")
        print("More answers and candidates help.")


@app.command("attribute-study")
@flags_from(StudyConfig)
def study(
    config: StudyConfig,
    student: Annotated[list[str], typer.Option(metavar="TEACHER=FILE", help="A student's answers. Repeatable.")],
    teacher: Teachers,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder for the page, its tables and its plots.")],
    results: Results = Path("results"),
    json: Json = False,
) -> None:
    """Measure each method on students whose teachers are known, as Wadhwa et al. did.

    Example: tc attribute-study --teacher a=a.jsonl --teacher b=b.jsonl --student a=taught-by-a.jsonl --out study
    """
    from teachercache.attribution import studies

    students = split_names("--student", student, "TEACHER=FILE")
    result = studies.study(students, by_name("--teacher", teacher), out, config, results)
    if json:
        return print_json(asdict(result))
    for table in result.tables.values():
        print(table.title)
        print_table(table.header, table.rows)
        print()
    say(f"The figures are in {result.page}")
