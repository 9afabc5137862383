"""The data files of a folder that `datasets` wrote with `save_to_disk`."""

import json
from pathlib import Path

from teachercache.errors import TeacherCacheError, gist


def is_saved_set(folder: Path) -> bool:
    """Whether the folder holds a saved Dataset or DatasetDict."""
    is_dataset = (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
    return is_dataset or (folder / "dataset_dict.json").is_file()


def saved_shards(folder: Path) -> list[Path]:
    """The Arrow files that hold the rows, in order. Others there, such as those that `map` leaves, are not the data."""
    if (folder / "dataset_dict.json").is_file():
        splits = _listed(folder / "dataset_dict.json", "splits")
        if len(splits) > 1:
            raise TeacherCacheError(
                f"{folder} holds {len(splits)} splits of a data set. "
                f"Pass the folder of each one that you want: {', '.join(map(str, splits))}."
            )
        return [shard for split in splits for shard in _listed(split / "state.json", "_data_files")]
    return _listed(folder / "state.json", "_data_files")


def _listed(index: Path, key: str) -> list[Path]:
    """The files or folders that an index lists under `key`, all of which must be there."""
    fix = "Copy the folder again, or save the data set again."
    try:
        entries = json.loads(index.read_bytes())[key]
        names = [entry["filename"] if isinstance(entry, dict) else entry for entry in entries]
        if not isinstance(entries, list) or any(name in ("", "..") or Path(name).name != name for name in names):
            raise ValueError(f"{key!r} is not a list of names in its folder")
        paths = [index.parent / name for name in names]
        missing = [path for path in paths if not path.exists()]
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise TeacherCacheError(f"{index} is not as save_to_disk writes it ({gist(error)}). {fix}") from None
    if not paths:
        raise TeacherCacheError(f"{index} lists no data. Give a data set that has rows.")
    if missing:
        raise TeacherCacheError(f"{missing[0]} is missing, though {index.name} lists it. {fix}")
    return paths
