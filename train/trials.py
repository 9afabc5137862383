"""How long training will take, from a few steps that change nothing."""

import time
from pathlib import Path

from teachercache.train.run.data import Data
from teachercache.train.run.resolving import resolve
from teachercache.train.run.training import make_learner, open_data
from teachercache.train.students.student import Student, make_student
from teachercache.train.train_options import TrainConfig


def time_steps(config: TrainConfig, seconds: float) -> tuple[float, int]:
    """Train for about this long, keeping nothing. Gives the seconds a token, and the student's size in bytes."""
    data = open_data(config, Path("results"))
    student = make_student(data)
    return seconds_a_token(student, data, seconds), sum(x.nbytes for x in student.model.parameters())


def seconds_a_token(student: Student, data: Data, seconds: float) -> float:
    """Take steps at a rate of 0 for about this long."""
    config = resolve(data, student.model)
    learner = make_learner(student, data, config)
    steps = data.train.from_step(0, config)
    # The first step allocates the optimiser's state and checks the fast paths, and one row is enough for that.
    first = next(batch for batch in next(steps) if len(batch.lengths))
    learner.step(1, [next(first.split(1))], 0.0)()
    started = time.monotonic()
    tokens = 0
    while time.monotonic() - started < seconds or not tokens:
        batches = next(steps)
        learner.step(1, batches, 0.0)()
        tokens += sum(batch.labels.numel() for batch in batches)
    return (time.monotonic() - started) / tokens
