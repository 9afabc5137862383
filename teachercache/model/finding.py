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
from teachercache.storage.work import file_hashes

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
        try:
            return load_config(self._checked_name, self.revision)
        except NoSuchModelError as error:
            guess = f" Did you mean {' or '.join(map(repr, self.nearest))}?" if self.nearest else ""
            rest = "" if guess and "/" not in self.name else f" {error}"  # the Hub may be withholding OWNER/NAME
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
        from_hub = self.revision or (self.scored and not Path(self.name).is_absolute())
        if from_hub and Path(self.name).exists():  # transformers would take the folder, and ignore the revision
            raise TeacherCacheError(
                f"{self.name} is wanted from the Hub, at the revision {self.revision or 'main'}, but a folder here has "
                "that name. Rename the folder, or to use it, give its path and no --revision."
            )
        return self.name


def find_model(
    model: str, results: str | Path, revision: str | None = None, allow_pickle: bool = False, own: str | None = None
) -> ModelSource:
    """Find a run of this name, or else a folder, the model that was scored under the name, or a Hub id.

    `own` names the run that is being made from the model. It is passed over, since a run is often named for its start.
    """
    path = Path(locate(model))
    exists = Path(model).expanduser().exists()
    known = None
    if path.name == "model" and path.parent.parent == (Path(results).expanduser() / "runs").resolve():
        known = RunFolder(results, name_of(path.parent))
    elif model != own and find_folder(results, model):
        known = RunFolder(results, model)
        is_model = any(path.glob("*config.json")) or (path.suffix == ".json" and exists)
        # A copy is the same model, as after `tc distil --name small --out small`.
        theirs = file_hashes(known.path / "model") if is_model else {}
        if is_model and known.is_run() and not (theirs and theirs.items() <= file_hashes(path).items()):
            raise TeacherCacheError(
                f"{model!r} is both a run and a folder with another model. "
                f"Give {known.path} for the run, or ./{model} for the folder."
            )
    if known and (record := _run_record(known, exists)):
        folder = str((known.path / "model").absolute())
        return ModelSource(folder, None, allow_pickle, known, json.loads(record["config"]), published_step(record))
    if exists:
        return ModelSource(str(path), revision, allow_pickle)
    if known and (row := known.scored_model()):
        return ModelSource(row["model"], revision or row["revision"], allow_pickle, step=row["step"], scored=row)
    nearest = difflib.get_close_matches(model, [name for name, _ in run_folders(results) if name != model])
    return ModelSource(model, revision, allow_pickle, hint=f"{results} has no run {model!r}.", nearest=tuple(nearest))


def find_input(model: str, results: str | Path, own: str | None = None) -> str:
    """What `find_model` finds, as a name to store in options: the folder of a run, and any other as it was given."""
    source = find_model(model, results, own=own)
    if source.run or source.nearest:
        _ = source.config  # which checks a run's files, and says what a misspelt name is near
    as_given = source.scored or Path(model, "config.json").exists() or Path(model).is_file()
    return model if as_given else source.name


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


def _run_record(folder: RunFolder, by_path: bool) -> dict[str, Any] | None:
    """The row of a run that has its model. If the row is damaged or gone, the model can still be given by its path."""
    try:
        folder.check_described()
        record = folder.record()
    except TeacherCacheError as error:
        if by_path:
            return None
        weights = folder.path / "model"
        rescue = f" To use only its model, give {weights}." if weights.exists() else ""
        raise TeacherCacheError(f"{error}{rescue}") from None
    if not record or record["status"] == "finished":
        return record
    fault = f"The run {folder.name!r} has no model"
    step = f"step {record['step']:,} of {record['steps']:,}"
    if folder.is_busy():
        raise TeacherCacheError(f"{fault} yet: it is still training, at {step}. Wait for it.")
    if record["status"] == "failed" and (failure := folder.failure()):
        raise TeacherCacheError(f"{fault}: it failed. {failure}")
    raise TeacherCacheError(f"{fault} yet: it stopped at {step}. Run the same `tc train` command to go on.")
