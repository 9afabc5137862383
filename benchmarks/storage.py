"""Building and reading a cache, and how both, and the results views, grow with size."""

import shutil
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import zarr
from clock import Clock, peak_bytes
from inputs import PAPER_CUT, Inputs, enlarge
from processes import apart, ratio, take_turns
from steps import matmuls

from teachercache import CacheConfig, TeacherCache, sql
from teachercache.batches.batch import collate
from teachercache.cache.plan import plan_build
from teachercache.cache.store.arrays import ArrayReader
from teachercache.cache.store.folder import Folder
from teachercache.cache.store.parts import Part, part_name
from teachercache.model.loading import load_config
from teachercache.results.run_folder import MetricLog, RunFolder
from teachercache.runtime.devices import token_budget
from teachercache.runtime.files import staged
from teachercache.runtime.terminal import print_table

REPEATS = 4
PART = 8192 if torch.cuda.is_available() else 128  # sequences in a turn of the build
RUNS = 50
STEPS = 156_250
QUERIES = {
    "the last and the best loss of each run": "SELECT run, arg_max(value, step) FILTER (name = 'loss'), "
    "min(value) FILTER (name = 'val_loss') FROM metrics GROUP BY run",
    "all learning curves, in bins": "SELECT run, step // 1000, avg(value) FROM metrics WHERE name = 'ce' GROUP BY ALL",
    "one run's losses": "SELECT step, value FROM metrics WHERE run = 'run-7' AND name = 'loss'",
}


def forward(inputs: Inputs, head: bool, clock: Clock) -> None:
    """Time the teacher's forward pass on packed rows, storing nothing."""
    plan = plan_build(inputs.corpus, CacheConfig(teacher=inputs.teacher, limit=PART, attention=False, **PAPER_CUT))
    teacher = plan.teacher_pass.teacher
    whole = collate(plan.corpus.read(0, PART))
    while True:
        for batch in whole.split(token_budget(teacher.device)):
            hidden = teacher.targets(batch).hidden[0]
            for run in teacher.head.chunks(len(hidden) if head else 0):
                teacher.head.aligned_logits(hidden[run])
        clock.tick(whole.labels.numel())


def building(inputs: Inputs, attention: bool, clock: Clock) -> None:
    kept = {"attention": True} if attention else {"attention": False, "hidden_bits": 0}
    plan = plan_build(inputs.corpus, CacheConfig(teacher=inputs.teacher, limit=PART, **kept, **PAPER_CUT))
    while True:
        with staged(inputs.work / f"part-{attention}") as draft:
            plan.teacher_pass.write_part(draft, plan.manifest, 0, plan.corpus, range(PART))
        clock.tick(plan.manifest.tokens)


def build(inputs: Inputs) -> None:
    sides = {"the teacher's forward pass": partial(forward, inputs, True)}
    sides["the same without its head"] = partial(forward, inputs, False)
    sides |= {
        "a build": partial(building, inputs, True),
        "the top k and samples only": partial(building, inputs, False),
    }
    timed = take_turns(sides | {"matmuls": matmuls}, 2 * REPEATS)
    peak = timed.pop("matmuls")
    config = load_config(inputs.teacher)
    bare = timed["the teacher's forward pass"]
    rows = [(name, timing.rate, ratio(timing, bare, REPEATS)) for name, timing in timed.items()]
    print_table(["", "tokens a second", "times the forward pass"], rows)
    flops = 2 * config.n_embd * (12 * config.n_embd * config.n_layer + config.vocab_size)  # for a token
    useful = timed["the top k and samples only"].rate * flops
    print(f"Without attention that is {useful / 1e9:,.0f} GFLOPS, or {useful / peak.rate:.0%} of what matmuls reached.")


def shuffled(path: Path, clock: Clock) -> None:
    cache = TeacherCache.open(path)
    for epoch in range(10**9):
        clock.tick(sum(batch.labels.numel() for batch in cache.loader(epoch=epoch)))


def in_order(path: Path, plain_zarr: bool, clock: Clock) -> None:
    """Read each array of each part in one call, without making sequences or batches."""
    manifest = TeacherCache.open(path).manifest
    folder = Folder(path)
    while True:
        for number in range(manifest.parts):
            for name, stored in Part(folder, manifest, number).manifest.arrays.items():
                array = f"{part_name(number)}/{name}"
                if plain_zarr:
                    zarr.open_array(path / array, mode="r")[:]
                else:
                    ArrayReader(folder, array, manifest.arrays[name], stored).read(0, stored.rows)
        clock.tick(manifest.tokens)


def read(inputs: Inputs) -> None:
    caches = {
        "GPT-2": apart(enlarge, apart(inputs.cache, "sampled"), inputs.work / "sampled-16k", 16_384),
        "two layers, two heads": _small_cache(inputs, 100_000),
    }
    rows = []
    for teacher, path in caches.items():
        sides = {"Zarr": partial(in_order, path, True), "ours": partial(in_order, path, False)}
        timed = take_turns(sides | {"shuffled": partial(shuffled, path)}, REPEATS)
        rows.append((teacher, timed["shuffled"].rate, *(ratio(timed["shuffled"], timed[x], REPEATS) for x in sides)))
    print_table(
        ["teacher", "tokens a second, shuffled", "times plain Zarr in order", "times our reader in order"], rows
    )


def scale(inputs: Inputs) -> None:
    teacher = apart(inputs.small_teacher)
    sizes = (100_000, 1_000_000)
    caches = [_small_cache(inputs, size) for size in sizes]
    with tempfile.TemporaryDirectory(dir=inputs.work) as scratch:
        fresh = Inputs(inputs.corpus, teacher, Path(scratch))
        jobs = {
            "a build of 3,000 and of 30,000": [partial(fresh.cache, str(n), limit=n) for n in (3_000, 30_000)],
            "an epoch of 100,000 and of 1,000,000": [partial(_epoch, path) for path in caches],
        }
        measured = {name: [apart(_measure, job) for job in pair] for name, pair in jobs.items()}
    rows = [(name, a, b, b / a, x / 1e9, y / 1e9, y / x) for name, ((a, x), (b, y)) in measured.items()]
    print_table(["sentences", "seconds", "seconds", "times", "peak GB", "peak GB", "times"], rows)
    files = sum(path.is_file() for path in caches[1].rglob("*"))
    seconds, _ = apart(_measure, partial(TeacherCache.open, caches[1]))
    print(f"The cache of {sizes[1]:,} sentences has {files:,} files and opens in {seconds:.3f} s.\n")


def views(inputs: Inputs) -> None:
    results = inputs.work / "results"
    if not results.exists():
        apart(_write_runs, results)
    rows = [(name, apart(_measure, partial(sql, query, results))[0]) for name, query in QUERIES.items()]
    print_table([f"over {RUNS} runs of {STEPS:,} steps", "seconds"], rows)


def _small_cache(inputs: Inputs, sentences: int) -> Path:
    small = apart(partial(inputs.cache, "small", teacher=apart(inputs.small_teacher)))
    return apart(enlarge, small, inputs.work / f"small-{sentences}", sentences)


def _epoch(path: Path) -> None:
    for _ in TeacherCache.open(path).loader():
        pass


def _measure(job: Callable[[], Any]) -> tuple[float, int]:
    started = time.perf_counter()
    job()
    return time.perf_counter() - started, peak_bytes()


def _write_runs(results: Path) -> None:
    """One run of random losses through the real log, then copies of its files under other names."""
    first = RunFolder(results, "run-0")
    with first.locked():
        log = MetricLog(first, 0)
        for step, (loss, ce, kl) in enumerate(torch.rand(STEPS, 3).tolist(), 1):
            log.add(step, {"loss": loss, "ce": ce, "logit_kl": kl, "lr": 2e-4, "tokens": round(800 * ce)})
            if step % 1000 == 0:
                log.add(step, {"val_loss": loss})
        log.flush()
    for number in range(1, RUNS):
        shutil.copytree(first.path, first.path.with_name(f"run-{number}"))
