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
    teacher: Teachers,
    student: Annotated[str | None, typer.Option(metavar="FILE", help="The suspect model's answers.")] = None,
    more: MoreTeachers = None,
    results: Results = Path("results"),
    json: Json = False,
) -> None:
    """Say which candidate taught a student, and whether any did, from its text or weights. Writes an HTML report.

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
    """Print a row for each candidate: its probability, its lead in each test, and the interval of its overall lead."""
    from teachercache.attribution.methods.verdict import percent

    leads = {(row.candidate, row.test): f"{row.lead:6.3f}" for row in finding.evidence}
    spans = {row.candidate: f"{row.low:6.3f} to {row.high:6.3f}" for row in finding.evidence if row.test == "overall"}
    tests = list(dict.fromkeys(row.test for row in finding.evidence))
    rows = [
        (name, percent(odds), *(leads.get((name, test)) for test in tests), spans.get(name))
        for name, odds in finding.probabilities.items()
    ]
    print_table(["candidate", "probability", *tests, "95% interval"], rows)
    margin = f"above {finding.margin:g}, with its interval" if finding.margin else "whose interval is"
    print(f"\nEach test shows a lead over the best rival. A name needs an overall lead {margin} above 0.")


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
