"""`tc train` as a function: set a run up, and time it, start it or resume it."""

import time
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from statistics import mean, median

from teachercache.errors import TeacherCacheError
from teachercache.losses.distillation import HiddenLoss
from teachercache.model.finding import with_inputs_found
from teachercache.results.run_folder import RunFolder
from teachercache.runtime.ranks import Ranks
from teachercache.runtime.terminal import announce
from teachercache.train.run.checkpoints import Checkpoints
from teachercache.train.run.curves import Curves
from teachercache.train.run.data import Data
from teachercache.train.run.journal import Journal, continued, default_folder, find_unnamed_run
from teachercache.train.run.loop import Loop
from teachercache.train.run.resolving import check_together, resolve, with_student_defaults
from teachercache.train.run.trainer import Trainer
from teachercache.train.run.validation import check_attention_mapping
from teachercache.train.students.student import Student, make_student
from teachercache.train.trackers import tracked
from teachercache.train.train_options import ResolvedConfig, TrainConfig

GPU_TRIAL_STEPS = 9
NO_GAIN = (
    "No step beat the student's start, so its model is that start, unchanged. Give it more data, more steps or a "
    "lower --lr."
)


@dataclass(frozen=True)
class TrainResult:
    run: str
    model: Path  # a folder for `from_pretrained`, tokenizer included
    steps: int  # fewer than planned after an early stop
    best_step: int | None  # the step of `model`, where there was validation
    tokens_per_second: float
    tokens: int  # the targets of all steps
    failure: str | None = None  # why the student is not worth using, and what would work


def train(config: TrainConfig, results: str | Path = "results") -> TrainResult:
    """Train a student, resume or extend its run, or do nothing if that has finished."""
    data = open_data(config, results)
    return train_student(make_student(data), data, results)


def open_data(config: TrainConfig, results: str | Path) -> Data:
    config = with_inputs_found(config, results)
    check_together(config)
    return Data(with_student_defaults(config), Ranks(config.device))


def make_trainer(student: Student, data: Data, config: ResolvedConfig) -> Trainer:
    hidden_loss = HiddenLoss(student.model.head.weight.shape[1], data.train.sources[0]) if config.alpha_hidden else None
    trainer = Trainer(student.model, config, data.ranks, data.live_teacher, hidden_loss)
    for feed in data.feeds:
        check_attention_mapping(trainer, feed, config)
    return trainer


def train_student(student: Student, data: Data, results: str | Path) -> TrainResult:
    """As `train`, for a student that is loaded and data that is open."""
    ranks = data.ranks
    any_precision = data.config.precision == "auto"  # so a run may go on where the hardware has another
    config = resolve(data, student.model)
    curves = Curves(config, student.model, student.tokenizer)
    fingerprints = data.fingerprints | {"student": student.made_from, "set of minimal pairs": curves.fingerprint}
    if config.name is not None:
        folder = RunFolder(results, config.name)
    elif config.extend:
        folder = RunFolder(results, find_unnamed_run(results, config, fingerprints, any_precision))
    else:
        folder = default_folder(results, config, fingerprints)
    config = config.model_copy(update={"name": folder.name})
    trainer = make_trainer(student, data, config)
    checkpoints = Checkpoints(folder.path, trainer, student.tokenizer)

    with folder.locked() if ranks.is_main else nullcontext():
        ranks.wait()
        if folder.scored_model():
            raise TeacherCacheError(f"The name {folder.name!r} holds another model's scores. Choose another --name.")
        record = folder.record()
        config, ended = continued(folder, config, fingerprints, any_precision)
        if ended:
            checkpoints.keep_result(ended)
            ranks.wait()
        if ended or not record or record["status"] != "finished":
            state = checkpoints.restore(config.extended_from)
            ranks.wait()
            with tracked(folder, config, state.step) as track:
                journal = Journal(folder, config, fingerprints, trainer, state)
                Loop(config, data, trainer, curves, checkpoints, folder, journal, state, track).run()
        else:
            checkpoints.clear()  # of a run that was killed just as it finished
            announce(f"Nothing to do: the run {folder.name!r} has finished.")
        ranks.wait()
    [record] = folder.read("runs", "run")
    model = (folder.path / "model").absolute()
    failure = NO_GAIN if record["best_step"] == 0 else None
    speed = record["tokens_per_second"]
    return TrainResult(folder.name, model, record["step"], record["best_step"], speed, record["tokens"], failure)


def time_steps(config: TrainConfig, seconds: float) -> tuple[float, int]:
    """Train for about this long, keeping nothing. Gives the seconds a token, and the student's size in bytes."""
    data = open_data(config, Path("results"))
    student = make_student(data)
    return seconds_a_token(student, data, seconds), sum(x.nbytes for x in student.model.parameters())


def seconds_a_token(student: Student, data: Data, seconds: float) -> float:
    """Take steps at a rate of 0 for about this long."""
    config = resolve(data, student.model)
    trainer = make_trainer(student, data, config)
    steps = data.train.from_step(0, config)
    # The first step allocates the optimiser's state and checks the fast paths, and one row is enough for that.
    first = next(batch for batch in next(steps) if len(batch.lengths))
    trainer.step(1, [next(first.split(1))], 0.0)()
    started = time.monotonic()
    costs: list[float] = []
    on_gpu = data.ranks.device.type == "cuda"
    while time.monotonic() - started < seconds or len(costs) < (GPU_TRIAL_STEPS if on_gpu else 1):
        before = time.monotonic()
        batches = next(steps)
        trainer.step(1, batches, 0.0)()
        costs.append((time.monotonic() - before) / sum(batch.labels.numel() for batch in batches))
    # A GPU's few slow steps compile or record a graph. A CPU's are part of the run.
    return median(costs) if on_gpu else mean(costs)
