"""Running a sweep. Each build, run and score resumes by itself, so a sweep keeps no state of its own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

from teachercache.build import build_shard, parse_shard
from teachercache.cache import is_cache
from teachercache.config import CacheConfig
from teachercache.errors import TeacherCacheError, gist
from teachercache.evaluate.benchmarks import find_benchmarks
from teachercache.evaluate.evaluation import evaluate
from teachercache.hardware import choose_device
from teachercache.launch import launched
from teachercache.options import Options
from teachercache.plan import Plan
from teachercache.store.destination import Destination
from teachercache.store.parts import missing_parts
from teachercache.tables import find_sources
from teachercache.terminal import say
from teachercache.train.sweeps.cells import Cell, read_cells
from teachercache.train.sweeps.estimates import Cost, estimate
from teachercache.train.sweeps.workers import run_workers
from teachercache.train.training import train

Config = TypeVar("Config", bound=Options)


@dataclass(frozen=True)
class Outcome:
    name: str  # of a run, or of a teacher
    error: str | None


def sweep(
    file: str | Path, results: str | Path = "results", shard: str = "0/1", devices: Sequence[str] = ()
) -> list[Outcome]:
    """Do what is missing of every Nth cell. With several `devices`, each gets a process and a share of those cells."""
    index, shards = parse_shard(shard)
    cells = _checked(Path(file), Path(results), devices)
    if len(devices) > 1:
        return [Outcome(**row) for row in run_workers(devices, file, results, index, shards)]
    on = partial(_on, devices[0] if devices else None)
    built: dict[str, str | None] = {}

    def run(cell: Cell) -> None:
        if (out := str(cell.train.from_cache)) not in built:
            built[out] = _attempt(partial(_build, cell.corpus, out, on(cell.cache), index, shards))
        if built[out]:
            raise TeacherCacheError(f"Its cache was not built. {built[out]}")
        train(on(cell.train), results)
        if cell.eval:
            evaluate(cell.name, on(cell.eval), results)

    jobs: list[tuple[str, Callable[[], object]]] = [(cell.name, partial(run, cell)) for cell in cells]
    teachers = {
        str([cell.cache.teacher, cell.cache.revision, cell.eval]): (cell.cache, cell.eval)
        for cell in cells
        if cell.eval
    }
    for cache, scoring in teachers.values():
        own = {"alignment": False, "teacher": None, "revision": cache.revision, "allow_pickle": cache.allow_pickle}
        jobs.append((cache.teacher, partial(evaluate, cache.teacher, on(scoring.model_copy(update=own)), results)))
    outcomes, mine = [], jobs[index::shards]
    for number, (name, job) in enumerate(mine, 1):
        say(f"\n[{number}/{len(mine)}] {name}")
        outcomes.append(Outcome(name, _attempt(job)))
    return outcomes


def estimate_sweep(file: str | Path, results: str | Path = "results", shard: str = "0/1") -> list[Cost]:
    index, shards = parse_shard(shard)
    return estimate(_checked(Path(file), Path(results), ())[index::shards], Path(results))


def _checked(file: Path, results: Path, devices: Sequence[str]) -> list[Cell]:
    """The cells, once all that they read is known to be there."""
    if launched().ranks > 1:
        raise TeacherCacheError("A sweep starts its own processes. Run it without torchrun, with --devices.")
    cells = read_cells(file, results)
    for device in devices:
        choose_device(device)
    texts = {text for cell in cells for text in (*cell.corpus, cell.train.validation)}
    texts |= {cell.eval.perplexity for cell in cells if cell.eval}
    for text in filter(None, texts):
        if not is_cache(text):
            find_sources(text)
    scorings = {str([x.blimp, x.zorro, x.linzen, x.pairs]): x for cell in cells for x in (cell.train, cell.eval) if x}
    for config in scorings.values():
        find_benchmarks(config, config.encoding)
    return cells


def _build(corpus: list[str], out: str, config: CacheConfig, index: int, shards: int) -> None:
    """This shard's parts first, then any that the other shards have not got to."""
    destination = Destination(out)
    destination.check_ours()
    plan = Plan(corpus, config)
    build_shard(destination, plan, index, shards)
    if missing_parts(destination.folder, plan.manifest):
        build_shard(destination, plan)


def _on(device: str | None, config: Config) -> Config:
    return config.model_copy(update={"device": device}) if device else config


def _attempt(job: Callable[[], object]) -> str | None:
    try:
        job()
    except Exception as error:  # also a GPU's memory running out, or a fault of ours: the other cells may still work
        message = str(error) if isinstance(error, TeacherCacheError) else f"{type(error).__name__}: {gist(error)}."
        say(f"Failed: {message}")
        return message
    return None
