"""A run's row and metrics in the results, and the check that a command resumes or extends that same run.

An extension numbers its steps on from the last one done, so a run's name and a step always stand for one set of
weights, and the scores that are stored under them stay true.
"""

import json
import platform
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

from teachercache import __version__
from teachercache.errors import TeacherCacheError
from teachercache.evaluate.pairs.pair_scores import forget_scores
from teachercache.results.jobs import unnamed_folder
from teachercache.results.run_folder import MetricLog, RunFolder
from teachercache.runtime.devices import describe_hardware
from teachercache.runtime.launch import on_main_rank
from teachercache.storage.work import Inputs, check_same_inputs
from teachercache.train.run.checkpoints import State
from teachercache.train.run.trainer import Trainer
from teachercache.train.train_options import ResolvedConfig

Fingerprints = Mapping[str, str | None]


_FOLLOW_THE_LENGTH = ("steps", "validate_every", "eval_every")


def default_folder(results: str | Path, config: ResolvedConfig, fingerprints: Fingerprints) -> RunFolder:
    """Name a run for its inputs, so that the same command resumes it. The precision may follow the hardware."""

    def holds(folder: RunFolder) -> bool:
        record = folder.record()
        if record:
            check_same_run(record, config, fingerprints, any_precision=True)
        return record is not None

    options = {name: value for name, value in config.identity().items() if name != "precision"}
    return unnamed_folder(results, config.kd, Inputs(options, fingerprints), holds)


def check_same_run(
    record: Mapping[str, Any], config: ResolvedConfig, fingerprints: Fingerprints, any_precision: bool
) -> None:
    """Refuse to resume under other inputs. `any_precision` says that the precision was left to the hardware."""
    stored = json.loads(record["config"]) | ({"precision": config.precision} if any_precision else {})
    then = Inputs(stored, {f"the {what}": value for what, value in json.loads(record["fingerprints"]).items()})
    now = Inputs(config.identity(), {f"the {what}": value for what, value in fingerprints.items()})
    fix = "Restore them to resume, or choose another --name."
    check_same_inputs(f"The run {record['run']!r}", ResolvedConfig, then, now, fix)


class Journal:
    """Writes a run's row and metrics. On every rank but the first it does nothing."""

    @on_main_rank
    def __init__(
        self, folder: RunFolder, config: ResolvedConfig, fingerprints: Fingerprints, trainer: Trainer, state: State
    ) -> None:
        self._folder = folder
        self._state = state
        self._metrics = MetricLog(folder, state.step)
        forget_scores(folder, state.step)
        folder.record_failure(None)
        packages = {name: version(name) for name in ("torch", "transformers", "accelerate", "zarr")}
        self._row = {
            **config.model_dump(include={"kd", "sentences", "seed", "steps"}),
            "parameters": sum(parameter.numel() for parameter in trainer.student.parameters()),
            "started": (folder.record() or {}).get("started") or datetime.now(UTC),
            "config": config.model_dump_json(),
            "fingerprints": json.dumps(fingerprints),
            "versions": json.dumps({"teachercache": __version__, "python": platform.python_version(), **packages}),
            "hardware": json.dumps(describe_hardware(trainer.ranks.device) | {"ranks": trainer.ranks.count}),
        }
        self.flush()

    @on_main_rank
    def add(self, step: int, metrics: Mapping[str, float]) -> None:
        self._metrics.add(step, metrics)
        if self._metrics.due:
            self.flush()

    @on_main_rank
    def end_with(self, error: BaseException) -> None:
        if isinstance(error, TeacherCacheError):  # the same command would meet it again
            self._folder.record_failure(str(error))
        self.flush("interrupted" if isinstance(error, KeyboardInterrupt) else "failed")

    @on_main_rank
    def flush(self, status: str = "running") -> None:
        state = self._state
        self._metrics.flush()
        if status == "finished":
            self._folder.record_model()
        progress = {
            "status": status,
            "step": state.step,
            "best_step": state.best_step,
            "tokens": state.tokens,
            "seconds": state.seconds,
            "tokens_per_second": state.tokens / state.seconds if state.seconds else None,
            "updated": datetime.now(UTC),
        }
        self._folder.write("runs", "run", [self._row | progress])


def find_unnamed_run(
    results: str | Path, config: ResolvedConfig, fingerprints: Fingerprints, any_precision: bool
) -> str:
    """The name of the run that this command extends. A default name follows from the length, so it is searched for."""
    lengths = {}
    damage = ""
    for path in sorted(Path(results).expanduser().glob(f"runs/{config.kd}-????????")):
        try:
            record = RunFolder(results, path.name).record()
        except TeacherCacheError as error:
            damage = f" It may be this one: {error}"
            continue
        with suppress(TeacherCacheError):  # another run
            if record:
                check_same_run(record, _as_long_as(record, config), fingerprints, any_precision)
                lengths[path.name] = record["steps"]
    names = [name for name, steps in lengths.items() if steps == config.steps] or list(lengths)
    if len(names) != 1:
        found = f"{len(names)} runs ({', '.join(names)})" if names else "no run"
        fix = damage if damage and not names else " Give the run's --name."
        raise TeacherCacheError(f"--extend found {found} with these options in {results}.{fix}")
    return names[0]


def continued(
    folder: RunFolder, config: ResolvedConfig, fingerprints: Fingerprints, any_precision: bool
) -> tuple[ResolvedConfig, State | None]:
    """Check a command against the stored run, if any.

    Return the options to go on with and, if the command begins an extension, the state in which the run ended.
    """
    record = folder.record()
    if record is None:
        if config.extend:
            raise TeacherCacheError(f"There is no run {folder.name!r} to extend. Check --name, or leave out --extend.")
        return config, None
    planned = record["steps"]
    finished = record["status"] == "finished"
    longer = finished and config.steps > planned
    check_same_run(
        record, _as_long_as(record, config) if config.extend or longer else config, fingerprints, any_precision
    )
    if finished:
        folder.check_model()
    if config.steps == planned:
        check_same_run(record, config, fingerprints, any_precision)
        return config.model_copy(update={"extended_from": json.loads(record["config"]).get("extended_from", 0)}), None
    if not finished:
        raise TeacherCacheError(
            f"The run {folder.name!r} is {record['status']}, at step {record['step']:,} of {planned:,}, and only a "
            f"finished run can be extended. Finish it first with --steps {planned}."
        )
    if not (config.extend and longer):
        raise TeacherCacheError(
            f"The run {folder.name!r} has finished: --steps was {planned} and is now {config.steps}. To train it "
            "further, give --extend and a larger total of --steps or --epochs. Or choose another --name."
        )
    return config.model_copy(update={"extended_from": record["step"]}), _final_state(folder, record)


def _as_long_as(record: Mapping[str, Any], config: ResolvedConfig) -> ResolvedConfig:
    stored = json.loads(record["config"])
    return config.model_copy(update={name: stored[name] for name in _FOLLOW_THE_LENGTH})


def _final_state(folder: RunFolder, record: Mapping[str, Any]) -> State:
    """The finished run's progress. Its patience starts afresh, and its best model is the one to beat."""
    rows = (row for file in folder.files("metrics") for row in folder.read("metrics", file.stem))
    at_best = {row["name"]: row["value"] for row in rows if row["step"] == record["best_step"]}
    best_loss = at_best.get("val_loss", at_best.get("train_loss"))
    return State(record["step"], record["tokens"], record["seconds"], record["best_step"], best_loss)
