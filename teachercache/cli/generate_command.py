"""`tc generate`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from teachercache.cli.flags import Json, Results, flags_from
from teachercache.generation.generate_options import GenerateConfig
from teachercache.runtime.terminal import print_json, print_table

app = typer.Typer()


@app.command()
@flags_from(GenerateConfig)
def generate(
    config: GenerateConfig,
    model: Annotated[
        str, typer.Option(metavar="NAME", help="A run's name, a folder or a Hub id; or a model of the --endpoint.")
    ],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The .jsonl file for the answers.")],
    prompts: Annotated[str | None, typer.Argument(help="A table of prompts. A --preset has a default.")] = None,
    results: Results = Path("results"),
    json: Json = False,
) -> None:
    """Answer prompts with a local model or an OpenAI-compatible endpoint. No stored answer is asked for again.

    Example: tc generate prompts.csv --model first --out answers.jsonl
    """
    from teachercache.generation import answering

    result = asdict(answering.generate(model, prompts, out, config, results))
    if json:
        return print_json(result)
    endings = [(f"ended by {reason}", number) for reason, number in result.pop("endings").items()]
    print_table(["", ""], [*result.items(), *endings])
