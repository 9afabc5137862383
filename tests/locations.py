"""Reading a location's rows, as a corpus does."""

from teachercache.text.readers.sources import find_sources
from teachercache.text.readers.tables import read_rows


def read_location(location, columns, encoding="utf-8", split="train"):
    for source in find_sources(location, split=split):
        yield from read_rows(source, columns, encoding)
