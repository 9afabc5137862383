"""A generation, an attribution or a study in the results. Its name stands for one set of inputs."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from teachercache.errors import TeacherCacheError
from teachercache.hashes import fingerprint
from teachercache.options import differences
from teachercache.results import RunFolder


def job_folder(results: str | Path, command: str, name: str | None, inputs: Mapping[str, Any]) -> RunFolder:
    """`inputs` are the options that change the result, and under keys that start with "the", fingerprints."""
    folder = RunFolder(results, f"{command}-{fingerprint(inputs)[:8]}" if name is None else name)
    _check(folder, command, inputs)
    return folder


def claim(folder: RunFolder, command: str, inputs: Mapping[str, Any], config: Mapping[str, Any]) -> None:
    """The caller holds the folder's lock."""
    _check(folder, command, inputs)
    folder.write("jobs", "job", [{"command": command, "inputs": json.dumps(inputs), "config": json.dumps(config)}])


def _check(folder: RunFolder, command: str, inputs: Mapping[str, Any]) -> None:
    for job in folder.read("jobs", "job"):
        then = json.loads(job["inputs"])
        changes = differences(then, {key: value for key, value in inputs.items() if not key.startswith("the ")})
        changes += [f"{key} changed" for key in inputs if key.startswith("the ") and then.get(key) != inputs[key]]
        if job["command"] != command:
            changes = [f"it was made by `tc {job['command']}`"]
        if changes:
            raise TeacherCacheError(
                f"The name {folder.name!r} holds the results of other inputs: {'; '.join(changes)}. "
                "Restore them, or choose another --name."
            )
