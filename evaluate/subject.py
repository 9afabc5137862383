"""What is being scored: a run, a folder or a Hub id, and the name and step that its scores are stored under."""

import json
import os
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from teachercache.errors import TeacherCacheError
from teachercache.evaluate.eval_options import CompareConfig
from teachercache.evaluate.scorer import Scorer
from teachercache.model.finding import find_model, locate
from teachercache.model.fingerprints import config_fingerprint, tokenizer_fingerprint, weights_fingerprint
from teachercache.model.weights.placement import Placement
from teachercache.options import Options
from teachercache.results.run_folder import RunFolder, fits_as_name
from teachercache.runtime.hashes import fingerprint
from teachercache.runtime.terminal import say
from teachercache.storage.work import Inputs, check_same_inputs


class Subject:
    """A model to score. Its name stands for one set of weights in one precision, so its stored scores stay true."""

    def __init__(
        self,
        model: str,
        config: CompareConfig,
        results: str | Path,
        name: str | None = None,
        revision: str | None = None,
    ) -> None:
        self._config = config
        self._results = results
        self._named = name is not None
        self.source = source = find_model(model, results, revision, config.allow_pickle)
        self.step = source.step
        self.precision = config.precision
        if source.scored and revision is None and not config.given("precision"):
            self.precision = source.scored["precision"]
            name = name or model
        if name is None:
            parts = [source.run.name] if source.run else [_default_name(model, results), revision]
            name = "@".join(filter(None, [*parts, None if self.precision == "fp32" else self.precision]))
        self.folder = RunFolder(results, name)

    @cached_property
    def scorer(self) -> Scorer:
        return Scorer.frozen(self._weights, self.source.tokenizer, self._config.device, self.precision)

    def identify(self) -> dict[str, Any] | None:
        """Settle `folder` by the model's content, and return its row of `models`, or None for a run's own name.

        A model that has replaced the one that was scored gets a name of its own, unless the user chose the name.
        """
        source = self.source
        if source.run and source.run.name == self.folder.name and self.precision == "fp32":
            if Path(source.name).exists():  # its scores outlive a model that was deleted to make room
                source.run.check_model()
            return None
        tokenizer = source.tokenizer
        content = [weights_fingerprint(self._weights), config_fingerprint(source.name, source.revision)]
        # The same vocabulary can split a text otherwise, or start it with another token.
        rules = json.loads(tokenizer.backend_tokenizer.to_str()) if tokenizer.is_fast else {}
        splitting = [rules.get("normalizer"), rules.get("pre_tokenizer"), rules.get("model", {}).get("merges")]
        layout = [splitting, tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.chat_template]
        identity = f"{fingerprint([*content, tokenizer_fingerprint(tokenizer)])}+{fingerprint(layout)}"
        row = {"model": source.name, "revision": source.revision, "step": self.step, "precision": self.precision}
        row["fingerprint"] = identity
        stored = self.folder.scored_model()
        if stored and not self._named and not identity.startswith(stored["fingerprint"]):
            name = f"{self.folder.name}@{fingerprint(identity)[:8]}"
            say(f"The model has changed since {self.folder.name!r} was scored. Its scores go under {name!r}.")
            self.folder = RunFolder(self._results, name)
        self._check_name(row)
        return row

    def claim(self, identity: dict[str, Any]) -> None:
        """Store the row of `models`. The caller holds the folder's lock."""
        self._check_name(identity)
        self.folder.write("models", "model", [identity])

    def stored(self, table: str, stem: str, measure: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """This model's row of a table, measured and stored unless it is stored already."""
        if any(row["step"] != self.step for row in self.folder.read(table, stem)):  # from before the run was extended
            stem = f"{stem}-{self.step}"
        if not self.folder.read(table, stem):
            self.folder.write(table, stem, [measure()])
        return self.folder.read(table, stem)[0]

    def unload(self) -> None:
        for name in ("scorer", "_weights"):
            vars(self).pop(name, None)

    def _check_name(self, row: dict[str, Any]) -> None:
        name = self.folder.name
        fix = "Score it with `tc eval` under another --name."
        if self.folder.record():
            raise TeacherCacheError(f"The name {name!r} belongs to a run with other weights. {fix}")
        stored = self.folder.scored_model() or row
        parts = len(stored["fingerprint"])  # the stored one may lack the part after the +
        then, now = (
            Inputs({"precision": x["precision"]}, {"the model or its tokenizer": (x["fingerprint"][:parts], x["step"])})
            for x in (stored, row)
        )
        check_same_inputs(f"What is stored as {name!r}", Options, then, now, fix)

    @cached_property
    def _weights(self) -> PreTrainedModel:
        return self.source.load(placement=Placement(self._config.device, self._config.max_memory, self.precision))


def _default_name(model: str, results: str | Path) -> str:
    """The path or the id, shortened if it leaves no room for what may follow an @."""
    name = os.path.normpath(model)
    if fits_as_name(name) and RunFolder(results, name).is_run():  # a folder that has a run's name
        name = f"./{name}"
    return name if fits_as_name(name + " " * 16) else f"{Path(name).name[:16]}-{fingerprint(locate(model))[:8]}"
