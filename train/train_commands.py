"""`tc demo` and `tc train`."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import typer

from teachercache.cli.flags import Json, Results, flags_from
from teachercache.cli.paths import check_caches, check_corpus
from teachercache.cli.result_commands import print_query
from teachercache.model.cpu.allocator import keep_large_blocks
from teachercache.runtime.launch import launched
from teachercache.runtime.terminal import print_json, print_table, say
from teachercache.train.train_options import TrainConfig

app = typer.Typer()
_LOSSES = """
SELECT name, value FROM metrics WHERE run = ? AND step = ? AND name IN ('loss', 'ce', 'val_loss', 'val_ce')
ORDER BY name LIKE 'val%', name DESC
"""


@app.command()
def demo(results: Results = Path("results"), json: Json = False) -> None:
    """Train a small GPT-2 on 700 sentences, once distilled and once with no teacher, and compare the two.

    Example: tc demo
    """
    from teachercache.results.views import sql
    from teachercache.train.demo import COMPARISON, continuations, run_demo

    keep_large_blocks()
    alone, distilled, _ = models = run_demo(results)
    written = [] if json else [continuations(model, results) for model in models]
    say(f"\n{alone} had no teacher, and {distilled} was cut and distilled from it:")
    print_query(COMPARISON, results, "json" if json else "table", [models])
    for texts in zip(*written, strict=True):
        print()
        print_table(["", ""], zip(models, texts, strict=True))
    without, taught, _ = sql(COMPARISON, results, [models])["perplexity"].to_pylist()
    verb = "lowered" if taught < without else "did not lower"
    say(f"\nThe teacher {verb} the student's perplexity on held-out text: {taught:.0f} against {without:.0f}.")
    say(f"Next, try `tc compare {distilled} {alone}`, or `tc distil` on text of your own.")


@app.command()
@flags_from(TrainConfig)
def train(config: TrainConfig, results: Results = Path("results"), json: Json = False) -> None:
    """Train a student from a cache, or from text and a live teacher. Run the command again to resume.

    Example: tc train --from-cache cache --student tiny --kd logits --name first
    """
    check_caches(config.from_cache)
    check_corpus([*(config.corpus or []), config.validation])
    done = _train(config, results)
    if launched().rank != 0:
        return
    if json:
        return print_json(done["result"])
    rows = done["result"] | {"tokens_per_second": f"{done['result']['tokens_per_second']:,.0f}"} | done["losses"]
    print_table(["", ""], [(name.replace("_", " "), value) for name, value in rows.items() if value is not None])


def _train(config: TrainConfig, results: Path) -> dict[str, Any]:
    from teachercache.results.views import sql
    from teachercache.train.run import training

    keep_large_blocks()
    result = training.train(config, results)
    step = result.steps if result.best_step is None else result.best_step
    losses = sql(_LOSSES, results, [result.run, step]).to_pylist() if launched().rank == 0 else []
    return {"result": asdict(result), "losses": {f"{row['name']} at step {step:,}": row["value"] for row in losses}}
