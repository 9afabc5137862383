"""A start that many rows share, such as a system prompt. It runs once, and the rows attend to its keys and values."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from teachercache.batches.batch import NO_TARGET, Batch
from teachercache.batches.ragged import offsets, position_ids
from teachercache.model.attention import Pass
from teachercache.model.layouts import Layout
from teachercache.model.packed import PackedModel
from teachercache.runtime.devices import send

SAMPLE_ROWS = 64
LEAST_SAVING = 0.2  # of the tokens. Attention after a prefix has no fused kernel, so a smaller one gains nothing

Ids = Sequence[int] | np.ndarray


class Prefix:
    """It holds for the model's weights and precision as they were when it was made."""

    @torch.no_grad()
    def __init__(self, model: PackedModel, ids: Ids) -> None:
        self.ids = np.asarray(ids, np.int64)
        self._model = model
        device = model.model.device
        recording = _Recording(Layout(np.array([len(ids)]), device))
        model.run(torch.tensor(self.ids, device=device), torch.arange(len(ids), device=device), recording)
        self.stored = recording.stored

    @classmethod
    def of(cls, model: PackedModel, contexts: Sequence[Ids], tokens: int) -> "Prefix | None":
        """The prefix that saves the most on rows of so many `tokens` in all, if it pays.

        A row's context is what may be shared of it: the tokens whose predictions are not wanted.
        """
        rows = sorted(tuple(row) for row in contexts[:: len(contexts) // SAMPLE_ROWS + 1])
        # Sorted rows share with one another what the first of them shares with the last.
        shared = np.array([common_length(a, b) for a, b in pairwise(rows)], np.int64)
        savings = [np.minimum.accumulate(shared[i:]) * np.arange(1, len(shared) - i + 1) for i in range(len(shared))]
        first = max(range(len(savings)), key=lambda i: savings[i].max(), default=None)
        if first is None or not model.is_uniform:
            return None
        if savings[first].max() / len(rows) < LEAST_SAVING * tokens / len(contexts):
            return None
        return cls(model, rows[first][: shared[first : first + savings[first].argmax() + 1].min()])

    @classmethod
    def of_batch(cls, model: PackedModel, batch: Batch) -> "Prefix | None":
        return cls.of(model, _contexts(batch), batch.labels.numel())

    def shared(self, context: Ids) -> int:
        return common_length(self.ids, context)

    def hidden(self, batch: Batch) -> Tensor:
        """The (1, T, d) states of a batch that is on the host. Those of the shared tokens are left at 0."""
        device = self._model.model.device
        lengths = batch.lengths.numpy()
        shared = np.array([self.shared(context) for context in _contexts(batch)])
        runs = lengths - shared
        own = torch.from_numpy(np.repeat(offsets(lengths)[:-1] + shared, runs) + position_ids(runs))
        state = Pass(Layout(runs, device), prefix=self.stored)
        hidden = self._model.run(send(batch.input_ids[0, own], device), send(batch.position_ids[0, own], device), state)
        return hidden.new_zeros(lengths.sum(), hidden.shape[1]).index_copy_(0, send(own, hidden.device), hidden)[None]


class _Recording(Pass):
    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self.stored: dict[nn.Module, tuple[Tensor, Tensor]] = {}

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *options: Any) -> Tensor:
        self.stored[module] = key.transpose(0, 1).contiguous(), value.transpose(0, 1).contiguous()
        return super().attend(module, query, key, value, *options)


def common_length(a: Ids, b: Ids) -> int:
    length = min(len(a), len(b))
    differing = np.flatnonzero(np.not_equal(a[:length], b[:length]))
    return int(differing[0]) if len(differing) else length


def _contexts(batch: Batch) -> list[np.ndarray]:
    lengths = batch.lengths.tolist()
    rows = zip(batch.input_ids[0].split(lengths), batch.labels[0].split(lengths), strict=True)
    return [ids.numpy()[: (labels != NO_TARGET).numpy().argmax()] for ids, labels in rows]
