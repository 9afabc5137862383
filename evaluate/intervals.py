"""95% intervals: Wilson's for a proportion, and the bootstrap for all else. SciPy's take seconds to import."""

import math
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike

from teachercache.runtime.draws import Use, uniform

RESAMPLES = 10_000
KEYED_RESAMPLES = 400
TOKEN_RESAMPLES = 2_000
BLOCK_TOKENS = 128
MIN_BLOCKS = 16  # a few blocks give too narrow an interval, and one gives a point
MAX_GROUPS = 256


def wilson(hits: int, n: int) -> tuple[float, float]:
    z = NormalDist().inv_cdf(0.975)
    centre = (hits + z**2 / 2) / (n + z**2)
    radius = z * math.sqrt(hits * (n - hits) / n + z**2 / 4) / (n + z**2)
    low = centre - radius if hits > 0 else 0.0
    high = centre + radius if hits < n else 1.0
    return low, high


def interval(statistics: np.ndarray) -> np.ndarray:
    """The two ends of the percentile interval. The first axis holds the sample's own value, then its resamples'."""
    return np.quantile(statistics[1:], [0.025, 0.975], axis=0)


def mean_interval(values: ArrayLike, counts: ArrayLike = 1) -> tuple[float, float]:
    """The bootstrap interval of a mean, where each of the `values` occurs `counts` times."""
    values, counts = np.broadcast_arrays(values, counts)
    drawn = np.random.default_rng(0).multinomial(counts.sum(), counts / counts.sum(), RESAMPLES)
    low, high = interval(np.vstack([counts, drawn]) @ values / counts.sum()).tolist()
    return low, high


def resampled_token_means(values: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """(1 + TOKEN_RESAMPLES, k) means for `interval`, of the (N, k) values of sequences that lie end to end.

    Neighbouring tokens are correlated, so whole blocks are resampled. A block is a sequence, or a run of about
    BLOCK_TOKENS in a long one, since a test set may be just a few long documents.
    """
    size = max(min(BLOCK_TOKENS, len(values) // MIN_BLOCKS), 1)
    starts: list[int] = []
    first = 0
    for length in lengths.tolist():
        blocks = math.ceil(length / size)
        starts += [first + length * i // blocks for i in range(blocks)]
        first += length
    # Joining neighbouring blocks leaves the variance of the mean as it is, and bounds the cost of a resample.
    starts = starts[:: math.ceil(len(starts) / MAX_GROUPS)]
    sums = np.add.reduceat(values, starts, dtype=np.float64)
    tokens = np.diff([*starts, len(values)])
    drawn = np.random.default_rng(0).multinomial(len(sums), np.full(len(sums), 1 / len(sums)), TOKEN_RESAMPLES)
    weights = np.vstack([np.ones(len(sums)), drawn])
    return weights @ sums / (weights @ tokens)[:, None]


def keyed_weights(keys: np.ndarray) -> np.ndarray:
    """(1 + KEYED_RESAMPLES, n) weights for `interval`: equal ones, then those of the Bayesian bootstrap.

    An item's weights depend only on its key, so samples that share some items, such as prompts, are resampled alike.
    """
    drawn = -np.log(uniform(Use.BOOTSTRAP, np.arange(1 + KEYED_RESAMPLES)[:, None], keys))
    drawn[0] = 1
    return drawn / drawn.sum(1, keepdims=True)
