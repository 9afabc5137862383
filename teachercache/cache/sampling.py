"""What a cache keeps of each distribution: its top k, and a priority sample of the rest.

Priority sampling (Duffield, Lund and Thorup, 2007) draws u uniformly for each tail token and keeps the m largest p/u.
With τ the next largest, max(p, τ) for a kept token and 0 for the others is an unbiased estimate of p.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from teachercache.batches.batch import Batch
from teachercache.batches.ragged import counting
from teachercache.model.cpu.matmul import aligned
from teachercache.model.head import Head
from teachercache.runtime.draws import Use, draw
from teachercache.runtime.transfers import send

WINDOWS = 2**22
GROUP = 32  # columns that `largest` rules out together


class Sampler:
    """Reduces a distribution to what is stored.

    A fresh u for every token at every position would add a sixth to GPT-2's time. So each position takes a window,
    keyed on seed, record and position, into one long table. Its draws are independent, and the same on every device.
    """

    def __init__(self, head: Head, top_k: int, samples: int, seed: int) -> None:
        self._head, self._top_k, self._samples, self._seed = head, top_k, samples, seed
        width = aligned(len(head.weight))
        uniform = ((draw(Use.TAIL_NOISE, seed, np.arange(WINDOWS + width)) >> 12) + 0.5) / 2**52
        self._noise = torch.from_numpy(-np.log(uniform)).float().to(head.weight.device).unfold(0, width, 1)

    def __call__(self, hidden: Tensor, batch: Batch) -> dict[str, Any]:
        """The top k and the tail for a batch's (T, d) hidden states, by their names in a `Batch`."""
        head, windows = self._head, self.windows(batch)
        chunks = [self.choose(head.aligned_logits(hidden[run]), windows[run]) for run in head.chunks(len(hidden))]
        return {name: torch.cat([chunk[name] for chunk in chunks])[None] for name in chunks[0]}

    def windows(self, batch: Batch) -> Tensor:
        """(T,) where each position's draws start."""
        lengths = batch.lengths.numpy()
        keys = draw(Use.TAIL_OFFSET, self._seed, np.repeat(batch.indices.numpy(), lengths), counting(lengths))
        return send(torch.from_numpy((keys % WINDOWS).astype(np.int64)), self._noise.device)

    def choose(self, logits: Tensor, windows: Tensor) -> dict[str, Tensor]:
        """Choose the top k and the sample from (T, V) logits, which are overwritten."""
        logprobs = torch.log_softmax(logits, -1, out=logits)
        top, top_ids = largest(logprobs, self._top_k)
        tail = logprobs.scatter_(1, top_ids, -torch.inf)
        tail_ids, threshold = top_ids[:, :0], torch.full_like(top[:, 0], -torch.inf)
        if self._samples:
            noise = self._noise[:, : tail.shape[1]].index_select(0, windows)
            priorities, ids = largest(noise.add_(tail), self._samples + 1)
            tail_ids, threshold = ids[:, :-1], priorities[:, -1]
        drawn = tail.gather(1, tail_ids)
        # Summed, because 1 minus the top's mass has no digits left where the teacher is sure.
        logmass = tail.exp_().sum(-1).log()
        last = len(self._head.weight) - 1  # a spare column has p = 0
        kept = {"top_ids": top_ids.clamp_max(last), "tail_ids": tail_ids.clamp_max(last)}
        return kept | {
            "top_logprobs": top,
            "tail_logprobs": drawn,
            "tail_logmass": logmass,
            "tail_threshold": threshold,
        }


def largest(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """`values.topk(k)` for wide rows. The k largest lie in the k groups of columns with the largest maxima."""
    rows, groups = len(values), values.shape[1] // GROUP
    if groups < 4 * k:
        return values.topk(k)
    best = values[:, : GROUP * groups].unflatten(1, (GROUP, groups)).amax(1).topk(k, sorted=False).indices
    columns = torch.arange(values.shape[1], device=values.device)
    members = (best[:, None] + columns[: GROUP * groups : groups, None]).flatten(1)
    candidates = torch.cat([members, columns[GROUP * groups :].expand(rows, -1)], 1)
    top, places = values.gather(1, candidates).topk(k)
    return top, candidates.gather(1, places)
