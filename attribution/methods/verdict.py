"""From scores to a ranking, and to a name only where the suspect's rank among its controls allows one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from teachercache.evaluate.intervals import interval

LEVEL = 0.05
FEWEST_CONTROLS = 19  # with which a p-value can reach LEVEL

# (resamples, candidates) scores by test, higher where a suspect is more alike. The last test, "overall", ranks.
Tests = dict[str, np.ndarray]


class Weighing(NamedTuple):
    """What the route from weights finds."""

    tests: list[Tests]  # of the suspect, then of its controls
    prompts: int
    fingerprints: list[str]  # of those models, then of the base


@dataclass(frozen=True)
class Evidence:
    test: str
    candidate: str
    lead: float  # over the best candidate outside its group
    low: float
    high: float


@dataclass(frozen=True)
class Finding:
    likeliest: str  # if the teacher is among the candidates
    shortlist: list[str]  # those that no other surely beats, the likeliest first
    scores: dict[str, float]  # the highest first
    p_value: float | None  # None without controls
    outcome: Literal["named", "group", "undecided"]
    verdict: str | None  # the candidate that is named
    group: str | None  # that is named, or that holds only the named candidate
    summary: str
    evidence: list[Evidence]


def judge(
    tests: Tests,
    names: Sequence[str],
    groups: Mapping[str, str],
    controls: Sequence[Tests] = (),
    base: Tests | None = None,
) -> Finding:
    """Rank the candidates, and test the first one's lead. `groups` gives the group of each candidate that has one.

    A suspect that learnt from no candidate is as likely as any of its controls to have the largest lead, so its rank
    among them is a p-value. Each control brings the lead of its own likeliest candidate, which pays for the choice
    of the suspect's. The base model can only raise the p-value.
    """
    rivals = np.array([[groups.get(one, (one,)) != groups.get(other, (other,)) for other in names] for one in names])

    def leads(scores: np.ndarray) -> np.ndarray:
        return scores - np.where(rivals, scores[..., None, :], -np.inf).max(-1)

    evidence = []
    for test, values in tests.items():
        ahead = leads(values)
        estimates = np.vstack([ahead[0], interval(ahead)]).T.tolist()
        evidence += [Evidence(test, name, *row) for name, row in zip(names, estimates, strict=True)]

    scores = tests["overall"]
    order = np.argsort(-scores[0], kind="stable")
    best = order[0]
    beaten = interval(scores[:, :, None] - scores[:, None])[0].max(0) > 0
    shortlist = [names[i] for i in order if i == best or not beaten[i]]
    notes = [f"If the teacher is among these, it is likeliest {names[best]}."]
    if len(shortlist) > 1:
        notes.append(f"It could as well be {' or '.join(shortlist[1:])}.")
    if base and not rivals[best, base["overall"][0].argmax()]:
        notes.append("The base model leans the same way.")

    p_value = None
    if controls:
        others = [*controls, base] if base else controls
        # Written so that a tie or a NaN counts against a name.
        as_large = sum(not leads(each["overall"][0]).max() < leads(scores[0])[best] for each in others)
        p_value = min((1 + as_large) / (1 + len(controls)), 1.0)

    outcome: Literal["named", "group", "undecided"] = "undecided"
    if p_value is None:
        notes.append("Resemblance is no proof: unrelated models write alike, and some candidate always comes first.")
    elif p_value > LEVEL:
        notes.append(f"Resemblance is no proof, and this one is within chance among the controls (p = {p_value:.2g}).")
    else:
        # The lead is over other groups, so it says nothing of which member taught.
        outcome = "named" if rivals[best].sum() == len(names) - 1 else "group"
        accused = names[best] if outcome == "named" else groups[names[best]]
        notes.insert(0, f"The evidence points to {accused} (p = {p_value:.2g}, from {len(controls)} controls).")
        notes.append("That holds only if the controls are like the suspect. A close relative would look the same.")
    if len(controls) < FEWEST_CONTROLS:
        notes.append(
            f"To test it, give {FEWEST_CONTROLS} or more models like the suspect that learnt from no candidate, each "
            "as --control. A lead above all of theirs would be evidence."
        )
    return Finding(
        likeliest=names[best],
        shortlist=shortlist,
        scores={names[i]: float(scores[0, i]) for i in order},
        p_value=p_value,
        outcome=outcome,
        verdict=names[best] if outcome == "named" else None,
        group=None if outcome == "undecided" else groups.get(names[best]),
        summary=" ".join(notes),
        evidence=evidence,
    )
