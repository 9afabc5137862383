"""The one way to find a model: by a run's name, a folder or a Hub id."""

import difflib
import json
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from teachercache.errors import TeacherCacheError
from teachercache.model.loading import load_config, load_model, load_tokenizer
from teachercache.results.model_hashes import check_model
from teachercache.results.run_folder import RunFolder, find_folder, name_of, run_folders


@dataclass(frozen=True)
class ModelSource:
    """Where a model lies. Its files are read only when they are asked for."""

    name: str  # a folder or a Hub id
    revision: str | None = None
    allow_pickle: bool = False
    run: RunFolder | None = None  # that trained the model
    options: dict[str, Any] = field(default_factory=dict)  # of that run
    step: int = 0
    scored: dict[str, Any] | None = None  # its row of `models`, if it was found by the name of its scores
    hint: str = ""  # starts the error if there is no such model

    @cached_property
    def config(self) -> PreTrainedConfig:
        name = self._checked_name
        try:
            return load_config(name, self.revision)
        except TeacherCacheError as error:
            raise TeacherCacheError(f"{self.hint}{error}") from None

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return load_tokenizer(self._checked_name, self.revision)

    def load(self, **options: Any) -> PreTrainedModel:
        """Load the weights. `options` are those of `load_model`."""
        config = options.pop("config", None) or self.config
        return load_model(self._checked_name, self.revision, self.allow_pickle, config=config, **options)

    @cached_property
    def _checked_name(self) -> str:
        if self.run:
            check_model(self.run)
        return self.name


def find_model(model: str, results: str | Path, revision: str | None = None, allow_pickle: bool = False) -> ModelSource:
    known = _named_folder(model, results)
    if known and (record := _record(known, model)):
        if record["status"] != "finished":
            raise TeacherCacheError(
                f"The run {known.name!r} has no model yet: it is {record['status']}, at step {record['step']:,}. "
                "Wait for it, or finish it with the same `tc train` command."
            )
        folder, step = str((known.path / "model").absolute()), record["best_step"] or record["step"]
        return ModelSource(folder, None, allow_pickle, known, json.loads(record["config"]), step)
    if Path(model).expanduser().exists():
        return ModelSource(locate(model), revision, allow_pickle)
    if known and (row := known.scored_model()):
        return ModelSource(row["model"], revision or row["revision"], allow_pickle, step=row["step"], scored=row)
    runs = [name for name, _ in run_folders(results)]
    nearest = "".join(f" Did you mean {run!r}?" for run in difflib.get_close_matches(model, runs, 1))
    return ModelSource(model, revision, allow_pickle, hint=f"{results} has no run {model!r}.{nearest} ")


def locate(model: str) -> str:
    """Make a folder absolute, and leave a Hub id as it is. A run's folder stands for its model."""
    path = Path(model).expanduser()
    if (path / "model" / "config.json").exists() and not (path / "config.json").exists():
        path /= "model"
    return str(path.resolve()) if path.exists() else model


def _named_folder(model: str, results: str | Path) -> RunFolder | None:
    """The folder in the results that `model` names or lies in."""
    path = Path(locate(model))
    if path.name == "model" and path.parent.parent == (Path(results).expanduser() / "runs").resolve():
        return RunFolder(results, name_of(path.parent))
    return RunFolder(results, model) if find_folder(results, model) else None


def _record(folder: RunFolder, model: str) -> dict[str, Any] | None:
    """The run's row. If that is damaged or gone, the run's model can still be given as a folder."""
    try:
        folder.check_described()
        return folder.record()
    except TeacherCacheError as error:
        if Path(model).expanduser().exists():
            return None
        weights = folder.path / "model"
        rescue = f" To use only its model, give {weights}." if weights.exists() else ""
        raise TeacherCacheError(f"{error}{rescue}") from None
