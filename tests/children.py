"""Runs `tc` in real processes that a test can kill or starve. They fork from one that has done the slow imports."""

import multiprocessing
import os
import resource
import socket
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

_SERVER = multiprocessing.get_context("forkserver")
PRELOADED = ["preloaded"]
_SERVER.set_forkserver_preload(PRELOADED)
# The server does not take over this process's `sys.path`.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))


@contextmanager
def running(*arguments, cwd=".", log="log", env=None, limits=None, prepare=None):
    """Yields the process, and waits for it. `limits` are for `setrlimit`, and `prepare` runs in it before `tc`."""
    settings = Path(cwd).absolute(), Path(log).absolute(), dict(os.environ) | (env or {}), limits or {}, prepare
    process = _SERVER.Process(target=_tc, args=([*map(str, arguments)], *settings))
    process.start()
    try:
        yield process
        process.join(120)
    finally:
        process.kill()
        process.join()


def run(*arguments, **options):
    """The exit status, and all that it printed."""
    with running(*arguments, **options) as process:
        pass
    return process.exitcode, Path(options.get("log", "log")).read_text()


def on_ranks(ranks, *command, **options):
    """Each rank's exit status and output."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        shared = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    shared |= {"LOCAL_WORLD_SIZE": str(ranks), "OMP_NUM_THREADS": "1"}
    with ExitStack() as stack:
        processes = [
            stack.enter_context(
                running(*command, log=f"log{i}", env=shared | {"RANK": f"{i}", "LOCAL_RANK": f"{i}"}, **options)
            )
            for i in range(ranks)
        ]
    return [(process.exitcode, Path(f"log{i}").read_text()) for i, process in enumerate(processes)]


def _tc(arguments, cwd, log, env, limits, prepare):
    import preloaded  # noqa: F401 (the server hides a failure to import it, and every test is then slow)
    import torch

    from teachercache.__main__ import main
    from teachercache.batches import order
    from teachercache.evaluate.pairs import pair_scores
    from teachercache.generation import answering
    from teachercache.results import run_folder

    os.fsync = os.fstat  # as in conftest.py
    os.chdir(cwd)
    os.environ.update(env)
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND), stream)
    torch.set_num_threads(1)
    # Small pieces, so that a small job passes many of the moments at which a large one writes.
    order.MAX_BLOCK = 2
    pair_scores.BLOCK = 10
    answering.SEGMENT = 8
    run_folder.SEGMENT_STEPS = 8
    run_folder.FLUSH_SECONDS = answering.FLUSH_SECONDS = 0
    if prepare:
        prepare()
    for kind, most in limits.items():
        resource.setrlimit(kind, (most, most))
    sys.argv = ["tc", *arguments]
    main()
