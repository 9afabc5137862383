"""95% intervals: Wilson's for a proportion, and the bootstrap for all else."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.stats import binomtest

from teachercache.runtime.draws import Use, uniform

RESAMPLES, KEYED_RESAMPLES = 10_000, 400


def wilson(hits: int, n: int) -> tuple[float, float]:
    low, high = binomtest(hits, n).proportion_ci(method="wilson")
    return float(low), float(high)


def interval(statistics: np.ndarray) -> np.ndarray:
    """The two ends of the percentile interval. The first axis holds the sample's own value, then its resamples'."""
    return np.quantile(statistics[1:], [0.025, 0.975], axis=0)


def mean_interval(values: ArrayLike, counts: ArrayLike = 1) -> tuple[float, float]:
    """The bootstrap interval of a mean, where each of the `values` occurs `counts` times."""
    values, counts = np.broadcast_arrays(values, counts)
    drawn = np.random.default_rng(0).multinomial(counts.sum(), counts / counts.sum(), RESAMPLES)
    low, high = interval(np.vstack([counts, drawn]) @ values / counts.sum()).tolist()
    return low, high


def keyed_weights(keys: np.ndarray) -> np.ndarray:
    """(1 + KEYED_RESAMPLES, n) weights for `interval`: equal ones, then those of the Bayesian bootstrap.

    An item's weights depend only on its key, so samples that share some items, such as prompts, are resampled alike.
    """
    drawn = -np.log(uniform(Use.BOOTSTRAP, np.arange(1 + KEYED_RESAMPLES)[:, None], keys))
    drawn[0] = 1
    return drawn / drawn.sum(1, keepdims=True)
