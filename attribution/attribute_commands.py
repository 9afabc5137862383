"""`tc attribute` and `tc attribute-study`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from teachercache.attribution.attribute_options import AttributeConfig, StudyConfig, by_name, split_names
from teachercache.cli.flags import Json, Results, flags_from
from teachercache.runtime.terminal import print_json, print_table, printable, say

app = typer.Typer()

Teachers = Annotated[list[str], typer.Option(metavar="NAME=FILE", help="A candidate's answers. A ranking needs two.")]
MoreTeachers = Annotated[list[str] | None, typer.Argument(metavar="[NAME=FILE]...", help="More candidates.")]


@app.command()
@flags_from(AttributeConfig)
def attribute(
    config: AttributeConfig,
    teacher: Teachers = [],  # noqa: B006 (typer copies it)
    student: Annotated[str | None, typer.Option(metavar="FILE", help="The suspect model's answers.")] = None,
    more: MoreTeachers = None,
    results: Results = Path("results"),
    json: Json = False,
) -> None:
    """Test a student for a --mark, or rank its candidate teachers by its text or weights.

    Example: tc attribute --student suspect.jsonl --teacher a=a.jsonl --teacher b=b.jsonl --teacher c=c.jsonl
    """
    from teachercache.attribution import tracing

    result = tracing.attribute(student, by_name("--teacher", teacher + (more or [])), config, results)
    if json:
        return print_json(asdict(result))
    print(printable(result.summary), end="\n\n")
    if not config.mark:
        _print_leads(result)
    print(printable(f"Run: {result.run}"))
    print(printable(f"Report: {result.report}"))


def _print_leads(result: Any) -> None:
    leads: dict[str, dict[str, str]] = {name: {} for name in result.scores}
    for row in result.evidence:
        leads[row.candidate][row.test] = f"{row.lead:6.3f}"
        if row.test == "overall":
            leads[row.candidate]["95% interval"] = f"{row.low:6.3f} to {row.high:6.3f}"
    print_table(["candidate", *leads[result.likeliest]], [(name, *row.values()) for name, row in leads.items()])
    print("\nEach figure is a lead over the best rival.")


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
