"""Running a sweep. Each build, run and score resumes by itself, so a sweep keeps no state of its own."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, TypeVar

import numpy as np

from teachercache.cache.build import build_shard, parse_shard, plan_for
from teachercache.cache.store.destination import Destination
from teachercache.cache.store.parts import missing_parts
from teachercache.cache.stored import is_cache
from teachercache.errors import TeacherCacheError, gist
from teachercache.evaluate.eval_options import EvalConfig
from teachercache.evaluate.evaluation import check_measures, evaluate
from teachercache.evaluate.pairs.benchmarks import find_benchmarks
from teachercache.evaluate.perplexity import text_hashes
from teachercache.model.finding import find_input, with_inputs_found
from teachercache.model.loading import load_config
from teachercache.options import Options
from teachercache.runtime.devices import choose_device
from teachercache.runtime.launch import launched
from teachercache.runtime.terminal import say
from teachercache.storage.work import BusyError
from teachercache.text.readers.sources import find_sources
from teachercache.train.run.resolving import check_together
from teachercache.train.run.training import train
from teachercache.train.sweeps.cells import Cell, read_cells
from teachercache.train.sweeps.estimates import Cost, estimate

Config = TypeVar("Config", bound=Options)
_BUSY = "Another process is working on it."
_SHARE = "TEACHERCACHE_SWEEP_SHARE"  # set for workers


@dataclass(frozen=True)
class Outcome:
    name: str  # of a run, or of a teacher
    error: str | None

    @property
    def busy(self) -> bool:
        return self.error == _BUSY


def sweep(
    file: str | Path, results: str | Path = "results", shard: str = "0/1", devices: Sequence[str] = ()
) -> list[Outcome]:
    """Run the unfinished cells of this shard. With several `devices`, a process on each takes them in turn."""
    index, shards = parse_shard(shard)
    cells = _checked(Path(file), Path(results), devices)
    if len(devices) > 1:
        return _run_workers(devices, file, results, index, shards)
    teachers = _teacher_scorings(cells)
    share = _Share(*json.loads(os.environ[_SHARE])) if _SHARE in os.environ else _Share(index, shards)
    every: list[Cell | str] = [*cells, *teachers]
    jobs = every[share.first :: share.stride]
    built: dict[str, Outcome] = {}

    def on_device(config: Config) -> Config:
        return config.model_copy(update={"device": devices[0]}) if devices else config

    @cache
    def corpus_hashes() -> np.ndarray:
        corpora = {str([cell.corpus, cell.cache]): cell for cell in cells}
        return np.fromiter((x for cell in corpora.values() for x in text_hashes(cell.corpus, cell.cache)), np.uint64)

    def score(model: str, config: EvalConfig) -> None:
        # Every model leaves out the held-out texts that any of them may have trained on, so all get the same.
        evaluate(model, on_device(config), results, seen=corpus_hashes() if config.perplexity else None)

    def score_teacher(name: str) -> None:
        for config in teachers[name].values():
            score(find_input(name, results), config)

    def build(cell: Cell) -> None:
        """Build this shard's parts of a cache, then any that the other shards have not built yet."""
        destination = Destination(str(cell.train.from_cache))
        plan = plan_for(destination, cell.corpus, with_inputs_found(on_device(cell.cache), results))
        build_shard(destination, plan, index, shards)
        if missing_parts(destination.folder, plan.manifest):
            build_shard(destination, plan)

    def run(cell: Cell) -> None:
        out = str(cell.train.from_cache)
        if out not in built:
            built[out] = _attempt(out, build, cell)
        if built[out].error:
            raise TeacherCacheError(f"Its cache was not built. {built[out].error}")
        trained = train(on_device(cell.train), results)
        if cell.eval:
            score(cell.name, cell.eval)
        if trained.failure:
            raise TeacherCacheError(trained.failure)

    checks = {job.name: _attempt(job.name, _check_cell, job, results) for job in jobs if isinstance(job, Cell)}
    outcomes = []
    for number, job in enumerate(jobs, 1):
        if share.claim(number):
            say(f"\n[{number}/{len(jobs)}] {job.name if isinstance(job, Cell) else job}")
            if isinstance(job, Cell):
                outcomes.append(checks[job.name] if checks[job.name].error else _attempt(job.name, run, job))
            else:
                outcomes.append(_attempt(job, score_teacher, job))
    return outcomes


def estimate_sweep(file: str | Path, results: str | Path = "results", shard: str = "0/1") -> list[Cost]:
    index, shards = parse_shard(shard)
    cells = []
    for cell in _checked(Path(file), Path(results), ())[index::shards]:
        check_together(cell.train)
        found = with_inputs_found(cell.train, results)
        cells.append(replace(cell, cache=with_inputs_found(cell.cache, results), train=found))
    return estimate(cells, Path(results))


def _teacher_scorings(cells: Sequence[Cell]) -> dict[str, dict[str, EvalConfig]]:
    """Each teacher's distinct eval configs, from its students'. A teacher is one job, since its scores share a lock."""
    teachers: dict[str, dict[str, EvalConfig]] = {}
    for cell in cells:
        if cell.eval:
            # Its students are saved with the cache's chat template.
            own = cell.cache.model_dump(include={"revision", "allow_pickle", "chat_template", "template_var"})
            scoring = cell.eval.model_copy(update=own | {"alignment": False, "teacher": None})
            teachers.setdefault(cell.cache.teacher, {})[str(scoring)] = scoring
    return teachers


def _checked(file: Path, results: Path, devices: Sequence[str]) -> list[Cell]:
    """Read the cells, and check that the devices and all of their input data exist."""
    if launched().ranks > 1:
        raise TeacherCacheError("A sweep starts its own processes. Run it without torchrun, with --devices.")
    cells = read_cells(file, results)
    for device in devices:
        choose_device(device)
    whole_files = any(cell.cache.whole_files for cell in cells)
    for text in {text for cell in cells for text in cell.corpus}:
        find_sources(text, whole_files=whole_files)
    held_out = {cell.train.validation for cell in cells}
    held_out |= {text for cell in cells if cell.eval for text in (cell.eval.perplexity, cell.eval.from_cache)}
    for text in filter(None, held_out):
        if not is_cache(text):
            find_sources(text, split="test", whole_files=whole_files)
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


class _Share(NamedTuple):
    """The jobs that a process may take. Cells differ widely in cost, so workers share one job queue."""

    first: int
    stride: int
    claims: str | None = None  # a folder with a file for each job that a worker has taken

    def claim(self, job: int) -> bool:
        try:
            if self.claims:
                Path(self.claims, str(job)).touch(exist_ok=False)
        except FileExistsError:
            return False
        return True


def _run_workers(
    devices: Sequence[str], file: str | Path, results: str | Path, index: int, shards: int
) -> list[Outcome]:
    """Split shard `index` among one worker process per device, and return the outcomes that they print."""
    threads = {"OMP_NUM_THREADS": str(max((os.cpu_count() or 1) // len(devices), 1))}
    environment = threads | dict(os.environ) | {"PYTHONIOENCODING": "utf-8"}
    pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "errors": "replace"}
    workers = {}
    rows: list[dict[str, Any]] = []
    with ExitStack() as stack:
        environment[_SHARE] = json.dumps(_Share(index, shards, stack.enter_context(TemporaryDirectory())))
        relays = stack.enter_context(ThreadPoolExecutor(len(devices)))
        for i, device in enumerate(devices):  # a worker's --shard gives it parts of each cache to build
            options = [f"--shard={index + i * shards}/{shards * len(devices)}", f"--devices={device}", "--json"]
            command = [sys.executable, "-m", "teachercache", "sweep", f"--results={results}", *options, "--", str(file)]
            label = device if devices.count(device) == 1 else f"{device} #{i + 1}"
            worker = workers[label] = subprocess.Popen(command, env=environment, encoding="utf-8", **pipes)
            stack.enter_context(worker)
            stack.callback(relays.submit(_relay, label, worker.stderr or ()).result)
        for worker in workers.values():  # on a signal, all of them save a checkpoint before any is waited for
            stack.callback(worker.terminate)
        for label, worker in workers.items():
            printed = "".join(worker.stdout or ())
            died = {"name": label, "error": f"Its process ended with status {worker.wait()} before its cells did."}
            rows += json.loads(printed) if printed else [died]
    return [Outcome(**row) for row in rows]


def _relay(label: str, lines: Iterable[str]) -> None:
    """Print a worker's stderr with its label. Unrelayed, workers' progress bars would overwrite one another."""
    for line in filter(None, map(str.rstrip, lines)):
        say(f"{label}: {line}")
