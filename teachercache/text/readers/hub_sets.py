"""Data sets on the Hugging Face Hub: how they are named, and their rows, which a process downloads once."""

import atexit
import pickle
import re
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import compress, islice
from pathlib import Path
from typing import IO, Any

from teachercache.errors import TeacherCacheError, gist
from teachercache.text.readers.formats import FORMATS, fold, format_of
from teachercache.text.readers.splits import Split, choose_split

_NAME = re.compile(
    r"(?P<repo>[\w.-]+/[\w.-]+)(?:/(?P<config>[\w.-]+))?(?::(?P<split>[\w.-]+))?(?:\[(?P<rows>[^\]]*:[^\]]*)\])?"
)
_spools: dict[tuple["HubSet", frozenset[str]], IO[bytes]] = {}  # temporary files, deleted when the process ends


@dataclass(frozen=True)
class HubSet:
    """A data set on the Hub, written OWNER/NAME[/CONFIG][:SPLIT]. The split `train[:5000]` is its first 5,000 rows."""

    repo: str
    config: str | None
    split: str
    start: int = 0
    stop: int | None = None

    def __str__(self) -> str:
        rows = f"[{self.start or ''}:{'' if self.stop is None else self.stop}]"
        return f"{'/'.join(filter(None, [self.repo, self.config]))}:{self.split}{rows.removesuffix('[:]')}"


def find_hub_set(name: str, wanted: Split) -> HubSet:
    """The data set that a name spells. If it names no split, the `wanted` one is chosen as among a folder's files."""
    parts = _NAME.fullmatch(name)
    if not parts or format_of(Path(name)) in FORMATS or Path(name.partition("/")[0]).exists():
        raise TeacherCacheError(
            f"{name}: no such file or folder. Check the path; a Hub data set is OWNER/NAME[:SPLIT]."
        )
    rows = re.fullmatch("([0-9]{0,18}):([0-9]{0,18})", parts["rows"] or ":")
    if not rows:
        raise TeacherCacheError(
            f"{name}: a streamed data set's length is unknown, so [{parts['rows']}] cannot be taken. "
            "Count rows from the start, as in train[:5000] or train[5000:6000]."
        )
    split = parts["split"]
    if not split and wanted != "train":
        splits = list(map(str, _load(name, parts["repo"], parts["config"], None)))
        split = next(compress(splits, choose_split(splits, wanted)), None)
    stop = int(rows[2]) if rows[2] else None
    return HubSet(parts["repo"], parts["config"], split or "train", int(rows[1] or 0), stop)


def read_hub_set(source: HubSet, wanted: frozenset[str]) -> Iterator[dict[str, Any]]:
    """Yield each row's cells; those that are not `wanted` are None. After one whole reading, they come from disk."""
    if spool := _spools.get((source, wanted)):
        with Path(spool.name).open("rb") as file:
            while file.peek(1):
                yield pickle.load(file)
        return
    spool = tempfile.NamedTemporaryFile()  # noqa: SIM115 (outlives this reading)
    try:
        for cells in _download(source, wanted):
            pickle.dump(cells, spool)
            yield cells
        spool.flush()
    except BaseException:  # also where the caller stops early
        spool.close()
        raise
    _spools[source, wanted] = spool


def _download(source: HubSet, wanted: frozenset[str]) -> Iterator[dict[str, Any]]:
    rows = _load(str(source), source.repo, source.config, source.split)
    blank = dict.fromkeys(rows.column_names or ())
    if chosen := [name for name in blank if fold(name) in wanted]:
        rows = rows.select_columns(chosen)
    try:
        for cells in islice(rows, source.start, source.stop):
            yield blank | {name: value if fold(name) in wanted else None for name, value in cells.items()}
    except Exception as error:
        raise TeacherCacheError(
            f"{source} could not be read to its end ({gist(error)}). Run again, or download its files and pass those."
        ) from None
    finally:
        # If Python exits while pyarrow's threads still read ahead in a Parquet stream, the process aborts.
        settled = time.monotonic() + 1
        atexit.register(lambda: time.sleep(max(settled - time.monotonic(), 0)))


def _load(name: str, repo: str, config: str | None, split: str | None) -> Any:
    import datasets  # takes a second, and local files do without it

    try:
        # Offline, only a downloaded copy can be read.
        return datasets.load_dataset(repo, config, split=split, streaming=not datasets.config.HF_HUB_OFFLINE)
    except Exception as error:  # datasets and the Hub's client have no common base class
        raise TeacherCacheError(
            f"{name} is no file or folder, and did not load as a Hub data set ({gist(error)}). "
            "Check the path, or the name: OWNER/NAME[/CONFIG][:SPLIT]."
        ) from None
