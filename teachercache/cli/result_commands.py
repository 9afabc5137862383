"""`tc sql` and `tc runs`."""

import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from teachercache.cli.flags import Json, Results
from teachercache.runtime.terminal import print_json, print_table, say, write_csv

app = typer.Typer()

_RUNS = """
WITH everything AS (
    SELECT run, arg_min(kind, precedence) AS kind FROM (
        SELECT run, command AS kind, 1 AS precedence FROM jobs
        UNION ALL SELECT run, 'train', 2 FROM runs
        UNION ALL SELECT run, 'eval', 3 FROM models
        UNION ALL SELECT run, NULL, 4 FROM damage
        UNION ALL SELECT DISTINCT run, 'train', 2 FROM metrics
    ) GROUP BY run
), losses AS (
    SELECT run, arg_max(value, step) FILTER (name = 'loss') AS loss, min(value) FILTER (name = 'val_loss') AS val_loss
    FROM metrics GROUP BY run
)
SELECT run, kind, if(run IN (SELECT run FROM damage), 'damaged', status) AS status, kd, sentences, seed, step, steps,
       loss, val_loss, round(tokens_per_second) AS "tokens/s"
FROM everything LEFT JOIN runs USING (run) LEFT JOIN losses USING (run)
ORDER BY started, run
"""


@app.command()
def sql(
    query: Annotated[str, typer.Argument(help="DuckDB SQL. `SHOW TABLES` lists the views.")],
    format: Annotated[Literal["table", "csv", "json"], typer.Option(help="How to print the rows.")] = "table",
    results: Results = Path("results"),
    json: Json = False,
) -> None:
    """Query the results, also while runs train.

    Example: tc sql "SELECT run, min(value) FROM metrics WHERE name = 'val_ce' GROUP BY run"
    """
    print_query(query, results, "json" if json else format)


@app.command()
def runs(results: Results = Path("results"), json: Json = False) -> None:
    """List everything that has results. A training run shows its last loss and its best validation loss.

    Example: tc runs
    """
    print_query(_RUNS, results, "json" if json else "table")


def print_query(query: str, results: Path, format: str, parameters: list[object] | None = None) -> None:
    from teachercache.results import views

    table = views.sql(query, results, parameters)
    if not (results.expanduser() / "runs").is_dir():
        say(f"{results} holds no runs yet. Start one with `tc train`, or name another folder with --results.")
    header = []
    for column, name in enumerate(table.column_names):
        repeats = table.column_names[:column].count(name)  # as after a join. A JSON object would keep only the last
        header.append(f"{name}_{repeats}" if repeats else name)
    rows = zip(*(column.to_pylist() for column in table.columns), strict=True)
    if format == "json":
        print_json([dict(zip(header, row, strict=True)) for row in rows])
    elif format == "csv":
        write_csv(sys.stdout, header, rows)
    else:
        print_table(header, rows)
