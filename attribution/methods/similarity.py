"""The route from text: how much of each candidate's wording and habits a student's answers have.

A fluent student words a given answer as its teacher does. A weak one picks up only the teacher's habits. Habits are
also shared by unrelated models, so they count for less where there is wording to go by.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse
from sklearn.feature_extraction import FeatureHasher

from teachercache.attribution.features.answers import MIN_ANSWERS, Answer, Answers, folds
from teachercache.attribution.methods.verdict import Signals, resampling

WORDING_TOKENS, HABIT_TOKENS = 200, 60  # read of each answer
ENOUGH_SHARED = 100  # prompts, or half of the student's, for comparing answers to one prompt
RARE = 2  # a phrase is wording, and no habit, if its model uses it in at most so many answers
NO_OVERLAP, NO_RATE = 3e-3, 1e-4  # added before a logarithm, so that ratios of noise stay small
FLUENT = 0.01  # the overlap at which wording and habits have equal shares of the score
HABIT_SCALE = 0.8
MIMIC = 0.98  # habits that match a candidate's so closely decide alone
_TOKEN = re.compile(r"\w+|[^\w\s]|\n+")


class Profile(NamedTuple):
    """What is compared of one model's answers. It does not depend on the other models."""

    answers: Answers
    phrases: sparse.csr_array  # (answers, hashed phrases): the rare ones, with rows of unit length
    rates: np.ndarray  # (resamples, 2, hashed phrases): log-rates in each half of the prompts


class Likeness(NamedTuple):
    """How a student compares with some other models."""

    overlap: np.ndarray | None  # (resamples, others) in wording, if they answered the same prompts
    products: np.ndarray  # (resamples, 1 + others, 1 + others) of their rates, with the student first
    shared: int  # prompts

    def among(self, others: Sequence[int]) -> "Likeness":
        places = [0, *(i + 1 for i in others)]
        overlap = None if self.overlap is None else self.overlap[:, others]
        return Likeness(overlap, self.products[:, places][:, :, places], self.shared)

    def signals(self) -> Signals:
        """Habits are the cosine between the student's departure from the others' mean and each other's departure."""
        centring = np.eye(size := self.products.shape[1])
        centring[:, 1:] -= 1 / (size - 1)
        habits = _cosines(centring @ self.products @ centring.T)[:, 0, 1:]
        if self.overlap is None:
            return Signals("habits", HABIT_SCALE * habits, {"habits": habits})
        wording, share = np.log(self.overlap + NO_OVERLAP), 1 / (1 + FLUENT / max(self.overlap[0].mean(), 1e-9))
        share *= habits[0].max() < MIMIC
        scores = share * wording + (1 - share) * HABIT_SCALE * habits
        return Signals("text", scores, {"wording": wording, "habits": habits}, self.shared, HABIT_SCALE * habits)

    def between(self) -> np.ndarray:
        """(others, others) cosines of their rates, which are near 1 for two files of one model."""
        return _cosines(self.products[0, 1:, 1:])


def profile(answers: Answers) -> Profile:
    phrases = _hashed(answers.rows, WORDING_TOKENS, (2, 3), 2**30)
    _, columns, counts = np.unique(phrases.indices, return_inverse=True, return_counts=True)
    phrases.data *= counts[columns] <= RARE
    phrases.eliminate_zeros()
    sizes = np.diff(phrases.indptr)
    phrases.data /= np.repeat(np.sqrt(sizes), sizes)

    habits, keys, rates = _hashed(answers.rows, HABIT_TOKENS, (1, 2, 3), 2**15), answers.keys, []
    for rows in (np.flatnonzero(folds(keys, 2) == half) for half in (0, 1)):
        totals = resampling(keys[rows]).astype(np.float32) @ habits[rows]
        rates.append(np.log1p(totals / np.maximum(totals.sum(1, keepdims=True), 1e-9) / NO_RATE))
    return Profile(answers, phrases, np.ascontiguousarray(np.stack(rates, 1)))


def compare(student: Profile, others: Sequence[Profile]) -> Likeness:
    files = [student, *others]
    # Each product is between the two halves of the prompts, so neither noise nor a shared prompt adds to it.
    halves = (np.stack([each.rates[i] for each in files], 1) for i in range(len(student.rates)))
    products = np.stack([first @ second.T for first, second in halves]).astype(np.float64)
    products = (products + products.mT) / 2
    keys = sorted(set.intersection(*(set(each.answers.keys.tolist()) for each in files)))
    enough = max(MIN_ANSWERS, min(ENOUGH_SHARED, len(student.answers.rows) / 2))
    if len(keys) < enough or not all(each.answers.has_prompts for each in files):
        return Likeness(None, products, 0)
    ours, *theirs = (each.phrases[each.answers.find(keys)].sorted_indices() for each in files)
    overlap = resampling(np.array(keys, np.uint64)) @ np.stack([(ours * each).sum(1) for each in theirs], 1)
    return Likeness(overlap, products, len(keys))


def _hashed(rows: Sequence[Answer], tokens: int, lengths: Sequence[int], width: int) -> sparse.csr_array:
    """Which runs of tokens each answer's opening holds, without those that its prompt has."""

    def runs(words: list[str]) -> set[str]:
        return {run for n in lengths for run in map(" ".join, zip(*(words[i:] for i in range(n)), strict=False))}

    found = (
        runs(["^", *_TOKEN.findall(row.text[: 10 * tokens])[:tokens]]) - runs(_TOKEN.findall(row.prompt or ""))
        for row in rows
    )
    hasher = FeatureHasher(width, input_type="string", alternate_sign=False, dtype=np.float32)
    return sparse.csr_array(hasher.transform(found)).sign()


def _cosines(products: np.ndarray) -> np.ndarray:
    # A norm that is lost in the noise must not blow a cosine up.
    norms = np.sqrt(np.maximum(products.diagonal(0, -2, -1), 1))
    return (products / norms[..., :, None] / norms[..., None, :]).clip(-1, 1)
