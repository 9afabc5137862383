"""The order of an epoch: a pure function of the number of sequences, the block size, the seed and the epoch.

Reading one sequence at a time is hundreds of times slower than reading whole blocks. So the blocks are shuffled, then
the sequences within each, and that order is cut into streams which are dealt out in turn, like cards. A batch mixes
one block of each stream, and a rank that takes whole streams reads only their blocks.
"""

from functools import lru_cache

import numpy as np

from teachercache.runtime.draws import Use, permutation

STREAMS = 16
MAX_BLOCK = 128  # sequences
BLOCK_CELLS = 2**17  # of attention a block: 38 MB for GPT-2


def choose_block_size(lengths: np.ndarray) -> int:
    """How many sequences are read together. Fewer if they are long, as a reader holds a block of each stream in memory.

    It depends on the text alone, so that every cache of a corpus and a live teacher all give the same order.
    """
    sample = lengths[:256]
    cells = float((sample * (sample + 1) / 2).mean())
    return int(np.clip(2 ** np.floor(np.log2(BLOCK_CELLS / cells)), 1, MAX_BLOCK))


class EpochOrder:
    """Which sequence stands at each position of one epoch."""

    def __init__(self, size: int, block_size: int, seed: int, epoch: int) -> None:
        self._size = size
        blocks = permutation(-(-size // block_size), Use.BLOCK_ORDER, seed, epoch)
        lengths = np.minimum(block_size, size - blocks * block_size)
        self._starts = np.cumsum(lengths) - lengths

        @lru_cache(STREAMS)
        def shuffled(slot: int) -> list[int]:
            within = permutation(lengths[slot], Use.SENTENCE_ORDER, seed, epoch, blocks[slot])
            return (blocks[slot] * block_size + within).tolist()

        self._shuffled = shuffled

    def share(self, start: int, stop: int, rank: int = 0, ranks: int = 1) -> list[int]:
        """A rank's share of the sequences at these positions. It may be empty."""
        size = self._size
        positions = np.arange(start, min(stop, size))
        lanes = STREAMS * -(-ranks // STREAMS)  # more ranks than streams have to share them
        turn, stream = np.divmod(positions[positions % lanes % ranks == rank], STREAMS)
        places = stream * (size // STREAMS) + np.minimum(stream, size % STREAMS) + turn
        slots = np.searchsorted(self._starts, places, side="right") - 1
        within = (places - self._starts[slots]).tolist()
        return [self._shuffled(slot)[i] for slot, i in zip(slots.tolist(), within, strict=True)]
