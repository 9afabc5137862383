"""Expand a sweep's TOML file into cells, one for each run. Every key and value is checked here, before any work."""

import glob
import os
import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from importlib.resources import files
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

from teachercache.cache.build_options import CacheConfig
from teachercache.errors import TeacherCacheError
from teachercache.evaluate.eval_options import EvalConfig
from teachercache.model.model_options import DEFAULT_TEACHER
from teachercache.options import Role
from teachercache.results.run_folder import fits_as_name
from teachercache.runtime.hashes import fingerprint
from teachercache.text.text_options import TextOptions
from teachercache.train.train_options import TrainConfig

MAX_BYTES = 2**20
MAX_CELLS = 10_000
_TEXT_OPTIONS = TextOptions.names(Role.LAYOUT | Role.COLUMN)  # the cache fixes them for its runs
_OPTIONS = {
    "cache": set(CacheConfig.model_fields) - {"teacher"} | {"out"},
    "train": set(TrainConfig.model_fields)
    - {"from_cache", "mix", "corpus", "teacher", "revision", "name", *_TEXT_OPTIONS},
    "eval": set(EvalConfig.model_fields) - {"name", "revision"},
}
_KEYS = {"corpus", "teacher", *(f"{section}.{name}" for section, names in _OPTIONS.items() for name in names)}
_DATA = {"out"} | TrainConfig.names(Role.DATA) | EvalConfig.names(Role.DATA)
_MODELS = {"chat_template"} | TrainConfig.names(Role.MODEL) | EvalConfig.names(Role.MODEL)

Settings = dict[str, Any]  # by the names in _KEYS


@dataclass(frozen=True)
class Cell:
    name: str
    corpus: list[str]
    cache: CacheConfig
    train: TrainConfig  # its `from_cache` is where the cache is built
    eval: EvalConfig | None


def read_cells(file: Path, results: Path) -> list[Cell]:
    try:
        if file.stat().st_size > MAX_BYTES:
            raise TeacherCacheError(f"over {MAX_BYTES:,} bytes. Give a sweep's TOML file, and name the corpus in it.")
        return _with_caches(_cells(_parse(file.read_text(encoding="utf-8-sig")), file), results)
    except (FileNotFoundError, IsADirectoryError):
        raise TeacherCacheError(
            f"{file}: no such file. Check the path. The example sweeps are not installed, but lie in the folder "
            "examples of teachercache's repository."
        ) from None
    except UnicodeError:
        raise TeacherCacheError(f"{file} is not UTF-8, as TOML must be. Save it in that encoding.") from None
    except OSError as error:
        raise TeacherCacheError(f"{file}: {error.strerror}: {str(error.filename)[:200]}. Check that path.") from None
    except TeacherCacheError as error:
        raise TeacherCacheError(f"{file}: {error}") from None


def run_pattern(cells: Sequence[Cell]) -> str:
    """Return a pattern for `tc report --runs` that matches these cells' runs."""
    patterns = {re.sub(",.*", ",*", glob.escape(cell.name), flags=re.DOTALL) for cell in cells}
    return patterns.pop() if len(patterns) == 1 else "*"


def _parse(text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise TeacherCacheError(f"it is not TOML: {error}.") from None


def _cells(content: dict[str, Any], file: Path) -> list[Cell]:
    prefix = str(content.pop("name", file.stem))
    grids = [_settings(grid, "train") for grid in _tables(content, "grid") or [{}]]
    overrides = [(_settings(o.pop("when", {}), "train"), _settings(o, "train")) for o in _tables(content, "override")]
    shared = _settings(content, None)
    size = sum(prod(len(_choices(values)) for values in grid.values()) for grid in grids)
    if size > MAX_CELLS:
        raise TeacherCacheError(f"the grids have {size:,} cells. Keep a sweep within {MAX_CELLS:,}.")
    if empty := [key for grid in grids for key, values in grid.items() if values == []]:
        raise TeacherCacheError(f"{empty[0]} is an empty list, so its grid has no cell. Give it a value.")
    points = (dict(zip(grid, x, strict=True)) for grid in grids for x in product(*map(_choices, grid.values())))

    cells: dict[str, Cell] = {}  # by what they do, so that a cell of two grids runs once
    names = set()
    unused = set(range(len(overrides)))
    for point in points:
        settings = shared | point
        for number, (when, changes) in enumerate(overrides):
            if all(_value(settings, key) in _choices(wanted) for key, wanted in when.items()):
                settings |= changes
                unused.discard(number)
        name = ",".join([prefix, *(f"{key.removeprefix('train.')}={_short(x)}" for key, x in point.items())])
        if name in names or not fits_as_name(name):
            name = f"{prefix[:20]},{fingerprint(settings)[:8]}"
        cell = _cell(name, {key: _located(key, value, file.parent) for key, value in settings.items()})
        work = [cell.corpus, cell.cache.identity(Role.RUNTIME), cell.train.model_dump(exclude={"name"}), cell.eval]
        if cells.setdefault(str(work), cell) is cell:
            names.add(name)
    if unused:
        raise TeacherCacheError(f"[[override]] number {min(unused) + 1} matches no cell. Check its `when`.")
    return list(cells.values())


def _cell(name: str, settings: Settings) -> Cell:
    if not settings.get("corpus"):
        raise TeacherCacheError('it names no corpus. Add a line such as corpus = "corpus.txt" above the first table.')
    cache, train, scoring = (
        {key.partition(".")[2]: value for key, value in settings.items() if key.startswith(f"{section}.")}
        for section in _OPTIONS
    )
    corpus = [str(location) for location in _choices(settings["corpus"])]
    out = cache.pop("out", None)
    built = CacheConfig(teacher=settings.get("teacher", DEFAULT_TEACHER), **cache)
    trained = TrainConfig(from_cache=out, name=name, **train)
    if trained.uses_attention and built.attention is False:
        raise TeacherCacheError(f"the cell {name} distils attention, and its cache keeps none. Set cache.attention.")
    if trained.alpha_hidden and not built.exact:
        raise TeacherCacheError(f"the cell {name} distils hidden states, and its cache keeps none. Set cache.exact.")
    trained.check_divergence(built.exact, f"the cache of the cell {name}")
    return Cell(name, corpus, built, trained, EvalConfig(**scoring) if scoring else None)


def _with_caches(cells: list[Cell], results: Path) -> list[Cell]:
    """Give each cell its cache's folder. Unless the file decides, a cache keeps attention maps if a cell uses them."""

    def folder(cell: Cell, cache: CacheConfig) -> str:
        name = f"{Path(cache.teacher).name}-{fingerprint([cell.corpus, cache.identity(Role.RUNTIME)])[:8]}"
        return str(cell.train.from_cache or results / "caches" / name)

    with_maps = {folder(cell, cell.cache) for cell in cells if cell.train.uses_attention}
    placed = []
    for cell in cells:
        cache = cell.cache
        needed = folder(cell, cache) in with_maps
        if cell.train.from_cache:
            cache = cache.model_copy(update={"attention": True}) if needed else cache
        elif not (cache.given("attention") or cache.layers):
            plain, full = (cache.model_copy(update={"attention": keep}) for keep in (False, True))
            # A cache that is there comes first, so that a finished run keeps its own when the grid changes.
            plain_serves = not cell.train.uses_attention and Path(folder(cell, plain)).exists()
            cache = full if not plain_serves and (needed or Path(folder(cell, full)).exists()) else plain
        train = cell.train.model_copy(update={"from_cache": folder(cell, cache)})
        placed.append(replace(cell, cache=cache, train=train))
    return placed


def _tables(content: dict[str, Any], key: str) -> list[dict[str, Any]]:
    tables = _choices(content.pop(key, []))
    if not all(isinstance(table, dict) for table in tables):
        raise TeacherCacheError(f"{key} must be a table. Start it with [[{key}]].")
    return tables


def _settings(table: Any, default_section: str | None) -> Settings:
    """Flatten a table to fully dotted keys. In a grid or an override, a bare key is a training option."""
    if not isinstance(table, dict):
        raise TeacherCacheError(f"{table!r} is not a table. Write it as in when = {{ seed = 0 }}.")
    settings = {}
    for key, value in table.items():
        flat = {f"{key}.{k}": v for k, v in value.items()} if isinstance(value, dict) else {key: value}
        for given, each in flat.items():
            name = given.replace("-", "_")
            if default_section and "." not in name and name not in _KEYS:
                name = f"{default_section}.{name}"
            if name not in _KEYS:
                raise TeacherCacheError(f"there is no key {given!r}.{_suggestion(name)}")
            settings[name] = each
    return settings


def _suggestion(name: str) -> str:
    option = name.rpartition(".")[2]
    known = sorted(_KEYS | {"name", "grid", "override"})
    elsewhere = [key for key in known if key.rpartition(".")[2] == option]
    close = elsewhere or get_close_matches(name, known, 1) or get_close_matches(name.partition(".")[0], known, 1)
    return f" Did you mean {' or '.join(close)}?" if close else " The keys are the flags of the commands."


def _choices(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _value(settings: Settings, key: str) -> Any:
    """A key's value in a cell, which may be its default."""
    section, _, name = key.rpartition(".")
    configs: Mapping[str, Any] = {"train": TrainConfig, "eval": EvalConfig}
    field = configs.get(section, CacheConfig).model_fields.get(name)
    return settings.get(key, field and field.default)


def _short(value: Any) -> str:
    if isinstance(value, list):
        return "+".join(map(_short, value))
    return f"{value:g}" if isinstance(value, float) else Path(str(value)).name


def _located(key: str, value: Any, folder: Path) -> Any:
    """Resolve paths against the file's folder. They may hold $VARIABLES, or start with `package:` for bundled data."""
    option = key.rpartition(".")[2]
    if isinstance(value, list):
        return [_located(key, each, folder) for each in value]
    if option not in _DATA | _MODELS or not isinstance(value, str) or "{%" in value:
        return value
    if unset := [name for name in re.findall(r"\$\{?(\w+)", value) if name not in os.environ]:
        raise TeacherCacheError(f"{key} is {value!r}, and {unset[0]} is not set. Set it, or write the path there.")
    if value.startswith("package:"):
        return str(files("teachercache") / "data" / value.removeprefix("package:"))
    expanded = os.path.expandvars(value)
    home = os.path.expanduser(expanded)  # noqa: PTH111 (pathlib raises where the name after ~ is no user's)
    path = (Path.cwd() if value.startswith("$") else folder) / home
    # What is not there may be a Hub id, or `tiny`.
    hub_set = re.fullmatch(r"[\w.-]+(/[\w.-]+)+(:[\w.-]+|(:[\w.-]+)?\[.*:.*\])", expanded)
    named = option in ("corpus", "validation", "perplexity") and hub_set
    if "://" in expanded or ((option in _MODELS or named) and not path.exists()):
        return expanded
    return os.path.normpath(path.absolute())
