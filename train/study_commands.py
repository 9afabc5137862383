"""`tc sweep` and `tc report`."""

import re
import shlex
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.filesize import decimal

from teachercache.cli.flags import Json, Results
from teachercache.errors import TeacherCacheError
from teachercache.model.cpu.allocator import keep_large_blocks
from teachercache.runtime.terminal import count, duration, print_json, print_table, printable, say

app = typer.Typer()


@app.command()
def sweep(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A TOML file: a corpus, a teacher and a grid.")],
    results: Results = Path("results"),
    shard: Annotated[str, typer.Option(metavar="I/N", help="Run only every Nth cell, from cell I.")] = "0/1",
    devices: Annotated[str, typer.Option(metavar="LIST", help="Run a process per device, as in cuda:0,cuda:1.")] = "",
    dry_run: Annotated[
        bool, typer.Option("--dry-run", metavar="", help="List the cells with their time and disk.")
    ] = False,
    json: Json = False,
) -> None:
    """Build a cache, train and score a grid of students, and score the teacher. Run it again to resume.

    Example: tc sweep examples/smoke.toml
    """
    from teachercache.train.sweeps.cells import read_cells, run_pattern

    cells = read_cells(file, results)  # reports mistakes in the file before torch is imported
    if dry_run:
        return _print_costs(file, results, shard, json)
    pattern, whole = run_pattern(cells), shard == "0/1"  # other shards may be halfway through their scores
    from teachercache.train.sweeps import running

    keep_large_blocks()
    outcomes = running.sweep(file, results, shard, devices.replace(",", " ").split())
    done = {"outcomes": list(map(asdict, outcomes)), "scores": _scores(results, pattern) if whole else {}}
    if faulty := [outcome for outcome in outcomes if outcome.error]:
        _print_outcomes(done, json)
        if failed := sum(not outcome.busy for outcome in faulty):
            raise TeacherCacheError(f"{count(failed, 'cell')} failed. Fix that, and run the same command again.")
        raise TeacherCacheError(
            f"Another process is working on {count(len(faulty), 'cell')}. When it ends, run the same command again."
        )
    _print_outcomes(done, json)
    if not json:
        where = [] if results == Path("results") else ["--results", str(results)]
        say(f"Next: {shlex.join(['tc', 'report', '--out', 'report', '--runs', pattern, *where])}")


def _print_costs(file: Path, results: Path, shard: str, json: bool) -> None:
    from teachercache.train.sweeps import running

    costs = running.estimate_sweep(file, results, shard)
    if json:
        return print_json([asdict(cost) for cost in costs])
    rows = [(x.name, *((duration(x.seconds), decimal(x.bytes)) if x.seconds else ("done", ""))) for x in costs]
    total = ("in all", duration(sum(x.seconds for x in costs)), decimal(sum(x.bytes for x in costs)))
    print_table(["cache or cell", "about how long", "about how large"], [*rows, total])


def _scores(results: Path, pattern: str) -> dict[str, dict[str, Decimal]]:
    """Return the scores that the report will plot, by column and run."""
    from teachercache.train.reports.study import PERPLEXITY, StudyResults

    columns: dict[str, dict[str, Decimal]] = defaultdict(dict)
    with suppress(TeacherCacheError):  # no run has finished
        for run, panel, value in StudyResults(results, pattern).overall:
            title, shown = (panel, value) if panel == PERPLEXITY else (f"{panel} %", 100 * value)
            columns[title][run] = Decimal(f"{shown:.1f}")
    return columns


def _print_outcomes(done: Mapping[str, Any], json: bool) -> None:
    if json:
        return print_json(done["outcomes"])
    columns = [{run: Decimal(score) for run, score in column.items()} for column in done["scores"].values()]
    rows = [(x["name"], *(column.get(x["name"]) for column in columns), x["error"] or "done") for x in done["outcomes"]]
    print_table(["run", *done["scores"], "status"], rows)


@app.command()
def report(
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder for the page, its images and their tables.")],
    results: Results = Path("results"),
    runs: Annotated[
        str, typer.Option(metavar="PATTERN", help="Use only the runs of these names, as in 'smoke,*'.")
    ] = "*",
    target: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=SCORE", help="Find the corpus size that reaches, say, blimp=0.6. Repeatable."),
    ] = None,
    json: Json = False,
) -> None:
    """Draw the figures of Yamakoshi et al. from the results, and say how many sentences each method needs.

    Example: tc report --out report --target blimp=0.6
    """
    from teachercache.train.reports import page

    made = page.report(out, results, runs, dict(map(_target, target or [])))
    if json:
        print_json(asdict(made))
        return
    print(printable(str(made.page)))


def _target(text: str) -> tuple[str, float]:
    name, _, score = text.rpartition("=")
    if not name or not re.fullmatch(r"\d*\.?\d+", score) or (float(score) > 1 and name != "perplexity"):
        raise TeacherCacheError(f"--target {text}: give an accuracy from 0 to 1, as in blimp=0.6, or perplexity=200.")
    return name, float(score)
