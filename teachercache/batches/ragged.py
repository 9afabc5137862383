"""Token sequences of different lengths, and the arithmetic of laying them end to end."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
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


@dataclass(frozen=True)
class Block(Sequence[TokenSequence]):
    """Sequences whose arrays lie end to end. Each is made only when it is asked for."""

    arrays: dict[str, np.ndarray]
    records: np.ndarray
    source_rows: np.ndarray
    target_starts: np.ndarray
    lengths: np.ndarray

    @classmethod
    def of(cls, sequences: Sequence[TokenSequence]) -> "Block":
        if isinstance(sequences, Block):
            return sequences
        facts = np.array([(*each[:3], each.length) for each in sequences], np.int64).reshape(-1, 4).T.copy()
        arrays = _joined(sequences) if sequences else {"input_ids": np.zeros(0, np.int64)}
        return cls(arrays, *facts)

    @classmethod
    def join(cls, blocks: Sequence["Block"]) -> "Block":
        facts = zip(*(block._facts for block in blocks), strict=True)
        return cls(_joined(blocks), *map(np.concatenate, facts))

    def take(self, places: np.ndarray) -> "Block":
        """The sequences at these places, with one operation for each array."""
        arrays = {name: x.take(elements(rows_of(name, self.lengths), places), 0) for name, x in self.arrays.items()}
        return Block(arrays, *(x[places] for x in self._facts))

    def cut(self, counts: Sequence[int]) -> Iterator["Block"]:
        """Consecutive blocks of so many sequences each, which share this one's arrays."""
        for start, stop in pairwise(accumulate(counts, initial=0)):
            arrays = {name: self.arrays[name][at[start] : at[stop]] for name, at in self._bounds.items()}
            yield Block(arrays, *(x[start:stop] for x in self._facts))

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: Any) -> Any:
        i = range(len(self))[index]
        arrays = {name: self.arrays[name][bounds[i] : bounds[i + 1]] for name, bounds in self._bounds.items()}
        return TokenSequence(int(self.records[i]), int(self.source_rows[i]), int(self.target_starts[i]), arrays)

    @property
    def _facts(self) -> tuple[np.ndarray, ...]:
        return self.records, self.source_rows, self.target_starts, self.lengths

    @cached_property
    def _bounds(self) -> dict[str, list[int]]:
        return {name: offsets(rows_of(name, self.lengths)).tolist() for name in self.arrays}


def _joined(pieces: Sequence[TokenSequence | Block]) -> dict[str, np.ndarray]:
    return {name: np.concatenate([piece.arrays[name] for piece in pieces]) for name in pieces[0].arrays}


def rows_of(array: str, lengths: np.ndarray) -> np.ndarray:
    """How many rows of an array each sequence has."""
    if array == "records":
        return np.ones_like(lengths)
    return lengths + 1 if array == "input_ids" else triangle(lengths) if array == "attention" else lengths


def triangle(lengths: Any) -> Any:
    """The number of weights in the causal attention map of a sequence of this length."""
    return lengths * (lengths + 1) // 2


def offsets(lengths: np.ndarray) -> np.ndarray:
    """Where each piece starts when they lie end to end, and then where the last one stops."""
    return np.concatenate([[0], np.cumsum(lengths)])


def position_ids(lengths: np.ndarray) -> np.ndarray:
    """0, 1, ... n - 1 for each n, end to end."""
    starts = offsets(lengths)
    return np.arange(starts[-1]) - np.repeat(starts[:-1], lengths)


def elements(lengths: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """Where the elements of the chosen pieces lie, when all pieces lie end to end."""
    return np.repeat(offsets(lengths)[chosen], lengths[chosen]) + position_ids(lengths[chosen])


def runs_within(lengths: np.ndarray, budget: int) -> Iterator[slice]:
    """Consecutive runs, each as long as the budget allows and never empty."""
    starts = offsets(lengths)
    first = 0
    while first < len(lengths):
        stop = max(int(np.searchsorted(starts, starts[first] + budget, side="right")) - 1, first + 1)
        yield slice(first, stop)
        first = stop


def tighter_order(lengths: np.ndarray, budget: int) -> np.ndarray | None:
    """An order that needs fewer runs within the budget, by first fit from the longest, or None if it finds none."""
    runs = sum(1 for _ in runs_within(lengths, budget))
    if runs <= -(-lengths.sum() // budget):
        return None
    room = np.full(runs - 1, budget)
    bins = np.empty(len(lengths), np.int64)
    for i in np.argsort(-lengths, kind="stable"):
        fits = room >= min(lengths[i], budget)
        if not fits.any():
            return None
        bins[i] = fits.argmax()
        room[bins[i]] -= lengths[i]
    return np.argsort(bins, kind="stable")
