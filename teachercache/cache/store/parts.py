"""A part: consecutive records as an immutable Zarr group of flat arrays, with a table of their offsets."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from teachercache.batches.ragged import Block, TokenSequence, offsets, rows_of, triangle
from teachercache.cache.store.arrays import ArrayReader, ArrayWriter, Map
from teachercache.cache.store.folder import DamagedError, Folder
from teachercache.cache.store.manifest import MANIFEST, Manifest, PartManifest, read_manifest, write_manifest
from teachercache.runtime.hashes import digest


def part_name(number: int) -> str:
    return f"parts/{number:05d}"


def missing_parts(folder: Folder, manifest: Manifest) -> list[int]:
    present = {f"parts/{name}" for name in folder.store.whole_folders("parts", MANIFEST)}
    return [number for number in range(manifest.parts) if part_name(number) not in present]


def has_part(folder: Folder, number: int) -> bool:
    return folder.store.is_whole(part_name(number), MANIFEST)


def part_faults(folder: Folder, manifest: Manifest, number: int) -> list[DamagedError]:
    """The damaged files of a part, found by reading every byte."""
    try:
        return list(Part(folder, manifest, number).faults())
    except DamagedError as error:
        return [error]


def write_group(path: Path) -> str:
    """Make a Zarr group, and give the hash of its metadata."""
    import zarr  # readers do without it

    zarr.create_group(path, zarr_format=3)
    return digest((path / "zarr.json").read_bytes())


class PartWriter:
    """Writes a part. It takes the records in order, a batch at a time."""

    def __init__(self, path: Path, manifest: Manifest, number: int, lengths: np.ndarray, each: Map = map) -> None:
        self._path, self._manifest, self._number = path, manifest, number
        self._group_hash = write_group(path)
        self._arrays = {}
        for name, encoding in manifest.arrays.items():
            rows = rows_of(name, lengths)
            per_read = rows.mean() * manifest.block_size
            self._arrays[name] = ArrayWriter(path / name, encoding, int(rows.sum()), per_read, each)
        self._tokens = self._cells = 0
        self._top_mass = 0.0

    def append(self, sequences: Sequence[TokenSequence], targets: Mapping[str, np.ndarray]) -> None:
        lengths = np.array([sequence.length for sequence in sequences])
        starts, cells = self._tokens + offsets(lengths), self._cells + offsets(triangle(lengths))
        self._tokens, self._cells = starts[-1], cells[-1]
        origins = [(sequence.target_start, sequence.source_row) for sequence in sequences]
        rows = {
            "records": np.column_stack([starts[:-1], lengths, cells[:-1], origins]),
            **{name: np.concatenate([each.arrays[name] for each in sequences]) for name in sequences[0].arrays},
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
        self._encodings = manifest.arrays
        self.manifest = read_manifest(folder, f"{self._name}/{MANIFEST}", PartManifest)
        if (self.manifest.cache, self.manifest.part) != (manifest.identity, number):
            raise folder.damaged(f"{self._name}/{MANIFEST}", "belongs to another part or cache")
        self._stored = self.manifest.arrays
        if (
            set(self._stored) != set(self._encodings)
            or not all(self._stored[name].fits(encoding) for name, encoding in self._encodings.items())
            or self._stored["records"].rows != len(manifest.records_of(number))
        ):
            raise folder.damaged(f"{self._name}/{MANIFEST}", "does not agree with the cache's manifest")
        self._longest, self._vocab_size = manifest.longest, manifest.teacher.vocab_size
        self._readers: dict[str, ArrayReader] = {}

    def read(self, start: int, stop: int, arrays: Collection[str]) -> Sequence[TokenSequence]:
        """Records `start` to `stop` of the cache, with their input ids, any target mask, and the named arrays."""
        first, last = start - self._first, stop - self._first
        starts, lengths, cell_starts, target_starts, source_rows = self._array("records").read(first, last).T
        if lengths.min() < 1 or lengths.max() > self._longest:
            raise self._array("records").misshapen()
        pieces = {}
        for name in {"input_ids", *arrays} | {"target_mask"} & self._encodings.keys():
            base = int({"input_ids": starts[0] + first, "attention": cell_starts[0]}.get(name, starts[0]))
            pieces[name] = self._array(name).read(base, base + int(rows_of(name, lengths).sum()))
        if pieces["input_ids"].max() >= self._vocab_size:
            raise self._array("input_ids").misshapen()
        return Block(pieces, np.arange(start, stop), source_rows, target_starts, lengths)

    def faults(self) -> Iterator[DamagedError]:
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
