"""How well a model predicts how often a writer uses each common token and pair of tokens.

Training pulls a model's expected counts toward its teacher's, so the misfit falls furthest for the teacher. Unlike a
likelihood, it does not favour a writer whose text is merely easy, or an exaggeration of the teacher's.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from teachercache.attribution.methods.verdict import resampling

SINGLES, PAIRS = 1000, 1500
RARE = 1.6e-3  # added to a phrase's rate before it divides, so that topic words count for little

Token = TypeVar("Token", bound=Hashable)


class Phrases(Generic[Token]):
    """The commonest tokens, and the commonest pairs, among some pairs of a token and the next."""

    def __init__(self, pairs: Iterable[tuple[Token, Token]]) -> None:
        singles, counts = Counter[Token](), Counter(pairs)
        for (_, token), count in counts.items():
            singles[token] += count
        self.tokens = [token for token, _ in singles.most_common(SINGLES)]
        self._columns = {token: i for i, token in enumerate(self.tokens)}
        common = [pair for pair, _ in counts.most_common() if pair[1] in self._columns][:PAIRS]
        self._numbers = {before: i for i, (before, _) in enumerate(common)}
        self._firsts = np.array([self._numbers[before] for before, _ in common], int)
        self._seconds = np.array([self._columns[token] for _, token in common], int)

    def __len__(self) -> int:
        return len(self.tokens) + len(self._firsts)

    def expected(self, before: Sequence[Token], probabilities: np.ndarray) -> np.ndarray:
        """Each phrase's count, given the (n, tokens) probabilities after each of n tokens."""
        places, pairs = np.nonzero(np.array([self._numbers.get(x, -1) for x in before])[:, None] == self._firsts)
        in_pairs = np.bincount(pairs, probabilities[places, self._seconds[pairs]], len(self._firsts))
        return np.concatenate([probabilities.sum(0), in_pairs])

    def observed(self, before: Sequence[Token], tokens: Sequence[Token]) -> np.ndarray:
        columns = np.array([self._columns.get(token, -1) for token in tokens])
        return self.expected(before, columns[:, None] == np.arange(len(self.tokens)))


class Usage(NamedTuple):
    """A writer's phrases, and those that a model expects in the same places."""

    observed: np.ndarray  # (texts, phrases)
    expected: np.ndarray
    lengths: np.ndarray  # (texts,) in tokens

    def misfit(self, keys: np.ndarray) -> np.ndarray:
        """(resamples,) chi-squares for a token. No text is multiplied with itself, so noise adds nothing to them."""
        weights, errors = resampling(keys).astype(np.float32), self.observed - self.expected
        length = max(self.lengths.mean(), 1)
        rates = (self.observed.mean(0) + self.expected.mean(0)) / (2 * length)
        squares = (weights @ errors) ** 2 - weights**2 @ errors**2
        return np.maximum(squares @ (1 / (rates + RARE)), 0) / length**2
