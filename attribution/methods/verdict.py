"""Turn scores into a verdict. The thresholds (thresholds.json) are the scores that unrelated models reach."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from importlib.resources import files
from itertools import chain, combinations
from typing import Literal, NamedTuple

import numpy as np

from teachercache.attribution.methods.similarity import Signals
from teachercache.evaluate.intervals import interval

MOST_CANDIDATES = 5  # that thresholds are known for. They fall as candidates are added, so these serve for more
PLAIN_TESTS = ("echo", "style")  # correct for nothing. The others can overcorrect, so they rule nobody out


class Thresholds(NamedTuple):
    """The limits of a verdict. benchmarks/calibration.py measures them by number of candidates and prompt sharing."""

    margin: float  # the lead that a stranger seldom reaches
    flat: float  # how far a stranger's best candidate usually stands above its middle one
    far: float  # how far a stranger usually is from its nearest candidate
    alike: float  # the least distance between two strangers

    @classmethod
    def known(cls, signals: Signals) -> "Thresholds":
        table = json.loads((files("teachercache.attribution.methods") / "thresholds.json").read_bytes())
        candidates = min(signals.scores["style"].shape[1], MOST_CANDIDATES)
        return cls(**table["shared prompts" if signals.shared else "other prompts"][str(candidates)])


@dataclass(frozen=True)
class Evidence:
    test: str
    candidate: str
    lead: float  # over the best other candidate
    low: float
    high: float


@dataclass(frozen=True)
class Finding:
    outcome: Literal["named", "undecided", "none"]
    verdict: str | None
    shortlist: list[str]  # the likeliest first
    summary: str
    too_alike: list[tuple[str, str]]
    margin: float  # that a candidate's overall lead must pass, with its interval above 0
    evidence: list[Evidence]


def leads(scores: np.ndarray) -> np.ndarray:
    """Each score minus the best of the others, along the last axis."""
    second, best = np.moveaxis(np.sort(scores)[..., -2:, None], -2, 0)
    return scores - np.where(scores == best, second, best)


def tests(signals: Signals) -> dict[str, np.ndarray]:
    """Each candidate's lead in each test, plus `overall`, the minimum of those leads."""
    each = {test: leads(scores) for test, scores in signals.scores.items()}
    if not signals.shared:
        between = signals.distances[:, 1:, 1:] + np.diag(np.full(signals.distances.shape[1] - 1, np.inf))
        each["closeness"] = np.log(between.min(2) / signals.distances[:, 0, 1:])
    return each | {"overall": np.min(list(each.values()), 0)}


def sure_leads(each: dict[str, np.ndarray]) -> np.ndarray:
    """Each candidate's overall lead, or 0 where its interval reaches down to 0."""
    return np.where(interval(each["overall"])[0] > 0, each["overall"][0], 0)


def prominence(signals: Signals) -> np.ndarray:
    """How far the best candidate's score is above the median of the others."""
    scores = _plain(signals)
    above = [scores[..., i] - np.median(np.delete(scores, i, -1), -1) for i in range(scores.shape[-1])]
    return np.max(np.min(above, 1), 0)


def judge(signals: Signals, names: Sequence[str], limits: Thresholds) -> Finding:
    each, distances = tests(signals), signals.distances
    sure = sure_leads(each)
    alike = [(a, b) for (i, a), (j, b) in combinations(enumerate(names, 1), 2) if distances[0, i, j] < limits.alike]
    finding = partial(Finding, too_alike=alike, margin=limits.margin, evidence=_evidence(each, names))

    name = names[int(sure.argmax())]
    if sure.max() > limits.margin and not any(name in pair for pair in alike):
        summary = (
            f"The evidence points to {name}. It leads in every test, by more than an unrelated model usually does."
        )
        return finding("named", name, [name], summary)

    unbeaten = _unbeaten(_plain(signals), names, limits.margin)
    twins = [pair for pair in alike if set(pair) & set(unbeaten)]
    flat = interval(prominence(signals))[1] < limits.flat
    far = interval(distances[:, 0, 1:])[0].min() > limits.far
    if flat and far and not sure.any() and not twins:
        summary = (
            "None of these. The student is far from every candidate and leans to none: its teacher is another model, "
            "or left no trace in its text."
        )
        return finding("none", None, [], summary)

    shortlist = list(dict.fromkeys([*unbeaten, *chain(*twins)]))
    notes = [f"{a} and {b} write too much alike to be told apart." for a, b in twins]
    if signals.base_scores is not None and names[signals.base_scores[0].argmax()] == shortlist[0]:
        notes.append(f"The base model also leans to {shortlist[0]}.")
    return finding("undecided", None, shortlist, " ".join([_cannot_tell(shortlist, names), *notes]))


def judge_closed_set(scores: np.ndarray, scored: Sequence[str], names: Sequence[str]) -> Finding:
    """Name the candidate with the best mean score, if its lead is significant. Unscored ones stay shortlisted."""
    evidence = _evidence({"overall": leads(scores)}, scored) if len(scored) > 1 else []
    shortlist = _unbeaten(scores[None], scored, 0) + [name for name in names if name not in scored]
    if len(shortlist) > 1:
        return Finding("undecided", None, shortlist, _cannot_tell(shortlist, names), [], 0, evidence)
    summary = (
        f"{shortlist[0]} scores highest. This method assumes that one of the candidates is the teacher, and often "
        "picks a look-alike: do not act on it alone."
    )
    return Finding("named", shortlist[0], shortlist, summary, [], 0, evidence)


def _plain(signals: Signals) -> np.ndarray:
    return np.stack([signals.scores[test] for test in PLAIN_TESTS if test in signals.scores])


def _unbeaten(scores: np.ndarray, names: Sequence[str], margin: float) -> list[str]:
    """The candidates that no rival surely beats by the margin in all of these (tests, resamples, candidates)."""
    beaten = interval((scores[..., :, None] - scores[..., None, :]).min(0))[0].max(0) > margin
    return [names[i] for i in np.argsort(-scores[:, 0].mean(0), kind="stable") if not beaten[i]]


def _evidence(each: dict[str, np.ndarray], names: Sequence[str]) -> list[Evidence]:
    return [
        Evidence(test, name, *estimate)
        for test, values in each.items()
        for name, estimate in zip(names, np.vstack([values[0], interval(values)]).T.tolist(), strict=True)
    ]


def _cannot_tell(shortlist: Sequence[str], names: Sequence[str]) -> str:
    if len(shortlist) == 1:
        return f"Cannot tell. {shortlist[0]} is the nearest candidate, but an unrelated model can come as near."
    if len(shortlist) == len(names):
        return "Cannot tell. No candidate can be ruled out."
    return f"Cannot tell. If the teacher is a candidate, it is probably {' or '.join(shortlist)}."
