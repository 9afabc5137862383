"""Shuffled batches, read a block at a time and ahead of need, from one source or a weighted mix of several.

An epoch of a mix has as many positions as the sources have sequences. They are dealt evenly to the sources by weight,
and each source fills its own from its own shuffled epochs. So all of it follows from the seed and the step.
"""

from collections import deque
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import chain, count, islice
from typing import Protocol
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from teachercache.batches.batch import Batch, TeacherHead, TeacherShape, collate
from teachercache.batches.order import MAX_BLOCK, STREAMS, EpochOrder
from teachercache.batches.ragged import Block, TokenSequence
from teachercache.errors import TeacherCacheError

READERS = 4  # threads, so that requests to a store overlap
Weights = Sequence[int]


class SequenceSource(Protocol):
    """A cache or a corpus."""

    @property
    def block_size(self) -> int: ...

    @property
    def teacher(self) -> TeacherShape | None: ...

    def __len__(self) -> int: ...

    def read(self, start: int, stop: int, arrays: Collection[str]) -> Sequence[TokenSequence]: ...


@dataclass(eq=False)
class Loader(IterableDataset[Batch]):
    """Also a data set for `DataLoader(loader, batch_size=None)`, whose workers take the batches in turn."""

    source: SequenceSource
    size: int  # the epoch covers the first `size` sequences
    batch_size: int
    seed: int = 0
    epoch: int = 0
    start: int = 0
    rank: int = 0
    ranks: int = 1
    arrays: Collection[str] = ()
    head: TeacherHead | None = None
    late_attention: bool = False  # whether `Batch.split` reads the attention maps, a micro-batch at a time

    def __post_init__(self) -> None:
        if self.batch_size < 1 or not 0 <= self.rank < self.ranks or min(self.start, self.seed, self.epoch) < 0:
            raise TeacherCacheError(
                "A loader needs batch_size ≥ 1, 0 ≤ rank < ranks, and a seed, epoch and start of 0 or more."
            )

    def set_epoch(self, epoch: int) -> None:
        """accelerate's data loader calls this."""
        self.epoch = epoch

    def __len__(self) -> int:
        return max(-(-self.size // self.batch_size) - self.start, 0)

    def __iter__(self) -> Iterator[Batch]:
        order = EpochOrder(self.size, self.source.block_size, self.seed, self.epoch)
        firsts = range(self.start * self.batch_size, self.size, self.batch_size)
        if worker := get_worker_info():
            firsts = firsts[worker.id :: worker.num_workers]
        return self.batches(order.share(first, first + self.batch_size, self.rank, self.ranks) for first in firsts)

    def batches(self, order: Iterator[list[int]]) -> Iterator[Batch]:
        """Yield a batch for each list of indices."""
        for sequences in self.read(order):
            batch = collate(sequences, self.source.teacher, self.head)
            yield replace(batch, read_attention=self._attention) if self.late_attention else batch

    def read(self, order: Iterator[list[int]]) -> Iterator[Sequence[TokenSequence]]:
        """Yield each list's sequences. Threads read their blocks at least half a round of the streams ahead."""
        block_size = self.source.block_size
        round_batches = -(-min(STREAMS * block_size, self.size) // self.batch_size)
        # Short rows are bound by Python, so a whole round is dealt at once. Attention maps are too large to copy so.
        together = 1 if "attention" in self.arrays else round_batches
        ahead = -(-round_batches // (2 * together))
        waiting: deque[tuple[Future[list[Sequence[TokenSequence]]], dict[int, Future[Block]]]] = deque()
        reading: WeakValueDictionary[int, Future[Block]] = WeakValueDictionary()  # while anything that waits needs it
        pool = ThreadPoolExecutor(READERS, thread_name_prefix="teachercache-loader")
        try:
            while lists := list(islice(order, together)):
                numbers = sorted({index // block_size for indices in lists for index in indices})
                blocks = {number: reading.get(number) or pool.submit(self._block, number) for number in numbers}
                reading.update(blocks)
                waiting.append((pool.submit(self._deal, lists, blocks), blocks))
                if len(waiting) > ahead:
                    yield from waiting.popleft()[0].result()
            while waiting:
                yield from waiting.popleft()[0].result()
        finally:
            for dealing, blocks in waiting:  # shutdown's own cancel_futures fails while the interpreter exits
                dealing.cancel()
                for block in blocks.values():
                    block.cancel()
            pool.shutdown(wait=False)

    def _block(self, number: int) -> Block:
        size = self.source.block_size
        return Block.of(self.source.read(number * size, min((number + 1) * size, self.size), self.arrays))

    def _deal(self, lists: list[list[int]], futures: dict[int, Future[Block]]) -> list[Sequence[TokenSequence]]:
        blocks = {number: future.result() for number, future in futures.items()}
        if len(lists) == 1 or not blocks:
            size = self.source.block_size
            return [[blocks[index // size][index % size] for index in indices] for indices in lists]
        joined = Block.join(list(blocks.values()))
        places = np.searchsorted(joined.records, np.fromiter(chain.from_iterable(lists), np.int64))
        return list(joined.take(places).cut(list(map(len, lists))))

    def _attention(self, indices: list[int]) -> torch.Tensor:
        maps = [self.source.read(i, i + 1, ["attention"])[0].arrays["attention"] for i in indices]
        return torch.from_numpy(np.concatenate(maps))


def apportion(total: int, weights: Weights) -> list[int]:
    """Divide a total by weight into whole shares, none of which shrinks as the total grows."""
    shares = []
    rest = sum(weights)
    for weight in weights:
        shares.append(total * weight // rest)
        total -= shares[-1]
        rest -= weight
    return shares


def steps(loaders: Sequence[Loader], weights: Weights | None, done: int) -> Iterator[tuple[Batch, ...]]:
    """Yield each step's batch from each source, without end, leaving out the first `done` steps.

    Without `weights`, an epoch has each sequence once. The sources stay apart, as their targets may differ in form.
    """
    # A source's share of a batch tells its loader how far to read ahead.
    shares = apportion(loaders[0].batch_size, weights or [loader.size for loader in loaders])
    readers = (replace(loader, batch_size=max(n, 1)) for loader, n in zip(loaders, shares, strict=True))
    return zip(*map(Loader.batches, readers, orders(loaders, weights, done)), strict=False)


def orders(loaders: Sequence[Loader], weights: Weights | None, done: int) -> list[Iterator[list[int]]]:
    """For each source, the indices that it gives to each step."""
    batch_size = loaders[0].batch_size
    size = sum(loader.size for loader in loaders)
    proportions = weights or [loader.size for loader in loaders]

    @lru_cache(4 * STREAMS * MAX_BLOCK)  # every source asks for each step, and they read up to two rounds ahead
    def dealt_before(step: int) -> list[int]:
        epoch, batch = divmod(step, -(-size // batch_size))
        return apportion(epoch * size + batch * batch_size, proportions)

    def order(number: int, loader: Loader) -> Iterator[list[int]]:
        shuffled = lru_cache(2)(partial(EpochOrder, loader.size, loader.source.block_size, loader.seed))
        for step in count(done):
            start = dealt_before(step)[number]
            stop = dealt_before(step + 1)[number]
            indices = []
            for own in range(start // loader.size, -(-stop // loader.size) if start < stop else 0):
                first = own * loader.size
                indices += shuffled(own).share(max(start - first, 0), stop - first, loader.rank, loader.ranks)
            yield indices

    return [order(number, loader) for number, loader in enumerate(loaders)]
