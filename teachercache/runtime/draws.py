"""Random numbers as a pure function of their keys.

Shards, resumed builds and resumed runs must draw alike on any machine and in any later release, which the generators
of NumPy and torch do not promise. Changing a value here changes the order and the targets of existing work.
"""

from enum import IntEnum

import numpy as np


class Use(IntEnum):
    """Keeps the draws for different purposes apart."""

    CORPUS_ORDER = 1
    BLOCK_ORDER = 2
    SENTENCE_ORDER = 3
    TAIL_NOISE = 4
    TAIL_OFFSET = 5
    DROPOUT = 6
    ALIGNMENT_ITEMS = 7
    GENERATION = 8
    ANSWER_SAMPLE = 9
    FOLD = 10
    BOOTSTRAP = 11
    ROTATION = 12


def draw(use: Use, *keys: int | np.ndarray) -> np.ndarray:
    """A uniform uint64 for each element of the broadcast keys: SplitMix64's output function, chained over them."""
    state = np.zeros(1, np.uint64)
    for key in (use, *keys):
        state = state + (np.atleast_1d(key).astype(np.uint64) + 1) * 0x9E3779B97F4A7C15
        state = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9
        state = (state ^ (state >> 27)) * 0x94D049BB133111EB
        state ^= state >> 31
    return state


def uniform(use: Use, *keys: int | np.ndarray) -> np.ndarray:
    """Uniform float32 draws, strictly between 0 and 1."""
    return ((draw(use, *keys) >> 41).astype(np.float32) + 0.5) / 2**23


def permutation(size: int, use: Use, *keys: int) -> np.ndarray:
    return np.argsort(draw(use, *keys, np.arange(size)))
