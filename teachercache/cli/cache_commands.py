"""`tc cache`. Each command imports its library function when it runs, to keep `--help` quick."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.filesize import decimal

from teachercache.cache.build_options import CacheConfig, RepairConfig
from teachercache.cli.flags import Json, check_caches, check_corpus, flags_from
from teachercache.errors import TeacherCacheError
from teachercache.model.cpu.allocator import keep_large_blocks
from teachercache.runtime.launch import launched
from teachercache.runtime.terminal import count, duration, print_json, print_table, say

if TYPE_CHECKING:
    from teachercache.cache.stored import StoredCache

app = typer.Typer(help="Build, inspect and verify a teacher's cache.", no_args_is_help=True)
Cache = Annotated[str, typer.Argument(metavar="CACHE", help="A cache's folder or URL.")]
Runs = Annotated[Path, typer.Option(metavar="DIR", help="The folder of results, if --teacher is a run.")]


@app.command()
@flags_from(CacheConfig)
def build(
    corpus: Annotated[list[str], typer.Argument(help="Files, folders, or Hub data sets as OWNER/NAME:SPLIT.")],
    out: Annotated[str, typer.Option(metavar="CACHE", help="The folder or URL to build in.")],
    config: CacheConfig,
    shard: Annotated[str, typer.Option(metavar="I/N", help="Build only this share of the parts, from 0.")] = "0/1",
    dry_run: Annotated[
        bool, typer.Option("--dry-run", metavar="", help="Estimate size and time, and write nothing.")
    ] = False,
    results: Runs = Path("results"),
    json: Json = False,
) -> None:
    """Run the teacher over a corpus and store its targets. The same command again resumes, and mends damage.

    Example: tc cache build corpus.txt --out cache --limit 5000
    """
    check_corpus(corpus)
    if dry_run:
        return _print_estimate(corpus, out, config, results, json)
    from teachercache.cache.build import build_cache

    if not config.max_memory:
        keep_large_blocks()
    cache = build_cache(corpus, out, config, shard, results)
    if launched().rank == 0:
        _print_info(cache, json)


def _print_estimate(corpus: list[str], out: str, config: CacheConfig, results: Path, json: bool) -> None:
    from teachercache.cache.build import with_stored_choices
    from teachercache.cache.sizing import estimate_cache
    from teachercache.cache.store.destination import Destination
    from teachercache.model.finding import with_inputs_found

    destination = Destination(out)
    estimate = estimate_cache(corpus, with_stored_choices(destination, with_inputs_found(config, results)))
    free = destination.free_bytes()
    if json:
        print_json(asdict(estimate) | {"free_bytes": free})
        return
    room = "" if free is None else f"; {'only ' if estimate.bytes > free else ''}{decimal(free)} free"
    rows = [
        ("sequences", f"{estimate.sentences:,} with {count(estimate.tokens, 'token')}"),
        ("size", f"about {decimal(estimate.bytes)}{room}"),
        ("time", f"about {duration(estimate.seconds)}, in {count(estimate.parts, 'part')}"),
    ]
    print_table(["", ""], rows)


@app.command()
def info(cache: Cache, json: Json = False) -> None:
    """Show a cache's teacher, sizes, bytes a token, and the mass that its top k holds.

    Example: tc cache info cache
    """
    from teachercache.cache.stored import StoredCache

    _print_info(StoredCache.open(cache, allow_incomplete=True), json)


@app.command()
@flags_from(RepairConfig)
def verify(
    cache: Cache,
    config: RepairConfig,
    repair: Annotated[
        bool, typer.Option("--repair", metavar="", help="Run the teacher again for each damaged part.")
    ] = False,
    results: Runs = Path("results"),
    json: Json = False,
) -> None:
    """Check every byte of a cache against its hashes, and name each file that fails.

    Example: tc cache verify cache --repair
    """
    from teachercache.cache.stored import StoredCache

    faults: dict[str, str] = {}
    repaired: dict[str, str] = {}
    if repair:
        from teachercache.cache.build import repair_cache
        from teachercache.model.finding import with_inputs_found

        repaired = repair_cache(cache, with_inputs_found(config, results))
    else:
        faults = StoredCache.open(cache, allow_incomplete=True).verify()
    if json:
        print_json({"cache": cache, "ok": not faults, "faults": faults, "repaired": repaired})
    else:
        print_table(["", ""], faults.items() or [*((file, "was rebuilt") for file in repaired), (cache, "is whole")])
    if faults:
        raise TeacherCacheError(
            f"{cache} has {count(len(faults), 'faulty file')}, starting with {next(iter(faults))}. "
            "Run this again with --repair to rebuild only what is damaged, or restore a copy."
        )


@app.command()
def show(
    cache: Cache,
    index: Annotated[int, typer.Argument(min=0, help="Which record, from 0.")],
    top: Annotated[int, typer.Option(metavar="N", min=1, help="How many predictions to show at each position.")] = 5,
    json: Json = False,
) -> None:
    """Show one record, its targets and the teacher's predictions.

    Example: tc cache show cache 0
    """
    check_caches(cache)
    from teachercache.cache.reader import TeacherCache

    shown = TeacherCache.open(cache).show(index, top)
    if json:
        print_json(shown)
        return
    say(f"Record {index} is from row {shown['source_row']:,} of the corpus, counted from 0.")
    print_table(["", ""], [("target" if span["target"] else "context", span["text"]) for span in shown["spans"]])
    print()
    rows = [
        (
            repr(position["token"]),
            repr(position["next"]),
            "yes" if position["target"] else "",
            "  ".join(f"{guess['token']!r} {guess['probability']:.1%}" for guess in position["predictions"]),
        )
        for position in shown["positions"]
    ]
    print_table(["token", "next token", "target", "the teacher expects"], rows)


def _print_info(cache: "StoredCache", json: bool) -> None:
    info = cache.info()
    if json:
        print_json(info)
        return
    options = info["options"]
    rows = info["rows"]
    missing = len(info["missing_parts"])
    how = f"served by {info['served']['server']}" if info["served"] else f"in {options['precision']}"
    counts = [f"{rows[kind]:,} {kind}" for kind in ("read", "empty", "cut", "malformed")]
    counts += [f"{number:,} {reason}" for reason, number in rows["unwanted"].items()]
    tails = {
        "exact": "exact",
        "smooth": f"smooth, from {options['hidden_bits']} bits",
        "sampled": f"sampled, with {options['samples']} tokens",
    }
    summary = [
        ("cache", f"{info['cache']} (format {info['format_version']})"),
        ("teacher", f"{info['teacher']['name']} {how}"),
        ("sequences", f"{info['sentences']:,} with {count(info['tokens'], 'token')}"),
        ("rows", ", ".join(counts)),
        ("parts", f"{info['parts']}" + (f", with {missing} still to build" if missing else "")),
        ("targets", f"the top {options['top_k']}"),
        ("tails", "; ".join(tails[tail] for tail in cache.manifest.tails if tail in tails) or "a bucket"),
        ("attention", f"layers {options['layers']}" if options["layers"] else "none"),
    ]
    if rows["targets"]:
        lost = f"; about {rows['targets_lost']:,} more were cut" if rows["targets_lost"] else ""
        summary.insert(3, ("tokens to predict", f"{rows['targets']:,}{lost}"))
    if info["missing_shards"]:
        summary.append(("missing shards", "--shard " + ", ".join(info["missing_shards"])))
    if missing < info["parts"]:
        summary.append(("top-k mass", f"{info['top_k_mass']:.1%}"))
        summary.append(("size", f"{decimal(info['bytes'])}, {info['bytes_per_token']:,.0f} bytes a token"))
        for name, array in info["arrays"].items():
            summary.append((f"  {name}", f"{decimal(array['bytes'])}, {array['bytes_per_token']:,.1f} a token"))
        fixed = info["bytes"] - sum(array["bytes"] for array in info["arrays"].values())
        summary.append(("  teacher", f"{decimal(fixed)}, whatever the number of tokens"))
    print_table(["", ""], summary)
