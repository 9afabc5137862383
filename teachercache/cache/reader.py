"""A built cache, for reading. It needs neither the teacher nor a network."""

import operator
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

import safetensors.torch
import torch
from safetensors import SafetensorError

from teachercache.batches.batch import TeacherShape, collate
from teachercache.batches.loader import Loader
from teachercache.batches.ragged import TokenSequence
from teachercache.batches.token_arrays import TOKEN_ARRAYS
from teachercache.cache.build_options import LOCAL_COPY_GB, CacheConfig
from teachercache.cache.record import Record
from teachercache.cache.store.destination import missing_shards
from teachercache.cache.store.folder import DamagedError, Folder
from teachercache.cache.store.local_copy import LocalCopy
from teachercache.cache.store.manifest import MANIFEST, REMAKE_MANIFEST, Manifest, read_manifest
from teachercache.cache.store.parts import Part, missing_parts, part_faults, part_name
from teachercache.cache.store.teacher_files import HEAD_FILE, teacher_files
from teachercache.errors import TeacherCacheError
from teachercache.model.head import Head
from teachercache.runtime.hashes import fingerprint
from teachercache.runtime.terminal import progress

if TYPE_CHECKING:
    from transformers import GenerationConfig, PreTrainedConfig, PreTrainedTokenizerBase


def is_cache(location: str | Path) -> bool:
    return (folder := Folder(location)).exists(MANIFEST) and folder.is_ours()


class TeacherCache:
    """A sequence of records. Every chunk is checked against its hash as it is read."""

    def __init__(self, folder: Folder) -> None:
        if not folder.exists(MANIFEST):
            fix = "Check the path, or run `tc cache build`"
            if folder.is_ours():
                fix = "Run the same `tc cache build` again, which restores it and keeps the parts"
            raise TeacherCacheError(f"{folder.location} is not a cache: it has no {MANIFEST}. {fix}.")
        self._folder = folder
        self.manifest = manifest = read_manifest(folder, MANIFEST, Manifest)
        _check_options(folder, manifest)
        self.block_size = manifest.block_size
        teacher = manifest.teacher
        self.teacher = TeacherShape(
            teacher.vocab_size, teacher.layers, teacher.attention_layers, manifest.options["top_k"]
        )
        self._parts: dict[int, Part] = {}

    @classmethod
    def open(
        cls,
        location: str | Path,
        *,
        allow_incomplete: bool = False,
        local_copy: str | Path | None = None,
        local_copy_gb: float = LOCAL_COPY_GB,
    ) -> "TeacherCache":
        """Open the cache at a folder or an fsspec URL. An incomplete cache is good for `info` and `verify`.

        The first `local_copy_gb` that are read are also kept under the folder `local_copy`, and read from there again.
        """
        cache = cls(Folder(location, None if local_copy is None else LocalCopy(local_copy, int(local_copy_gb * 1e9))))
        if not allow_incomplete and (missing := missing_parts(cache._folder, cache.manifest)):
            shards = missing_shards(cache._folder, missing)
            raise TeacherCacheError(
                f"{location} is incomplete: it lacks {len(missing)} of {cache.manifest.parts} parts, starting with "
                f"{part_name(missing[0])}. Run the same `tc cache build` again"
                + (f" with each of --shard {', '.join(shards)}." if shards else " to finish it.")
            )
        return cache

    def __len__(self) -> int:
        return self.manifest.sentences

    def __getitem__(self, index: int) -> Record:
        index = operator.index(index)
        if not -len(self) <= index < len(self):
            raise IndexError(f"Record {index} is out of range: the cache has records 0 to {len(self) - 1}.")
        index %= len(self)
        arrays = [name for name in (*TOKEN_ARRAYS, "attention") if name in self.manifest.arrays]
        sequences = self.read(index, index + 1, arrays)
        return Record.of(sequences[0], collate(sequences, self.teacher, self.head))

    def loader(
        self,
        batch_size: int = 32,
        seed: int = 0,
        *,
        epoch: int = 0,
        start: int = 0,
        sentences: int | None = None,
        logits: bool = True,
        attention: bool | None = None,
        rank: int = 0,
        ranks: int = 1,
    ) -> Loader:
        """One shuffled epoch over the first `sentences` records, from batch number `start`.

        `logits` and `attention` say which targets to read; by default, all that the cache has. With several `ranks`,
        each gets its share of every batch, which may be empty, and reads only that.
        """
        if sentences is not None and not 0 < sentences <= len(self):
            raise TeacherCacheError(f"--sentences {sentences}: {self._folder.location} has 1 to {len(self):,} to give.")
        if attention and "attention" not in self.manifest.arrays:
            raise TeacherCacheError(
                f"{self._folder.location} has no attention maps. Use --kd logits, or build without --no-attention."
            )
        wanted = dict.fromkeys(TOKEN_ARRAYS, logits) | {"attention": attention is not False}
        arrays = [name for name in self.manifest.arrays if wanted.get(name)]
        head = self.head if logits else None
        return Loader(self, sentences or len(self), batch_size, seed, epoch, start, rank, ranks, arrays, head)

    def read(self, start: int, stop: int, arrays: Collection[str]) -> Sequence[TokenSequence]:
        """Consecutive records of one part."""
        return self._part(start // self.manifest.part_size).read(start, stop, arrays)

    @cached_property
    def tokenizer(self) -> "PreTrainedTokenizerBase":
        from teachercache.model.loading import load_tokenizer  # transformers takes seconds to import

        with teacher_files(self._folder, self.manifest) as folder:
            return load_tokenizer(folder)

    def teacher_config(self) -> "PreTrainedConfig":
        """The teacher's config: a new copy on each call, to change as you like."""
        from teachercache.model.loading import load_config

        with teacher_files(self._folder, self.manifest) as folder:
            config = load_config(folder)
        config.name_or_path = ""
        return config

    def generation_config(self) -> "GenerationConfig":
        """The teacher's settings for generation, with the tokens on which this cache's answers stop."""
        from teachercache.model.text_settings import load_generation_config

        with teacher_files(self._folder, self.manifest) as folder:
            return load_generation_config(folder)

    @cached_property
    def head(self) -> Head | None:
        manifest, teacher = self.manifest, self.manifest.teacher
        if "hidden" not in manifest.arrays:
            return None
        data = self._folder.checked(HEAD_FILE, manifest.files.get(HEAD_FILE, ""))
        expected = {"weight": (teacher.vocab_size, *manifest.arrays["hidden"].row_shape), "bias": (teacher.vocab_size,)}
        try:
            tensors = safetensors.torch.load(data)
        except SafetensorError:
            tensors = {}
        if "weight" not in tensors or any(tensor.shape != expected.get(name) for name, tensor in tensors.items()):
            raise self._folder.damaged(HEAD_FILE, "does not hold what its manifest says")
        return Head(tensors["weight"], tensors.get("bias"), teacher.logit_scale, teacher.logit_softcap).to(
            torch.float32
        )

    def info(self) -> dict[str, Any]:
        """What `tc cache info --json` prints. Sizes and mass are of the parts that are there."""
        manifest, missing = self.manifest, missing_parts(self._folder, self.manifest)
        parts = [self._part(number).manifest for number in sorted(set(range(manifest.parts)) - set(missing))]
        tokens = sum(part.arrays["tail"].rows for part in parts)
        sizes = {name: sum(part.arrays[name].bytes for part in parts) for name in manifest.arrays}
        fixed = sum(self._folder.size(file) for file in manifest.files)
        return {
            "cache": self._folder.location,
            "format_version": manifest.format_version,
            "complete": not missing,
            "parts": manifest.parts,
            "missing_parts": missing,
            "missing_shards": missing_shards(self._folder, missing),
            "sentences": manifest.sentences,
            "tokens": manifest.tokens,
            "bytes": sum(sizes.values()) + fixed,
            "bytes_per_token": sum(sizes.values()) / tokens if tokens else None,
            "top_k_mass": sum(part.top_mass for part in parts) / tokens if tokens else None,
            "arrays": {name: {"bytes": size, "bytes_per_token": size / (tokens or 1)} for name, size in sizes.items()},
            **manifest.model_dump(mode="json", include={"teacher", "options", "rows", "sources", "fingerprints"}),
            "served": manifest.served and manifest.served.model_dump(exclude={"signature"}),
        }

    def show(self, index: int, top: int = 5) -> dict[str, Any]:
        """What `tc cache show --json` prints: one record in words."""
        if not 0 <= index < len(self):
            raise TeacherCacheError(f"{self._folder.location} has no record {index}. Choose from 0 to {len(self) - 1}.")
        record, decode = self[index], self.tokenizer.decode
        ids, targets = record.input_ids.tolist(), record.target_mask.tolist()
        guesses = zip(record.top_ids[:, :top].tolist(), record.top_logprobs[:, :top].exp().tolist(), strict=True)
        positions = [
            {
                "token": decode([ids[i]]),
                "next": decode([ids[i + 1]]),
                "target": targets[i],
                "predictions": [{"token": decode([token]), "probability": p} for token, p in zip(*guess, strict=True)],
            }
            for i, guess in enumerate(guesses)
        ]
        runs = groupby(zip([False, *targets], ids, strict=True), operator.itemgetter(0))
        spans = [{"target": target, "text": decode([token for _, token in run])} for target, run in runs]
        text = decode(ids, skip_special_tokens=True)
        return {"index": index, "source_row": record.source_row, "text": text, "spans": spans, "positions": positions}

    def verify(self) -> dict[str, str]:
        """Read every byte. Maps each missing or damaged file to its fault, so a sound cache gives {}."""
        faults: list[DamagedError] = []
        folder = Folder(self._folder.location) if self._folder.copy else self._folder  # the original is in question
        for file, expected in self.manifest.files.items():
            try:
                folder.checked(file, expected)
            except DamagedError as error:
                faults.append(error)
        with progress("Verifying", self.manifest.parts, "parts") as advance:
            for number in range(self.manifest.parts):
                faults += part_faults(folder, self.manifest, number)
                advance(1)
        return {error.file: error.fault for error in faults}

    def _part(self, number: int) -> Part:
        if number not in self._parts:
            self._parts[number] = Part(self._folder, self.manifest, number)
        return self._parts[number]


def _check_options(folder: Folder, manifest: Manifest) -> None:
    """Refuse options that no build stores, since a repair and a run act on them."""
    with suppress(TeacherCacheError):
        if fingerprint(CacheConfig(**CacheConfig.absent() | manifest.options).identity()) == fingerprint(
            manifest.options
        ):
            return
    fault = "claims what no cache can hold (its options are not those of a build)"
    raise folder.damaged(MANIFEST, fault, REMAKE_MANIFEST)
