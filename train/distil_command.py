"""`tc distil`, `tc demo`, `tc shrink` and `tc export`."""

import time
from dataclasses import asdict
from importlib.resources import as_file, files
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from teachercache.cli.flags import Json, Results, check_corpus, flags_from
from teachercache.errors import TeacherCacheError
from teachercache.model.cpu.allocator import keep_large_blocks
from teachercache.model.model_options import DeviceOptions
from teachercache.runtime.terminal import print_json, print_table, printable, say
from teachercache.train.distilling.distil_options import DistilConfig
from teachercache.train.shrinking.shrink_options import ShrinkConfig

if TYPE_CHECKING:
    from teachercache.train.distilling.stages import DistilResult


SAMPLES_SHOWN = 3
DEMO_TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEMO_STUDENT = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEMO_CHOICES = "money,delivery,login,software"

app = typer.Typer()


@app.command("distill", hidden=True)
@app.command()
@flags_from(DistilConfig)
def distil(
    teacher: Annotated[str, typer.Argument(help="A Hub id, a folder or a run's name.")],
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="Where the student goes.")],
    config: DistilConfig,
    corpus: Annotated[
        list[str] | None, typer.Argument(help="Text, or a task's inputs: files, folders or Hub data sets.")
    ] = None,
    results: Results = Path("results"),
    json: Json = False,
) -> None:
    """Make a small model for a task, a quantised one or a cut one, in a given time. The same command resumes.

    Example: tc distil TEACHER inputs.csv --system prompt.txt --choices yes,no --student MODEL --out student
    """
    started = time.monotonic()  # importing torch takes seconds, which count
    check_corpus([*(corpus or ()), config.test, config.examples])
    from teachercache.train.distilling import distiller

    keep_large_blocks()
    _report(distiller.distil(teacher, corpus or [], out, config, results, started), json)


@app.command()
def demo(
    minutes: Annotated[float, typer.Option(metavar="X", help="About how long it may take.")] = 5,
    results: Results = Path("results"),
    json: Json = False,
) -> None:
    """Teach a small model to route support messages as a larger, prompted one does. The messages are model-written.

    Example: tc demo
    """
    from teachercache.train.distilling import distiller

    keep_large_blocks()
    with as_file(files("teachercache") / "data" / "support") as data:
        task = {"system": data / "prompt.txt", "examples": data / "examples.csv", "choices": DEMO_CHOICES}
        config = DistilConfig(**task, test=data / "test.csv", student=DEMO_STUDENT, minutes=minutes)
        out = results / "demo" / f"student-{minutes:g}"
        _report(distiller.distil(DEMO_TEACHER, data / "inputs.csv", out, config, results), json)
    say("Next, try `tc distil` on a prompt and inputs of your own.")


def _report(result: "DistilResult", json: bool) -> None:
    from teachercache.train.distilling.card import COLUMNS, score_rows

    if json:
        print_json(asdict(result))
    else:
        if result.prompts:
            print()
            print_table(["", *COLUMNS], score_rows(result.teacher, result.start, result.student))
            samples = zip(result.prompts, result.teacher.samples, result.student.samples, strict=True)
            for prompt, teacher, student in list(samples)[:SAMPLES_SHOWN]:
                print()
                texts = {"prompt": prompt[-200:], "teacher": teacher, "student": student}
                print_table(["", ""], [(role, repr(text)) for role, text in texts.items()])
        if result.files:
            print()
            print_table(["in llama.cpp", *result.files], score_rows(*result.files.values()))
        if result.page:
            print(printable(f"\nIts confusions and its worst disagreements are in {result.page}."))
        print(printable(f"\nThe student is in {result.model}, and its run is {result.run}."))
    if result.failure:
        raise TeacherCacheError(result.failure)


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


@app.command()
@flags_from(DeviceOptions)
def export(
    config: DeviceOptions,
    model: Annotated[str, typer.Argument(help="A run's name, a folder or a Hub id.")],
    gguf: Annotated[str, typer.Option(metavar="TYPE", help="llama.cpp's name for it, such as Q8_0 or Q4_K_M.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The new GGUF file.")],
    results: Results = Path("results"),
    json: Json = False,
) -> None:
    """Write a model as a GGUF file, and check in llama.cpp that it predicts what the model does.

    Example: tc export student --gguf Q8_0 --out student.gguf
    """
    from teachercache.train.exporting import exporter

    result = asdict(exporter.export(model, gguf, out, config, results))
    if json:
        return print_json(result)
    print_table(["", ""], result.items())
