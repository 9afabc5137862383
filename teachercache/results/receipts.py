"""A finished command that is asked for again answers at once, without loading a model or reading its corpus.

Its receipt holds the result, and a hash of the sizes, times and inodes of every file that it read or made, as git's
index does. If any of them differs, or an input is remote, the command makes its full check instead.
"""

import glob
import json
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from teachercache import __version__
from teachercache.options import Options, Role
from teachercache.runtime.files import staged
from teachercache.runtime.hashes import fingerprint
from teachercache.runtime.launch import launched


class Receipt:
    """For what `configs` ask of a `corpus`, to be written to `out`. `made` gives the paths that a result names."""

    def __init__(
        self,
        out: object,
        configs: Sequence[Options],
        corpus: Sequence[str],
        results: Path,
        made: Callable[[Any], Iterable[str | Path]],
    ) -> None:
        asked = [[type(x).__name__, x.model_dump(mode="json", exclude_unset=True)] for x in configs]
        name = fingerprint([__version__, Path.cwd(), out, results, asked, corpus])
        self._file = user_cache_path("teachercache") / "receipts" / name
        self._data = {*corpus, *(x for config in configs for x in _locations(config, config.names(Role.DATA)))}
        self._models = {
            x for config in configs for x in _locations(config, {"chat_template", *config.names(Role.MODEL)})
        }
        self._results, self._made = results.expanduser(), made
        remote = (getattr(x, "endpoint", None) or _is_branch(getattr(x, "revision", None)) for x in configs)
        self._usable = launched().ranks == 1 and not any(remote)
        self._inputs = self._stamp_inputs()

    def result(self) -> Any:
        """The stored result if nothing has changed since, else None."""
        with suppress(OSError, ValueError, KeyError, TypeError):
            stored = json.loads(self._file.read_bytes())
            if self._inputs and stored["stamp"] == self._stamp(stored["result"]):
                return stored["result"]
        return None

    def keep(self, result: Any) -> None:
        """Store the result, unless an input changed while the work ran."""
        result = json.loads(json.dumps(result, default=str))
        if self._inputs and self._inputs == self._stamp_inputs():
            with suppress(OSError), staged(self._file) as draft:  # a home folder may be read-only
                draft.write_text(json.dumps({"stamp": self._stamp(result), "result": result}), encoding="utf-8")

    def _stamp(self, result: Any) -> str:
        from huggingface_hub.constants import HF_HUB_CACHE

        commits = [Path(HF_HUB_CACHE, f"models--{model.replace('/', '--')}", "refs") for model in sorted(self._models)]
        return fingerprint([self._inputs, result, _stamps([*commits, *self._made(result)])])

    def _stamp_inputs(self) -> str | None:
        """None where files on this machine cannot show that the inputs are the same."""
        from teachercache.results.run_folder import find_folder

        data, models = [_matches(location) for location in sorted(self._data)], list[str]()
        for model in sorted(self._models):
            with suppress(OSError, ValueError):  # a chat template may be its own text
                run = find_folder(self._results, model)
                models += [*_matches(model), *([str(run / "model")] if run else [])]
        adapted = any(Path(model, "adapter_config.json").exists() for model in models)  # its base lies elsewhere
        usable = self._usable and all(data) and not adapted
        return fingerprint(_stamps([*(path for paths in data for path in paths), *models])) if usable else None


def _is_branch(revision: str | None) -> bool:
    return revision is not None and not re.fullmatch("[0-9a-f]{40}", revision)


def _locations(config: Options, names: set[str]) -> Iterator[str]:
    for value in filter(None, (getattr(config, name, None) for name in names)):
        yield from value if isinstance(value, list) else [value]


def _matches(location: str) -> list[str]:
    path = os.path.expanduser(location)  # noqa: PTH111 (pathlib raises where the name after ~ is no user's)
    return [path] if os.path.lexists(path) else sorted(glob.glob(path, recursive=True))  # noqa: PTH207


def _stamps(paths: Iterable[str | Path]) -> list[Any]:
    """Each file below the paths. Hidden ones are locks and drafts."""
    stamps: list[Any] = []
    for path in paths:
        files = [Path(path)]
        for folder, folders, names in os.walk(path):
            folders[:] = sorted(name for name in folders if not name.startswith("."))
            files += [Path(folder, name) for name in sorted(names) if not name.startswith(".")]
        for file in files:
            with suppress(OSError, ValueError):
                facts = file.stat()
                times = [] if stat.S_ISDIR(facts.st_mode) else [facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns]
                stamps.append([str(file), facts.st_ino, *times])
    return stamps
