"""`tc distil`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from teachercache.cli.flags import Json, Results, flags_from
from teachercache.cli.paths import check_corpus
from teachercache.model.cpu.allocator import keep_large_blocks
from teachercache.runtime.terminal import print_json, print_table, printable
from teachercache.train.distilling.distil_options import DistilConfig

if TYPE_CHECKING:
    from teachercache.train.distilling.distiller import DistilResult

app = typer.Typer()


@app.command("distill", hidden=True)
@app.command()
@flags_from(DistilConfig)
def distil(
    teacher: Annotated[str, typer.Argument(help="A Hub id, a folder or a run's name.")],
    corpus: Annotated[list[str], typer.Argument(help="Files, folders, or Hub data sets as OWNER/NAME:SPLIT.")],
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="Where the student goes.")],
    config: DistilConfig,
    results: Results = Path("results"),
    json: Json = False,
) -> None:
    """Make a smaller model from a teacher and some text, in a given time. The same command again resumes.

    Example: tc distil openai-community/gpt2 corpus.txt --out student --size 0.66 --minutes 10
    """
    check_corpus(corpus)
    from teachercache.train.distilling import distiller

    keep_large_blocks()
    result = distiller.distil(teacher, corpus, out, config, results)
    return print_json(asdict(result)) if json else print_result(result)


def print_result(result: "DistilResult") -> None:
    from teachercache.train.distilling.card import score_rows

    print()
    print_table(["", "teacher", "student"], score_rows(result.teacher, result.student))
    for texts in zip(result.prompts, result.teacher.samples, result.student.samples, strict=True):
        print()
        print_table(["", ""], zip(["prompt", "teacher", "student"], (repr(text[-200:]) for text in texts), strict=True))
    print(printable(f"\nThe student is in {result.model}, and its run is {result.run}."))
