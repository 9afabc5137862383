"""The default method's tests of how similar a student's text is to each candidate's. See docs/attribution.md.

Scores are logarithms, so a difference between two is a ratio. Their first axis is that of `keyed_weights`.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse
from sklearn.feature_extraction import FeatureHasher
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

from teachercache.attribution.features.answers import MIN_ANSWERS, Answers, Lineup, folds
from teachercache.attribution.features.tagging import TEMPLATE_LENGTH, Tagged
from teachercache.evaluate.intervals import keyed_weights

OPENING = 60  # tokens. Answers to a prompt drift apart after their start, and their lengths should not count
ENOUGH_SHARED = 100  # prompts, or half of the student's, for the tests that compare answers to one prompt
NO_OVERLAP = 1e-3  # added to an overlap or a rate, so that ratios of noise stay small
NO_DISTANCE = 1e-2  # the least distance, for the same reason
MAX_HABITS = 4000  # the commonest patterns of each kind that the style test compares
_TOKEN = re.compile(r"\w+|[^\w\s]")


class Patterns(NamedTuple):
    """Which patterns each answer's opening holds: (answers, hashed patterns), of zeros and ones."""

    phrases: sparse.csr_array  # pairs of words, but for those of the prompt
    templates: sparse.csr_array  # runs of four tags
    frames: sparse.csr_array  # pairs of words, with each content word replaced by its tag


@dataclass(frozen=True)
class Signals:
    scores: dict[str, np.ndarray]  # by test: (resamples, candidates), higher where the student is more alike
    distances: np.ndarray  # in style, between the student and the candidates, in that order: (resamples, n, n)
    shared: int  # the prompts on which answers were compared one to one, if any
    base_scores: np.ndarray | None  # what the base model gets in the first test


def patterns(answers: Answers, tagged: Sequence[Tagged]) -> Patterns:
    found: list[list[set[str]]] = [[], [], []]
    for row, each in zip(answers.rows, tagged, strict=True):
        words, tags = [word.strip().lower() for word in each.words[:OPENING]], each.tags[:OPENING]
        kept = (w if w in ENGLISH_STOP_WORDS or not w.isalnum() else tag for w, tag in zip(words, tags, strict=True))
        asked = _runs(_TOKEN.findall((row.prompt or "").lower()), 2)
        found[0].append(_runs(["^", *_TOKEN.findall(" ".join(words))], 2) - asked)
        found[1].append(_runs(["^", *tags], TEMPLATE_LENGTH))
        found[2].append(_runs(["^", *kept], 2))
    hasher = FeatureHasher(2**30, input_type="string", alternate_sign=False, dtype=np.float32)
    return Patterns(*(sparse.csr_array(hasher.transform(kind)).sign() for kind in found))


def measure(student: Answers, lineup: Lineup, found: Mapping[Answers, Patterns]) -> Signals:
    files = [student, *lineup.candidates]
    distances = _style_distances(files, found)
    keys = lineup.shared_keys(student)
    if len(keys) < max(MIN_ANSWERS, min(ENOUGH_SHARED, len(student.rows) / 2)):
        keys = []
    scores = _same_prompt_scores(files, keys, found) if keys else {}
    scores["style"] = -np.log(distances[:, 0, 1:])
    base_scores = None
    for base in lineup.controls:
        control, theirs = [base, *lineup.candidates], sorted(set(keys) & set(lineup.shared_keys(base)))
        if keys and len(theirs) >= len(keys) / 2:
            base_scores = _same_prompt_scores(control, theirs, found)["echo"]
            scores["gain"] = _same_prompt_scores(files, theirs, found)["echo"] - base_scores
        else:
            base_scores = -np.log(_style_distances(control, found)[:, 0, 1:])
            scores["gain"] = scores["style"] - base_scores
    return Signals(scores, distances, len(keys), base_scores)


def _runs(tokens: Sequence[str], length: int) -> set[str]:
    return {" ".join(tokens[i : i + length]) for i in range(len(tokens) - length + 1)}


def _same_prompt_scores(
    files: Sequence[Answers], keys: list[int], found: Mapping[Answers, Patterns]
) -> dict[str, np.ndarray]:
    """Compute the echo and affinity scores on shared prompts. `files[0]` is the student."""
    resamples, others = keyed_weights(np.array(keys, np.uint64)), len(files) - 2

    def likeness(pairs: Iterable[tuple[sparse.csr_array, sparse.csr_array]]) -> np.ndarray:
        cosines = [(a * b).sum(1) / np.sqrt(np.maximum(a.sum(1) * b.sum(1), 1)) for a, b in pairs]
        return np.log(resamples @ np.stack(cosines, 1) + NO_OVERLAP)

    echo, affinity = [], []
    for kind in ("phrases", "templates"):
        ours, *theirs = (getattr(found[each], kind)[each.find(keys)] for each in files)
        used_once = sum(theirs[1:], theirs[0])
        used_once.data = (used_once.data == 1).astype(np.float32)
        echo.append(likeness((ours, one * used_once) for one in theirs))
        if others > 1:
            # If a pair's log-likeness is the sum of a term for each model, this is the candidate's term and a constant.
            common = [likeness((one, two) for two in theirs if two is not one).sum(1) / (others - 1) for one in theirs]
            affinity.append(likeness((ours, one) for one in theirs) - np.stack(common, 1))
    return {"echo": np.mean(echo, 0)} | ({"affinity": np.mean(affinity, 0)} if affinity else {})


def _style_distances(files: Sequence[Answers], found: Mapping[Answers, Patterns]) -> np.ndarray:
    """1 − the cosine between the files' rates of common patterns, each scaled by how much such a rate varies.

    Each dot product is between two disjoint halves of the prompts, so neither noise nor a shared prompt adds to it.
    """
    halves = [[np.flatnonzero(folds(each.keys, 2) == half) for half in (0, 1)] for each in files]
    resamples = [[keyed_weights(each.keys[rows]) for rows in both] for each, both in zip(files, halves, strict=True)]
    cosines = []
    for kind in ("templates", "frames"):
        matrices = _common_columns([getattr(found[each], kind) for each in files])
        first, second = (
            np.stack([w[half] @ x[rows[half]] for w, x, rows in zip(resamples, matrices, halves, strict=True)], 1)
            for half in (0, 1)
        )
        products = (first / ((first[0] + second[0]).mean(0) / 2 + NO_OVERLAP)) @ second.mT
        norms = np.sqrt(np.maximum(products.diagonal(0, 1, 2), 1e-9))
        cosines.append(np.minimum((products + products.mT) / 2 / norms[:, :, None] / norms[:, None], 1))
    return np.maximum(1 - np.mean(cosines, 0), NO_DISTANCE)


def _common_columns(matrices: Sequence[sparse.csr_array]) -> list[sparse.csr_array]:
    """Keep only the columns of recurring patterns, with each answer scaled to unit length."""
    whole = sparse.vstack(matrices, format="csr")
    _, columns, counts = np.unique(whole.indices, return_inverse=True, return_counts=True)
    sizes = np.diff(whole.indptr)
    values = np.repeat(np.maximum(sizes, 1).astype(np.float32) ** -0.5, sizes)
    common = np.argsort(-counts, kind="stable")[:MAX_HABITS]
    common = common[counts[common] >= max(3, len(sizes) / 400)]
    whole = sparse.csr_array((values, columns, whole.indptr), (len(sizes), len(counts)))[:, common]
    stops = np.cumsum([matrix.shape[0] for matrix in matrices])
    return [whole[stop - matrix.shape[0] : stop] for matrix, stop in zip(matrices, stops, strict=True)]
