"""Batches for training or validation, from a cache or from text with or without a live teacher."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from teachercache.batches.batch import Batch, TeacherShape
from teachercache.batches.loader import Loader
from teachercache.cache.reader import TeacherCache
from teachercache.model.head import Head
from teachercache.model.teacher import Teacher
from teachercache.runtime.ranks import Ranks
from teachercache.text.corpus import Corpus
from teachercache.train.train_options import TrainConfig


class Feed:
    """The first `size` sentences of a source, as this rank's share of each batch."""

    def __init__(self, source: TeacherCache | Corpus, size: int, teacher: Teacher | None, ranks: Ranks) -> None:
        self.source, self.size, self._teacher, self._ranks = source, size, teacher, ranks
        self.shape: TeacherShape | None = teacher.shape if teacher else source.teacher
        if isinstance(source, TeacherCache):
            self.fingerprint, self.longest = source.manifest.identity, source.manifest.longest
        else:
            self.fingerprint, self.longest = source.fingerprint, source.longest

    def loader(self, batch_size: int, seed: int, logits: bool, attention: bool) -> Loader:
        """One epoch, with only the targets that are asked for."""
        if isinstance(self.source, TeacherCache):
            loader = self.source.loader(batch_size, seed, sentences=self.size, logits=logits, attention=attention)
            loader.head = self._head if logits else None
        else:
            loader = Loader(self.source, self.size, batch_size, seed)
        return replace(loader, rank=self._ranks.index, ranks=self._ranks.count)

    def from_step(self, done: int, config: TrainConfig) -> Iterator[Batch]:
        """Epoch after epoch without end, leaving out the first `done` batches."""
        logits = config.uses_logits or config.alpha_hidden > 0  # the hidden states come with them
        loader = self.loader(config.batch_size, config.seed, logits, config.uses_attention)
        epoch, start = divmod(done, len(loader))
        return iter(replace(loader, epoch=epoch, start=start, endless=True))

    def token_ids(self) -> Iterator[np.ndarray]:
        for start in range(0, self.size, self.source.block_size):
            for sequence in self.source.read(start, min(start + self.source.block_size, self.size), ()):
                yield sequence.arrays["input_ids"]

    def with_targets(self, micro_batch: Batch) -> Batch:
        """Move a micro-batch to the device, and add a live teacher's targets."""
        if self._teacher:
            return self._teacher.targets(micro_batch)
        return micro_batch.to(self._ranks.device, non_blocking=True)

    @property
    def replayable(self) -> bool:
        return self._teacher is None or self._teacher.replayable

    @cached_property
    def _head(self) -> Head | None:
        """The teacher's head, moved to the device once and not with each batch."""
        head = self.source.head if isinstance(self.source, TeacherCache) else None
        return head and head.to(self._ranks.device)
