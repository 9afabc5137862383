"""The one way to write results: each run has a folder of Parquet files, which are only ever replaced whole.

A DuckDB file that is open for writing locks out every reader, so there is none. `views` queries these files.
"""

import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock, Timeout

from teachercache.errors import TeacherCacheError, gist
from teachercache.results.schemas import SCHEMAS, SCORES, TEXTS
from teachercache.runtime.files import write_whole
from teachercache.storage.migrations import WIDENED_TABLES, migrate_row
from teachercache.storage.seals import BLANK, check_seal, is_intact, seal
from teachercache.storage.work import DamagedWorkError, locked, read_record, write_record

FORMAT_VERSION = 3
SEGMENT_STEPS = 4096  # steps of metrics in a file
FLUSH_SECONDS = 1.0
_MARKER = ".teachercache"  # says whose a folder is before it has any table
_FAILURE = "failure.txt"
_MODEL_RECORD = "model-hashes.json"
# Each of these files says what a folder's other files were made from, so nothing can stand in for it.
DESCRIPTIONS = {"runs": "run", "models": "model", "jobs": "job"}
START_AGAIN = "Restore it. Or choose another --name, or move {} out of the results to start again."
_MADE_AGAIN = "Restore it, or move it away: the command that wrote it then makes it again."
_FIXES = {"metrics": "Restore it, or move it away: only the metrics in it are lost."}


def check_version(results: Path) -> None:
    """Refuse a newer format. The version is the name of an empty file, which many writers can make at once."""
    for marker in results.glob("format-*"):
        version = marker.name.removeprefix("format-")
        if version.isdecimal() and int(version) > FORMAT_VERSION and marker.is_file() and not marker.stat().st_size:
            raise TeacherCacheError(
                f"{results} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
                "Upgrade teachercache."
            )


def fits_as_name(name: str) -> bool:
    return not re.search("[\ud800-\udfff]", name) and 0 < len(_path_step(name)) <= 200


def _path_step(name: str) -> str:
    step = quote(name, safe="=,+@")
    return "%2E" + step[1:] if step.startswith(".") else step


def name_of(folder: Path) -> str:
    """The name of the run in a folder. One that a person has named, such as `a copy`, is taken as it stands."""
    name = unquote(folder.name)
    return name if fits_as_name(name) and _path_step(name) == folder.name else folder.name


def run_folders(results: str | Path) -> list[tuple[str, Path]]:
    """Each run's name and folder."""
    folders = sorted(Path(results).expanduser().glob("runs/[!.]*"))
    return [(name_of(folder), folder) for folder in folders if os.path.isdir(folder)]  # noqa: PTH112 (it never raises)


def find_folder(results: str | Path, name: str) -> Path | None:
    """Where a run of this name lies or would lie, or None if no run can have the name."""
    runs = Path(results).expanduser() / "runs"
    encoded = runs / _path_step(name) if fits_as_name(name) else None
    if encoded and os.path.lexists(encoded):
        return encoded
    literal = runs / name  # a folder that a person has named
    if name.isprintable() and name[:1] not in ("", ".") and name_of(literal) == name and os.path.lexists(literal):
        return literal
    return encoded


class RunFolder:
    """`RESULTS/runs/NAME`, with the name percent-encoded so that any text is one harmless path step.

    The folder's name is the run's, whatever name its rows were written under. So it can be copied and renamed.
    """

    def __init__(self, results: str | Path, name: str) -> None:
        self.name = name
        self._results = Path(results).expanduser()
        path = find_folder(results, name)
        if path is None:
            raise TeacherCacheError(
                f"The name {name[:40]!r} is empty, too long or not text. Keep it within 200 plain characters."
            )
        check_version(self._results)
        self.path = path

    @contextmanager
    def locked(self, wait: bool = False) -> Iterator[None]:
        """Take the folder for writing. Refuses one that is not ours, or that has lost its description."""
        if any(self.path.glob("[!.]*")) and not self.is_ours():
            raise TeacherCacheError(
                f"{self.path} holds files that teachercache did not write. Choose another --name or --results."
            )
        self.path.mkdir(parents=True, exist_ok=True)
        (self.path / _MARKER).touch()
        (self._results / f"format-{FORMAT_VERSION}").touch()
        busy = f"Another process is writing the run {self.name!r}. Wait for it, or choose another --name."
        with locked(self.path / ".lock", busy, wait):
            self.check_described()
            yield

    def check_described(self) -> None:
        """Refuse work that has lost the file that says what it was made from: other inputs would pass as its own.

        A description is written before the work, so this can be asked while another process writes.
        """
        trained = (self.path / "model").exists() or any(self.path.glob("checkpoints/[!.]*"))
        scored = any(map(self.files, SCORES))
        judged = any(map(self.files, TEXTS))
        described = {table for table, stem in DESCRIPTIONS.items() if self._file(table, stem).exists()}
        if not self.is_ours():
            return
        if trained and "runs" not in described:
            lost = "runs"
        elif scored and not described & {"runs", "models"}:
            lost = "runs" if self.files("metrics") else "models"
        elif judged and "jobs" not in described:
            lost = "jobs"
        else:
            return
        raise TeacherCacheError(
            f"{self._file(lost, DESCRIPTIONS[lost])} is gone, and it said what {self.name!r} was made from. "
            + START_AGAIN.format(self.path)
        )

    def files(self, table: str) -> list[Path]:
        return sorted((self.path / table).glob("[!.]*.parquet"))  # file managers leave hidden ones

    def read(self, table: str, stem: str) -> list[dict[str, Any]]:
        file = self._file(table, stem)
        if not file.exists():
            return []
        rows = [migrate_row(table, row) for row in read_file(file).to_pylist()]
        return [row | {"run": self.name} if "run" in row else row for row in rows]

    def write(self, table: str, stem: str, rows: Sequence[Mapping[str, Any]]) -> None:
        schema = SCHEMAS[table]
        columns = {name: [self.name if name == "run" else row.get(name) for row in rows] for name in schema.names}
        sink = pa.BufferOutputStream()
        with pq.ParquetWriter(sink, schema, compression="zstd") as writer:
            writer.write_table(pa.table(columns, schema))
            writer.add_key_value_metadata({"seal": BLANK})
        file = self._file(table, stem)
        write_whole(file, seal(sink.getvalue().to_pybytes(), file.name))

    def record(self) -> dict[str, Any] | None:
        """The run's row of the `runs` view."""
        return next(iter(self.read("runs", "run")), None)

    def scored_model(self) -> dict[str, Any] | None:
        """Its row of the `models` view, where the folder holds the scores of a model that was trained elsewhere."""
        return next(iter(self.read("models", "model")), None)

    def record_model(self) -> None:
        """Store the hashes of the finished model. Its scores go by the run's name, so it must not change."""
        write_record(self.path / _MODEL_RECORD, {}, self.path / "model")

    def check_model(self) -> None:
        """Refuse a model that is gone, or that differs from any hashes that its run recorded."""
        model = self.path / "model"
        again = f"move {self.path} out of the results to train it again"
        if not (model / "config.json").exists():
            lost = model / "config.json" if model.exists() else model
            raise TeacherCacheError(f"The run {self.name!r} has finished, but {lost} is gone. Restore it, or {again}.")
        try:
            if (self.path / _MODEL_RECORD).exists():
                read_record(self.path / _MODEL_RECORD, model)
        except DamagedWorkError as error:
            raise TeacherCacheError(
                f"{error}. Restore it, or {again}. If you changed it on purpose, copy {model} elsewhere and give that "
                "folder."
            ) from None

    def is_ours(self) -> bool:
        """False for a folder that only lies among the runs, as TensorBoard's do under `--results .`."""
        marks = self.path / _MARKER, *(self._file(table, stem) for table, stem in DESCRIPTIONS.items())
        if any(map(Path.exists, marks)):
            return True
        for file in (file for table in SCHEMAS for file in self.files(table)):
            with suppress(TeacherCacheError, OSError):
                check_file(file)
                return True
        return False

    def is_run(self) -> bool:
        return self._file("runs", "run").exists()

    def is_busy(self) -> bool:
        try:
            with FileLock(self.path / ".lock", timeout=0):
                return False
        except OSError as error:  # where the lock may not be opened, it cannot be told
            return isinstance(error, Timeout)

    def failure(self) -> str | None:
        """The message of the error that ended the run."""
        with suppress(OSError):
            return (self.path / _FAILURE).read_text("utf-8", "replace")
        return None

    def record_failure(self, message: str | None) -> None:
        if message is None:
            (self.path / _FAILURE).unlink(missing_ok=True)
        else:
            write_whole(self.path / _FAILURE, message.encode(errors="backslashreplace"))

    def _file(self, table: str, stem: str) -> Path:
        return self.path / table / f"{stem}.parquet"


def read_file(file: Path) -> pa.Table:
    """One file of a table, once it matches its hash. A failure to decode it is damage too."""
    table = file.parent.name
    data = file.read_bytes()
    try:
        check_seal(data, file.name)
        parquet = pq.ParquetFile(pa.BufferReader(data))
        found = parquet.schema_arrow.names
        expected = SCHEMAS[table].names
        if not set(found) <= set(expected) or (table not in WIDENED_TABLES and found != expected):
            raise ValueError(f"its columns are not those of {table}")
        rows = parquet.read()
        rows.validate(full=True)
    except (ValueError, OSError, pa.ArrowException) as error:
        describes = file.stem == DESCRIPTIONS.get(table)
        fix = START_AGAIN.format(file.parents[1]) if describes else _FIXES.get(table, _MADE_AGAIN)
        raise TeacherCacheError(f"{file} is damaged ({gist(error)}). {fix}") from None
    return rows


def check_file(file: Path) -> None:
    """Like `read_file`, but a file that matches its hash is not decoded."""
    if not is_intact(file.read_bytes(), file.name):
        read_file(file)


def published_step(record: Mapping[str, Any]) -> int:
    """The step of the model that a run's row stands for. The best may be 0."""
    return record["step"] if record["best_step"] is None else record["best_step"]


class MetricLog:
    """Rewrites the newest file of metrics about once a second. Starting after a step forgets all later ones."""

    def __init__(self, folder: RunFolder, after_step: int) -> None:
        self._folder = folder
        self._segment = after_step // SEGMENT_STEPS
        for file in reversed(folder.files("metrics")):
            if file.stem.isdecimal() and file.stem > self._stem:
                file.unlink()
        stored = folder.read("metrics", self._stem) if after_step else []  # a fresh start validates step 0 again
        self._rows = [row for row in stored if row["step"] <= after_step]
        self.flush()

    @property
    def due(self) -> bool:
        return time.monotonic() - self._flushed >= FLUSH_SECONDS

    def add(self, step: int, metrics: Mapping[str, float]) -> None:
        if step // SEGMENT_STEPS != self._segment:
            self.flush()
            self._segment = step // SEGMENT_STEPS
            self._rows = []
        self._rows += [{"step": step, "name": name, "value": value} for name, value in metrics.items()]

    def flush(self) -> None:
        self._folder.write("metrics", self._stem, self._rows)
        self._flushed = time.monotonic()

    @property
    def _stem(self) -> str:
        return f"{self._segment * SEGMENT_STEPS:09d}"
