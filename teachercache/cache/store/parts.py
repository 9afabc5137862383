"""A part: consecutive records as an immutable Zarr group of flat arrays, with a table of their offsets."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import numpy as np

from teachercache.batches.ragged import Block, TokenSequence, offsets, rows_of, triangle
from teachercache.cache.store.arrays import ArrayReader, ArrayWriter, Map
from teachercache.cache.store.folder import DamagedError, Folder
from teachercache.cache.store.manifest import MANIFEST, Manifest, PartManifest, read_manifest, write_manifest
from teachercache.runtime.hashes import digest

GROUP = b'{"zarr_format": 3, "node_type": "group"}'  # a Zarr group's zarr.json
QUICK_BYTES = 2**28  # of an array over all parts. A build that is run again reads so much of each, to find damage


def part_name(number: int) -> str:
    return f"parts/{number:05d}"


def missing_parts(folder: Folder, manifest: Manifest) -> list[int]:
    present = {f"parts/{name}" for name in folder.store.whole_folders("parts", MANIFEST)}
    return [number for number in range(manifest.parts) if part_name(number) not in present]


def part_faults(folder: Folder, manifest: Manifest, number: int, every_byte: bool = False) -> list[DamagedError]:
    """The damaged files of a part.

    Short of `every_byte`, a large array is checked only by the index at its end, which shows a file that is gone, cut
    or replaced. Its chunks are still checked whenever they are read.
    """
    name = part_name(number)
    try:
        part = Part(folder, manifest, number)
    except DamagedError as error:
        return [error]
    faults = folder.faults({f"{name}/zarr.json": part.manifest.group_hash})
    for array, stored in part.manifest.arrays.items():
        try:
            folder.checked(f"{name}/{array}/zarr.json", stored.metadata_hash)
            reader = part.array(array)
            if every_byte or stored.bytes * manifest.parts <= QUICK_BYTES:
                reader.verify()
        except DamagedError as error:
            faults.append(error)
    return faults


class PartWriter:
    """Writes a part. It takes the records in order, a batch at a time."""

    def __init__(self, path: Path, manifest: Manifest, number: int, lengths: np.ndarray, each: Map = map) -> None:
        self._path = path
        self._manifest = manifest
        self._number = number
        path.mkdir(parents=True, exist_ok=True)
        (path / "zarr.json").write_bytes(GROUP)
        self._arrays = {}
        for name, encoding in manifest.arrays.items():
            rows = rows_of(name, lengths)
            per_read = rows.mean() * manifest.block_size
            self._arrays[name] = ArrayWriter(path / name, encoding, int(rows.sum()), per_read, each)
        self._tokens = 0
        self._cells = 0
        self._top_mass = 0.0
        self._targets = 0

    def append(self, sequences: Sequence[TokenSequence], targets: Mapping[str, np.ndarray]) -> None:
        lengths = np.array([sequence.length for sequence in sequences])
        starts = self._tokens + offsets(lengths)
        cells = self._cells + offsets(triangle(lengths))
        self._tokens = starts[-1]
        self._cells = cells[-1]
        origins = [(sequence.target_start, sequence.source_row) for sequence in sequences]
        rows = {
            "records": np.column_stack([starts[:-1], lengths, cells[:-1], origins]),
            **{name: np.concatenate([each.arrays[name] for each in sequences]) for name in sequences[0].arrays},
            **targets,
        }
        for name, array in self._arrays.items():
            array.append(rows[name])
        self._top_mass += float((1 - np.exp(targets["tail"][:, 0], dtype=np.float64)).sum())
        self._targets += int(targets["tail"].any(1).sum())  # the other rows are zeros

    def finish(self) -> PartManifest:
        part = PartManifest(
            cache=self._manifest.identity,
            part=self._number,
            top_mass=self._top_mass,
            targets=self._targets,
            group_hash=digest(GROUP),
            arrays={name: array.finish() for name, array in self._arrays.items()},
        )
        write_manifest(self._path / MANIFEST, part)
        return part


class Part:
    def __init__(self, folder: Folder, manifest: Manifest, number: int) -> None:
        self._folder = folder
        self._cache = manifest
        self._readers: dict[str, ArrayReader] = {}
        file = f"{part_name(number)}/{MANIFEST}"
        self.manifest = read_manifest(folder, file, PartManifest)
        if self.manifest.cache != manifest.identity or self.manifest.part != number:
            raise folder.damaged(file, "belongs to another part or cache")
        stored = self.manifest.arrays
        if (
            stored.keys() != manifest.arrays.keys()
            or not all(stored[name].fits(encoding) for name, encoding in manifest.arrays.items())
            or stored["records"].rows != len(manifest.records_of(number))
        ):
            raise folder.damaged(file, "does not agree with the cache's manifest")

    def read(self, start: int, stop: int, arrays: Collection[str]) -> Sequence[TokenSequence]:
        """Records `start` to `stop` of the cache, with their input ids, any target mask, and the named arrays."""
        first = start - self._cache.records_of(self.manifest.part).start
        records = self.array("records").read(first, first + stop - start)
        starts, lengths, cell_starts, target_starts, source_rows = records.T
        if lengths.min() < 1 or lengths.max() > self._cache.longest:
            raise self.array("records").misshapen()
        pieces = {}
        for name in {"input_ids", *arrays} | {"target_mask"} & self._cache.arrays.keys():
            base = int({"input_ids": starts[0] + first, "attention": cell_starts[0]}.get(name, starts[0]))
            pieces[name] = self.array(name).read(base, base + int(rows_of(name, lengths).sum()))
        if pieces["input_ids"].max() >= self._cache.teacher.vocab_size:
            raise self.array("input_ids").misshapen()
        return Block(pieces, np.arange(start, stop), source_rows, target_starts, lengths)

    def array(self, name: str) -> ArrayReader:
        if name not in self._readers:
            path = f"{part_name(self.manifest.part)}/{name}"
            self._readers[name] = ArrayReader(self._folder, path, self._cache.arrays[name], self.manifest.arrays[name])
        return self._readers[name]
