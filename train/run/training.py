"""`tc train` as a function: set a run up, and resume it if it has begun."""

from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from teachercache.errors import TeacherCacheError
from teachercache.model.finding import with_inputs_found
from teachercache.results.run_folder import RunFolder
from teachercache.runtime.ranks import Ranks
from teachercache.runtime.terminal import announce
from teachercache.train.run.cache_checks import estimated_metrics
from teachercache.train.run.checkpoints import Checkpoints
from teachercache.train.run.curves import Curves
from teachercache.train.run.data import Data
from teachercache.train.run.extending import continued, find_unnamed_run
from teachercache.train.run.journal import Fingerprints, Journal, default_folder
from teachercache.train.run.loop import Loop
from teachercache.train.run.resolving import check_together, resolve
from teachercache.train.run.step import Learner
from teachercache.train.students.student import Student, make_student
from teachercache.train.trackers import tracked
from teachercache.train.train_options import ResolvedConfig, TrainConfig


@dataclass(frozen=True)
class TrainResult:
    run: str
    model: Path  # a folder for `from_pretrained`, tokenizer included
    steps: int  # fewer than planned after an early stop
    best_step: int | None  # the step of `model`, where there was validation
    tokens_per_second: float


@dataclass(frozen=True)
class _Setup:
    config: ResolvedConfig
    data: Data
    student: Student
    curves: Curves
    fingerprints: Fingerprints
    folder: RunFolder


def train(config: TrainConfig, results: str | Path = "results") -> TrainResult:
    """Train a student, resume or extend its run, or do nothing if that has finished."""
    check_together(config)
    config, ranks = with_inputs_found(config, results), Ranks(config.device)
    run = _set_up(config, ranks, results)
    folder, data = run.folder, run.data
    learner = Learner(run.student.model, run.config, data.train, ranks)
    learner.rehearse(data.train, data.validation)
    checkpoints = Checkpoints(folder.path, learner, run.student.tokenizer)
    with folder.locked() if ranks.is_main else nullcontext():
        ranks.wait()
        if folder.scored_model():
            raise TeacherCacheError(f"The name {folder.name!r} holds another model's scores. Choose another --name.")
        record = folder.record()
        resolved, ended = continued(folder, run.config, run.fingerprints, auto=config.precision == "auto")
        if ended:
            checkpoints.keep_result(ended)
            ranks.wait()
        if ended or not record or record["status"] != "finished":
            learner.extended_from = resolved.extended_from
            state = checkpoints.restore(resolved.extended_from)
            ranks.wait()
            with tracked(folder, resolved, state.step) as track:
                journal = Journal(folder, resolved, run.fingerprints, learner, state)
                Loop(resolved, data, learner, run.curves, checkpoints, folder, journal, state, track).run()
        else:
            checkpoints.clear()  # of a run that was killed just as it finished
            announce(f"Nothing to do: the run {folder.name!r} has finished.")
        ranks.wait()
    [record] = folder.read("runs", "run")
    model = (folder.path / "model").absolute()
    return TrainResult(folder.name, model, record["step"], record["best_step"], record["tokens_per_second"])


def _set_up(config: TrainConfig, ranks: Ranks, results: str | Path) -> _Setup:
    data = Data(config, ranks)
    student = make_student(data)
    known = {"cache": data.cache_settings, "estimates": estimated_metrics(data.config, data.train, data.validation)}
    resolved = resolve(data.config, data.train.size, ranks.device, student.model, **known)
    curves = Curves(resolved, student.model, student.tokenizer)
    fingerprints = data.fingerprints | {"student": student.made_from, "set of minimal pairs": curves.fingerprint}
    name = config.name
    if name is None and config.extend:
        name = find_unnamed_run(results, resolved, fingerprints, auto=config.precision == "auto")
    folder = (
        default_folder(results, resolved, fingerprints, config.precision == "auto")
        if name is None
        else RunFolder(results, name)
    )
    return _Setup(resolved.model_copy(update={"name": folder.name}), data, student, curves, fingerprints, folder)
