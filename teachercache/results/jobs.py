"""Work that is stored in the results, under a name that stands for one set of inputs."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, TypeVar

from teachercache.errors import TeacherCacheError
from teachercache.options import Options
from teachercache.results.run_folder import RunFolder
from teachercache.runtime.hashes import fingerprint
from teachercache.storage.work import Inputs, changes, check_same_inputs

Config = TypeVar("Config", bound=Options)


def unnamed_folder(results: str | Path, prefix: str, inputs: Inputs, holds: Callable[[RunFolder], bool]) -> RunFolder:
    """The folder of work that was given no name: the one that `holds` it already, or a new one named for its inputs.

    The hash of the inputs alone would lose the work whenever a release adds an option.
    """
    named = RunFolder(results, f"{prefix}-{fingerprint(inputs)[:8]}")
    if not named.path.exists():
        for path in sorted(named.path.parent.glob(f"{prefix}-????????")):
            with suppress(TeacherCacheError):  # other work's damage
                if holds(folder := RunFolder(results, path.name)):
                    return folder
    return named


class Job(Generic[Config]):
    """A distillation, a generation, an attribution or a study.

    `inputs` add to the config's identity. Those whose keys start with "the " are fingerprints.
    """

    def __init__(
        self, results: str | Path, command: str, name: str | None, config: Config, inputs: Mapping[str, Any]
    ) -> None:
        self.config = config
        self._command = command
        self._inputs = config.identity() | dict(inputs)
        self._now = _split(command, self._inputs)
        self.folder = (
            unnamed_folder(results, command, self._now, self._holds) if name is None else RunFolder(results, name)
        )
        self._check()

    def claim(self, **details: str) -> None:
        """Store the job's row, with `details` among its options. The caller holds the folder's lock."""
        self._check()
        row = {"inputs": json.dumps(self._inputs), "config": json.dumps(self.config.model_dump() | details)}
        self.folder.write("jobs", "job", [row | {"command": self._command}])

    def _holds(self, folder: RunFolder) -> bool:
        then = _stored_inputs(folder)
        return then is not None and not changes(type(self.config), then, self._now)

    def _check(self) -> None:
        if then := _stored_inputs(self.folder):
            fix = "Restore them, or choose another --name."
            check_same_inputs(f"What is stored as {self.folder.name!r}", type(self.config), then, self._now, fix)


def _stored_inputs(folder: RunFolder) -> Inputs | None:
    for row in folder.read("jobs", "job"):
        return _split(row["command"], json.loads(row["config"]) | json.loads(row["inputs"]))
    return None


def _split(command: str, inputs: Mapping[str, Any]) -> Inputs:
    fingerprints = {"the command": command} | {key: x for key, x in inputs.items() if key.startswith("the ")}
    return Inputs({key: value for key, value in inputs.items() if key not in fingerprints}, fingerprints)
