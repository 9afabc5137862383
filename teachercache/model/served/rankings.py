"""What a server says of a row of tokens, and the arithmetic of comparing two such replies."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

LOWEST = -9999.0  # vLLM's stand-in for minus infinity
SLACK = 0.02  # in a sum of probabilities, for a server that rounds its log-probabilities to bf16
DRIFT = 0.15  # nats at the median token. bf16 moves DistilGPT2 by 0.08, and GPT-2 is 0.36 from it


class Ranking(NamedTuple):
    """For a row of n + 1 tokens. As in a cache, position i is the distribution of token i + 1."""

    ids: np.ndarray  # (n, k) most likely first
    logprobs: np.ndarray  # (n, k)
    actual: np.ndarray  # (n,) the log-probability of the token that comes next in the row

    def tail_bounds(self, vocab_size: int) -> tuple[np.ndarray, np.ndarray]:
        """(n,) what the top k leave of 1, and (n,) the most that the other tokens can hold: none is above the kth."""
        with np.errstate(over="ignore", invalid="ignore"):  # logits may be anything
            probs = np.exp(self.logprobs)
            return 1 - probs.sum(1), (vocab_size - probs.shape[1]) * probs[:, -1]

    def is_normalised(self, vocab_size: int) -> bool:
        rest, most = self.tail_bounds(vocab_size)
        return bool(((rest > -SLACK) & (rest < most + SLACK)).all())

    def tail_mass(self, vocab_size: int) -> np.ndarray:
        """(n,) the mass outside the top k. Where rounding leaves none, it is taken to be the kth token's."""
        rest, most = self.tail_bounds(vocab_size)
        return np.minimum(np.where(rest > 0, rest, np.exp(self.logprobs[:, -1])), most)


def gap(first: Ranking, second: Ranking, position: int) -> float:
    """How far apart two top k are at a position: 0 if they are the same, and 1 if they share no token."""
    p = np.exp(first.logprobs[position])
    q = np.exp(second.logprobs[position])
    _, here, there = np.intersect1d(first.ids[position], second.ids[position], return_indices=True)
    return float(1 - 2 * np.minimum(p[here], q[there]).sum() / (p.sum() + q.sum()))


def alike(first: Sequence[float] | np.ndarray, second: Sequence[float] | np.ndarray) -> bool:
    """Whether two lists of a text's log-probabilities differ only as one model's do from batch to batch."""
    shared = min(len(first), len(second))
    changes = np.abs(np.subtract(first[:shared], second[:shared]))
    return bool(shared and np.median(changes) < DRIFT and np.mean(changes > 1) < 0.05)
