"""What a side of a benchmark times itself with. It imports no teachercache, which a peer's environment lacks."""

import re
import resource
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import torch


def peak_bytes() -> int:
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux, getrusage would count the parent's peak too.
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


class Clock:
    """Times one side, which calls `tick` after each piece of work. A turn is `ticks` calls."""

    def __init__(self, driver: Connection, ticks: int) -> None:
        self._driver = driver
        self._ticks = ticks
        self._start()

    @classmethod
    def of_program(cls) -> "Clock":
        """For a side that is a program. Takes the two arguments that the driver adds to its command."""
        ticks = int(sys.argv.pop())
        descriptor = int(sys.argv.pop())
        return cls(Connection(descriptor), ticks)

    def tick(self, work: float, waited: float = 0.0) -> None:
        """`work` is in tokens or the like, and `waited` is how much of the time went to waiting for data."""
        self._done += [(work, waited)]
        if len(self._done) == self._ticks:
            on_gpu = torch.cuda.is_initialized()
            if on_gpu:
                torch.cuda.synchronize()
            seconds = time.perf_counter() - self._started
            peak = torch.cuda.max_memory_allocated() if on_gpu else peak_bytes()
            self._driver.send((seconds, *np.sum(self._done, 0).tolist(), peak))
            self._start()

    def _start(self) -> None:
        try:
            self._driver.recv()
        except EOFError:
            sys.exit()
        self._done: list[tuple[float, float]] = []
        self._started = time.perf_counter()
