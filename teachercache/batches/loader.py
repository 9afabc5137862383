"""One shuffled epoch of packed batches, read a block at a time and ahead of need."""

from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any, Protocol
from weakref import WeakSet

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from teachercache.batches.batch import Batch, TeacherHead, TeacherShape, collate
from teachercache.batches.order import STREAMS, epoch_order
from teachercache.batches.ragged import Block, TokenSequence
from teachercache.errors import TeacherCacheError

READERS = 4  # threads, so that requests to a store overlap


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

    def __len__(self) -> int:
        return max(-(-self.size // self.batch_size) - self.start, 0)

    def __iter__(self) -> Iterator[Batch]:
        size, block_size = self.size, self.source.block_size
        order = epoch_order(size, block_size, self.batch_size, self.seed, self.epoch, self.start, self.rank, self.ranks)
        if worker := get_worker_info():
            order = islice(order, worker.id, None, worker.num_workers)
        return self.batches(order)

    def batches(self, order: Iterator[list[int]]) -> Iterator[Batch]:
        """Yield a batch for each list of indices."""
        # Attention maps are too large to copy whole blocks of.
        read = self.read if "attention" in self.arrays else self._in_rounds
        batches = (collate(sequences, self.source.teacher, self.head) for sequences in read(order))
        return (replace(batch, read_attention=self._attention) for batch in batches) if self.late_attention else batches

    def _in_rounds(self, order: Iterator[list[int]]) -> Iterator[Sequence[TokenSequence]]:
        """As `read`, but a block of every stream is dealt out at once, so that Python does no work for each row."""
        size, steps = self.source.block_size, -(-STREAMS * self.source.block_size // self.batch_size)

        def deal(lists: list[list[int]], blocks: list[Future[Block]]) -> list[Block]:
            pool = Block.join([block.result() for block in blocks]) if blocks else Block.of([])
            places = np.searchsorted(pool.records, np.fromiter(chain.from_iterable(lists), np.int64))
            return list(pool.take(places).cut(list(map(len, lists))))

        blocks: dict[int, Future[Block]] = {}
        rounds: deque[Future[list[Block]]] = deque()
        with _readers() as submit:
            while lists := list(islice(order, steps)):
                numbers = sorted({i // size for indices in lists for i in indices})
                blocks = {number: blocks.get(number) or submit(self._block, number) for number in numbers}
                rounds.append(submit(deal, lists, list(blocks.values())))
                if len(rounds) > 1:
                    yield from rounds.popleft().result()
            while rounds:
                yield from rounds.popleft().result()

    def _block(self, number: int) -> Block:
        size = self.source.block_size
        return Block.of(self.source.read(number * size, min((number + 1) * size, self.size), self.arrays))

    def _attention(self, indices: list[int]) -> torch.Tensor:
        maps = [self.source.read(i, i + 1, ["attention"])[0].arrays["attention"] for i in indices]
        return torch.from_numpy(np.concatenate(maps))

    def read(self, order: Iterator[list[int]]) -> Iterator[list[TokenSequence]]:
        """Yield each list's sequences. A block is read when its stream is halfway through the one before."""
        size = self.source.block_size
        ahead = -(-STREAMS * size // (2 * self.batch_size))  # batches
        blocks: dict[int, Future[Block]] = {}
        uses: Counter[int] = Counter()  # by the batches that wait
        waiting: deque[tuple[list[int], set[int]]] = deque()

        def take() -> list[TokenSequence]:
            indices, numbers = waiting.popleft()
            ready = {number: blocks[number].result() for number in numbers}
            for number in numbers:
                uses[number] -= 1
                if not uses[number]:
                    del blocks[number], uses[number]
            return [ready[i // size][i % size] for i in indices]

        with _readers() as submit:
            for indices in order:
                waiting.append((indices, numbers := {i // size for i in indices}))
                uses.update(numbers)
                blocks.update({number: submit(self._block, number) for number in numbers - blocks.keys()})
                if len(waiting) > ahead:
                    yield take()
            while waiting:
                yield take()


@contextmanager
def _readers() -> Iterator[Callable[..., Future[Any]]]:
    """Gives a function that starts work in a thread. Work that has not begun by the end is dropped."""
    pool, futures = ThreadPoolExecutor(READERS, thread_name_prefix="teachercache-loader"), WeakSet[Future[Any]]()

    def submit(*work: Any) -> Future[Any]:
        futures.add(future := pool.submit(*work))
        return future

    try:
        yield submit
    finally:
        for future in futures:  # shutdown's own cancel_futures fails while the interpreter exits
            future.cancel()
        pool.shutdown(wait=False)
