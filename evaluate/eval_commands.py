"""`tc eval`, `tc compare` and `tc data fetch`."""

from dataclasses import asdict
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from teachercache.cli.flags import Json, Results, check_caches, check_corpus, flags_from, is_missing
from teachercache.evaluate.eval_options import CompareConfig, EvalConfig
from teachercache.evaluate.pairs.published import PUBLISHED, fetch_benchmark
from teachercache.runtime.terminal import print_json, print_table, say

if TYPE_CHECKING:
    from teachercache.evaluate.pairs.summary import Difference, Score

app = typer.Typer()
data_app = typer.Typer(no_args_is_help=True, help="Get the public benchmarks.")

Model = Annotated[str, typer.Argument(help="A run's name, a folder or a Hub id.")]


@app.command("eval")
@flags_from(EvalConfig)
def evaluate(model: Model, config: EvalConfig, results: Results = Path("results"), json: Json = False) -> None:
    """Score a model on a task, or its grammar, perplexity and likeness to its teacher. The same command resumes.

    Example: tc eval first --blimp "$(tc data fetch blimp)" --limit 100
    """
    from teachercache.evaluate.pairs.benchmarks import find_benchmarks

    # Misspelt paths are refused first, since importing torch takes seconds.
    if any(map(is_missing, [config.blimp, config.zorro, config.linzen])):
        for benchmark in find_benchmarks(config, config.encoding):
            next(benchmark.read(), None)
    check_caches(config.from_cache)
    check_corpus([config.perplexity, *(config.pairs or [])])
    from teachercache.evaluate import evaluation

    result = evaluation.evaluate(model, config, results)
    if json:
        return print_json(asdict(result))
    print_table(["", ""], [("run", result.run), ("step", str(result.step)), ("convention", result.convention)])
    if result.scores:
        print()
        print_table(
            ["benchmark", "phenomenon", "pairs", "accuracy %", "95% interval", "ties"],
            [(*_labels(row), row.n, _percent(row.accuracy), _interval(row), row.ties) for row in result.scores],
        )
    for title, measure in [
        ("perplexity on", result.perplexity),
        ("alignment with", result.alignment),
        ("agreement with", result.agreement),
    ]:
        if measure:
            print()
            print_table([title, measure.get("data") or measure["teacher"], ""], _metric_rows(measure))
    if result.task:
        from teachercache.evaluate.task_scores import TaskScores

        page = result.task.pop("page")
        print()
        print_table(["", ""], [*TaskScores(**result.task).described().items(), ("page", page)])


@app.command()
@flags_from(CompareConfig)
def compare(a: Model, b: Model, config: CompareConfig, results: Results = Path("results"), json: Json = False) -> None:
    """Compare two models' accuracy on the same pairs (A − B). By default, use every benchmark both were scored on.

    Example: tc compare first openai-community/gpt2 --pairs pairs.csv
    """
    from teachercache.evaluate import evaluation

    result = evaluation.compare(a, b, config, results)
    if json:
        return print_json(asdict(result))
    print_table(["", ""], [("A", result.a), ("B", result.b), ("convention", result.convention)])
    print()
    print_table(
        ["benchmark", "phenomenon", "pairs", "A %", "B %", "A − B", "95% interval"],
        [
            (*_labels(row), row.n, *map(_percent, (row.accuracy_a, row.accuracy_b, row.difference)), _interval(row))
            for row in result.differences
        ],
    )


@data_app.command()
def fetch(
    benchmark: Literal["blimp", "zorro", "linzen"],
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Default: in the user's cache folder.")] = None,
    mirror: Annotated[str | None, typer.Option(metavar="URL", help="A folder on the web with the same files.")] = None,
    json: Json = False,
) -> None:
    """Download a benchmark's pinned files, check their hashes and print their folder.

    Example: tc data fetch blimp
    """
    source = PUBLISHED[benchmark]
    say(f"{source.title} is by {source.credit}: https://github.com/{source.repository}. Terms: {source.terms}.")
    folder = fetch_benchmark(benchmark, out, mirror)
    if json:
        return print_json({"folder": folder, "credit": source.credit, "terms": source.terms})
    say(f"All {len(source.hashes)} files match their hashes. Pass this folder as --{benchmark} DIR:")
    print(folder)


def _labels(row: "Score | Difference") -> tuple[str, str]:
    return row.benchmark, row.phenomenon or ("ALL (partial)" if row.partial else "ALL")


def _percent(share: float) -> Decimal:
    return Decimal(f"{100 * share:.1f}")


def _interval(row: "Score | Difference") -> str:
    return f"{100 * row.low:6.1f} to {100 * row.high:5.1f}"


def _metric_rows(measure: dict[str, Any]) -> list[tuple[str, Any, str]]:
    """Each figure of a stored row, with its interval if it has one."""
    hidden = {"run", "step", "convention", "data", "data_hash", "cache_hash", "teacher"}
    rows = []
    for name, value in measure.items():
        if name in hidden or name.endswith(("_low", "_high")) or value is None:
            continue
        low, high = (measure.get(f"{name.removesuffix('_agreement')}_{end}") for end in ("low", "high"))
        note = "" if low is None else f"95% interval {low:.4g} to {high:.4g}"
        rows.append((name.replace("_", " "), value, "left out" if name == "texts_in_training" and value else note))
    return rows
