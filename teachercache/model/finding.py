"""The one way to find a model: by a run's name, a folder or a Hub id."""

import difflib
import json
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from teachercache.errors import TeacherCacheError
from teachercache.model.loading import load_config, load_model, load_tokenizer
from teachercache.results.run_folder import RunFolder, fits_as_name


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
        try:
            return load_config(self.name, self.revision)
        except TeacherCacheError as error:
            raise TeacherCacheError(f"{self.hint}{error}") from None

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return load_tokenizer(self.name, self.revision)

    def load(self, **options: Any) -> PreTrainedModel:
        """Load the weights. `options` are those of `from_pretrained`."""
        config = options.pop("config", None) or self.config
        return load_model(self.name, self.revision, self.allow_pickle, config=config, **options)


def find_model(model: str, results: str | Path, revision: str | None = None, allow_pickle: bool = False) -> ModelSource:
    known = _named_folder(model, results)
    if known and (record := known.record()):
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
    runs = [unquote(path.name) for path in Path(results).expanduser().glob("runs/*")]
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
        return RunFolder(results, unquote(path.parent.name))
    return RunFolder(results, model) if fits_as_name(model) else None
