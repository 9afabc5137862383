"""A run's row and metrics in the results, and the check that a resumed run is the same run."""

import json
import platform
from collections.abc import Mapping
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

from teachercache import __version__
from teachercache.errors import TeacherCacheError
from teachercache.evaluate.pairs import forget_scores
from teachercache.hardware import describe_hardware
from teachercache.hashes import fingerprint
from teachercache.options import differences
from teachercache.results import MetricLog, RunFolder
from teachercache.train.checkpoints import State
from teachercache.train.config import TrainConfig
from teachercache.train.step import Learner

# A run may go on under other values of these. The fingerprints stand in for the locations among them.
_FREE = {
    *("name", "device", "checkpoint_every", "micro_batch_tokens", "allow_pickle", "encoding", "epochs", "graphs"),
    *("from_cache", "corpus", "teacher", "revision", "student", "validation", "blimp", "zorro", "linzen", "pairs"),
    *("local_copy", "local_copy_gb"),
}
_ADDED = {"alpha_hidden": 0.0}  # options that the first release lacks, with the values that its runs had in effect
Fingerprints = Mapping[str, str | None]


def default_name(config: TrainConfig, fingerprints: Fingerprints) -> str:
    """The same command gives the same name, and so resumes."""
    unset = {name for name, value in _ADDED.items() if getattr(config, name) == value}
    return f"{config.kd}-{fingerprint([config.model_dump(exclude=_FREE | unset | {'precision'}), fingerprints])[:8]}"


def check_same_run(record: Mapping[str, Any], config: TrainConfig, fingerprints: Fingerprints, auto: bool) -> None:
    """`auto` says that the precision was left to the hardware, which may be other hardware now."""
    then, before = _ADDED | json.loads(record["config"]), json.loads(record["fingerprints"])
    changes = differences(then, config.model_dump(exclude=_FREE | ({"precision"} if auto else set())))
    changes += [f"the {what} has changed" for what, now in fingerprints.items() if before.get(what) != now]
    if changes:
        raise TeacherCacheError(
            f"The run {record['run']!r} was started with other inputs: {'; '.join(changes)}. "
            "Restore them to resume, or choose another --name."
        )


class Journal:
    """Only the main rank has one."""

    def __init__(
        self, folder: RunFolder, config: TrainConfig, fingerprints: Fingerprints, learner: Learner, state: State
    ) -> None:
        self.folder, self._state = folder, state
        self._metrics = MetricLog(folder, state.step)
        forget_scores(folder, state.step)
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

    def add(self, step: int, figures: Mapping[str, float]) -> None:
        self._metrics.add(step, figures)
        if self._metrics.due:
            self.flush()

    def flush(self, status: str = "running") -> None:
        state = self._state
        self._metrics.flush()
        progress = {
            "status": status,
            "step": state.step,
            "best_step": state.best_step,
            "tokens": state.tokens,
            "seconds": state.seconds,
            "tokens_per_second": state.tokens / state.seconds if state.seconds else None,
            "updated": datetime.now(UTC),
        }
        self.folder.write("runs", "run", [self._row | progress])
