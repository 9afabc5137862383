"""Finds the files of a results folder that a query can trust, so that damage in one run spoils no other."""

from collections import defaultdict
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
    for name, path in run_folders(results):
        try:
            folder = RunFolder(results, name)
            if folder.path == path and not folder.is_ours():
                continue
            if folder.path != path:
                raise TeacherCacheError(f"{path} and {folder.path} both stand for the name {name!r}. Rename the first.")
            _add(found, folder, decode)
            folder.check_described()
        except FileNotFoundError:  # it was deleted just now
            continue
        except (TeacherCacheError, OSError) as error:
            _add_fault(found, name, error)
    return found


def _add(found: Survey, folder: RunFolder, decode: bool) -> None:
    found.names[folder.path.name] = folder.name
    held = {entry.name for entry in folder.path.iterdir()}
    # Tags belong to no run, so a copy of their folder would double them.
    for table in held & SCHEMAS.keys() - (set() if folder.name == _TAGS else {"tags"}):
        for file in folder.files(table):
            try:
                read_file(file) if decode else check_file(file)
                found.files[table].append(file)
            except FileNotFoundError:  # a run has dropped it as it resumed
                continue
            except (TeacherCacheError, OSError) as error:
                _add_fault(found, folder.name, error)


def _add_fault(found: Survey, run: str, error: Exception) -> None:
    fault = f"Cannot read {error.filename}: {error.strerror}." if isinstance(error, OSError) else str(error)
    found.faults.append({"run": _text(run), "fault": _text(fault)})


def _text(name: str) -> str:
    """A file's name may hold bytes that are not UTF-8, which Arrow refuses."""
    return name.encode(errors="backslashreplace").decode()
