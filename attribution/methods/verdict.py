"""Turn scores into a verdict. One rule serves every route, with limits (limits.json) that a benchmark measures."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Literal, NamedTuple

import numpy as np
from scipy.special import softmax

from teachercache.evaluate.intervals import interval, keyed_weights

FALSE_NAMES = 0.01  # the share of suspects without their teacher in the lineup whose lead passes the margin
TAIL = 1.3  # the Weibull shape of such leads: a tenth of them pass 0.6 of the margin
LEAST_CHANCE = 0.001  # the trials are too few to support a lower one
SURE = 0.9  # the share of its group's probability that one member needs, to be named alone
SHORTLIST = 0.95  # the probability that the shortlist holds
RESAMPLES = 50


class Signals(NamedTuple):
    """Arrays are (resamples, candidates and then controls), and higher where the student is more alike."""

    route: str  # its key in limits.json
    scores: np.ndarray  # which decide
    tests: dict[str, np.ndarray]  # what they are made of
    shared: int = 0  # the prompts or texts on which the models were compared one to one
    leaning: np.ndarray | None = None  # for the verdict `none`, in place of the scores
    base: np.ndarray | None = None  # the scores that the base model's answers get

    @property
    def prominence(self) -> float:
        """How far the best model stands above the median one."""
        values = (self.scores if self.leaning is None else self.leaning)[0]
        return float(values.max() - np.median(values))

    def leads(self, sides: np.ndarray) -> dict[str, np.ndarray]:
        """The leads in each test, and last the `overall` ones, which decide."""
        each, overall = {test: leads(x, sides) for test, x in self.tests.items()}, leads(self.scores, sides)
        if self.base is not None:  # what the base model had already is no evidence
            each["gain"] = leads(self.scores - self.base, sides)
            overall = np.minimum(overall, each["gain"])
        return each | {"overall": overall}


class Limits(NamedTuple):
    """The lists are by the number of rivals, from 1. Leads fall as rivals are added, so the last serves for more."""

    sharpness: float  # turns scores into log-probabilities
    margins: list[float]  # the lead that FALSE_NAMES of the suspects reach without their teacher
    floors: list[float]  # the prominence that all but 1% of the suspects reach with their teacher there


@cache
def known_limits(route: str) -> Limits:
    return Limits(**json.loads((files("teachercache.attribution.methods") / "limits.json").read_bytes())[route])


@dataclass(frozen=True)
class Evidence:
    test: str
    candidate: str
    lead: float  # over the best model outside its group
    low: float
    high: float


@dataclass(frozen=True)
class Finding:
    outcome: Literal["named", "group", "undecided", "none"]
    verdict: str | None
    shortlist: list[str]  # the likeliest first
    summary: str
    too_alike: list[tuple[str, str]]
    margin: float  # that a candidate's overall lead must pass, with its interval above 0
    evidence: list[Evidence]
    likeliest: str
    probabilities: dict[str, float]  # of each candidate, if the teacher is among them
    group: str | None  # that is named, or that holds the named candidate
    chance: float | None  # of so large a lead, if the teacher's group is not among them


def resampling(keys: np.ndarray) -> np.ndarray:
    """(1 + RESAMPLES, n) weights: equal ones, then those of a bootstrap. They are enough for a standard error."""
    return keyed_weights(keys)[: 1 + RESAMPLES]


def leads(scores: np.ndarray, sides: np.ndarray) -> np.ndarray:
    """Each score minus the best score of another side, along the last axis."""
    return scores - np.where(sides[:, None] != sides, scores[..., None, :], -np.inf).max(-1)


def judge(
    signals: Signals,
    names: Sequence[str],
    groups: Mapping[str, str],
    too_alike: Sequence[tuple[str, str]] = (),
    limits: Limits | None = None,
) -> Finding:
    """`groups` gives the group of each candidate that has one. A control, or a candidate without one, stands alone."""
    limits, scores, size = limits or known_limits(signals.route), signals.scores, len(names)
    sides = _sides(scores.shape[1], names, groups)
    rivals = min(len(set(sides)) - 1, len(limits.margins))
    margin, floor = limits.margins[rivals - 1], limits.floors[rivals - 1]

    each = signals.leads(sides)
    lead, low, _ = _estimates(each["overall"])
    evidence = [row for test, values in each.items() for row in _evidence(test, names, _estimates(values))]

    odds = softmax(limits.sharpness * scores[:, :size], -1).mean(0)
    order = np.argsort(-odds, kind="stable")
    best, likeliest = order[0], names[order[0]]
    shortlist = [names[i] for i in order[: np.searchsorted(odds[order].cumsum(), SHORTLIST) + 1]]
    chance = max(FALSE_NAMES ** ((max(float(lead[best]), 0) / margin) ** TAIL), LEAST_CHANCE)
    members = [i for i in order if sides[i] == sides[best]]

    first = f"If the teacher is among these, it is likeliest {likeliest} ({percent(odds[best])})."
    rate = f"Without the teacher in the lineup, a lead this large came up in {percent(chance)} of trials."
    outcome: Literal["named", "group", "undecided", "none"] = "undecided"
    if lead[best] > margin and low[best] > 0:
        if odds[best] >= SURE * odds[members].sum():
            outcome, shortlist = "named", [likeliest]
            summary = f"The evidence points to {likeliest}. {first} {rate} A close relative would look the same."
        else:
            outcome, shortlist = "group", [names[i] for i in members]
            summary = f"The evidence points to {groups[likeliest]}, but not to one of its models. {first} {rate}"
    elif (low[size:] > margin).any():
        outcome, shortlist = "none", []
        summary = f"None of these. The student is much nearer to a control than to any candidate. {first}"
    elif signals.prominence < floor:
        outcome, shortlist = "none", []
        summary = f"None of these. The student leans to no candidate: its teacher is missing, or left no trace. {first}"
    else:
        notes = [f"Cannot tell whether the teacher is a candidate. {first}"]
        if lead[best] > margin:
            notes.append("Its lead is large but uncertain: give more answers.")
        elif scores[0].argmax() >= size:
            notes.append("A control scores higher than every candidate.")
        elif signals.base is not None and signals.base[0].argmax() == best:
            notes.append(f"The base model also leans to {likeliest}.")
        else:
            notes.append(f"{rate} A name needs under {FALSE_NAMES:.0%}.")
        for a, b in too_alike:
            if likeliest in (a, b) and sides[names.index(a)] != sides[names.index(b)]:
                notes.append(f"{a} and {b} write too much alike to be told apart: put them in one --group.")
        summary = " ".join(notes)
    return Finding(
        outcome,
        likeliest if outcome == "named" else None,
        shortlist,
        summary,
        list(too_alike),
        margin,
        evidence,
        likeliest,
        {names[i]: float(odds[i]) for i in order},
        groups.get(likeliest) if outcome in ("named", "group") else None,
        chance,
    )


def judge_closed_set(scores: np.ndarray, scored: Sequence[str], names: Sequence[str]) -> Finding:
    """Name the candidate with the best mean score, if its lead is significant. Unscored ones stay shortlisted.

    A candidate's probability is the share of the resamples that it wins.
    """
    evidence = []
    if len(scored) > 1:
        ahead = leads(scores, np.arange(len(scored)))
        evidence = _evidence("overall", scored, np.vstack([ahead[0], interval(ahead)]))
    order, beaten = np.argsort(-scores[0], kind="stable"), interval(scores[:, :, None] - scores[:, None])[0].max(0) > 0
    unscored, likeliest = [name for name in names if name not in scored], scored[order[0]]
    shortlist = [scored[i] for i in order if not beaten[i]] + unscored
    wins = scores == scores.max(1, keepdims=True)
    shares = (wins / wins.sum(1, keepdims=True)).mean(0)
    odds = {scored[i]: float(shares[i]) for i in order} | dict.fromkeys(unscored, 0.0)
    if len(shortlist) > 1:
        summary = f"Cannot tell. {likeliest} scores highest, but it could as well be {' or '.join(shortlist[1:])}."
        return Finding("undecided", None, shortlist, summary, [], 0, evidence, likeliest, odds, None, None)
    summary = (
        f"{likeliest} scores highest. This method assumes that one of the candidates is the teacher, and often "
        "picks a look-alike: do not act on it alone."
    )
    return Finding("named", likeliest, shortlist, summary, [], 0, evidence, likeliest, odds, None, None)


def percent(share: float) -> str:
    """The calibration is too coarse for more digits."""
    return "under 1%" if share < 0.01 else "over 99%" if share > 0.99 else f"{share:.0%}"


def _sides(models: int, names: Sequence[str], groups: Mapping[str, str]) -> np.ndarray:
    """A number for each candidate and control, which the members of a group share."""
    sides, theirs = np.arange(models), [groups.get(name) for name in names]
    sides[: len(names)] = [i if group is None else theirs.index(group) for i, group in enumerate(theirs)]
    return sides


def _estimates(values: np.ndarray) -> np.ndarray:
    """The sample's own value, and the ends of its 95% interval."""
    error = 1.96 * values[1:].std(0, ddof=1)
    return np.stack([values[0], values[0] - error, values[0] + error])


def _evidence(test: str, names: Sequence[str], estimates: np.ndarray) -> list[Evidence]:
    return [Evidence(test, name, *row) for name, row in zip(names, estimates.T[: len(names)].tolist(), strict=True)]
