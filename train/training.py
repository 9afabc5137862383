"""`tc train` as a function: set a run up, and resume it if it has begun."""

from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from teachercache.errors import TeacherCacheError
from teachercache.results import RunFolder
from teachercache.terminal import say
from teachercache.train.checkpoints import Checkpoints
from teachercache.train.config import TrainConfig
from teachercache.train.curves import Curves
from teachercache.train.data import Data
from teachercache.train.journal import Journal, check_same_run, default_name
from teachercache.train.loop import Loop
from teachercache.train.ranks import Ranks
from teachercache.train.resolving import check_together, resolve
from teachercache.train.step import Learner
from teachercache.train.student import make_student


@dataclass(frozen=True)
class TrainResult:
    run: str
    model: Path  # a folder for `from_pretrained`, tokenizer included
    steps: int  # fewer than planned after an early stop
    best_step: int | None  # the step of `model`, where there was validation
    tokens_per_second: float


def train(config: TrainConfig, results: str | Path = "results") -> TrainResult:
    """Train a student, resume its run, or do nothing if that has finished."""
    check_together(config)
    ranks = Ranks(config.device)
    data = Data(config, ranks)
    student, made_from = make_student(data)
    resolved = resolve(data.config, data.train.size, ranks.device)
    curves = Curves(resolved, student, data.tokenizer)
    fingerprints = data.fingerprints | {"student": made_from, "set of minimal pairs": curves.fingerprint}
    folder = RunFolder(results, default_name(resolved, fingerprints) if config.name is None else config.name)
    resolved = resolved.model_copy(update={"name": folder.name})
    learner = Learner(student, resolved, data.train, ranks)
    learner.rehearse(data.train, data.validation)
    checkpoints = Checkpoints(folder.path, learner, data.tokenizer)
    with folder.locked() if ranks.is_main else nullcontext():
        ranks.wait()
        if folder.scored_model():
            raise TeacherCacheError(f"The name {folder.name!r} holds another model's scores. Choose another --name.")
        if record := folder.record():
            check_same_run(record, resolved, fingerprints, auto=config.precision == "auto")
        if not record or record["status"] != "finished":
            state = checkpoints.restore()
            ranks.wait()
            journal = Journal(folder, resolved, fingerprints, learner, state) if ranks.is_main else None
            Loop(resolved, data, learner, curves, checkpoints, journal, state).run()
        elif ranks.is_main:
            checkpoints.clear()  # of a run that was killed just as it finished
            say(f"Nothing to do: the run {folder.name!r} has finished.")
        ranks.wait()
    record = folder.record()
    assert record is not None
    model = (folder.path / "model").absolute()
    return TrainResult(folder.name, model, record["step"], record["best_step"], record["tokens_per_second"])
