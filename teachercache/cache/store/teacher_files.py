"""The teacher's config and tokenizer as a cache keeps them, made safe to hand to transformers."""

import json
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from teachercache.cache.store.folder import Folder
from teachercache.cache.store.manifest import MAX_LAYERS, Manifest
from teachercache.errors import TeacherCacheError

HEAD_FILE = "head.safetensors"
TEACHER_FOLDER = "teacher"
_SETTINGS = ("config.json", "tokenizer_config.json", "special_tokens_map.json")
# transformers takes these as files to open, as code to fetch or as the place of either. It needs none of them.
_REACHES_OUT = re.compile(r".*_(files?|path|dir|implementation\w*)|vocab|merges|init_inputs|auto_map|.*_spm")
_COUNTS = re.compile(r"(n|num)_(\w+_)?(layers?|labels)")


@contextmanager
def teacher_files(folder: Folder, manifest: Manifest) -> Iterator[str]:
    """A checked local copy, since transformers reads neither bytes nor URLs."""
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, TEACHER_FOLDER).mkdir()
        for file, expected in manifest.files.items():
            if file.startswith(f"{TEACHER_FOLDER}/"):
                path = Path(scratch, file)
                data = folder.checked(file, expected)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(_confined(data, folder.name(file)) if path.name.lower() in _SETTINGS else data)
        yield str(Path(scratch, TEACHER_FOLDER))


def _confined(data: bytes, name: str) -> bytes:
    def confine(settings: dict[str, Any]) -> dict[str, Any]:
        if any(_COUNTS.fullmatch(key) and isinstance(n, int) and n > MAX_LAYERS for key, n in settings.items()):
            raise ValueError
        return {key: value for key, value in settings.items() if not _REACHES_OUT.fullmatch(key)}

    try:
        return json.dumps(json.loads(data, object_hook=confine)).encode()
    except (ValueError, RecursionError):
        raise TeacherCacheError(
            f"{name} is not the settings of a model of up to {MAX_LAYERS:,} layers. Build the cache anew."
        ) from None
