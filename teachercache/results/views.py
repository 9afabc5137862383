"""SQL over a results folder, also while runs write to it."""

import glob
from pathlib import Path

import duckdb
import pyarrow as pa

from teachercache.errors import TeacherCacheError
from teachercache.results.run_folder import check_version
from teachercache.results.schemas import SCHEMAS, WIDENED

_ATTEMPTS = 5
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
        try:
            with _connect(root) as connection:
                relation = connection.sql(query, params=parameters)
                return pa.table({}) if relation is None else relation.to_arrow_table()
        except (duckdb.IOException, duckdb.InvalidInputException) as error:
            # A run may have replaced or dropped a file between DuckDB's look at it and its read.
            if attempt == _ATTEMPTS or ".parquet" not in str(error):
                raise _failure(error) from None
        except duckdb.Error as error:
            raise _failure(error) from None
    raise AssertionError("unreachable")


def _connect(root: Path) -> duckdb.DuckDBPyConnection:
    connection = duckdb.connect(config={"autoinstall_known_extensions": False, "enable_external_file_cache": False})
    for table, schema in SCHEMAS.items():
        pattern = f"runs/*/{table}/*.parquet"
        files, empty = f"{glob.escape(str(root))}/{pattern}", connection.from_arrow(schema.empty_table())
        if not next(root.glob(pattern), None):
            empty.create_view(table)
        elif table in WIDENED:
            stored = connection.read_parquet(files, hive_partitioning=False, union_by_name=True)
            types = dict(zip(empty.columns, empty.types, strict=True))
            columns = (f'"{x}"' if x in stored.columns else f'NULL::{kind} AS "{x}"' for x, kind in types.items())
            stored.select(", ".join(columns)).create_view(table)
        else:
            connection.read_parquet(files, hive_partitioning=False).create_view(table)
    return connection.execute(_SCORES)


def _failure(error: duckdb.Error) -> TeacherCacheError:
    return TeacherCacheError(
        f"{str(error).strip()}\nThe views are {', '.join(SCHEMAS)} and scores. "
        "To list one's columns: tc sql 'DESCRIBE runs'."
    )
