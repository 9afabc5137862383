"""`tc train`, `tc doctor`, `tc sweep` and `tc report`."""

import re
import shlex
from collections import defaultdict
from contextlib import suppress
from dataclasses import asdict
from decimal import Decimal
from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

from teachercache.cli.flags import Json, Results, check_caches, check_corpus, flags_from
from teachercache.errors import TeacherCacheError
from teachercache.model.cpu.allocator import keep_large_blocks
from teachercache.runtime.launch import launched
from teachercache.runtime.terminal import count, duration, print_json, print_table, printable, say
from teachercache.train.train_options import TrainConfig

app = typer.Typer()
_LOSSES = """
SELECT name, value FROM metrics WHERE run = ? AND step = ? AND name IN ('loss', 'ce', 'val_loss', 'val_ce')
ORDER BY name LIKE 'val%', name DESC
"""


@app.command()
@flags_from(TrainConfig)
def train(config: TrainConfig, results: Results = Path("results"), json: Json = False) -> None:
    """Train a student from a cache, or from text and a live teacher. Run the command again to resume.

    Example: tc train --from-cache cache --student tiny --kd logits --name first
    """
    check_caches(config.from_cache)
    check_corpus([*(config.corpus or []), config.validation])
    from teachercache.results.views import sql
    from teachercache.train.run import training

    keep_large_blocks()
    result = training.train(config, results)
    if launched().rank == 0 and json:
        print_json(asdict(result))
    elif launched().rank == 0:
        step = result.steps if result.best_step is None else result.best_step
        rows = asdict(result) | {"tokens_per_second": f"{result.tokens_per_second:,.0f}", "failure": None}
        for row in sql(_LOSSES, results, [result.run, step]).to_pylist():
            rows[f"{row['name']} at step {step:,}"] = row["value"]
        print_table(["", ""], [(name.replace("_", " "), value) for name, value in rows.items() if value is not None])
    if result.failure:
        raise TeacherCacheError(result.failure)


@app.command()
def doctor(
    device: Annotated[str, typer.Option(metavar="D", help="cpu, cuda, cuda:N or mps. auto takes the best.")] = "auto",
    json: Json = False,
) -> None:
    """Check each fast path against the plain one on your device, and print versions and a timing for a bug report.

    Example: tc doctor --device cuda:1
    """
    from teachercache.train.doctor import examine

    findings = examine(device)
    if json:
        return print_json(findings)
    rows = [(section, name, value) for section, values in findings.items() for name, value in values.items()]
    print_table(["", "", ""], [[str(x).replace("_", " ") for x in row[:2]] + [str(row[2] or "none")] for row in rows])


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
    from teachercache.train.reports.study import PERPLEXITY, StudyResults
    from teachercache.train.sweeps import running

    if dry_run:
        costs = running.estimate_sweep(file, results, shard)
        if json:
            return print_json([asdict(cost) for cost in costs])
        lines = [(x.name, duration(x.seconds), decimal(x.bytes)) if x.seconds else (x.name, "done", "") for x in costs]
        total = ("in all", duration(sum(x.seconds for x in costs)), decimal(sum(x.bytes for x in costs)))
        return print_table(["cache or cell", "about how long", "about how large"], [*lines, total])

    keep_large_blocks()
    outcomes = running.sweep(file, results, shard, devices.replace(",", " ").split())
    pattern = run_pattern(cells)
    if json:
        print_json([asdict(outcome) for outcome in outcomes])
    else:
        columns: dict[str, dict[str, Decimal]] = defaultdict(dict)
        with suppress(TeacherCacheError):  # no run has finished
            # Other shards may be halfway through their scores.
            for run, panel, value in StudyResults(results, pattern).overall if shard == "0/1" else ():
                title, shown = (panel, value) if panel == PERPLEXITY else (f"{panel} %", 100 * value)
                columns[title][run] = Decimal(f"{shown:.1f}")
        rows = [(x.name, *(column.get(x.name) for column in columns.values()), x.error or "done") for x in outcomes]
        print_table(["run", *columns, "status"], rows)
    if failed := sum(bool(outcome.error) and not outcome.busy for outcome in outcomes):
        raise TeacherCacheError(f"{count(failed, 'cell')} failed. Fix that, and run the same command again.")
    if busy := sum(outcome.busy for outcome in outcomes):
        raise TeacherCacheError(
            f"Another process is working on {count(busy, 'cell')}. When it ends, run the same command again."
        )
    if not json:
        where = [] if results == Path("results") else ["--results", str(results)]
        say(f"Next: {shlex.join(['tc', 'report', '--out', 'report', '--runs', pattern, *where])}")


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
        return print_json(asdict(made))
    print(printable(str(made.page)))


def _target(text: str) -> tuple[str, float]:
    name, _, score = text.rpartition("=")
    if not name or not re.fullmatch(r"\d*\.?\d+", score) or (float(score) > 1 and name != "perplexity"):
        raise TeacherCacheError(f"--target {text}: give an accuracy from 0 to 1, as in blimp=0.6, or perplexity=200.")
    return name, float(score)
