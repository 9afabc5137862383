"""The teacher's config and tokenizer as a cache keeps them, with no local path and nothing that reaches out."""

import json
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import Any

from teachercache.cache.store.folder import Folder
from teachercache.cache.store.manifest import MAX_LAYERS, Manifest
from teachercache.errors import TeacherCacheError

HEAD_FILE = "head.safetensors"
TEACHER_FOLDER = "teacher"
_SETTINGS = ("config.json", "tokenizer_config.json", "special_tokens_map.json", "generation_config.json")
# transformers takes these as files to open, as code to fetch or as the place of either. It needs none of them.
_REACHES_OUT = re.compile(r".*_(files?|path|dir|implementation\w*)|vocab|merges|init_inputs|auto_map|.*_spm")
_TEXT = re.compile(r"content|template|chat_template|.*_tokens?|stop_strings")  # may only look like a path
_PATH = re.compile(r"(~|\.{1,2}|[A-Za-z]:)?[/\\].+|[\w.-]+(/[\w.-]+){2,}/?")
_COUNTS = re.compile(r"(n|num)_(\w+_)?(layers?|labels)")


@contextmanager
def teacher_files(folder: Folder, manifest: Manifest) -> Iterator[str]:
    """A checked local copy, since transformers reads neither bytes nor URLs."""
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, TEACHER_FOLDER).mkdir()
        for file, expected in manifest.files.items():
            if file.startswith(f"{TEACHER_FOLDER}/"):
                path = Path(scratch, file)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(confined(folder.checked(file, expected), folder.name(file)))
        yield str(Path(scratch, TEACHER_FOLDER))


def confined(data: bytes, name: str) -> bytes:
    """A file of the teacher's without the settings that name files, and with only the last name of any other path.

    It runs as a cache is written, for its builder's privacy, and as it is read, since the builder may be a stranger.
    """

    def last_names(value: Any) -> Any:
        if isinstance(value, list):
            return [last_names(each) for each in value]
        return PureWindowsPath(value).name if isinstance(value, str) and _PATH.fullmatch(value) else value

    def confine(settings: dict[str, Any]) -> dict[str, Any]:
        if any(_COUNTS.fullmatch(key) and isinstance(n, int) and n > MAX_LAYERS for key, n in settings.items()):
            raise ValueError
        kept = {key: value for key, value in settings.items() if not _REACHES_OUT.fullmatch(key)}
        return {key: value if _TEXT.fullmatch(key) else last_names(value) for key, value in kept.items()}

    if Path(name).name.lower() not in _SETTINGS:
        return data
    try:
        return json.dumps(json.loads(data, object_hook=confine), indent=2).encode()
    except (ValueError, RecursionError):
        raise TeacherCacheError(
            f"{name} is not the settings of a model of up to {MAX_LAYERS:,} layers. Build the cache anew."
        ) from None
