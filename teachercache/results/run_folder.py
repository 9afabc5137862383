"""The one way to write results: each run has a folder of Parquet files, which are only ever replaced whole.

A DuckDB file that is open for writing locks out every reader, so there is none. `views` lays views over these files.
"""

import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote

import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock, Timeout

from teachercache.errors import TeacherCacheError, gist
from teachercache.results.schemas import SCHEMAS
from teachercache.runtime.files import staged

FORMAT_VERSION = 2
SEGMENT_STEPS = 4096  # steps of metrics in a file
FLUSH_SECONDS = 1.0


def check_version(results: Path) -> None:
    """Refuse a newer format. The version is the name of an empty file, which many writers can make at once."""
    for marker in results.glob("format-*"):
        if (version := marker.name.removeprefix("format-")).isdecimal() and int(version) > FORMAT_VERSION:
            raise TeacherCacheError(
                f"{results} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
                "Upgrade teachercache."
            )


def fits_as_name(name: str) -> bool:
    return not re.search("[\ud800-\udfff]", name) and 0 < len(_path_step(name)) <= 200


def _path_step(name: str) -> str:
    step = quote(name, safe="=,+@")
    return "%2E" + step[1:] if step.startswith(".") else step


class RunFolder:
    """`RESULTS/runs/NAME`, with the name percent-encoded so that any text is one harmless path step."""

    def __init__(self, results: str | Path, name: str) -> None:
        self.name, self._results = name, Path(results).expanduser()
        if not fits_as_name(name):
            raise TeacherCacheError(
                f"--name {name[:40]!r} is empty, too long or not text. Keep it within 200 plain characters."
            )
        check_version(self._results)
        self.path = self._results / "runs" / _path_step(name)

    @contextmanager
    def locked(self, wait: bool = False) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        (self._results / f"format-{FORMAT_VERSION}").touch()
        try:
            lock = FileLock(self.path / ".lock", timeout=-1 if wait else 0).acquire()
        except Timeout:
            raise TeacherCacheError(
                f"Another process is writing the run {self.name!r}. Wait for it, or choose another --name."
            ) from None
        with lock:
            yield

    def files(self, table: str) -> list[Path]:
        return sorted((self.path / table).glob("*.parquet"))

    def read(self, table: str, stem: str) -> list[dict[str, Any]]:
        file = self.path / table / f"{stem}.parquet"
        if not file.exists():
            return []
        try:
            return pq.ParquetFile(file).read().to_pylist()
        except pa.ArrowException as error:
            raise TeacherCacheError(
                f"{file} is damaged ({gist(error)}). Restore it, or choose another --name."
            ) from None

    def write(self, table: str, stem: str, rows: Sequence[Mapping[str, Any]]) -> None:
        schema = SCHEMAS[table]
        columns = {name: [self.name if name == "run" else row.get(name) for row in rows] for name in schema.names}
        with staged(self.path / table / f"{stem}.parquet") as draft:
            pq.write_table(pa.table(columns, schema), draft, compression="zstd")

    def record(self) -> dict[str, Any] | None:
        """The run's row of the `runs` view."""
        return next(iter(self.read("runs", "run")), None)

    def scored_model(self) -> dict[str, Any] | None:
        """Its row of the `models` view, where the folder holds the scores of a model that was trained elsewhere."""
        return next(iter(self.read("models", "model")), None)


class MetricLog:
    """Rewrites the newest file of metrics about once a second. Starting after a step forgets all later ones."""

    def __init__(self, folder: RunFolder, after_step: int) -> None:
        self._folder, self._segment = folder, after_step // SEGMENT_STEPS
        for file in reversed(folder.files("metrics")):
            if file.stem > self._stem:
                file.unlink()
        self._rows = [row for row in folder.read("metrics", self._stem) if row["step"] <= after_step]
        self.flush()

    @property
    def due(self) -> bool:
        return time.monotonic() - self._flushed >= FLUSH_SECONDS

    def add(self, step: int, metrics: Mapping[str, float]) -> None:
        if step // SEGMENT_STEPS != self._segment:
            self.flush()
            self._segment, self._rows = step // SEGMENT_STEPS, []
        self._rows += [{"step": step, "name": name, "value": value} for name, value in metrics.items()]

    def flush(self) -> None:
        self._folder.write("metrics", self._stem, self._rows)
        self._flushed = time.monotonic()

    @property
    def _stem(self) -> str:
        return f"{self._segment * SEGMENT_STEPS:09d}"
