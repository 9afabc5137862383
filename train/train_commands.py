"""`tc train` and `tc doctor`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from teachercache.cli.flags import Json, Results, check_caches, check_corpus, flags_from
from teachercache.errors import TeacherCacheError
from teachercache.model.cpu.allocator import keep_large_blocks
from teachercache.runtime.launch import launched
from teachercache.runtime.terminal import print_json, print_table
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
