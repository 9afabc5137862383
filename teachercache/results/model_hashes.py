"""The hashes of a finished run's model. Its scores are stored under the run's name, so the model must not change."""

import json
from collections.abc import Mapping
from pathlib import Path

from teachercache.errors import TeacherCacheError, gist
from teachercache.results.run_folder import RunFolder
from teachercache.results.seals import check_seal, sealed_json
from teachercache.runtime.files import staged
from teachercache.runtime.hashes import file_digest

_FILE = "model-hashes.json"


def record_model(run: RunFolder) -> None:
    with staged(run.path / _FILE) as draft:
        draft.write_bytes(sealed_json({"files": file_hashes(run.path / "model")}, _FILE))


def check_model(run: RunFolder) -> None:
    """Refuse a model that is gone, or is not as its run left it. A run of the first release has no hashes."""
    model, record = run.path / "model", run.path / _FILE
    again = f"move {run.path} out of the results to train it again"
    if not (model / "config.json").exists():
        lost = model / "config.json" if model.exists() else model
        raise TeacherCacheError(f"The run {run.name!r} has finished, but {lost} is gone. Restore it, or {again}.")
    if not record.exists():
        return
    try:
        check_seal(data := record.read_bytes(), _FILE)
        files = json.loads(data)["files"]
    except ValueError as error:
        raise TeacherCacheError(
            f"{record} is damaged ({gist(error)}). Restore it, or move it away to use the model unchecked."
        ) from None
    if change := first_change(model, files):
        raise TeacherCacheError(
            f"{change}. Restore it, or {again}. If you changed it on purpose, copy {model} elsewhere and give that "
            "folder."
        )


def file_hashes(folder: Path, pattern: str = "*") -> dict[str, str]:
    return {file.name: file_digest(file) for file in sorted(folder.glob(pattern)) if file.is_file()}


def first_change(folder: Path, hashes: Mapping[str, str | None]) -> str | None:
    """Say which of these files is gone or differs. One whose hash is None only has to be there."""
    for name, expected in hashes.items():
        if not (file := folder / name).exists():
            return f"{file} is gone"
        if expected and file_digest(file) != expected:
            return f"{file} is damaged or was edited"
    return None
