"""Each side of a benchmark runs in a fresh process, so that its peak memory is its own.

A shared machine's speed drifts by a tenth within a minute. So sides that are compared take turns, and each waits,
idle, while another is timed.
"""

import multiprocessing
import os
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
from clock import Clock

from teachercache.model.cpu.allocator import tune_torch
from teachercache.runtime.terminal import progress

_SPAWN = multiprocessing.get_context("forkserver")  # so that the slow imports are made once
_SPAWN.set_forkserver_preload(
    ["teachercache.cache.build", "teachercache.train.run.training", "transformers.models.gpt2.modeling_gpt2"]
)


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    tune_torch()
    with ProcessPoolExecutor(1, _SPAWN, tune_torch) as process:
        return process.submit(function, *arguments).result()


@dataclass
class Timing:
    turns: list[tuple[float, float, float]] = field(default_factory=list)  # seconds, work and seconds waited
    peak: int = 0

    @property
    def seconds(self) -> float:
        """The mean duration of a turn."""
        return float(np.mean(self.turns, 0)[0])

    @property
    def rate(self) -> float:
        seconds, work, _ = np.sum(self.turns, 0)
        return work / seconds

    @property
    def waiting(self) -> float:
        seconds, _, waited = np.sum(self.turns, 0)
        return waited / seconds

    def rates(self, repeats: int) -> np.ndarray:
        seconds, work, _ = np.array([run.sum(0) for run in np.array_split(np.array(self.turns), repeats)]).T
        return work / seconds


Side = Callable[[Clock], None] | list[str]  # a function or a command, which goes on until it is stopped


def take_turns(
    sides: Mapping[str, Side], turns: int, ticks: int = 1, every: Mapping[str, int] = {}, warm_up: int = 1
) -> dict[str, Timing]:
    """Time the sides in alternation, after `warm_up` turns. A side with an entry N in `every` runs every Nth turn."""
    tune_torch()
    timings = {name: Timing() for name in sides}
    pipes = {}
    processes = []
    try:
        for name, side in sides.items():
            pipes[name], theirs = _SPAWN.Pipe()
            processes.append(_SPAWN.Process(target=_serve, args=(side, theirs, ticks)))
            processes[-1].start()
            theirs.close()
        with progress(", ".join(sides), turns + warm_up, "turns") as advance:
            for turn in range(1 - warm_up, turns + 1):
                for name in (name for name in sides if turn % every.get(name, 1) == 0):
                    pipes[name].send(None)
                    try:
                        *values, timings[name].peak = pipes[name].recv()
                    except (EOFError, ConnectionError):
                        sys.exit(f"The side {name!r} died. If there is no traceback above, it ran out of memory.")
                    if turn > 0:
                        timings[name].turns.append(tuple(values))
                advance(1)
    finally:
        for pipe, process in zip(pipes.values(), processes, strict=False):
            pipe.close()
            process.join(10)
            process.kill()
    return timings


def ratio(ours: Timing, theirs: Timing, repeats: int) -> str:
    """How many times as fast `ours` is, and in brackets the least and the most of the repeats."""
    each = ours.rates(repeats) / theirs.rates(repeats)
    return f"{ours.rate / theirs.rate:.2f} ({each.min():.2f} to {each.max():.2f})"


def _serve(side: Side, driver: Connection, ticks: int) -> None:
    tune_torch()
    if isinstance(side, list):
        os.set_inheritable(driver.fileno(), True)
        os.execvp(side[0], [*side, str(driver.fileno()), str(ticks)])
    side(Clock(driver, ticks))
