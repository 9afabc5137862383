"""A few steps that keep nothing: how long training will take, and what a rate does to the student."""

import time
from collections.abc import Iterator

from teachercache.batches.batch import Batch
from teachercache.runtime.ranks import Ranks
from teachercache.train.run.data import Data
from teachercache.train.run.resolving import resolve
from teachercache.train.run.step import Learner
from teachercache.train.students.student import make_student
from teachercache.train.train_options import TrainConfig


def time_steps(config: TrainConfig, seconds: float) -> tuple[float, int]:
    """Train for about this long, keeping nothing. Gives the seconds a token, and the student's size in bytes."""
    learner, batches, _ = _set_up(config)
    learner.step(1, next(batches))()
    started, tokens = time.monotonic(), 0
    while time.monotonic() - started < seconds or not tokens:
        learner.step(1, step := next(batches))()
        tokens += sum(batch.labels.numel() for batch in step)
    return (time.monotonic() - started) / tokens, sum(parameter.nbytes for parameter in learner.student.parameters())


def first_step(config: TrainConfig) -> tuple[float, float]:
    """The validation loss before and after one step at the full rate."""
    learner, batches, data = _set_up(config.model_copy(update={"steps": 1}))
    assert data.validation
    before = learner.validate(data.validation)["val_loss"]
    learner.step(1, next(batches))()
    return before, learner.validate(data.validation)["val_loss"]


def _set_up(config: TrainConfig) -> tuple[Learner, Iterator[tuple[Batch, ...]], Data]:
    ranks = Ranks(config.device)
    data = Data(config, ranks)
    student = make_student(data).model
    resolved = resolve(data.config, data.train.size, ranks.device, student)
    return Learner(student, resolved, data.train, ranks), data.train.from_step(0, resolved), data
