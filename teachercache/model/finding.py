"""The one way to find a model: by a run's name, a folder or a Hub id."""

import difflib
import json
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from teachercache.errors import TeacherCacheError
from teachercache.model.loading import NoSuchModelError, load_config, load_model, load_tokenizer
from teachercache.options import Options
from teachercache.results.run_folder import RunFolder, find_folder, name_of, published_step, run_folders
from teachercache.runtime.terminal import warn

Config = TypeVar("Config", bound=Options)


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
    nearest: tuple[str, ...] = ()  # runs of a like name

    @cached_property
    def config(self) -> PreTrainedConfig:
        name = self._checked_name
        try:
            return load_config(name, self.revision)
        except NoSuchModelError as error:
            guess = f" Did you mean {' or '.join(map(repr, self.nearest))}?" if self.nearest else ""
            rest = "" if guess and "/" not in name else f" {error}"  # the Hub may have a reason to withhold OWNER/NAME
            raise TeacherCacheError(f"{self.hint}{guess}{rest}".strip()) from None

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
            self.run.check_model()
        return self.name


def find_model(model: str, results: str | Path, revision: str | None = None, allow_pickle: bool = False) -> ModelSource:
    """Find a run of this name, or else a folder, the model that was scored under the name, or a Hub id."""
    known = _named_folder(model, results)
    if known and (record := _record(known, model)):
        if _is_other_model(model, known):
            warn(f"{model!r} is both a run and a folder. Using the run; for the folder, give ./{model}.")
        if record["status"] != "finished":
            raise TeacherCacheError(_why_no_model(known, record))
        folder, step = str((known.path / "model").absolute()), published_step(record)
        return ModelSource(folder, None, allow_pickle, known, json.loads(record["config"]), step)
    if Path(model).expanduser().exists():
        return ModelSource(locate(model), revision, allow_pickle)
    if known and (row := known.scored_model()):
        return ModelSource(row["model"], revision or row["revision"], allow_pickle, step=row["step"], scored=row)
    nearest = difflib.get_close_matches(model, [name for name, _ in run_folders(results) if name != model])
    return ModelSource(model, revision, allow_pickle, hint=f"{results} has no run {model!r}.", nearest=tuple(nearest))


def find_input(model: str, results: str | Path, own: str | None = None) -> str:
    """The folder or Hub id for a --teacher or a --student. `own` is the run that is being made from it.

    Here a folder comes before a run of its name, since a run is often named for the model that it started from.
    """
    known = _named_folder(model, results)
    if known and _is_other_model(model, known):
        if model != own and known.is_run():
            warn(f"{model!r} is both a run and a folder. Using the folder ./{model}; for the run, give {known.path}.")
        return model
    if model == own or (Path(model) / "config.json").exists() or Path(model).is_file():
        return model
    source = find_model(model, results)
    if source.run or source.nearest:
        _ = source.config  # which checks a run's files, and says what a misspelt name is near
    return model if source.scored else source.name


def with_inputs_found(config: Config, results: str | Path) -> Config:
    """The same options, with the folder of each --teacher and --student that names a run."""
    given = config.model_dump(include={"teacher", "student"}, exclude_unset=True, exclude_none=True)
    if given.get("student") == "tiny":
        del given["student"]
    own = getattr(config, "name", None)
    return config.model_copy(update={option: find_input(model, results, own) for option, model in given.items()})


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


def _is_other_model(model: str, folder: RunFolder) -> bool:
    """Whether a run's name is also the path of a model that is not the run's."""
    path = Path(locate(model))
    return model == folder.name and (path / "config.json").exists() and path != (folder.path / "model").resolve()


def _why_no_model(folder: RunFolder, record: dict[str, Any]) -> str:
    fault = f"The run {folder.name!r} has no model"
    step = f"step {record['step']:,} of {record['steps']:,}"
    if folder.is_busy():
        return f"{fault} yet: it is still training, at {step}. Wait for it."
    if record["status"] == "failed" and (failure := folder.failure()):
        return f"{fault}: it failed. {failure}"
    return f"{fault} yet: it stopped at {step}. Run the same `tc train` command to go on."
