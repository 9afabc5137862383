"""One cached sequence, for looking at. Training reads batches."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from teachercache.batches.batch import NO_TARGET, Batch
from teachercache.batches.targets import Bucket, Dense, teacher_target
from teachercache.model.layouts import square_maps


@dataclass(frozen=True)
class Record:
    input_ids: Tensor  # (n + 1,) position i predicts input_ids[i + 1]
    top_ids: Tensor  # (n, k) the teacher's true top k, most likely first
    top_logprobs: Tensor  # (n, k)
    source_row: int  # its row in the corpus, from 0, counting empty rows and running on across files
    target_start: int  # the first position that has a target
    _batch: Batch = field(repr=False)

    @property
    def target_mask(self) -> Tensor:
        """(n,) bools that say which positions have a target."""
        return self._batch.labels[0] != NO_TARGET

    @property
    def attention(self) -> Tensor | None:
        """The cached layers' (layers, heads, n, n) attention maps in fp16, or None if the cache has none."""
        cells = self._batch.attention
        return None if cells is None else square_maps(cells, len(self.top_ids))

    def probs(self) -> Tensor:
        """The teacher's (n, V) probabilities: the whole distribution from an exact cache, else the stored one."""
        assert self._batch.teacher is not None
        width = self._batch.teacher.vocab_size
        target = teacher_target(self._batch, slice(None), width)
        if isinstance(target, Dense):
            return target.logprobs.softmax(-1)
        probs = torch.zeros(len(self.top_ids), width)
        if isinstance(target, Bucket):
            probs += target.logmass.exp()[:, None] / max(width - self.top_ids.shape[1], 1)
            return probs.scatter_(1, target.top.ids, target.top.weights)
        return probs.scatter_add_(1, target.ids, target.weights)
