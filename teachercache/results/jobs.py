"""Work that is stored in the results, under a name that stands for one set of inputs."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from teachercache.errors import TeacherCacheError
from teachercache.options import Inputs, Options, check_same_inputs
from teachercache.results.run_folder import RunFolder
from teachercache.runtime.hashes import fingerprint

Config = TypeVar("Config", bound=Options)


class _Work(Protocol):
    @property
    def folder(self) -> RunFolder: ...


Work = TypeVar("Work", bound=_Work)


def resuming(
    set_up: Callable[[Config], Work], config: Config, results: str | Path, name: str | None, prefix: str, table: str
) -> Work:
    """Set some work up. If an earlier release began it, it goes on without the options that were added since.

    Unnamed work is named `prefix` and a hash. `table` is the one whose row holds its config.
    """
    unnamed = [path.name for path in Path(results).expanduser().glob(f"runs/{prefix}-????????")]
    stored: dict[str, Config] = {}
    for each in unnamed if name is None else [name]:
        with suppress(TeacherCacheError):  # other work's damage
            for row in RunFolder(results, each).read(table, table.removesuffix("s")):
                stored[each] = config.continuing(json.loads(row["config"]))
    for then in {each.model_dump_json(): each for each in stored.values() if each != config}.values():
        with suppress(TeacherCacheError):  # this command needs what that release lacked
            if stored.get((work := set_up(then)).folder.name) == then:
                return work
    return set_up(config)


class Job(Generic[Config]):
    """A generation, an attribution or a study.

    `inputs` add to the config's identity. Those whose keys start with "the " are fingerprints.
    """

    def __init__(
        self, results: str | Path, command: str, name: str | None, config: Config, inputs: Mapping[str, Any]
    ) -> None:
        self.config, self._command, self._inputs = config, command, config.identity() | dict(inputs)
        self.folder = RunFolder(results, f"{command}-{fingerprint(self._inputs)[:8]}" if name is None else name)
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
