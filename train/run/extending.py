"""`--extend`: training a finished run further.

The steps are numbered on from the last one done, so a run's name and a step always stand for one set of weights, and
the scores that are stored under them stay true. The finished model is copied to `earlier/step-N` before the run's row
changes, so a kill at any moment leaves either the finished run or an extension that resumes.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from teachercache.errors import TeacherCacheError
from teachercache.results.run_folder import RunFolder
from teachercache.train.run.checkpoints import State
from teachercache.train.run.journal import Fingerprints, check_same_run
from teachercache.train.train_options import ResolvedConfig

_FOLLOW_THE_LENGTH = ("steps", "validate_every", "eval_every")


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
