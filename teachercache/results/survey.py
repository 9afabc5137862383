"""Finds the files of a results folder that a query can trust, so that damage in one run spoils no other."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from teachercache.errors import TeacherCacheError
from teachercache.results.run_folder import RunFolder, run_folders
from teachercache.results.schemas import SCHEMAS
from teachercache.results.table_files import check_file, read_file

_TAGS = "@tags"


@dataclass
class Survey:
    files: dict[str, list[Path]] = field(default_factory=lambda: defaultdict(list))  # the sound ones, by table
    names: dict[str, str] = field(default_factory=dict)  # of the runs, by the name of their folder
    faults: list[dict[str, str]] = field(default_factory=list)  # the rows of the `damage` view


def survey(results: Path, decode: bool = False) -> Survey:
    """Check every file. `decode` also reads the rows, which finds more in the files that have no hash."""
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
            if name != _TAGS:  # tags belong to no run, so a copy of their folder would double them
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
