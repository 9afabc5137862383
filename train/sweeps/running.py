"""Running a sweep. Each build, run and score resumes by itself, so a sweep keeps no state of its own."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from teachercache.cache.build import build_shard, parse_shard, plan_for
from teachercache.cache.build_options import CacheConfig
from teachercache.cache.store.destination import Destination
from teachercache.cache.store.parts import missing_parts
from teachercache.cache.stored import is_cache
from teachercache.errors import TeacherCacheError, gist
from teachercache.evaluate.eval_options import EvalConfig
from teachercache.evaluate.evaluation import check_measures, evaluate
from teachercache.evaluate.pairs.benchmarks import find_benchmarks
from teachercache.model.finding import find_input, with_inputs_found
from teachercache.model.loading import load_config
from teachercache.options import Options
from teachercache.runtime.devices import choose_device
from teachercache.runtime.launch import launched
from teachercache.runtime.terminal import say
from teachercache.storage.work import BusyError
from teachercache.text.readers.tables import find_sources
from teachercache.train.run.resolving import check_together
from teachercache.train.run.training import train
from teachercache.train.sweeps.cells import Cell, read_cells
from teachercache.train.sweeps.estimates import Cost, estimate
from teachercache.train.sweeps.workers import Share, run_workers

Config = TypeVar("Config", bound=Options)
_BUSY = "Another process is working on it."


@dataclass(frozen=True)
class Outcome:
    name: str  # of a run, or of a teacher
    error: str | None

    @property
    def busy(self) -> bool:
        return self.error == _BUSY


class _TeacherScoring(NamedTuple):
    name: str
    scorings: list[EvalConfig]


def sweep(
    file: str | Path, results: str | Path = "results", shard: str = "0/1", devices: Sequence[str] = ()
) -> list[Outcome]:
    """Run the unfinished cells of this shard. With several `devices`, a process on each takes them in turn."""
    index, shards = parse_shard(shard)
    cells = _checked(Path(file), Path(results), devices)
    if len(devices) > 1:
        return [Outcome(**row) for row in run_workers(devices, file, results, index, shards)]
    on = partial(_on, devices[0] if devices else None)
    every: list[Cell | _TeacherScoring] = [*cells, *_teachers(cells)]
    share = Share.of_process(index, shards)
    jobs = every[share.first :: share.stride]
    faults = {job.name: _attempt(job.name, _check_cell, job, results) for job in jobs if isinstance(job, Cell)}
    built: dict[str, Outcome] = {}

    def run(cell: Cell) -> None:
        if (out := str(cell.train.from_cache)) not in built:
            built[out] = _attempt(out, _build, cell.corpus, out, on(cell.cache), index, shards, results)
        if error := built[out].error:
            raise TeacherCacheError(f"Its cache was not built. {error}")
        train(on(cell.train), results)
        if cell.eval:
            evaluate(cell.name, on(cell.eval), results)

    outcomes = []
    for number, job in enumerate(jobs, 1):
        if not share.claim(number):
            continue
        say(f"\n[{number}/{len(jobs)}] {job.name}")
        if isinstance(job, Cell):
            outcomes.append(faults[job.name] if faults[job.name].error else _attempt(job.name, run, job))
        else:
            outcomes.append(_attempt(job.name, _score_teacher, job.name, map(on, job.scorings), results))
    return outcomes


def estimate_sweep(file: str | Path, results: str | Path = "results", shard: str = "0/1") -> list[Cost]:
    index, shards = parse_shard(shard)
    cells = _checked(Path(file), Path(results), ())[index::shards]
    for cell in cells:
        check_together(cell.train)
    cells = [
        replace(x, cache=with_inputs_found(x.cache, results), train=with_inputs_found(x.train, results)) for x in cells
    ]
    return estimate(cells, Path(results))


def _score_teacher(name: str, scorings: Iterable[EvalConfig], results: str | Path) -> None:
    for scoring in scorings:
        evaluate(find_input(name, results), scoring, results)


def _teachers(cells: Sequence[Cell]) -> list[_TeacherScoring]:
    """List each teacher with the eval configs of its students. It is one job, since its scores share a lock."""
    teachers: dict[str, dict[str, EvalConfig]] = {}
    for cache, scoring in ((cell.cache, cell.eval) for cell in cells if cell.eval):
        own = {"alignment": False, "teacher": None, "revision": cache.revision, "allow_pickle": cache.allow_pickle}
        own |= cache.model_dump(include={"chat_template", "template_var"})  # which its students are saved with
        scoring = scoring.model_copy(update=own)
        teachers.setdefault(cache.teacher, {})[str(scoring)] = scoring
    return [_TeacherScoring(name, list(scorings.values())) for name, scorings in teachers.items()]


def _checked(file: Path, results: Path, devices: Sequence[str]) -> list[Cell]:
    """Read the cells, and check that the devices and all of their input data exist."""
    if launched().ranks > 1:
        raise TeacherCacheError("A sweep starts its own processes. Run it without torchrun, with --devices.")
    cells = read_cells(file, results)
    for device in devices:
        choose_device(device)
    texts = {text for cell in cells for text in (*cell.corpus, cell.train.validation)}
    texts |= {text for cell in cells if cell.eval for text in (cell.eval.perplexity, cell.eval.from_cache)}
    for text in filter(None, texts):
        if not is_cache(text):
            find_sources(text, whole_files=any(cell.cache.whole_files for cell in cells))
    scorings = {str([x.blimp, x.zorro, x.linzen, x.pairs]): x for cell in cells for x in (cell.train, cell.eval) if x}
    for config in scorings.values():
        find_benchmarks(config, config.encoding)
    return cells


def _check_cell(cell: Cell, results: str | Path) -> None:
    """Catch errors early that would otherwise appear only after the cache is built, or hours into the sweep."""
    check_together(cell.train)
    if cell.eval:
        check_measures(cell.eval)
    if cell.train.student is not None and cell.train.student != "tiny":
        load_config(find_input(cell.train.student, results, cell.name))


def _build(corpus: list[str], out: str, config: CacheConfig, index: int, shards: int, results: str | Path) -> None:
    """Build this shard's parts of a cache, then any that the other shards have not built yet."""
    destination = Destination(out)
    plan = plan_for(destination, corpus, with_inputs_found(config, results))
    build_shard(destination, plan, index, shards)
    if missing_parts(destination.folder, plan.manifest):
        build_shard(destination, plan)


def _on(device: str | None, config: Config) -> Config:
    return config.model_copy(update={"device": device}) if device else config


def _attempt(name: str, work: Callable[..., object], *arguments: object) -> Outcome:
    try:
        work(*arguments)
    except BusyError:
        say(f"Another process is working on {name}. Going on with the rest.")
        return Outcome(name, _BUSY)
    except Exception as error:  # also a GPU's memory running out, or a fault of ours: the other cells may still work
        message = str(error) if isinstance(error, TeacherCacheError) else f"{type(error).__name__}: {gist(error)}."
        say(f"{name} failed: {message}")
        return Outcome(name, message)
    return Outcome(name, None)
