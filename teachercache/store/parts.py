"""A part: consecutive records as an immutable Zarr group of flat arrays, with a table of their offsets."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from teachercache.batch import Sentence, offsets, triangle
from teachercache.files import digest
from teachercache.store.arrays import ArrayReader, ArrayWriter, Encoding, StoredArray
from teachercache.store.folder import DamagedError, Folder
from teachercache.store.manifest import MANIFEST, Manifest, PartManifest, read_manifest, write_manifest

# The columns of the `records` array.
RECORD_COLUMNS = ("start", "length", "cell_start", "target_start", "source_row")


def part_name(number: int) -> str:
    return f"parts/{number:05d}"


def missing_parts(folder: Folder, manifest: Manifest) -> list[int]:
    present = {f"parts/{name}" for name in folder.list("parts")}
    return [number for number in range(manifest.parts) if part_name(number) not in present]


def rows_of(array: str, lengths: np.ndarray) -> np.ndarray:
    """How many rows of an array each record has."""
    if array == "records":
        return np.ones_like(lengths)
    return lengths + 1 if array == "input_ids" else triangle(lengths) if array == "attention" else lengths


def write_group(path: Path) -> str:
    """Make a Zarr group, and give the hash of its metadata."""
    import zarr  # readers do without it

    zarr.create_group(path, zarr_format=3)
    return digest((path / "zarr.json").read_bytes())


class PartWriter:
    """Takes the records in order, a batch at a time."""

    def __init__(self, path: Path, manifest: Manifest, number: int, lengths: np.ndarray) -> None:
        self._path, self._manifest, self._number = path, manifest, number
        self._group_hash = write_group(path)
        self._arrays = {}
        for name, encoding in manifest.arrays.items():
            rows = rows_of(name, lengths)
            self._arrays[name] = ArrayWriter(path / name, encoding, int(rows.sum()), rows.mean() * manifest.block_size)
        self._tokens = self._cells = 0
        self._top_mass = 0.0

    def append(self, sentences: Sequence[Sentence], targets: Mapping[str, np.ndarray]) -> None:
        lengths = np.array([sentence.length for sentence in sentences])
        starts, cells = self._tokens + offsets(lengths), self._cells + offsets(triangle(lengths))
        self._tokens, self._cells = starts[-1], cells[-1]
        origins = [(sentence.target_start, sentence.source_row) for sentence in sentences]
        rows = {
            "records": np.column_stack([starts[:-1], lengths, cells[:-1], origins]),
            "input_ids": np.concatenate([sentence.arrays["input_ids"] for sentence in sentences]),
            **targets,
        }
        for name, array in self._arrays.items():
            array.append(rows[name])
        self._top_mass += float((1 - np.exp(targets["tail"][:, 0], dtype=np.float64)).sum())

    def finish(self) -> PartManifest:
        part = PartManifest(
            cache=self._manifest.identity,
            part=self._number,
            top_mass=self._top_mass,
            group_hash=self._group_hash,
            arrays={name: array.finish() for name, array in self._arrays.items()},
        )
        write_manifest(self._path / MANIFEST, part)
        return part


class Part:
    def __init__(self, folder: Folder, manifest: Manifest, number: int) -> None:
        self._folder, self._name, self._first = folder, part_name(number), manifest.records_of(number).start
        self._encodings: dict[str, Encoding] = dict(manifest.arrays.items())
        self.manifest = read_manifest(folder, f"{self._name}/{MANIFEST}", PartManifest)
        if (self.manifest.cache, self.manifest.part) != (manifest.identity, number):
            raise DamagedError(folder.name(f"{self._name}/{MANIFEST}"), "belongs to another part or cache")
        self._stored: dict[str, StoredArray] = dict(self.manifest.arrays.items())
        self._readers: dict[str, ArrayReader] = {}

    def read(self, start: int, stop: int, arrays: Collection[str]) -> list[Sentence]:
        """Records `start` to `stop` of the cache, with their input ids and the named arrays."""
        first, last = start - self._first, stop - self._first
        starts, lengths, cell_starts, target_starts, source_rows = self._array("records").read(first, last).T
        sentences = [
            Sentence(record, source_row, target_start, {})
            for record, source_row, target_start in zip(
                range(start, stop), source_rows.tolist(), target_starts.tolist(), strict=True
            )
        ]
        for name in ("input_ids", *arrays):
            base = int({"input_ids": starts[0] + first, "attention": cell_starts[0]}.get(name, starts[0]))
            bounds = offsets(rows_of(name, lengths)).tolist()
            rows = self._array(name).read(base, base + bounds[-1])
            for i, sentence in enumerate(sentences):
                sentence.arrays[name] = rows[bounds[i] : bounds[i + 1]]
        return sentences

    def faults(self) -> Iterator[DamagedError]:
        """Reads every byte."""
        try:
            self._folder.checked(f"{self._name}/zarr.json", self.manifest.group_hash)
        except DamagedError as error:
            yield error
        for name in self._encodings:
            try:
                self._open(name).verify()
            except DamagedError as error:
                yield error

    def _array(self, name: str) -> ArrayReader:
        if name not in self._readers:
            self._readers[name] = self._open(name)
        return self._readers[name]

    def _open(self, name: str) -> ArrayReader:
        return ArrayReader(self._folder, f"{self._name}/{name}", self._encodings[name], self._stored[name])
