"""Running the teacher over a corpus, and writing what is kept of its targets into a part."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from teachercache.batches.batch import collate
from teachercache.batches.ragged import TokenSequence, runs_within
from teachercache.batches.token_arrays import IDS, STORAGE, join_columns
from teachercache.cache.build_options import CacheConfig
from teachercache.cache.sampling import Sampler
from teachercache.cache.store.manifest import Manifest, PartManifest
from teachercache.cache.store.parts import PartWriter
from teachercache.errors import TeacherCacheError
from teachercache.model.teacher import Teacher
from teachercache.runtime.transfers import fetch
from teachercache.text.corpus import Corpus

COMPRESSORS = min(os.cpu_count() or 1, 8)  # threads; a GPU makes attention maps faster than one core compresses them


class TeacherPass:
    def __init__(self, teacher: Teacher, config: CacheConfig) -> None:
        self.teacher, self._exact = teacher, config.exact
        self._sampler = teacher.head and Sampler(teacher.head, config.top_k, config.samples, config.seed)

    def row_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of a row of each array of targets, found by running one short sequence."""
        targets = fetch(self._targets([TokenSequence(0, 0, 0, {"input_ids": np.arange(3)})]))()
        return {name: array.shape[1:] for name, array in _arrays(targets).items()}

    def write_part(
        self,
        path: Path,
        manifest: Manifest,
        number: int,
        corpus: Corpus,
        records: range,
        advance: Callable[[int], None] = lambda _: None,
    ) -> PartManifest:
        """Write these records as a part. One batch is compressed and written while the teacher works on the next."""
        lengths = corpus.lengths[records.start : records.stop]
        with ThreadPoolExecutor(COMPRESSORS) as compressors, ThreadPoolExecutor(1) as writer:
            part = writer.submit(PartWriter, path, manifest, number, lengths, compressors.map)
            writing: Future[Any] = part
            for run in runs_within(lengths, self.teacher.budget):
                sequences = corpus.read(records.start + run.start, records.start + run.stop)
                targets = fetch(self._targets(sequences))
                writing.result()
                writing = writer.submit(_append, part.result(), sequences, targets)
                advance(int(lengths[run].sum()))
            writing.result()
            return part.result().finish()

    def _targets(self, sequences: list[TokenSequence]) -> dict[str, Tensor]:
        """The targets to store, cut down and narrowed while they are still on the device."""
        batch = self.teacher.targets(collate(sequences))
        if self._sampler and batch.hidden is not None:
            batch = replace(
                batch, hidden=batch.hidden if self._exact else None, **self._sampler(batch.hidden[0], batch)
            )
        dtypes = {name: "int32" if each.dtype == IDS else each.dtype for name, each in STORAGE.items()}
        dtypes["attention"] = "float16"
        return {name: x.to(getattr(torch, dtypes[name])) for name, x in batch.tensors().items() if name in dtypes}


def _arrays(targets: dict[str, Tensor]) -> dict[str, np.ndarray]:
    arrays = {name: tensor.numpy() for name, tensor in targets.items()}
    return join_columns(arrays) | ({"attention": arrays["attention"]} if "attention" in arrays else {})


def _append(part: PartWriter, sequences: list[TokenSequence], fetched: Callable[[], dict[str, Tensor]]) -> None:
    targets = fetched()
    if targets["top_logprobs"].isnan().any() or ("hidden" in targets and not targets["hidden"].isfinite().all()):
        raise TeacherCacheError(
            f"The teacher's output is NaN or overflows near row {sequences[0].source_row} of the corpus. "
            "Check its weights, or build into a new folder with --precision fp32 and without --exact."
        )
    part.append(sequences, _arrays(targets))
