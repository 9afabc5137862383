"""The hashes of a finished run's model. Its scores are stored under the run's name, so the model must not change."""

import json
from pathlib import Path

import xxhash

from teachercache.errors import TeacherCacheError, gist
from teachercache.results.run_folder import RunFolder
from teachercache.results.seals import BLANK, check_seal, seal
from teachercache.runtime.files import staged

_FILE = "model-hashes.json"


def record_model(run: RunFolder) -> None:
    files = {file.name: _hash(file) for file in sorted((run.path / "model").iterdir()) if file.is_file()}
    with staged(run.path / _FILE) as draft:
        draft.write_bytes(seal(json.dumps({"files": files, "seal": BLANK}).encode(), _FILE))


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
    for name, expected in files.items():
        if not (file := model / name).exists() or _hash(file) != expected:
            raise TeacherCacheError(
                f"{file} is {'damaged or was edited' if file.exists() else 'gone'}. Restore it, or {again}. "
                f"If you changed it on purpose, copy {model} elsewhere and give that folder."
            )


def _hash(file: Path) -> str:
    content = xxhash.xxh3_64()
    with file.open("rb") as handle:
        while block := handle.read(1 << 22):
            content.update(block)
    return content.hexdigest()
