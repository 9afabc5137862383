"""`tc train` and `tc demo`."""

from dataclasses import asdict
from pathlib import Path

import typer

from teachercache.environment import launched
from teachercache.flags import Json, Results, flags_from
from teachercache.result_commands import print_query
from teachercache.terminal import print_json, print_table, say
from teachercache.train.config import TrainConfig

app = typer.Typer()


@app.command()
def demo(results: Results = Path("results"), json: Json = False) -> None:
    """Cache GPT-2 on a small model-written text, then train and score two tiny students.

    Example: tc demo
    """
    from teachercache.train.demo import COMPARISON, MODELS, run_demo

    run_demo(results)
    say("\nEach student at its best step, and their teacher:")
    print_query(COMPARISON, results, "json" if json else "table", [MODELS])
    say("\nDistilling pulls a student towards GPT-2, which is not the best fit to a text as narrow as this one.")
    say(f"Next, try `tc cache show {results / 'demo' / 'train'} 0` and `tc compare demo-logits demo-none`.")


@app.command()
@flags_from(TrainConfig)
def train(config: TrainConfig, results: Results = Path("results"), json: Json = False) -> None:
    """Train a student from a cache, or from text and a live teacher. The same command again resumes.

    Example: tc train --from-cache cache --student tiny --kd logits --name first
    """
    from teachercache.train import loop

    result = loop.train(config, results)
    if launched().rank != 0:
        return
    if json:
        print_json(asdict(result))
    else:
        rows = asdict(result) | {"tokens_per_second": f"{result.tokens_per_second:,.0f}"}
        print_table(["", ""], [(name.replace("_", " "), value) for name, value in rows.items() if value is not None])
