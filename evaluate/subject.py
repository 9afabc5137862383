"""What is being scored: a run, a folder or a Hub id, and the name and step that its scores are stored under."""

import difflib
import json
import os
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from teachercache.errors import TeacherCacheError
from teachercache.evaluate.config import CompareConfig
from teachercache.evaluate.scorer import Scorer
from teachercache.hardware import choose_device
from teachercache.hashes import fingerprint
from teachercache.identity import config_fingerprint, tokenizer_fingerprint, weights_fingerprint
from teachercache.models import context_length, load_config, load_model, load_tokenizer
from teachercache.results import RunFolder, fits_as_name
from teachercache.teacher import Teacher


class Subject:
    """A name stands for one set of weights in one precision, so a score that is stored under it stays true."""

    def __init__(
        self,
        model: str,
        config: CompareConfig,
        results: str | Path,
        name: str | None = None,
        revision: str | None = None,
    ) -> None:
        self._given, self._config, self._results = model, config, results
        self.source, self.revision, self.precision, self.step = _locate(model), revision, config.precision, 0
        self.run: RunFolder | None = None  # that trained the model
        self.options: dict[str, Any] = {}  # of that run
        default = _default_name(model)
        known = _named_folder(model, results)
        if known and (record := known.record()):
            if record["status"] != "finished":
                raise TeacherCacheError(
                    f"The run {known.name!r} has no model yet: it is {record['status']}, at step {record['step']:,}. "
                    "Wait for it, or finish it with the same `tc train` command."
                )
            self.run, self.options = known, json.loads(record["config"])
            self.step = record["best_step"] or record["step"]
            self.source, self.revision, default = str((known.path / "model").absolute()), None, known.name
        elif known and not Path(model).expanduser().exists() and (scored := known.scored_model()):
            self.source, self.step = scored["model"], scored["step"]
            if revision is None and "precision" not in config.model_fields_set:
                self.revision, self.precision, name = scored["revision"], scored["precision"], name or known.name
        variant = [self.revision, None if self.precision == "fp32" else self.precision]
        self.folder = RunFolder(results, "@".join(filter(None, [default, *variant])) if name is None else name)

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return load_tokenizer(self.source, self.revision)

    @property
    def context(self) -> int | None:
        return context_length(self._architecture)

    @cached_property
    def scorer(self) -> Scorer:
        teacher = Teacher(self._weights, choose_device(self._config.device), self.precision)
        return Scorer(teacher.model, self.tokenizer, teacher.autocast)

    def identify(self) -> dict[str, Any] | None:
        """Check that the name is free or this model's, and give its row of `models`. A run's own name needs none."""
        if self.run and self.run.name == self.folder.name and self.precision == "fp32":
            return None
        content = [weights_fingerprint(self._weights), config_fingerprint(self.source, self.revision)]
        row = {"model": self.source, "revision": self.revision, "step": self.step, "precision": self.precision}
        row["fingerprint"] = fingerprint([*content, tokenizer_fingerprint(self.tokenizer)])
        self._check_name(row)
        return row

    def claim(self, identity: dict[str, Any]) -> None:
        """The caller holds the folder's lock."""
        self._check_name(identity)
        self.folder.write("models", "model", [identity])

    def unload(self) -> None:
        for name in ("scorer", "_weights"):
            vars(self).pop(name, None)

    def _check_name(self, row: dict[str, Any]) -> None:
        before = self.folder.scored_model() or row
        if self.folder.record() or any(before[key] != row[key] for key in ("fingerprint", "precision", "step")):
            raise TeacherCacheError(
                f"The name {self.folder.name!r} in {self._results} belongs to other weights, another tokenizer or "
                f"another precision than {self._given} has now. Choose another --name."
            )

    @cached_property
    def _weights(self) -> PreTrainedModel:
        return load_model(self.source, self.revision, self._config.allow_pickle, config=self._architecture)

    @cached_property
    def _architecture(self) -> PreTrainedConfig:
        try:
            return load_config(self.source, self.revision)
        except TeacherCacheError as error:
            if Path(self.source).exists() or self.run:
                raise
            runs = [unquote(path.name) for path in Path(self._results).expanduser().glob("runs/*")]
            hint = "".join(f" Did you mean {run!r}?" for run in difflib.get_close_matches(self._given, runs, 1))
            raise TeacherCacheError(f"{self._results} has no run {self._given!r}.{hint} {error}") from None


def _locate(model: str) -> str:
    """A Hub id as it is, and a folder so that it is found from anywhere. A run's folder stands for its model."""
    path = Path(model).expanduser()
    if (path / "model" / "config.json").exists() and not (path / "config.json").exists():
        path /= "model"
    return str(path.resolve()) if path.exists() else model


def _default_name(model: str) -> str:
    name = os.path.normpath(model)
    return name if fits_as_name(name + " " * 16) else f"{Path(name).name[:16]}-{fingerprint(_locate(model))[:8]}"


def _named_folder(model: str, results: str | Path) -> RunFolder | None:
    """The folder in the results that `model` names or lies in."""
    path = Path(_locate(model))
    if path.name == "model" and path.parent.parent == (Path(results).expanduser() / "runs").resolve():
        return RunFolder(results, unquote(path.parent.name))
    return RunFolder(results, model) if fits_as_name(model) else None
