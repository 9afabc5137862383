"""A generation, an attribution or a study in the results. Its name stands for one set of inputs."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Generic, TypeVar

from teachercache.options import Inputs, Options, check_same_inputs
from teachercache.results.run_folder import RunFolder
from teachercache.runtime.hashes import fingerprint

Config = TypeVar("Config", bound=Options)


class Job(Generic[Config]):
    """`inputs` add to the config's identity. Those whose keys start with "the " are fingerprints."""

    def __init__(
        self, results: str | Path, command: str, name: str | None, config: Config, inputs: Mapping[str, Any]
    ) -> None:
        def folder_for(options: Config) -> RunFolder:
            default = f"{command}-{fingerprint(options.identity() | dict(inputs))[:8]}"
            return RunFolder(results, default if name is None else name)

        # A job that an earlier release began goes on without the options that were added since.
        for row in folder_for(config.continuing({})).read("jobs", "job"):
            config = config.continuing(json.loads(row["config"]))
        self.config, self.folder = config, folder_for(config)
        self._command, self._inputs = command, config.identity() | dict(inputs)
        self._check()

    def claim(self, **details: str) -> None:
        """Store the job's row, with `details` among its options. The caller holds the folder's lock."""
        self._check()
        row = {"inputs": json.dumps(self._inputs), "config": json.dumps(self.config.model_dump() | details)}
        self.folder.write("jobs", "job", [row | {"command": self._command}])

    def _check(self) -> None:
        work, fix = f"What is stored as {self.folder.name!r}", "Restore them, or choose another --name."
        for row in self.folder.read("jobs", "job"):
            then, now = _split(row["command"], json.loads(row["inputs"])), _split(self._command, self._inputs)
            check_same_inputs(work, type(self.config), then, now, fix)


def _split(command: str, inputs: Mapping[str, Any]) -> Inputs:
    fingerprints = {"the command": command} | {key: x for key, x in inputs.items() if key.startswith("the ")}
    return Inputs({key: value for key, value in inputs.items() if key not in fingerprints}, fingerprints)
