"""The batches of a run, epoch after epoch, from one source or a weighted mix of several.

An epoch has as many positions as the sources have sequences. The positions are dealt evenly to the sources by their
weights, and each source fills its own from its own shuffled epochs. So all of it follows from the seed and the step.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import lru_cache, partial
from itertools import accumulate, count

from teachercache.batches.batch import Batch
from teachercache.batches.loader import Loader
from teachercache.batches.order import MAX_BLOCK, STREAMS, EpochOrder

Weights = Sequence[int | Fraction]


def apportion(total: int, weights: Weights) -> list[int]:
    """Divide a total by weight into whole shares, none of which shrinks as the total grows."""
    return _apportion(total, _whole_weights(weights))


def _whole_weights(weights: Weights) -> list[tuple[int, int]]:
    """Each weight as an integer, with the sum of it and all later ones. Fractions are too slow to add at every step."""
    scale = math.lcm(*(weight.denominator for weight in weights))
    whole = [int(weight * scale) for weight in weights]
    return list(zip(whole, reversed([*accumulate(reversed(whole))]), strict=True))


def _apportion(total: int, weights: list[tuple[int, int]]) -> list[int]:
    shares = []
    for weight, rest in weights:
        shares.append(total * weight // rest)
        total -= shares[-1]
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
    whole = _whole_weights(weights or [loader.size for loader in loaders])

    @lru_cache(4 * STREAMS * MAX_BLOCK)  # every source asks for each step, and they read up to two rounds ahead
    def dealt_before(step: int) -> list[int]:
        epoch, batch = divmod(step, -(-size // batch_size))
        return _apportion(epoch * size + batch * batch_size, whole)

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
