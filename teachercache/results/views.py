"""SQL over a results folder, also while runs write to it."""

import glob
import os
import re
from pathlib import Path

import duckdb
import pyarrow as pa

from teachercache.errors import TeacherCacheError
from teachercache.results.run_folder import check_version
from teachercache.results.schemas import SCHEMAS
from teachercache.results.survey import Survey, survey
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
            # A run may have replaced or dropped a file since the survey, or a file without a hash is damaged inside.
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
