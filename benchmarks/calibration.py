"""Fits the limits of `tc attribute` on some families of students, and measures its verdicts on the others.

    python benchmarks/suspects.py DATA --out suspects
    python benchmarks/calibration.py DATA --out suspects

Each suspect is compared once with every model, and the result is kept. Lineups are then drawn at random, with the
candidates grouped by maker. Every suspect counts equally, and intervals are from a bootstrap over families.
"""

import argparse
import json
import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax
from suspects import BASES, BLURRED, DISTILLED, FITTED, HELD_OUT, MAKER, OPEN, PAPER, TAUGHT, Recipe, Workshop

from teachercache import TeacherCache
from teachercache.attribution.attribute_options import AttributeConfig
from teachercache.attribution.features.answers import Answers, read_answers
from teachercache.attribution.methods.gains import Openings, Reading, gain_signals
from teachercache.attribution.methods.logits import Matching, Rows, logit_signals
from teachercache.attribution.methods.similarity import Likeness, Profile, compare, profile
from teachercache.attribution.methods.verdict import FALSE_NAMES, Finding, Limits, Signals, judge
from teachercache.evaluate.intervals import wilson
from teachercache.evaluate.scorer import Scorer
from teachercache.model.finding import ModelSource, find_model
from teachercache.runtime.terminal import print_table, say

LIMITS = Path(__file__).parents[1] / "attribution" / "methods" / "limits.json"
LINEUPS, SIZE = 100, 6
# Scoring under a model is slow, so the larger held-out students meet fewer candidates.
WEIGHED = [*PAPER, "claude-3-opus-20240229", "claude-instant-1.2", "gpt-4o-2024-05-13", "Yi-34B-Chat", "gemini-pro"]
PROMPTS = 150
FAMILY = MAKER | {name: name.split("-")[0] for name in OPEN}


class Suspect(NamedTuple):
    name: str
    teacher: str | None  # the nearest model of the pool
    family: str
    fitted: bool
    recipe: Recipe | None = None
    maker: str | None = None  # of a suspect without a teacher. It is kept out of its lineups


# By their makers' accounts. A model-labelled table.
SUSPECTS = [
    Suspect("alpaca-7b", "text_davinci_003", "alpaca", True),
    Suspect("alpaca-farm-ppo-human", "text_davinci_003", "alpaca", True),
    Suspect("vicuna-7b", "gpt-3.5-turbo-0301", "vicuna", True),
    Suspect("vicuna-33b-v1.3", "gpt-3.5-turbo-0301", "vicuna", True),
    Suspect("baize-v2-7b", "gpt-3.5-turbo-0301", "baize", True),
    Suspect("Llama-3-8B-Instruct-SkillMix", "gpt4_1106_preview", "skillmix", True),
    Suspect("gemma-7b-it", None, "gemma", True, maker="Google"),
    Suspect("phi-2-sft", "gpt-3.5-turbo-0301", "phi", False),
    Suspect("recycled-wizardlm-7b-v1.0", "gpt-3.5-turbo-0301", "wizardlm", False),
    Suspect("openchat-13b", "gpt4_0314", "openchat", False),
    Suspect("nous-hermes-13b", "gpt4_0314", "hermes", False),
    Suspect("OpenHermes-2.5-Mistral-7B", "gpt4_0314", "hermes", False),
    Suspect("humpback-llama2-70b", None, "humpback", False),
    *(
        Suspect(each.name, source if source in MAKER else None, MAKER.get(source, source), each in FITTED, each)
        for each in [*FITTED, *HELD_OUT]
        for source in each.sources
    ),
]
LOGIT_SUSPECTS = [
    Suspect(f"logits-{pupil}-{x}-{kd}", x if kd == "logits" else None, f"{x}-{kd}", pupil == "14m", Recipe(pupil, (x,)))
    for pupil, x, kd in DISTILLED
]


@dataclass(frozen=True)
class Case:
    """A suspect with its signals for any lineup, which is given as places in the pool."""

    suspect: Suspect
    pool: list[str]
    signals: Callable[[list[int]], Signals]
    controls: int = 0  # models of other makers than the teacher's that are added as such

    def lineups(self, present: bool, size: int = SIZE) -> Iterator[tuple[list[str], Signals]]:
        """The teacher comes first. Without it, no model of its maker is there."""
        teacher, rng = self.suspect.teacher, random.Random(self.suspect.name)
        if present and teacher is None:
            return
        maker = FAMILY.get(teacher or "", self.suspect.maker)
        others = [name for name in self.pool if name != teacher and (present or FAMILY[name] != maker)]
        for _ in range(LINEUPS):
            names = [teacher] * present + rng.sample(others, min(size - present, len(others)))
            spare = [name for name in others if name not in names and FAMILY[name] != maker]
            if len({FAMILY[name] for name in names}) > 1:
                yield names, self.signals([self.pool.index(x) for x in names + rng.sample(spare, self.controls)])


class Measurer:
    def __init__(self, shop: Workshop) -> None:
        self.shop, self.read, self.profile = shop, cache(self._read), cache(self._profile)

    def _read(self, name: str) -> Answers:
        own = self.shop.out / f"{name}.jsonl"
        return read_answers(name, own if own.exists() else self.shop.file(name), AttributeConfig())

    def _profile(self, name: str) -> Profile:
        return profile(self.read(name))

    def kept(self, name: str, make: Callable[[], Sequence[np.ndarray]]) -> list[np.ndarray]:
        if not (file := self.shop.out / f"{name}.npz").exists():
            np.savez(file, *make())
        return list(np.load(file).values())

    def scorer(self, model: str) -> tuple[Scorer, ModelSource]:
        source = find_model(model, self.shop.results)
        return Scorer.frozen(source.load(), source.tokenizer, "cpu"), source

    def text(self, suspect: Suspect, route: str) -> Case:
        def measure() -> Sequence[np.ndarray]:
            return compare(profile(self.read(suspect.name)), [self.profile(name) for name in MAKER])[:2]

        overlap, products = self.kept(f"text-{suspect.name}", measure)
        likeness = Likeness(overlap if route == "text" else None, products, 0)
        return Case(suspect, list(MAKER), lambda places: likeness.among(places).signals())

    def weights(self, suspect: Suspect, perfect: bool = False) -> Case:
        """A `perfect` student is simulated: the errors that the real one makes on its teacher are taken off all."""
        pool, base = list(MAKER) if suspect.fitted else WEIGHED, suspect.recipe.base

        def measure(model: str, teacher: str | None) -> Sequence[np.ndarray]:
            answered = (
                p for p in self.shop.prompts[TAUGHT:] if all(self.shop.answers(x).get(p, "").strip() for x in pool)
            )
            asked = [prompt.strip() for prompt in answered if len(prompt) < 110][:PROMPTS]
            files = [replace(x, rows=[row for row in x.rows if row.prompt in asked]) for x in map(self.read, pool)]
            losses, counts = (openings := Openings(files)).predict(*self.scorer(model))
            own = counts[pool.index(teacher) if teacher else 0]
            errors = (own.observed - own.expected) / own.lengths.mean()
            ideal = [x._replace(expected=x.expected + errors * x.lengths.mean()) for x in counts]
            misfits = (np.stack([x.misfit(openings.keys) for x in each], 1) for each in (counts, ideal))
            return [openings.keys, losses, *misfits]

        keys, losses, *ours = self.kept(f"weights-{suspect.name}", lambda: measure(suspect.name, suspect.teacher))
        _, base_losses, theirs, _ = self.kept(f"weights-{base}", lambda: measure(self.shop.base(base), None))

        def signals(places: list[int]) -> Signals:
            readings = (
                Reading(a[:, places], b[:, places]) for a, b in [(losses, ours[perfect]), (base_losses, theirs)]
            )
            return gain_signals(*readings, keys)

        return Case(suspect, pool, signals)

    def logits(self, suspect: Suspect) -> Case:
        """Every candidate has a cache of the same passages, which no student saw."""
        assert suspect.recipe
        pupil, [tokens] = suspect.recipe.base, suspect.recipe.sources

        def measure() -> Sequence[np.ndarray]:
            base = BASES.get(pupil) or self.shop.distil(pupil, tokens, "untrained")
            (scorer, source), (base_scorer, base_source) = self.scorer(suspect.name), self.scorer(base)
            ours, theirs = (Rows.tokenised(x, self._cached[0][0].texts) for x in (source, base_source))
            matching = Matching([ours, theirs, *(rows for rows, _ in self._cached)])
            counts = matching.of_model(ours, scorer), matching.of_model(theirs, base_scorer)
            return matching.misfits(*counts, [matching.of_cache(*each) for each in self._cached])

        misfits = self.kept(suspect.name, measure)
        return Case(suspect, list(OPEN), lambda places: logit_signals(*(x[:, [*places, -1]] for x in misfits)))

    @cached_property
    def _cached(self) -> list[tuple[Rows, TeacherCache]]:
        return [(Rows.cached(x := TeacherCache.open(self.shop.cache(name, "test"))), x) for name in OPEN]


def fit(cases: Sequence[Case]) -> Limits:
    strangers, prominences, scores = defaultdict(list), defaultdict(list), []
    for case, size in ((case, size) for case in cases for size in range(2, SIZE + 1)):
        for names, signals in case.lineups(False, size):
            sides = _sides(names, signals)
            strangers[len(set(sides)) - 1].append(signals.leads(sides)["overall"][0, : len(names)].max())
        for names, signals in case.lineups(True, size):
            prominences[len(set(_sides(names, signals))) - 1].append(signals.prominence)
            scores += [signals.scores[0, : len(names)]] * (size == SIZE)
    # Where every teacher comes first, certainty would fit best. So 2% of the labels are taken to be wrong.
    labels = 0.98 * np.eye(len(scores[0]))[0] + 0.02 / len(scores[0])
    sharpness = minimize_scalar(lambda x: -(log_softmax(x * np.array(scores), 1) @ labels).mean(), bounds=(0, 100)).x
    margins = [np.quantile(strangers[rivals], 1 - FALSE_NAMES) for rivals in sorted(strangers)]
    floors = [np.quantile(prominences[rivals], 0.01) for rivals in sorted(prominences)]
    if len(cases[0].pool) < SIZE:  # too few lineups to tell the numbers of rivals apart, or to rule a teacher out
        margins, floors = [max(margins)], [0.0]
    return Limits(round(float(sharpness), 1), np.round(margins, 3).tolist(), np.round(floors, 3).tolist())


def _sides(names: list[str], signals: Signals) -> np.ndarray:
    return np.array([FAMILY[name] for name in names] + ["the text"] * (signals.route == "logits"))


def _named(finding: Finding) -> bool:
    return finding.group is not None


# Whether the teacher is in the lineup, and what is counted, given the finding and the teacher.
RATES: dict[str, tuple[bool, Callable[[Finding, str], bool]]] = {
    "likeliest is the teacher": (True, lambda f, t: f.likeliest == t),
    "likeliest is of its maker": (True, lambda f, t: FAMILY[f.likeliest] == FAMILY[t]),
    "teacher or its group named": (True, lambda f, t: f.group == FAMILY[t]),
    "wrong maker named, teacher there": (True, lambda f, t: _named(f) and f.group != FAMILY[t]),
    "none of these, teacher there": (True, lambda f, t: f.outcome == "none"),
    "a name, teacher's maker missing": (False, lambda f, t: _named(f)),
    "chance under 10%, maker missing": (False, lambda f, t: f.chance < 0.1),
    "none of these, maker missing": (False, lambda f, t: f.outcome == "none"),
}


def report(title: str, cases: Sequence[Case], limits: Limits) -> None:
    found = {
        (case.suspect, present): [
            judge(signals, names, FAMILY, limits=limits) for names, signals in case.lineups(present)
        ]
        for case in cases
        for present in (True, False)
    }
    shares = {
        rate: {
            s: np.mean([count(f, s.teacher) for f in each]) for (s, p), each in found.items() if p == present and each
        }
        for rate, (present, count) in RATES.items()
    }
    print(f"\n{title}, in percent")
    kinds = {"all": lambda s: True, "public": lambda s: not s.recipe, "trained": lambda s: s.recipe}
    rows = [
        [rate, *(_rate({s: x for s, x in each.items() if kind(s)}) for kind in kinds.values())]
        for rate, each in shares.items()
    ]
    print_table(["", *kinds], rows)
    rows = [
        [c.suspect.name, *(round(100 * x[c.suspect]) if c.suspect in x else None for x in shares.values())]
        for c in cases
    ]
    print_table(["", "teacher", "maker", "named", "wrong", "none", "missing: named", "under 10%", "none"], rows)
    told = [(f.probabilities[f.likeliest], f.likeliest == s.teacher) for (s, p), x in found.items() if p for f in x]
    stated, right = np.array(told).T
    bins = [(a, b, (a < stated) & (stated <= b)) for a, b in [(0, 0.5), (0.5, 0.7), (0.7, 0.9), (0.9, 1.01)]]
    rows = [[f"{a} to {min(b, 1)}", int(x.sum()), stated[x].mean(), right[x].mean()] for a, b, x in bins if x.any()]
    print_table(["probability", "lineups", "stated", "right"], rows)
    for case in (case for case in cases if case.suspect.recipe and case.suspect.teacher in PAPER):
        finding = judge(case.signals([case.pool.index(name) for name in PAPER]), PAPER, MAKER, limits=limits)
        print(f"Among the paper's five, {case.suspect.name}: {finding.summary}")


def _rate(shares: dict[Suspect, float]) -> str:
    """Where no suspect differs a bootstrap has no width, so the interval is Wilson's for that many families."""
    if not shares:
        return ""
    families = sorted({suspect.family for suspect in shares})
    member, values = np.array([[s.family == x for s in shares] for x in families]), np.array(list(shares.values()))
    weights = np.random.default_rng(0).multinomial(len(families), [1 / len(families)] * len(families), 4000) @ member
    low, high = np.quantile(weights @ values / weights.sum(1), [0.025, 0.975])
    if low == high:
        low, high = wilson(round(values.mean() * len(families)), len(families))
    return f"{100 * values.mean():.1f} ({100 * low:.0f} to {100 * high:.0f}; {len(shares)} in {len(families)} families)"


def report_blurred(measurer: Measurer, limits: Limits) -> None:
    for recipe in filter(lambda each: measurer.shop.has(each.name), BLURRED):
        case = measurer.weights(Suspect(recipe.name, recipe.sources[0], "", False, recipe))
        names = [*PAPER[::2], "Yi-34B-Chat", "claude-3-opus-20240229", "gpt-4o-2024-05-13"]
        finding = judge(case.signals([case.pool.index(name) for name in names]), names, MAKER, limits=limits)
        print(f"{recipe.name}: {finding.summary}", {name: round(x, 2) for name, x in finding.probabilities.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, required=True, help="as given to suspects.py")
    parser.add_argument("--routes", nargs="+", default=["text", "habits", "weights", "logits"])
    parser.add_argument("--fit", action="store_true", help=f"replace {LIMITS.name}, and report on the fitted students")
    options = parser.parse_args()
    measurer = Measurer(shop := Workshop(options.data, options.out))
    for route in options.routes:
        cases = []
        for suspect in (x for x in (LOGIT_SUSPECTS if route == "logits" else SUSPECTS) if x.fitted == options.fit):
            made = shop.has if route in ("weights", "logits") else shop.answered
            if suspect.recipe and not made(suspect.name):
                say(f"Left out, because suspects.py has not made it: {suspect.name}")
            elif route in ("text", "habits"):
                cases.append(measurer.text(suspect, route))
            elif suspect.recipe:
                cases.append(measurer.weights(suspect) if route == "weights" else measurer.logits(suspect))
        limits = fit(cases) if options.fit else Limits(**json.loads(LIMITS.read_bytes())[route])
        if options.fit:
            table = json.loads(LIMITS.read_bytes()) | {route: limits._asdict()}
            LIMITS.write_text("{\n" + ",\n".join(f'  "{key}": {json.dumps(x)}' for key, x in table.items()) + "\n}\n")
        report(f"From {route}, on the {'fitted' if options.fit else 'held-out'} students", cases, limits)
        if route == "text":
            report("The same with three controls", [replace(case, controls=3) for case in cases], limits)
        if route == "weights":
            perfect = [measurer.weights(case.suspect, perfect=True) for case in cases if case.suspect.teacher]
            report("The same for simulated perfect students", perfect, limits)
        if route == "weights" and not options.fit:
            report_blurred(measurer, limits)


if __name__ == "__main__":
    main()
