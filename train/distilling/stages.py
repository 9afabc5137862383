"""The stages that every kind of distillation shares: its stored plan, the cut, training in time, and publishing."""

import json
import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from teachercache.cache.reader import TeacherCache
from teachercache.errors import TeacherCacheError
from teachercache.model.finding import ModelSource
from teachercache.model.fingerprints import weights_fingerprint
from teachercache.model.weights.placement import Placement
from teachercache.results.jobs import Job
from teachercache.runtime.devices import choose_device
from teachercache.runtime.ranks import Ranks
from teachercache.storage.work import NEW_FOLDER, Inputs, OutFolder
from teachercache.text.sequences import Sequences
from teachercache.train.distilling.distil_options import DistilConfig
from teachercache.train.distilling.planning import TRAINING_COST, fit_schedule, schedule
from teachercache.train.distilling.rounds import OnPolicyFeed, Rounds
from teachercache.train.run.data import Data
from teachercache.train.run.resolving import with_student_defaults
from teachercache.train.run.training import TrainResult, train_student
from teachercache.train.shrinking.shapes import StudentShape
from teachercache.train.shrinking.shrinker import cut_model
from teachercache.train.students.student import LoadedModel, make_student
from teachercache.train.train_options import TrainConfig

DistilJob = Job[DistilConfig]


@dataclass(frozen=True)
class DistilResult:
    """The three models are each a `Showcase`, or for a task a `TaskShowcase`."""

    run: str
    model: Path  # a folder for `from_pretrained`, or with model.gguf
    held_out: Path  # the cache of the test rows, for `tc eval --from-cache`
    teacher: Any
    start: Any  # the student before any training
    student: Any
    prompts: list[str]  # that their samples answer
    failure: str | None  # why the student is not worth using, and what would work
    page: Path | None = None  # of a task's confusions and disagreements
    files: dict[str, Any] | None = None  # with --gguf: a `GgufScores` of the teacher, llama-quantize's file and ours


def open_job(folder: OutFolder, config: DistilConfig, fingerprints: dict[str, Any], results: str | Path) -> DistilJob:
    job = Job(results, "distil", config.name, config, fingerprints)
    record = folder.record()
    if record and (
        record["run"] != job.folder.name if config.gguf else not folder.has_weights_of(job.folder.path / "model")
    ):
        raise TeacherCacheError(
            f"{folder.path} holds the student of other inputs or options, or of a run that is gone. {NEW_FOLDER}"
        )
    if not stored_plan(job) and (job.folder.record() or job.folder.scored_model()):
        raise TeacherCacheError(f"The name {job.folder.name!r} is taken. Choose another --name.")
    return job


def stored_plan(job: DistilJob) -> dict[str, Any] | None:
    """Timings differ from call to call, so only a job's first call makes a plan, and only it has a deadline."""
    return next((json.loads(json.loads(row["config"])["plan"]) for row in job.folder.read("jobs", "job")), None)


def cut_student(
    job: DistilJob,
    model: PreTrainedModel,
    source: ModelSource,
    shape: StudentShape,
    texts: Sequence[Sequences],
    tokens: int,
) -> tuple[str, LoadedModel]:
    """Cut a model on so many tokens of the first training rows. Gives the cut's folder, and the cut."""
    rows = []
    for text in texts:  # a sixteenth more, which the cut holds out for its own check
        rows += text.read(0, int(text.lengths.cumsum().searchsorted(tokens * 17 / 16)) + 2)
    made_from = Inputs({"size": job.config.size, "calibration_tokens": tokens}, {})  # its folder is this job's alone
    placement = Placement(choose_device(job.config.device), job.config.max_memory)
    folder = job.folder.path / "cut"
    cut, _ = cut_model(model, source, shape, rows, folder, made_from, placement, tokens)
    return str(folder), LoadedModel(cut.cpu(), weights_fingerprint(cut))


class Training:
    """A student that is ready to train on some caches. A run that has begun keeps the schedule that it began with."""

    def __init__(
        self,
        job: DistilJob,
        recipe: dict[str, Any],
        student: tuple[str, LoadedModel | None],
        caches: list[TeacherCache],
        validation: TeacherCache,
        trained_tokens: float,
    ) -> None:
        self._job = job
        self._tokens = sum(cache.manifest.tokens for cache in caches)
        self._targets = sum(cache.manifest.rows.targets for cache in caches)
        options = schedule(trained_tokens, self._tokens, sum(map(len, caches)), choose_device(job.config.device))
        if begun := job.folder.record():
            options = {name: json.loads(begun["config"])[name] for name in [*options, "sampled_softmax"]}
        config = TrainConfig(
            name=job.folder.name,
            student=student[0],
            from_cache=[cache.location for cache in caches],
            validation=validation.location,
            **job.config.model_dump(include={"seed", "save_dtype", "retokenize", "device", "allow_pickle"}) | recipe,
            **options,
        )
        self._data = Data(with_student_defaults(config), Ranks(config.device), [*caches, validation])
        self.student = make_student(self._data, student[1])

    def run(self, deadline: float | None, results: str | Path, rounds: Rounds | None = None) -> TrainResult:
        data = self._data
        if deadline and not self._job.folder.record():
            slowdown = rounds.slowdown(self.student.model, TRAINING_COST) if rounds else 1
            overhead = rounds.overhead(self._targets / data.train.size) / slowdown if rounds else 0
            deadline = time.monotonic() + (deadline - time.monotonic()) / slowdown
            fit_schedule(self.student, data, self._tokens, deadline, overhead)
        if rounds:
            data.train = OnPolicyFeed(
                data.train, rounds, self.student.model, data.layout, self._job.folder.path / "rounds"
            )
        return train_student(self.student, data, results)


def publish(folder: OutFolder, trained: TrainResult, card: str) -> None:
    if not folder.record():
        with folder.publishing({"run": trained.run}) as draft:
            shutil.copytree(trained.model, draft, dirs_exist_ok=True)
            (draft / "README.md").write_text(card, encoding="utf-8")
