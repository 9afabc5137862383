"""Sends a run's metrics to TensorBoard, W&B or MLflow, through accelerate's trackers."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from accelerate import PartialState, tracking

from teachercache.errors import TeacherCacheError, gist
from teachercache.results.run_folder import RunFolder
from teachercache.runtime.files import write_whole
from teachercache.runtime.launch import launched
from teachercache.runtime.terminal import say
from teachercache.train.train_options import ResolvedConfig

PROJECT = "teachercache"
Track = Callable[[int, Mapping[str, float]], None]


def check_installed(tracker: str | None) -> None:
    if tracker and not find_spec(tracker):
        raise TeacherCacheError(f"--tracker {tracker} is not installed. Run: pip install 'teachercache[{tracker}]'")


@contextmanager
def tracked(folder: RunFolder, config: ResolvedConfig, after_step: int) -> Iterator[Track]:
    """Yield a function that sends a step's metrics. A tracker that fails midway is dropped, and the run goes on."""
    tracker = _start(folder, config, after_step) if config.tracker and launched().rank == 0 else None
    working = True

    def track(step: int, metrics: Mapping[str, float]) -> None:
        nonlocal working
        if tracker and working:
            working = _attempt(tracker.name, lambda: tracker.log(dict(metrics), step=step))

    try:
        yield track
    finally:
        if tracker:
            _attempt(tracker.name, tracker.finish)


def _start(folder: RunFolder, config: ResolvedConfig, after_step: int) -> Any:
    """Open the tracker's run. A service's id for it is kept in the run's folder, so that a resume goes on with it."""
    PartialState()  # accelerate's trackers need it to exist
    file = folder.path / f"{config.tracker}.id"
    known = file.read_text() if file.exists() else None
    if config.tracker == "tensorboard":  # `purge_step` hides what a killed run logged after its checkpoint
        tracker = tracking.TensorBoardTracker("tensorboard", folder.path, purge_step=after_step + 1)
    elif config.tracker == "wandb":
        project = os.environ.get("WANDB_PROJECT", PROJECT)
        tracker = tracking.WandBTracker(project, name=folder.name, id=known, resume="allow", dir=folder.path)
    else:
        tracker = tracking.MLflowTracker(PROJECT, run_id=known, run_name=folder.name)
    try:
        tracker.start()
        if config.tracker != "tensorboard" and not known:  # MLflow refuses to change an option that it has stored
            tracker.store_init_configuration(config.identity())
            run_id = tracker.tracker.id if config.tracker == "wandb" else tracker.tracker.info.run_id
            write_whole(file, run_id.encode())
    except Exception as error:  # the clients share no base class
        raise TeacherCacheError(
            f"--tracker {config.tracker} did not start: {gist(error)}. Check its settings, or leave out --tracker."
        ) from None
    return tracker


def _attempt(name: str, call: Callable[[], None]) -> bool:
    try:
        call()
    except Exception as error:  # the clients share no base class
        say(f"Warning: --tracker {name} failed and gets no more metrics: {gist(error)}. `tc sql` still has them all.")
        return False
    return True
