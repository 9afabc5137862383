"""How long training will take, found by taking a few steps."""

import time

from teachercache.runtime.ranks import Ranks
from teachercache.train.run.data import Data
from teachercache.train.run.resolving import resolve
from teachercache.train.run.step import Learner
from teachercache.train.students.student import make_student
from teachercache.train.train_options import TrainConfig


def time_steps(config: TrainConfig, seconds: float) -> tuple[float, int]:
    """Train for about this long, keeping nothing. Gives the seconds a token, and the student's size in bytes."""
    ranks = Ranks(config.device)
    data = Data(config, ranks)
    student = make_student(data).model
    resolved = resolve(data.config, data.train.size, ranks.device, student)
    learner = Learner(student, resolved, data.train, ranks)
    batches = data.train.from_step(0, resolved)
    learner.step(1, next(batches))()
    started, tokens = time.monotonic(), 0
    while time.monotonic() - started < seconds or not tokens:
        learner.step(1, step := next(batches))()
        tokens += sum(batch.labels.numel() for batch in step)
    return (time.monotonic() - started) / tokens, sum(parameter.nbytes for parameter in learner.student.parameters())
