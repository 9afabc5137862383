import re
import subprocess
import sys
from pathlib import Path

import duckdb
import pytest

from teachercache import TeacherCacheError, sql
from teachercache.results import run_folder
from teachercache.results.run_folder import MetricLog, RunFolder
from teachercache.results.schemas import SCHEMAS

WRITER = """
import sys
from teachercache.results.run_folder import MetricLog, RunFolder

folder = RunFolder("results", sys.argv[1])
with folder.locked():
    log = MetricLog(folder, 0)
    for step in range(1, 1001):
        log.add(step, {"loss": step})
        log.flush()
"""


def write(name, steps, after_step=0, root="results"):
    folder = RunFolder(root, name)
    with folder.locked():
        log = MetricLog(folder, after_step)
        for step in steps:
            log.add(step, {"loss": step})
        log.flush()


def test_a_query_answers_while_two_runs_write():
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, name]) for name in "ab"]
    seen = set()
    while any(writer.poll() is None for writer in writers):
        for row in sql("SELECT count(*) AS n, max(step) AS last FROM metrics GROUP BY run").to_pylist():
            assert row["n"] == row["last"]
            seen.add(row["n"])
    assert [writer.returncode for writer in writers] == [0, 0]
    assert len(seen) > 2
    assert sql("FROM metrics").num_rows == 2000


def test_resuming_forgets_only_the_later_steps(monkeypatch):
    monkeypatch.setattr(run_folder, "SEGMENT_STEPS", 4)
    write("run", range(1, 15))
    write("run", range(7, 10), after_step=6)
    assert sql("SELECT step FROM metrics ORDER BY step")["step"].to_pylist() == list(range(1, 10))


@pytest.mark.parametrize("name", ["../up", "..", "it's; DROP TABLE runs", "a=1/b [*]?", "日本語\x1b[2J"])
def test_a_name_stays_text(name):
    write(name, [1], root="my [results]")
    assert sql("SELECT run FROM metrics", "my [results]")["run"].to_pylist() == [name]
    assert len(list(Path().iterdir())) == len(list(Path("my [results]/runs").iterdir())) == 1


def test_a_users_own_duckdb_reads_the_files():
    write("run", [1, 2, 3])
    assert duckdb.sql("SELECT sum(value) FROM 'results/runs/*/metrics/*.parquet'").fetchall() == [(6,)]


def test_one_run_has_one_writer():
    with RunFolder("results", "run").locked(), pytest.raises(TeacherCacheError, match="Another process is writing"):
        write("run", [1])


def test_a_newer_format_is_refused():
    Path("format-99").touch()
    with pytest.raises(TeacherCacheError, match="format version 99"):
        sql("FROM runs", ".")


def test_the_documented_queries_and_columns_are_current():
    page = (Path(__file__).parents[2] / "docs" / "results.md").read_text(encoding="utf-8")
    queries = re.findall(r"```sql\n(.*?)```", page, re.DOTALL)
    assert len(queries) >= 2
    assert all(sql(query).num_columns for query in queries)
    assert not [name for schema in SCHEMAS.values() for name in schema.names if f"`{name}`" not in page]
