"""A flat array as one Zarr v3 shard: compressed chunks of whole rows, end to end, then an index of them.

Plain `zarr.open` reads the result. The library is not used here, since it holds a whole shard in memory to write it,
reads a missing chunk as zeros, cannot check a chunk's hash against a manifest, and is slow to import.
"""

import json
import math
import struct
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Literal

import numpy as np
from numcodecs import Blosc, blosc
from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt

from teachercache.cache.store.folder import DamagedError, Folder
from teachercache.runtime.hashes import digest

CHUNK_BYTES = 2**14, 2**19  # the least and the most, before compression
INDEX_ENTRY = 16  # bytes: a chunk's offset and size, as two uint64
MAX_READ = 2**33  # bytes of one array in one block of records, decompressed
Map = Callable[[Callable[[np.ndarray], bytes], Iterable[np.ndarray]], Iterable[bytes]]


class Encoding(BaseModel):
    """What one row of an array holds."""

    dtype: Literal["bool", "uint8", "uint16", "uint32", "int64", "float16", "float32"]
    row_shape: tuple[PositiveInt, ...] = Field((), max_length=2)
    codec: Literal["blosc"] = "blosc"

    @property
    def row_bytes(self) -> int:
        return np.dtype(self.dtype).itemsize * math.prod(self.row_shape)


class StoredArray(BaseModel):
    """An array's entry in its part's manifest. The hashes cover every byte of both of its files."""

    rows: PositiveInt
    chunk_rows: PositiveInt
    bytes: NonNegativeInt
    metadata_hash: str
    index_hash: str
    chunk_hashes: str  # 16 hex digits for each chunk

    @property
    def chunks(self) -> int:
        return -(-self.rows // self.chunk_rows)

    def fits(self, encoding: Encoding) -> bool:
        """Whether a writer could have made this entry."""
        most = max(CHUNK_BYTES[1], encoding.row_bytes)
        return (
            self.chunk_rows * encoding.row_bytes <= most
            and len(self.chunk_hashes) == 16 * self.chunks
            and INDEX_ENTRY * self.chunks < self.bytes <= 2 * most * self.chunks
        )


def shard_name(encoding: Encoding) -> str:
    return "c" + "/0" * (1 + len(encoding.row_shape))


class ArrayWriter:
    """Takes rows in order and holds back less than one chunk of them. `each` maps the compression over chunks."""

    def __init__(self, folder: Path, encoding: Encoding, rows: int, rows_per_read: float, each: Map = map) -> None:
        self._rows = rows
        self._each = each
        # A read wastes about one chunk at its two ends, so a chunk is a quarter of the usual read.
        chunk_bytes = np.clip(rows_per_read * encoding.row_bytes / 4, *CHUNK_BYTES)
        chunk_rows = int(np.clip(chunk_bytes // encoding.row_bytes, 1, rows))
        self._chunk = np.zeros((chunk_rows, *encoding.row_shape), np.dtype(encoding.dtype).newbyteorder("<"))
        self._filled = 0
        self._sizes: list[int] = []
        self._hashes: list[str] = []
        self._shard = folder / shard_name(encoding)
        self._shard.parent.mkdir(parents=True)
        self._metadata = _zarr_metadata(encoding, rows, chunk_rows)
        (folder / "zarr.json").write_bytes(self._metadata)

    def append(self, rows: np.ndarray) -> None:
        size = len(self._chunk)
        first, rows = np.split(np.ascontiguousarray(rows, self._chunk.dtype), [size - self._filled])
        self._chunk[self._filled : self._filled + len(first)] = first
        self._filled += len(first)
        if self._filled == size:
            *whole, rest = np.split(rows, range(size, len(rows) + 1, size))
            self._write_chunks([self._chunk, *whole])
            self._chunk[: len(rest)] = rest
            self._filled = len(rest)

    def finish(self) -> StoredArray:
        assert len(self._sizes) * len(self._chunk) + self._filled == self._rows
        if self._filled:
            self._chunk[self._filled :] = 0
            self._write_chunks([self._chunk])
        sizes = np.array(self._sizes)
        index = np.stack([sizes.cumsum() - sizes, sizes], 1).astype("<u8").tobytes()
        self._write(index)
        return StoredArray(
            rows=self._rows,
            chunk_rows=len(self._chunk),
            bytes=sum(self._sizes) + len(index),
            metadata_hash=digest(self._metadata),
            index_hash=digest(index),
            chunk_hashes="".join(self._hashes),
        )

    def _write_chunks(self, chunks: list[np.ndarray]) -> None:
        for data in self._each(Blosc("zstd", 1, Blosc.SHUFFLE).encode, chunks):
            self._write(data)
            self._sizes.append(len(data))
            self._hashes.append(digest(data))

    def _write(self, data: bytes) -> None:
        with self._shard.open("ab") as file:
            file.write(data)


def _zarr_metadata(encoding: Encoding, rows: int, chunk_rows: int) -> bytes:
    def named(name: str, **configuration: object) -> dict[str, object]:
        return {"name": name, "configuration": configuration}

    dtype = np.dtype(encoding.dtype)
    raw = named("bytes", endian="little")
    codecs = [raw, named("blosc", typesize=dtype.itemsize, cname="zstd", clevel=1, shuffle="shuffle", blocksize=0)]
    chunk_shape = [chunk_rows, *encoding.row_shape]
    metadata = {
        "zarr_format": 3,
        "node_type": "array",
        "shape": [rows, *encoding.row_shape],
        "data_type": encoding.dtype,
        "fill_value": dtype.type(0).item(),
        "chunk_grid": named("regular", chunk_shape=[-(-rows // chunk_rows) * chunk_rows, *encoding.row_shape]),
        "chunk_key_encoding": named("default", separator="/"),
        "codecs": [named("sharding_indexed", chunk_shape=chunk_shape, codecs=codecs, index_codecs=[raw])],
    }
    return json.dumps(metadata, indent=2).encode()


class ArrayReader:
    """Reads a run of rows with one request, and checks each chunk before it is decoded."""

    def __init__(self, folder: Folder, name: str, encoding: Encoding, stored: StoredArray) -> None:
        self._folder = folder
        self._encoding = encoding
        self._stored = stored
        self._shard = f"{name}/{shard_name(encoding)}"
        end = stored.bytes - INDEX_ENTRY * stored.chunks
        index = folder.checked(self._shard, stored.index_hash, end, stored.bytes + 1)  # a byte more shows a longer file
        sizes = np.frombuffer(index[: len(index) // 8 * 8], "<u8")[1::2].clip(max=end).astype(np.int64)
        if len(sizes) != stored.chunks or sizes.sum() != end:
            raise self.misshapen()
        self._bounds = np.append(0, sizes.cumsum())

    def read(self, start: int, stop: int) -> np.ndarray:
        encoding = self._encoding
        chunk_rows = self._stored.chunk_rows
        if not 0 <= start < stop <= self._stored.rows or (stop - start) * encoding.row_bytes > MAX_READ:
            raise self.misshapen()
        first = start // chunk_rows
        end = (stop - 1) // chunk_rows + 1
        bounds = self._bounds[first : end + 1].tolist()
        hashes = self._stored.chunk_hashes[16 * first : 16 * end]

        def decode(data: bytes) -> np.ndarray:
            rows = np.empty((end - first, chunk_rows, *encoding.row_shape), np.dtype(encoding.dtype).newbyteorder("<"))
            for i, into in enumerate(rows):
                chunk = memoryview(data)[bounds[i] - bounds[0] : bounds[i + 1] - bounds[0]]
                self._folder.check(self._shard, chunk, hashes[16 * i : 16 * (i + 1)])
                self._decompress(chunk, into)
            return rows.reshape(-1, *encoding.row_shape)[start - first * chunk_rows : stop - first * chunk_rows]

        return self._folder.decoded(self._shard, bounds[0], bounds[-1], hashes, decode)

    def misshapen(self) -> DamagedError:
        return self._folder.damaged(self._shard, "does not hold what its manifest says")

    def _decompress(self, chunk: memoryview, into: np.ndarray) -> None:
        """Blosc believes the two sizes in a chunk's header, whatever the buffers are."""
        if len(chunk) < 16 or struct.unpack_from("<4xI4xI", chunk) != (into.nbytes, len(chunk)):
            raise self.misshapen()
        try:
            blosc.decompress(chunk, into)
        except RuntimeError:
            raise self.misshapen() from None

    def verify(self) -> None:
        step = 16 * self._stored.chunk_rows
        for start in range(0, self._stored.rows, step):
            self.read(start, min(start + step, self._stored.rows))
