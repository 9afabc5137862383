"""A full disk is one line that says so, whichever library meets it."""

import errno
import shutil
import signal
import tempfile
from contextlib import contextmanager
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy

import tiny
from teachercache import TeacherCacheError
from teachercache.runtime.files import staged

resource = pytest.importorskip("resource")
NUMBERS = np.random.default_rng(0).random(10_000)


@contextmanager
def a_full_disk():
    """A limit on the size of a file fails a write as a full disk does. It is lifted before pytest writes."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        signal.signal(signal.SIGXFSZ, handler)


def spool(_):
    with tempfile.TemporaryFile() as file:
        file.write(bytes(10))


def find_a_temporary_folder(_):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tempfile, "tempdir", None)
        tempfile.gettempdir()


def wrap(path):
    try:
        path.write_text("text")
    except OSError:
        raise TeacherCacheError("It did not load.") from None


WRITERS = {
    "shutil": lambda path: shutil.copytree("folder", path),
    "safetensors": lambda path: safetensors.numpy.save_file({"a": NUMBERS}, path),
    "tokenizers": lambda path: tiny.tokenizer().backend_tokenizer.save(str(path)),
    "pyarrow": lambda path: pq.write_table(pa.table({"a": NUMBERS}), path),
    "duckdb": lambda path: duckdb.sql("FROM range(9)").write_parquet(str(path)),
    "numpy": NUMBERS.tofile,
    "a temporary file": spool,
    "no temporary folder": find_a_temporary_folder,
    "an error of ours": wrap,
}


@pytest.fixture
def error_of(tc, monkeypatch):
    """What `tc` prints when a command does this work."""

    def run(work):
        monkeypatch.setattr("teachercache.cli.result_commands.print_query", lambda *_: work())
        outcome = tc("runs")
        assert outcome.code == 1
        [line] = outcome.err.splitlines()
        return line

    tiny.write_lines(Path("a.txt"), ["text"])
    Path("folder").mkdir()
    shutil.copy("a.txt", "folder")
    return run


@pytest.mark.parametrize("library", WRITERS)
def test_a_full_disk_is_one_line(error_of, library):
    def plainly():
        with a_full_disk():
            WRITERS[library](Path("plain"))

    def through_a_draft():
        with a_full_disk(), staged(Path("out")) as draft:
            WRITERS[library](draft)

    assert error_of(plainly).startswith("Error: the disk is full at the output or the temporary folder")
    assert error_of(through_a_draft).startswith("Error: the disk is full at out. Free some space")
    assert not list(Path().glob("*out*"))


def test_a_query_that_writes_to_a_full_disk(tc):
    with a_full_disk():
        outcome = tc("sql", "COPY (FROM range(9)) TO 'out.csv'")
    assert outcome.err.startswith("Error: the disk is full")


@pytest.mark.parametrize(
    ("error", "said"),
    [
        (TeacherCacheError("The server said: No space left on device"), "Error: The server said"),
        (OSError(errno.EACCES, "Permission denied", "File too large.txt"), "Error: [Errno 13] Permission denied"),
        (shutil.Error([("a", "b", "Permission denied: 'b'")] * 9), "Error: Permission denied: 'b'. Fix that"),
    ],
)
def test_another_fault_is_not_taken_for_a_full_disk(error_of, error, said):
    def fail():
        raise error

    assert error_of(fail).startswith(said)
