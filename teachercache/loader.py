"""One shuffled epoch of packed batches, read a block at a time and ahead of need."""

from collections import deque
from collections.abc import Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from typing import Protocol

from torch.utils.data import IterableDataset, get_worker_info

from teachercache.batch import Batch, Sentence, TeacherShape, collate
from teachercache.errors import TeacherCacheError
from teachercache.head import Head
from teachercache.order import STREAMS, epoch_order

PREFETCH = 4  # batches


class Sentences(Protocol):
    """A cache or a corpus."""

    @property
    def block_size(self) -> int: ...

    @property
    def teacher(self) -> TeacherShape | None: ...

    def read(self, start: int, stop: int, arrays: Collection[str]) -> list[Sentence]: ...


@dataclass(eq=False)
class Loader(IterableDataset[Batch]):
    """Also a data set for `DataLoader(loader, batch_size=None)`, whose workers take the batches in turn."""

    source: Sentences
    size: int  # the epoch covers the first `size` sentences
    batch_size: int
    seed: int = 0
    epoch: int = 0
    start: int = 0
    rank: int = 0
    ranks: int = 1
    arrays: Collection[str] = ()
    head: Head | None = None

    def __post_init__(self) -> None:
        if self.batch_size < 1 or not 0 <= self.rank < self.ranks or min(self.start, self.seed, self.epoch) < 0:
            raise TeacherCacheError(
                "A loader needs batch_size ≥ 1, 0 ≤ rank < ranks, and a seed, epoch and start of 0 or more."
            )

    def __len__(self) -> int:
        return max(-(-self.size // self.batch_size) - self.start, 0)

    def __iter__(self) -> Iterator[Batch]:
        block_size = self.source.block_size

        # The streams take turns, so the block used least recently is the one that its stream has just left.
        @lru_cache(STREAMS)
        def block(number: int) -> list[Sentence]:
            return self.source.read(number * block_size, min((number + 1) * block_size, self.size), self.arrays)

        def load(indices: list[int]) -> Batch:
            return collate([block(i // block_size)[i % block_size] for i in indices], self.source.teacher, self.head)

        order = epoch_order(
            self.size, block_size, self.batch_size, self.seed, self.epoch, self.start, self.rank, self.ranks
        )
        if worker := get_worker_info():
            order = islice(order, worker.id, None, worker.num_workers)
        reader = ThreadPoolExecutor(1, thread_name_prefix="teachercache-loader")
        pending: deque[Future[Batch]] = deque()
        try:
            for indices in order:
                pending.append(reader.submit(load, indices))
                if len(pending) > PREFETCH:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            for future in pending:  # shutdown's own cancel_futures fails while the interpreter exits
                future.cancel()
            reader.shutdown(wait=False)
