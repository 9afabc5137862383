"""Where a cache's teacher and corpus lie.

A cache is made to be shared, so it holds only their last names. Their paths stay in a note in the builder's own cache
folder, under the cache's identity, so they are found again after the cache is moved or copied on that machine.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

from platformdirs import user_cache_path

from teachercache.cache.store.folder import Folder
from teachercache.cache.store.manifest import Manifest
from teachercache.errors import TeacherCacheError
from teachercache.runtime.hashes import fingerprint


def note_origins(folder: Folder, manifest: Manifest, teacher: str, corpus: list[str]) -> None:
    teacher, *corpus = (str(Path(name).absolute()) if Path(name).exists() else name for name in (teacher, *corpus))
    file = _note_file(folder, manifest)
    with suppress(OSError):  # without the note, --teacher and --corpus still say where they are
        file.parent.mkdir(parents=True, exist_ok=True)
        draft = file.with_name(uuid4().hex)  # other shards write the same note
        draft.write_text(json.dumps({"teacher": teacher, "corpus": corpus}))
        draft.replace(file)


def find_teacher(folder: Folder, manifest: Manifest) -> str:
    """The teacher's Hub id or folder. If its folder is not found, a name that no folder and no Hub id can have."""
    name = manifest.teacher.name
    beside = _beside(folder, name)
    if not manifest.teacher.local and (manifest.teacher.revision or Path(name).exists() or not beside.exists()):
        return name
    for note in _notes(folder, manifest):
        if Path(note["teacher"]).is_absolute() and Path(note["teacher"]).is_dir():
            return note["teacher"]
    for candidate in (beside, Path(name).absolute()):
        if candidate.is_dir() and _is_teacher(str(candidate), manifest):
            note_origins(folder, manifest, str(candidate), find_corpus(folder, manifest))
            return str(candidate)
    return f"{name} (whose folder was not found)"


def find_corpus(folder: Folder, manifest: Manifest) -> list[str]:
    """Where the corpus seems to be. Whoever reads it compares its hashes with the manifest's."""
    for note in _notes(folder, manifest):
        if all(Path(name).exists() or not Path(name).is_absolute() for name in note["corpus"]):
            return note["corpus"]
    names = [source.name for source in manifest.sources]
    return [str(_beside(folder, name)) if _beside(folder, name).exists() else name for name in names]


def _is_teacher(candidate: str, manifest: Manifest) -> bool:
    """Whether a folder holds the cache's teacher. Only loading its weights tells it from a fine-tune."""
    from teachercache.model.fingerprints import config_fingerprint, weights_fingerprint  # transformers is slow to load
    from teachercache.model.loading import load_model
    from teachercache.model.weights.placement import Placement

    expected = manifest.fingerprints
    with suppress(TeacherCacheError, OSError):
        return config_fingerprint(candidate) == expected.teacher_config and (
            manifest.served is not None  # whose weights were never here
            or weights_fingerprint(load_model(candidate, placement=Placement("cpu"))) == expected.teacher_weights
        )
    return False


def _notes(folder: Folder, manifest: Manifest) -> Iterator[dict[str, Any]]:
    """The cache's own note, then those of caches with the same records."""
    own = _note_file(folder, manifest)
    for file in [own, *sorted(own.parent.glob("*.json"))]:
        with suppress(OSError, ValueError):
            yield json.loads(file.read_bytes())


def _note_file(folder: Folder, manifest: Manifest) -> Path:
    notes = user_cache_path("teachercache") / "origins" / fingerprint(manifest.identity)  # which may be any text
    return notes / f"{fingerprint(str(folder.store.root))}.json"


def _beside(folder: Folder, name: str) -> Path:
    """The folder that holds a cache is most often where its build ran."""
    return Path(folder.location).expanduser().absolute().parent / name
