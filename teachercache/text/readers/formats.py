"""The formats that are read, and which one a file's name stands for."""

from functools import lru_cache
from pathlib import Path

from teachercache.text.readers.compression import uncompressed

LINE_FORMATS = (".txt", ".text", ".train", ".dev", ".test", ".valid")
TABLE_FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow")
FORMATS = (*LINE_FORMATS, *TABLE_FORMATS)


@lru_cache  # it is asked for each row, and taking a path apart costs more than parsing the row
def format_of(path: Path) -> str:
    """The lower-case ending that is left without the compression's: ".csv" for `a.CSV.gz`."""
    return uncompressed(path).suffix.lower()


@lru_cache(1024)
def fold(name: str) -> str:
    """Normalise a column name, so that case and surrounding whitespace do not matter."""
    return name.strip().casefold()
