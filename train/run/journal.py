"""A run's row and metrics in the results, and the check that a resumed run is the same run."""

import json
import platform
from collections.abc import Mapping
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
from teachercache.train.run.step import Learner
from teachercache.train.train_options import ResolvedConfig

Fingerprints = Mapping[str, str | None]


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
        self, folder: RunFolder, config: ResolvedConfig, fingerprints: Fingerprints, learner: Learner, state: State
    ) -> None:
        self._folder = folder
        self._state = state
        self._metrics = MetricLog(folder, state.step)
        forget_scores(folder, state.step)
        folder.record_failure(None)
        packages = {name: version(name) for name in ("torch", "transformers", "accelerate", "zarr")}
        self._row = {
            **config.model_dump(include={"kd", "sentences", "seed", "steps"}),
            "parameters": sum(parameter.numel() for parameter in learner.student.parameters()),
            "started": (folder.record() or {}).get("started") or datetime.now(UTC),
            "config": config.model_dump_json(),
            "fingerprints": json.dumps(fingerprints),
            "versions": json.dumps({"teachercache": __version__, "python": platform.python_version(), **packages}),
            "hardware": json.dumps(describe_hardware(learner.ranks.device) | {"ranks": learner.ranks.count}),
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
