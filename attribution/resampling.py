"""Folds and the bootstrap, over prompts. Both depend on a prompt alone, so they treat every model's answer alike."""

import numpy as np

from teachercache.draws import Use, draw, uniform

RESAMPLES = 400


def folds(keys: np.ndarray, number: int) -> np.ndarray:
    return draw(Use.FOLD, keys) % number


def weights(keys: np.ndarray) -> np.ndarray:
    """(1 + RESAMPLES, n), each row summing to 1: equal weights, then those of the Bayesian bootstrap."""
    drawn = -np.log(uniform(Use.BOOTSTRAP, np.arange(1 + RESAMPLES)[:, None], keys))
    drawn[0] = 1
    return drawn / drawn.sum(1, keepdims=True)


def interval(values: np.ndarray) -> np.ndarray:
    """The two ends of the 95% interval of a statistic whose first axis is that of `weights`."""
    return np.quantile(values[1:], [0.025, 0.975], axis=0)


def leads(scores: np.ndarray) -> np.ndarray:
    """Each score less the best of the others, along the last axis."""
    second, best = np.moveaxis(np.sort(scores)[..., -2:, None], -2, 0)
    return scores - np.where(scores == best, second, best)
