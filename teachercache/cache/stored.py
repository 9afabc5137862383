"""A cache as files: opening, describing and verifying it. None of that waits for torch to load."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from teachercache.batches.ragged import TokenSequence
from teachercache.cache.build_options import LOCAL_COPY_GB, CacheConfig
from teachercache.cache.origins import find_teacher
from teachercache.cache.store.destination import missing_shards
from teachercache.cache.store.folder import Folder, LocalCopy
from teachercache.cache.store.manifest import MANIFEST, Manifest, read_manifest
from teachercache.cache.store.parts import Part, missing_parts, part_faults, part_name
from teachercache.errors import TeacherCacheError
from teachercache.runtime.terminal import progress


def is_cache(location: str | Path) -> bool:
    folder = Folder(location)
    return folder.exists(MANIFEST) and folder.is_ours()


def check_options(folder: Folder, manifest: Manifest) -> None:
    """Refuse options that no build stores, such as --allow-pickle, since builds, repairs and runs act on them."""
    with suppress(TeacherCacheError):
        if manifest.options.items() <= CacheConfig(**manifest.options).identity().items():
            return
    fix = "Move it out of the cache and run the same `tc cache build` again"
    raise folder.damaged(MANIFEST, "is invalid (its options are not those of a build)", fix)


class StoredCache:
    def __init__(self, folder: Folder) -> None:
        if not folder.exists(MANIFEST):
            fix = "Check the path, or run `tc cache build`"
            if folder.is_ours():
                fix = "Run the same `tc cache build` again, which restores it and keeps the parts"
            raise TeacherCacheError(f"{folder.location} is not a cache: it has no {MANIFEST}. {fix}.")
        self._folder = folder
        self.location = folder.location
        self.manifest = read_manifest(folder, MANIFEST, Manifest)
        check_options(folder, self.manifest)
        self.block_size = self.manifest.block_size
        self._parts: dict[int, Part] = {}

    @classmethod
    def open(
        cls,
        location: str | Path,
        *,
        allow_incomplete: bool = False,
        local_copy: str | Path | None = None,
        local_copy_gb: float = LOCAL_COPY_GB,
    ) -> Self:
        """Open the cache at a folder or an fsspec URL. An incomplete cache is good for `info` and `verify`.

        The first `local_copy_gb` that are read are also kept under the folder `local_copy`, and read from there again.
        """
        copy = None if local_copy is None else LocalCopy(local_copy, int(local_copy_gb * 1e9))
        cache = cls(Folder(location, copy))
        missing = [] if allow_incomplete else missing_parts(cache._folder, cache.manifest)
        if missing:
            shards = missing_shards(cache._folder, missing)
            raise TeacherCacheError(
                f"{location} is incomplete: it lacks {len(missing)} of {cache.manifest.parts} parts, starting with "
                f"{part_name(missing[0])}. Run the same `tc cache build` again"
                + (f" with each of --shard {', '.join(shards)}." if shards else " to finish it.")
            )
        return cache

    @cached_property
    def teacher_location(self) -> str:
        """The teacher's Hub id, or its folder on this machine. A folder that no build here has used is loaded once."""
        return find_teacher(self._folder, self.manifest)

    def __len__(self) -> int:
        return self.manifest.sentences

    def read(self, start: int, stop: int, arrays: Collection[str]) -> Sequence[TokenSequence]:
        """Consecutive records of one part."""
        return self._part(start // self.manifest.part_size).read(start, stop, arrays)

    def info(self) -> dict[str, Any]:
        """What `tc cache info --json` prints. Sizes and mass are of the parts that are there."""
        manifest = self.manifest
        missing = missing_parts(self._folder, manifest)
        parts = [self._part(number).manifest for number in sorted(set(range(manifest.parts)) - set(missing))]
        tokens = sum(part.arrays["tail"].rows for part in parts)
        targets = sum(part.targets or part.arrays["tail"].rows for part in parts)
        sizes = {name: sum(part.arrays[name].bytes for part in parts) for name in manifest.arrays}
        fixed = sum(self._folder.size(file) for file in manifest.files)
        return {
            "cache": self.location,
            "format_version": manifest.format_version,
            "complete": not missing,
            "parts": manifest.parts,
            "missing_parts": missing,
            "missing_shards": missing_shards(self._folder, missing),
            "sentences": manifest.sentences,
            "tokens": manifest.tokens,
            "bytes": sum(sizes.values()) + fixed,
            "bytes_per_token": sum(sizes.values()) / tokens if tokens else None,
            "top_k_mass": sum(part.top_mass for part in parts) / targets if tokens else None,
            "arrays": {name: {"bytes": size, "bytes_per_token": size / (tokens or 1)} for name, size in sizes.items()},
            **manifest.model_dump(mode="json", include={"teacher", "options", "rows", "sources", "fingerprints"}),
            "served": manifest.served and manifest.served.model_dump(exclude={"signature"}),
        }

    def verify(self) -> dict[str, str]:
        """Read every byte. Maps each missing or damaged file to its fault, so a sound cache gives {}."""
        folder = Folder(self.location) if self._folder.copy else self._folder  # the original is in question
        faults = folder.faults(self.manifest.files)
        with progress("Verifying", self.manifest.parts, "parts") as advance:
            for number in range(self.manifest.parts):
                faults += part_faults(folder, self.manifest, number, every_byte=True)
                advance(1)
        return {error.file: error.fault for error in faults}

    def _part(self, number: int) -> Part:
        if number not in self._parts:
            self._parts[number] = Part(self._folder, self.manifest, number)
        return self._parts[number]
