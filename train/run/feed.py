"""Batches for training or validation, from caches or from text with or without a live teacher."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice

import numpy as np
import torch

from teachercache.batches.batch import Batch, TeacherHead, TeacherShape
from teachercache.batches.loader import Loader
from teachercache.batches.mixing import Weights, apportion, orders, steps
from teachercache.cache.reader import TeacherCache
from teachercache.errors import TeacherCacheError
from teachercache.model.teacher import Teacher
from teachercache.runtime.hashes import fingerprint
from teachercache.runtime.ranks import Ranks
from teachercache.text.sequences import Sequences
from teachercache.train.train_options import TrainConfig

LONG_ROWS_BLOCK = 2  # rows in a cache's block, at or below which a step's attention maps are too large to hold at once


class Feed:
    """The first `size` sequences of some sources, in proportion, as this rank's share of each batch."""

    def __init__(
        self,
        sources: Sequence[TeacherCache | Sequences],
        size: int,
        teacher: Teacher | None,
        ranks: Ranks,
        weights: Weights | None = None,
    ) -> None:
        self.sources, self.size, self._teacher, self._ranks, self._weights = sources, size, teacher, ranks, weights
        self.sizes = apportion(size, [len(source) for source in sources])
        self.shape: TeacherShape | None = teacher.shape if teacher else sources[0].teacher
        facts = [
            (x.manifest.identity, x.manifest.longest) if isinstance(x, TeacherCache) else (x.fingerprint, x.longest)
            for x in sources
        ]
        identities, lengths = zip(*facts, strict=True)
        self.fingerprint, self.longest = fingerprint(identities) if len(sources) > 1 else identities[0], max(lengths)
        self.replayable = len(sources) == 1 and (teacher is None or teacher.replayable)

    def loaders(self, batch_size: int, seed: int, logits: bool, attention: bool) -> list[Loader]:
        """One epoch of each source, with only the targets that are asked for."""
        loaders = []
        for number, (source, size) in enumerate(zip(self.sources, self.sizes, strict=True)):
            if isinstance(source, TeacherCache):
                loader = source.loader(batch_size, seed, sentences=size, logits=logits, attention=attention)
                loader.head = self._heads[number] if logits else None
                if attention and source.block_size <= LONG_ROWS_BLOCK:
                    loader.arrays, loader.late_attention = set(loader.arrays) - {"attention"}, True
            else:
                loader = Loader(source, size, batch_size, seed)
            loaders.append(replace(loader, rank=self._ranks.index, ranks=self._ranks.count))
        return loaders

    def epoch(self, batch_size: int, logits: bool, attention: bool) -> Iterator[Batch]:
        """Yield every sequence once, a source after another."""
        for loader in self.loaders(batch_size, 0, logits, attention):
            yield from loader

    def from_step(self, done: int, config: TrainConfig) -> Iterator[tuple[Batch, ...]]:
        """Yield each step's batch from each source, without end, leaving out the first `done` steps."""
        logits = config.uses_logits or config.alpha_hidden > 0  # the hidden states come with them
        loaders = self.loaders(config.batch_size, config.seed, logits, config.uses_attention)
        for loader in loaders:
            if config.tail in ("sampled", "bucket", "drop") and not config.alpha_hidden:
                loader.arrays, loader.head = set(loader.arrays) - {"hidden", "hidden_codes"}, None
            elif loader.head and "hidden_codes" in loader.arrays and config.precision == "bf16":
                loader.head = loader.head.to(torch.bfloat16)
        return steps(loaders, self._weights, done)

    def tails(self, asked: str = "auto") -> list[str]:
        """The form in which each source gives the tokens outside the top k."""
        best = [x.manifest.best_tail if isinstance(x, TeacherCache) else "exact" for x in self.sources]
        return best if asked == "auto" else [asked] * len(best)

    def epochs(self, steps: int, batch_size: int) -> list[float]:
        """How often so many steps go over each source."""
        rows = steps * self.size // -(-self.size // batch_size)
        return [
            share / size for share, size in zip(apportion(rows, self._weights or self.sizes), self.sizes, strict=True)
        ]

    def trained_rows(self, done: int, config: TrainConfig) -> Iterator[np.ndarray]:
        """Yield the token ids of this rank's share of the rows in the first `done` steps, each row once."""
        loaders = [replace(x, rank=0, ranks=1) for x in self.loaders(config.batch_size, config.seed, False, False)]
        done = done if self._weights else min(done, -(-self.size // config.batch_size))
        for loader, order in zip(loaders, orders(loaders, self._weights, 0), strict=True):
            seen, size = np.zeros(loader.size, bool), loader.source.block_size
            for indices in islice(order, done):
                seen[indices] = True
            starts = range(self._ranks.index * size, loader.size, self._ranks.count * size)
            for sequences in loader.read((x + np.flatnonzero(seen[x : x + size])).tolist() for x in starts):
                yield from (sequence.arrays["input_ids"] for sequence in sequences)

    def with_targets(self, micro_batch: Batch) -> Batch:
        """Move a micro-batch to the device, and add a live teacher's targets."""
        if self._teacher:
            return self._teacher.targets(micro_batch)
        return micro_batch.to(self._ranks.device, non_blocking=True)

    def check_teacher(self, batches: Iterable[Batch]) -> None:
        """Raise an error if it is a live teacher's output on these batches that is not finite."""
        if teacher := self._teacher:
            for piece in (piece for batch in batches for piece in batch.split(teacher.budget)):
                targets = teacher.targets(piece)
                if not all(x.isfinite().all() for x in (targets.hidden, targets.attention) if x is not None):
                    fix = "Build a cache with --precision fp32, and train with --from-cache."
                    raise TeacherCacheError(
                        f"The teacher's output is NaN or overflows in {teacher.precision}. "
                        + ("Check its weights." if teacher.precision == "fp32" else fix)
                    )

    @cached_property
    def _heads(self) -> list[TeacherHead | None]:
        """Each cache's teacher's head, moved to the device once and not with each batch."""
        heads = (source.head if isinstance(source, TeacherCache) else None for source in self.sources)
        return [head and head.to(self._ranks.device) for head in heads]
