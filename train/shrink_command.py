"""`tc shrink`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from teachercache.cli.flags import Json, Results, flags_from
from teachercache.cli.paths import check_corpus
from teachercache.model.cpu.allocator import keep_large_blocks
from teachercache.runtime.terminal import print_json, print_table
from teachercache.train.shrinking.shrink_options import ShrinkConfig

app = typer.Typer()


@app.command()
@flags_from(ShrinkConfig)
def shrink(
    config: ShrinkConfig,
    model: Annotated[str, typer.Argument(help="A run's name, a folder or a Hub id.")],
    corpus: Annotated[list[str], typer.Argument(help="Text of the kind that the smaller model is for.")],
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="A new folder for the smaller model.")],
    results: Results = Path("results"),
    json: Json = False,
) -> None:
    """Cut a smaller model from a larger one, keeping the layers, neurons and heads that matter most on your text.

    Example: tc shrink openai-community/gpt2 corpus.txt --size 0.66 --out small-gpt2
    """
    check_corpus(corpus)
    from teachercache.train.shrinking import shrinker

    keep_large_blocks()
    result = shrinker.shrink(model, corpus, out, config, results)
    if json:
        return print_json(asdict(result))
    rows = {
        "folder": result.folder,
        "parameters": f"{result.parameters:,} of {result.teacher_parameters:,}",
        "layers kept": ", ".join(map(str, result.layers)),
        "MLP neurons": result.mlp,
        "heads": result.heads,
        "held-out KL": result.kl,
    }
    print_table(["", ""], [(name, value) for name, value in rows.items() if value is not None])
