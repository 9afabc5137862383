"""The default method: how much of each candidate's wording and habits a suspect's answers have.

Both tests give logarithms, so a difference between two candidates is a ratio. Arrays start with the axis of
`keyed_weights`: the sample, then its resamples.
"""

import re
from collections.abc import Iterable, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy import sparse
from sklearn.feature_extraction import FeatureHasher

from teachercache.attribution.features.answers import MIN_ANSWERS, Answer, Answers, folds, shared_prompts
from teachercache.attribution.methods.verdict import Tests
from teachercache.evaluate.intervals import keyed_weights

WORDING_TOKENS = 200
HABIT_TOKENS = 60  # few, so that the lengths of answers do not count
ENOUGH_SHARED = 100  # prompts, or half of the suspect's, for comparing answers one to one
RARE = 2  # a phrase is wording, and no habit, if its model uses it in at most so many answers
WEIGHT = 1 / 8  # of habits and of commonness, beside wording. Chosen on the students of benchmarks/attribution.py
_HABIT_COLUMNS = 2**20
_HAN = "\u3040-\u30ff\u3400-\u9fff"  # Chinese and Japanese have no spaces, so each character is a token
_TOKEN = re.compile(rf"[^\W{_HAN}]+|\S|\n+")


class Profile(NamedTuple):
    """What is compared of one model. The matrices are (answers, hashed phrases), with rows of unit length."""

    answers: Answers
    wording: sparse.csr_array  # rare runs of two or three tokens
    habits: sparse.csr_array  # all pairs of words in an answer's opening


def profile(answers: Answers) -> Profile:
    """Phrases that the prompt has are left out, since every model repeats them."""

    def phrases(row: Answer, for_habits: bool) -> set[str]:
        written = ["^", *_TOKEN.findall(row.text[: 10 * WORDING_TOKENS])[:WORDING_TOKENS]]
        asked = _TOKEN.findall(row.prompt or "")
        if for_habits:
            written = [token.lower() for token in written if not token.isspace()][: 1 + HABIT_TOKENS]
            return _runs(written, 2) - _runs([token.lower() for token in asked], 2)
        return (_runs(written, 2) - _runs(asked, 2)) | (_runs(written, 3) - _runs(asked, 3))

    wording = _unit_rows((phrases(row, False) for row in answers.rows), 2**30, RARE)
    habits = _unit_rows((phrases(row, True) for row in answers.rows), _HABIT_COLUMNS, len(answers.rows))
    return Profile(answers, wording, habits)


def compare(suspects: Sequence[Profile], candidates: Sequence[Profile]) -> tuple[list[Tests], int]:
    """Score the candidates for each suspect. Also count the prompts on which answers were compared one to one."""
    files = [*suspects, *candidates]
    shared = set(shared_prompts([each.answers for each in files]))
    for each in files:  # an answer with no rare phrase is a stock reply, such as a refusal
        worded = np.diff(each.wording.indptr) > 0
        shared &= set(each.answers.keys[worded].tolist())
    if len(shared) < np.clip(len(suspects[0].answers.rows) / 2, MIN_ANSWERS, ENOUGH_SHARED):
        habits = [_habits(suspect, candidates, None) for suspect in suspects]
        return [{"habits": each, "overall": WEIGHT * each} for each in habits], 0

    keys = sorted(shared)
    weights = keyed_weights(np.array(keys, np.uint64))
    theirs = [each.wording[each.answers.find(keys)] for each in candidates]

    def overlap(one: sparse.csr_array, other: sparse.csr_array) -> np.ndarray:
        return np.log(weights @ (one * other).sum(1) + 3e-3)  # the constant keeps ratios of noise small

    # A candidate whose wording every model shares would otherwise draw the students of others.
    commonness = np.zeros((len(weights), len(theirs)))
    for i, j in combinations(range(len(theirs)), 2):
        commonness[:, [i, j]] += overlap(theirs[i], theirs[j])[:, None] / (len(theirs) - 1)
    scores = []
    for suspect in suspects:
        ours = suspect.wording[suspect.answers.find(keys)]
        wording = np.stack([overlap(ours, each) for each in theirs], 1) - WEIGHT * commonness
        usage = _habits(suspect, candidates, keys)
        scores.append({"wording": wording, "habits": usage, "overall": wording + WEIGHT * usage})
    return scores, len(keys)


def _habits(suspect: Profile, candidates: Sequence[Profile], keys: list[int] | None) -> np.ndarray:
    """−log(1 − cosine) between rates of common phrases, on the prompts `keys` or else on all.

    Each product is between the two halves of the prompts, so neither noise nor a shared prompt adds to it.
    """
    files = [suspect, *candidates]
    places = [each.answers.find(keys) if keys else list(range(len(each.answers.rows))) for each in files]
    matrices = [each.habits[rows] for each, rows in zip(files, places, strict=True)]
    counts = np.bincount(np.concatenate([matrix.indices for matrix in matrices]))
    common = np.flatnonzero(counts >= max(3, sum(map(len, places)) / 400))
    matrices = [matrix[:, common] for matrix in matrices]
    spread = np.sqrt(sparse.vstack(matrices).mean(0) + 1e-3)  # of a rate, which is nearly Poisson

    def rates(number: int) -> list[np.ndarray]:
        """(resamples, common phrases) in each half."""
        prompts = files[number].answers.keys[places[number]]
        halves = [np.flatnonzero(folds(prompts) == half) for half in (0, 1)]
        return [keyed_weights(prompts[rows]) @ matrices[number][rows] / spread for rows in halves]

    def product(one: list[np.ndarray], other: list[np.ndarray]) -> np.ndarray:
        return (np.vecdot(one[0], other[1]) + np.vecdot(one[1], other[0])) / 2

    ours = rates(0)
    cosines = [
        product(ours, theirs) / np.sqrt(product(ours, ours) * product(theirs, theirs) + 1e-18)
        for theirs in map(rates, range(1, len(files)))
    ]
    return -np.log(np.maximum(1 - np.stack(cosines, 1), 1e-2))


def _runs(tokens: list[str], length: int) -> set[str]:
    return set(map(" ".join, zip(*(tokens[i:] for i in range(length)), strict=False)))


def _unit_rows(phrases: Iterable[set[str]], width: int, most: int) -> sparse.csr_array:
    """Hash each answer's phrases, without those that more than `most` answers have."""
    hasher = FeatureHasher(width, input_type="string", alternate_sign=False, dtype=np.float32)
    matrix = sparse.csr_array(hasher.transform(phrases)).sign()
    _, columns, counts = np.unique(matrix.indices, return_inverse=True, return_counts=True)
    matrix.data *= counts[columns] <= most
    matrix.eliminate_zeros()
    sizes = np.diff(matrix.indptr)
    matrix.data /= np.repeat(np.sqrt(sizes), sizes)
    return matrix
