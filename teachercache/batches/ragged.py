"""Token sequences of different lengths, and the arithmetic of laying them end to end."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np


class TokenSequence(NamedTuple):
    """One sequence, document or conversation, as the arrays of docs/format.md. Only `input_ids` is always there."""

    record: int
    source_row: int
    target_start: int
    arrays: dict[str, np.ndarray]

    @property
    def length(self) -> int:
        return len(self.arrays["input_ids"]) - 1


def triangle(lengths: Any) -> Any:
    """The number of weights in the causal attention map of a sequence of this length."""
    return lengths * (lengths + 1) // 2


def offsets(lengths: np.ndarray) -> np.ndarray:
    """Where each piece starts when they lie end to end, and then where the last one stops."""
    return np.concatenate([[0], np.cumsum(lengths)])


def counting(lengths: np.ndarray) -> np.ndarray:
    """0, 1, ... n - 1 for each n, end to end."""
    starts = offsets(lengths)
    return np.arange(starts[-1]) - np.repeat(starts[:-1], lengths)


def runs_within(lengths: np.ndarray, budget: int) -> Iterator[slice]:
    """Consecutive runs, each as long as the budget allows and never empty."""
    starts, first = offsets(lengths), 0
    while first < len(lengths):
        stop = max(int(np.searchsorted(starts, starts[first] + budget, side="right")) - 1, first + 1)
        yield slice(first, stop)
        first = stop
