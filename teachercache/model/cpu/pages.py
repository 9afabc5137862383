"""The keys and values of running sequences, in pages that a CPU reads as two embedding bags.

For one query a sequence, torch's fused attention spends most of its time starting a matmul for each head. A bag is a
weighted sum of a table's rows, which is all that either product needs. It runs at about the speed of memory, and takes
rows from anywhere, so no sequence is padded to another's length and a prefix's pages are stored once.
"""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from teachercache.batches.ragged import offsets, position_ids
from teachercache.model.attention import StoredKeys, in_view, soft_capped

PAGE = 64  # positions
GROWTH = 4  # of a pool that is full. A page takes memory only once it is used


class _Reading(NamedTuple):
    """What Q query heads read, as R rows: one for each page of each."""

    owners: Tensor  # (R,) its query head
    key_rows: Tensor  # (R, d) in the keys' table
    value_rows: Tensor  # (R · PAGE,) in the values' table
    starts: Tensor  # (Q,) of each query head's run of those
    mask: Tensor  # (R, PAGE) to add to the scores


class Pages:
    """A layer has a pool of (pages, heads, PAGE, d) keys and one of values, whose first pages hold the prefix."""

    def __init__(self, prefix: StoredKeys | None) -> None:
        self._prefix = prefix or {}
        self._used = max((-(-keys.shape[1] // PAGE) for keys, _ in self._prefix.values()), default=0)
        self._prefix_pages = self._used
        self._spare: list[int] = []
        self._pages: list[list[int]] = []  # of each slot
        self._pools: dict[nn.Module, list[Tensor]] = {}

    def prepare(self, running: int, slots: np.ndarray, positions: np.ndarray, shared: np.ndarray) -> None:
        """Find room for a pass's tokens, of which the first continue the `running` sequences."""
        self._first_fresh = self._used
        self._copies = []  # a sequence goes on in its own copy of the prefix's page in which it parts from that
        for count in shared[running:].tolist():
            self._pages.append(list(range(count // PAGE)))
            if count % PAGE:
                self._pages[-1].append(self._take())
                self._copies.append((count // PAGE, self._pages[-1][-1]))
        for slot in slots[positions % PAGE == 0].tolist():
            self._pages[slot].append(self._take())
        pages = [self._pages[slot][at // PAGE] for slot, at in zip(slots.tolist(), positions.tolist(), strict=True)]
        self._cells = torch.tensor(pages), slice(None), torch.from_numpy(positions % PAGE)
        self._positions = positions[:running]
        self._readings: dict[Hashable, _Reading] = {}

    def free(self, slot: int, _length: int) -> None:
        self._spare += [page for page in self._pages[slot] if page >= self._prefix_pages]
        self._pages[slot] = self._pages[-1]
        self._pages.pop()

    def write(self, layer: nn.Module, key: Tensor, value: Tensor) -> None:
        pools = self._pools.get(layer)
        if not pools or len(pools[0]) < self._used:
            pools = self._pools[layer] = self._larger_pools(layer, key, value)
        for pool, new in zip(pools, (key, value), strict=True):
            if self._first_fresh < self._used:
                pool[self._first_fresh : self._used] = 0
            for source, target in self._copies:
                pool[target] = pool[source]
            pool[self._cells] = new.to(pool.dtype)

    def attend(
        self, layer: nn.Module, query: Tensor, scaling: float, window: int | None, softcap: float | None
    ) -> Tensor:
        """From the running sequences' (B, heads, d) queries to their outputs."""
        keys, values = self._pools[layer]
        kind = query.shape[1], keys.shape[1], keys.shape[3], window
        if kind not in self._readings:
            self._readings[kind] = self._reading(*kind)
        owners, key_rows, value_rows, starts, mask = self._readings[kind]
        queries = (query.float() * scaling).flatten(0, 1).index_select(0, owners)
        scores = F.embedding_bag(key_rows, keys.mT.view(-1, PAGE), mode="sum", per_sample_weights=queries)
        scores = soft_capped(scores, softcap).add_(mask)
        weights = _softmax_by_owner(scores, owners, len(starts)).to(values.dtype).flatten()
        output = F.embedding_bag(value_rows, values.flatten(0, 2), starts, mode="sum", per_sample_weights=weights)
        return output.unflatten(0, query.shape[:2])

    def _take(self) -> int:
        if self._spare:
            return self._spare.pop()
        self._used += 1
        return self._used - 1

    def _larger_pools(self, layer: nn.Module, key: Tensor, value: Tensor) -> list[Tensor]:
        """Keys lie with a dimension's positions side by side, which are a row of their table.

        They are in fp32 because a bag's sums have its table's precision, and bf16 would round a score of 100 to a half.
        """
        shape = GROWTH * self._used, key.shape[1]
        keys = key.new_empty(*shape, key.shape[2], PAGE, dtype=torch.float32).mT
        pools = [keys, value.new_empty(*shape, PAGE, value.shape[2])]
        held = self._pools.get(layer) or map(_as_pages, self._prefix.get(layer, ()))
        for pool, old in zip(pools, held, strict=False):
            pool[: self._first_fresh] = old[: self._first_fresh]
        return pools

    def _reading(self, heads: int, key_heads: int, size: int, window: int | None) -> _Reading:
        """Query heads that share a key head come in turn, so that its pages are still in the CPU's cache."""
        last = self._positions // PAGE
        first = np.maximum(self._positions - window + 1, 0) // PAGE if window else np.zeros_like(last)
        counts = np.repeat(last + 1 - first, heads)
        owners = np.repeat(np.arange(len(counts)), counts)
        slots, head = np.divmod(owners, heads)
        numbers = first[slots] + position_ids(counts)  # of the pages, within their sequences
        lists = self._pages[: len(last)]
        pages = np.concatenate(lists)[offsets(np.array([len(each) for each in lists]))[slots] + numbers]
        blocks = torch.from_numpy(pages * key_heads + head // (heads // key_heads))[:, None]
        back = torch.from_numpy(self._positions[slots] - numbers * PAGE)[:, None] - torch.arange(PAGE)
        return _Reading(
            torch.from_numpy(owners),
            blocks * size + torch.arange(size),
            (blocks * PAGE + torch.arange(PAGE)).flatten(),
            torch.from_numpy(offsets(counts)[:-1] * PAGE),
            torch.where(in_view(back, window), 0.0, -torch.inf),
        )


def _as_pages(rows: Tensor) -> Tensor:
    """From (heads, n, d) to (pages, heads, PAGE, d)."""
    return F.pad(rows, (0, 0, 0, -rows.shape[1] % PAGE)).unflatten(1, (-1, PAGE)).transpose(0, 1)


def _softmax_by_owner(scores: Tensor, owners: Tensor, count: int) -> Tensor:
    """One softmax over all rows of each owner, in place."""
    top = scores.new_full((count,), -torch.inf).scatter_reduce_(0, owners, scores.amax(1), "amax")
    scores.sub_(top[owners, None]).exp_()
    return scores.div_(scores.new_zeros(count).scatter_add_(0, owners, scores.sum(1))[owners, None])
