"""Running the teacher over a corpus, and writing what is kept of its targets into a part."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from rich.filesize import decimal
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from teachercache.batches.batch import NO_TARGET, collate
from teachercache.batches.hidden_codes import pack
from teachercache.batches.ragged import TokenSequence, triangle
from teachercache.batches.token_arrays import IDS, STORAGE, join_columns
from teachercache.cache.build_options import CacheConfig
from teachercache.cache.sampling import Sampler
from teachercache.cache.store.manifest import Manifest, PartManifest
from teachercache.cache.store.parts import PartWriter
from teachercache.cache.whitening import Whitening
from teachercache.errors import TeacherCacheError
from teachercache.model.constraints import token_bytes
from teachercache.model.head import Head
from teachercache.model.marks import TARGET_STRENGTH, Mark, marked_head, marked_top_k
from teachercache.model.prefixes import SAMPLE_ROWS
from teachercache.model.teacher import Teacher
from teachercache.runtime.devices import fetch, send, token_budget
from teachercache.runtime.memory import PassSize, free_bytes, out_of_memory_as
from teachercache.text.sequences import Sequences

COMPRESSORS = min(os.cpu_count() or 1, 8)  # threads; a GPU makes attention maps faster than one core compresses them
MAP_COPIES = 5  # a pass holds its attention maps twice in fp32 and once in fp16, which is how they are stored
MOST_SHARING = 32  # positions of a pass for each that runs. Those that share a prefix still take memory, as zeros
LARGEST_MAPS = 4 * 10**9  # bytes, of one row. A reader holds at least 16 rows

_Fetched = Callable[[], dict[str, Tensor]]
# A whitening and its head cost a product of the whole head with a square matrix, and one job writes several caches.
_whitenings = WeakIdKeyDictionary()


def _whitening(head: Head) -> Whitening:
    if head not in _whitenings:
        _whitenings[head] = Whitening(replace(head))  # a copy, or the entry would keep its own key alive
    return _whitenings[head]


class TeacherPass:
    def __init__(self, teacher: Teacher, corpus: Sequences, config: CacheConfig) -> None:
        self.teacher = teacher
        self._config = config
        self.mark = Mark(config.mark) if config.mark else None
        fix = "Hold less of the teacher there with --max-memory, or build with a lower --max-length or --no-attention."
        self._size = PassSize(teacher.budget, teacher.device, fix)
        self._head = teacher.head
        self._shifts = None
        sample = corpus.read(0, SAMPLE_ROWS)
        with out_of_memory_as(f"{teacher.device} ran out of memory on a single row. {fix}"):
            teacher.find_prefix(collate(sample))
            if self.mark:
                self._shifts = self.mark.shifts(
                    token_bytes(corpus.layout.tokenizer), teacher.shape.vocab_size, TARGET_STRENGTH
                )
                if self._head:
                    self._head = marked_head(self._head, self._shifts, _typical_states(teacher, sample))
        self._whitening = _whitening(self._head) if self._head and config.hidden_bits else None
        self._sampler = self._head and Sampler(self._head, config.top_k, config.samples, config.seed)

    def stored_head(self) -> Head | None:
        """The head that reads the hidden states which are kept, if any are."""
        if self._whitening:
            return self._whitening.head
        dtype = torch.float32 if self.mark else self.teacher.weights_dtype  # 16 bits would round the mark away
        return self._head.to(dtype) if self._head and self._config.exact else None

    def row_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of a row of each array of targets, found by running one short sequence."""
        row = TokenSequence(0, 0, 0, {"input_ids": np.arange(3)})
        targets = fetch(self._size.attempt(lambda _: self._targets([row]), row.length, row.length))()
        return {name: array.shape[1:] for name, array in _arrays(targets).items()}

    def write_part(
        self,
        path: Path,
        manifest: Manifest,
        number: int,
        corpus: Sequences,
        records: range,
        advance: Callable[[int], None] = lambda _: None,
    ) -> PartManifest:
        """Write these records as a part. One batch is compressed and written while the teacher works on the next."""
        lengths = corpus.lengths[records.start : records.stop]
        with ThreadPoolExecutor(COMPRESSORS) as compressors, ThreadPoolExecutor(1) as writer:
            part = PartWriter(path, manifest, number, lengths, compressors.map)
            writing = writer.submit(lambda: None)
            for sequences, targets in self._passes(corpus, records):
                writing.result()
                writing = writer.submit(_append, part, sequences, targets)
                advance(sum(sequence.length for sequence in sequences))
            writing.result()
            return part.finish()

    def _passes(self, corpus: Sequences, records: range) -> Iterator[tuple[list[TokenSequence], _Fetched]]:
        """Each pass's sequences and targets. A pass that runs out of memory is made again with fewer."""
        first = records.start
        while first < records.stop:
            sequences: list[TokenSequence] = []
            tokens = 0
            for record in range(first, records.stop):
                [row] = corpus.read(record, record + 1)
                if sequences and tokens + self.cost(row) > self._size.tokens:
                    break
                sequences.append(row)
                tokens += self.cost(row)
            targets = self._size.once(partial(self._targets, sequences), tokens, len(sequences))
            if targets:
                fetched = fetch(targets)
                del targets  # or they stay on the device through the next pass
                yield sequences, fetched
                first += len(sequences)

    def cost(self, row: TokenSequence) -> int:
        """How many tokens of a pass a row takes."""
        prefix = self.teacher.prefix
        shared = prefix.shared(row.arrays["input_ids"][: row.target_start]) if prefix else 0
        return max(row.length - shared, row.length // MOST_SHARING)

    def _targets(self, sequences: list[TokenSequence]) -> dict[str, Tensor]:
        """The targets to store, cut down and narrowed on the device. A position without one gets zeros."""
        rows = collate(sequences)
        places = (rows.labels[0] != NO_TARGET).nonzero()[:, 0]
        batch = self.teacher.targets(rows)
        wanted = send(places, batch.input_ids.device)
        kept = {name: x[0, wanted] for name, x in batch.tensors().items() if name in STORAGE}
        if self._sampler and "hidden" in kept:
            hidden = kept["hidden"] if self._config.exact else kept.pop("hidden")
            kept |= self._sampler(hidden, self._sampler.windows(rows)[wanted])
            if self._whitening:
                kept["hidden_codes"] = pack(self._whitening(hidden), self._config.hidden_bits or 0)
        elif self._shifts is not None:
            names = "top_ids", "top_logprobs", "tail_logmass"
            kept.update(zip(names, marked_top_k(self._shifts, *map(kept.__getitem__, names)), strict=True))
        targets = {}
        for name, values in kept.items():
            values = values.to(getattr(torch, "int32" if STORAGE[name].dtype == IDS else STORAGE[name].dtype))
            zeros = values.new_zeros(rows.labels.numel(), *values.shape[1:])
            targets[name] = zeros.index_copy_(0, wanted, values)[None]
        if batch.attention is not None and self._config.attention is not False:
            targets["attention"] = batch.attention.half()
        return targets


def _typical_states(teacher: Teacher, rows: list[TokenSequence]) -> Tensor:
    """The hidden states at the targets of the first rows, which are the same for every shard."""
    batch = next(collate(rows).split(token_budget(torch.device("cpu"))))
    hidden = teacher.targets(batch).hidden
    assert hidden is not None
    return hidden[0, (batch.labels[0] != NO_TARGET).to(hidden.device)]


def check_maps_fit(longest: int, maps: int, device: torch.device) -> None:
    """Refuse a row whose attention maps are too large to make. A host that runs out of memory gives no error."""
    size = 2 * maps * triangle(longest)
    limit = min(free_bytes(device) // MAP_COPIES, LARGEST_MAPS)
    if size > limit:
        raise TeacherCacheError(
            f"The {maps:,} attention maps of the longest row, of {longest:,} tokens, would take {decimal(size)} to "
            f"store and {decimal(MAP_COPIES * size)} of memory to make. A row's may take {decimal(limit)} here. "
            "Leave them out with --no-attention, keep fewer with --layers, or lower --max-length."
        )


def _arrays(targets: dict[str, Tensor]) -> dict[str, np.ndarray]:
    arrays = {name: tensor.numpy() for name, tensor in targets.items()}
    return join_columns(arrays) | ({"attention": arrays["attention"]} if "attention" in arrays else {})


def _append(part: PartWriter, sequences: list[TokenSequence], fetched: _Fetched) -> None:
    targets = fetched()
    if targets["top_logprobs"].isnan().any() or ("hidden" in targets and not targets["hidden"].isfinite().all()):
        raise TeacherCacheError(
            f"The teacher's output is NaN or overflows near row {sequences[0].source_row} of the corpus. "
            "Check its weights, or build into a new folder with --precision fp32 and without --exact."
        )
    part.append(sequences, _arrays(targets))
