"""SQL over a results folder, also while runs write to it."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import duckdb
import pyarrow as pa

from teachercache.errors import TeacherCacheError
from teachercache.results.run_folder import RunFolder, check_file, check_version, read_file, run_folders
from teachercache.results.schemas import SCHEMAS
from teachercache.runtime.files import is_full_disk
from teachercache.runtime.terminal import warn
from teachercache.storage.migrations import WIDENED_TABLES

_ATTEMPTS = 5
_WARNINGS = 10  # the most that one query gives
_QUERY_FAULTS = (duckdb.ParserException, duckdb.BinderException, duckdb.CatalogException, duckdb.ConversionException)
_DAMAGE = pa.schema({"run": pa.string(), "fault": pa.string()})
# A row's run is named by the folder that its file lies in.
_RUN = "getvariable('names')[list_position(getvariable('folders'), parse_path(filename, 'system')[-3])] AS run"
_SCORES = """
CREATE VIEW scores AS
SELECT run, step, convention, benchmark, phenomenon, task, count(*) AS n, avg(correct::INT) AS accuracy,
       count(*) FILTER (good_logprob = bad_logprob) AS ties,
       sum(count(*)) OVER whole < max(max(benchmark_pairs)) OVER whole AS partial
FROM pair_scores GROUP BY run, step, convention, benchmark, phenomenon, task
WINDOW whole AS (PARTITION BY run, step, convention, benchmark)
"""


def sql(query: str, results: str | Path = "results", parameters: list[object] | None = None) -> pa.Table:
    """Run a query in DuckDB over the views of docs/results.md. `parameters` fill its `?` marks."""
    root = Path(results).expanduser().absolute()
    check_version(root)
    for attempt in range(1, _ATTEMPTS + 1):
        found = survey(root, decode=attempt == _ATTEMPTS)
        try:
            with _connect(found, _needed(query)) as connection:
                relation = connection.sql(query, params=parameters)
                table = pa.table({}) if relation is None else relation.to_arrow_table()
            break
        except duckdb.Error as error:
            if isinstance(error, duckdb.IOException) and is_full_disk(error):
                raise
            # A run may have replaced or dropped a file since the survey, or a file lies in another table's folder.
            if attempt == _ATTEMPTS or isinstance(error, _QUERY_FAULTS):
                raise TeacherCacheError(
                    f"{str(error).strip()}\nThe views are {', '.join(SCHEMAS)}, scores and damage. "
                    "To list one's columns: tc sql 'DESCRIBE runs'."
                ) from None
    for row in found.faults[:_WARNINGS]:
        warn(f"Left out of the results: {row['fault']}")
    if len(found.faults) > _WARNINGS:
        warn(f"{len(found.faults) - _WARNINGS:,} more files are left out. To list them: tc sql 'FROM damage'")
    return table


@dataclass
class Survey:
    files: dict[str, list[Path]] = field(default_factory=lambda: defaultdict(list))  # the sound ones, by table
    names: dict[str, str] = field(default_factory=dict)  # of the runs, by the name of their folder
    faults: list[dict[str, str]] = field(default_factory=list)  # the rows of the `damage` view


def survey(results: Path, decode: bool = False) -> Survey:
    """Check every file, so that damage in one run spoils no other. `decode` also checks a hashed file's columns."""
    found = Survey()
    check = read_file if decode else check_file
    for name, path in run_folders(results):
        with _noting_faults(found, name):
            folder = RunFolder(results, name)
            if folder.path != path:
                raise TeacherCacheError(f"{path} and {folder.path} both stand for the name {name!r}. Rename the first.")
            if not folder.is_ours():
                continue
            found.names[path.name] = name
            tables = {entry.name for entry in path.iterdir()} & SCHEMAS.keys()
            if name != "@tags":  # tags belong to no run, so a copy of their folder would double them
                tables.discard("tags")
            for table in tables:
                for file in folder.files(table):
                    with _noting_faults(found, name):
                        check(file)
                        found.files[table].append(file)
            folder.check_described()
    return found


@contextmanager
def _noting_faults(found: Survey, run: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:  # a person has deleted it just now, or a run has as it resumed
        pass
    except (TeacherCacheError, OSError) as error:
        fault = f"Cannot read {error.filename}: {error.strerror}." if isinstance(error, OSError) else str(error)
        row = {"run": run, "fault": fault}
        # A file's name may hold bytes that are not UTF-8, which Arrow refuses.
        found.faults.append({key: text.encode(errors="backslashreplace").decode() for key, text in row.items()})


def _needed(query: str) -> set[str]:
    """The tables that a query names, or all for one on the catalogue. Making a view is slower than most queries."""
    words = set(re.findall(r"\w+", query.lower()))
    named = SCHEMAS.keys() & words | ({"pair_scores"} if "scores" in words else set())
    return set(SCHEMAS) if not named or re.search("(?i)duckdb_|information_schema", query) else named


def _connect(found: Survey, tables: set[str]) -> duckdb.DuckDBPyConnection:
    connection = duckdb.connect(config={"autoinstall_known_extensions": False, "enable_external_file_cache": False})
    connection.execute("SET enable_progress_bar = false")  # it would go to stdout
    connection.execute("SET VARIABLE folders = ?::VARCHAR[]", [list(found.names)])
    connection.execute("SET VARIABLE names = ?::VARCHAR[]", [list(found.names.values())])
    connection.from_arrow(pa.Table.from_pylist(found.faults, _DAMAGE)).create_view("damage")
    for table in tables:
        rows = connection.from_arrow(SCHEMAS[table].empty_table())
        files = [_literal(file) for file in found.files[table]]
        if files:
            types = dict(zip(rows.columns, rows.types, strict=True))
            rows = connection.read_parquet(
                files, filename=True, hive_partitioning=False, union_by_name=table in WIDENED_TABLES
            )
            columns = {x: f'"{x}"' if x in rows.columns else f'NULL::{kind} AS "{x}"' for x, kind in types.items()}
            rows = rows.select(", ".join(_RUN if name == "run" else column for name, column in columns.items()))
        rows.create_view(table)
    if "pair_scores" in tables:
        connection.execute(_SCORES)
    return connection


def _literal(file: Path) -> str:
    """DuckDB reads a path as a pattern, in which a backslash is a slash. Only if nothing matches is it a path."""
    return str(file) if os.sep == "/" and "\\" in str(file) else glob.escape(str(file))
