"""A sweep on several devices: a process for each, which takes the next cell when it is free."""

import json
import os
import subprocess
import sys
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from teachercache.runtime.terminal import say

_SHARE = "TEACHERCACHE_SWEEP_SHARE"  # set for workers


class Share(NamedTuple):
    """The jobs that a process may take. Cells differ widely in cost, so workers hold their parent's in common."""

    first: int
    stride: int
    claims: str | None = None  # a folder with a file for each job that a worker has taken

    @classmethod
    def of_process(cls, index: int, shards: int) -> "Share":
        return cls(*json.loads(os.environ[_SHARE])) if _SHARE in os.environ else cls(index, shards)

    def claim(self, job: int) -> bool:
        try:
            if self.claims:
                Path(self.claims, str(job)).touch(exist_ok=False)
        except FileExistsError:
            return False
        return True


def run_workers(
    devices: Sequence[str], file: str | Path, results: str | Path, index: int, shards: int
) -> list[dict[str, Any]]:
    """Split shard `index` among one worker process per device, and return the outcome rows that they print."""
    threads = {"OMP_NUM_THREADS": str(max((os.cpu_count() or 1) // len(devices), 1))}
    environment = threads | dict(os.environ) | {"PYTHONIOENCODING": "utf-8"}
    pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "errors": "replace"}
    workers = {}
    rows: list[dict[str, Any]] = []
    with ExitStack() as stack:
        environment[_SHARE] = json.dumps(Share(index, shards, stack.enter_context(TemporaryDirectory())))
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
            printed, status = "".join(worker.stdout or ()), worker.wait()
            died = {"name": label, "error": f"Its process ended with status {status} before its cells did."}
            rows += json.loads(printed) if printed else [died]
    return rows


def _relay(label: str, lines: Iterable[str]) -> None:
    """Print a worker's stderr with its label. Unrelayed, workers' progress bars would overwrite one another."""
    for line in filter(None, map(str.rstrip, lines)):
        say(f"{label}: {line}")
