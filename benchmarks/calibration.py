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
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax
from suspects import BLURRED, FITTED, HELD_OUT, MAKER, OPEN, PAPER, TAUGHT, Recipe, Workshop

from teachercache import TeacherCache
from teachercache.attribution.attribute_options import AttributeConfig
from teachercache.attribution.features.answers import Answers, read_answers
from teachercache.attribution.methods import logits
from teachercache.attribution.methods.gains import Openings, gain_signals
from teachercache.attribution.methods.similarity import Likeness, Profile, compare, profile
from teachercache.attribution.methods.verdict import FALSE_NAMES, Finding, Limits, Signals, judge, leads
from teachercache.evaluate.intervals import wilson
from teachercache.evaluate.scorer import Scorer
from teachercache.model.finding import ModelSource, find_model
from teachercache.runtime.terminal import print_table, say

LIMITS = Path(__file__).parents[1] / "attribution" / "methods" / "limits.json"
LINEUPS, SIZE = 100, 6
# Scoring under a model is slow, so the larger held-out students meet fewer candidates and prompts.
WEIGHED = [*PAPER, "claude-3-opus-20240229", "claude-instant-1.2", "gpt-4o-2024-05-13", "Yi-34B-Chat", "gemini-pro"]
PROMPTS = {True: 60, False: 40}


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


@dataclass(frozen=True)
class Case:
    """A suspect with its signals for any lineup, which is given as places in the pool."""

    suspect: Suspect
    pool: list[str]
    signals: Callable[[list[int]], Signals]

    def lineups(self, present: bool, size: int = SIZE) -> Iterator[tuple[list[str], Signals]]:
        """The teacher comes first. Without it, no model of its maker is there."""
        teacher, rng = self.suspect.teacher, random.Random(self.suspect.name)
        if present and teacher is None:
            return
        barred = None if present else MAKER.get(teacher or "", self.suspect.maker)
        others = [name for name in self.pool if name != teacher and MAKER[name] != barred]
        for _ in range(LINEUPS):
            names = [teacher] * present + rng.sample(others, size - present)
            if len({MAKER[name] for name in names}) > 1:
                yield names, self.signals([self.pool.index(name) for name in names])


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

    def weights(self, suspect: Suspect) -> Case:
        pool, base = list(MAKER) if suspect.fitted else WEIGHED, suspect.recipe.base

        def measure(model: str) -> Sequence[np.ndarray]:
            answered = (
                p for p in self.shop.prompts[TAUGHT:] if all(self.shop.answers(x).get(p, "").strip() for x in pool)
            )
            asked = [prompt.strip() for prompt in answered if len(prompt) < 90][: PROMPTS[suspect.fitted]]
            files = [replace(x, rows=[row for row in x.rows if row.prompt in asked]) for x in map(self.read, pool)]
            return [(openings := Openings(files)).logprobs(*self.scorer(model)), openings.keys]

        ours, keys = self.kept(f"weights-{suspect.name}", lambda: measure(suspect.name))
        theirs, _ = self.kept(f"weights-{base}", lambda: measure(self.shop.base(base)))
        return Case(suspect, pool, lambda places: gain_signals(ours[:, places], theirs[:, places], keys))


def fit(cases: Sequence[Case]) -> Limits:
    strangers, prominences, scores = defaultdict(list), defaultdict(list), []
    for case, size in ((case, size) for case in cases for size in range(2, SIZE + 1)):
        for names, signals in case.lineups(False, size):
            makers = np.array([MAKER[name] for name in names])
            strangers[len(set(makers)) - 1].append(leads(signals.scores[0], makers).max())
        for names, signals in case.lineups(True, size):
            prominences[len({MAKER[name] for name in names}) - 1].append(signals.prominence)
            scores += [signals.scores[0]] * (size == SIZE)
    sharpness = minimize_scalar(lambda x: -log_softmax(x * np.array(scores), 1)[:, 0].mean(), bounds=(0, 100)).x
    margins = [np.quantile(strangers[rivals], 1 - FALSE_NAMES) for rivals in range(1, SIZE)]
    floors = [np.quantile(prominences[rivals], 0.01) for rivals in range(1, SIZE)]
    return Limits(round(float(sharpness), 1), np.round(margins, 3).tolist(), np.round(floors, 3).tolist())


def _named(finding: Finding) -> bool:
    return finding.group is not None


# Whether the teacher is in the lineup, and what is counted, given the finding and the teacher.
RATES: dict[str, tuple[bool, Callable[[Finding, str], bool]]] = {
    "likeliest is the teacher": (True, lambda f, t: f.likeliest == t),
    "likeliest is of its maker": (True, lambda f, t: MAKER[f.likeliest] == MAKER[t]),
    "teacher or its group named": (True, lambda f, t: f.group == MAKER[t]),
    "wrong maker named, teacher there": (True, lambda f, t: _named(f) and f.group != MAKER[t]),
    "none of these, teacher there": (True, lambda f, t: f.outcome == "none"),
    "a name, teacher's maker missing": (False, lambda f, t: _named(f)),
    "chance under 10%, maker missing": (False, lambda f, t: f.chance < 0.1),
    "none of these, maker missing": (False, lambda f, t: f.outcome == "none"),
}


def report(title: str, cases: Sequence[Case], limits: Limits) -> None:
    found = {
        (case.suspect, present): [
            judge(signals, names, MAKER, limits=limits) for names, signals in case.lineups(present)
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


def report_logits(measurer: Measurer) -> None:
    """Each candidate's cache is of the same text."""
    texts, theirs = zip(
        *(logits.cached_guesses(TeacherCache.open(measurer.shop.out / f"{x}.cache")) for x in OPEN), strict=True
    )
    rows = []
    for name in OPEN:
        runs = [run for run in (f"{name}-base", f"{name}-logits", f"{name}-none") if measurer.shop.has(run)]
        ours = {run: logits.guesses_at(measurer.scorer(run)[0], texts[0], theirs[0]) for run in runs}
        for run in runs[1:]:
            rows.append([run, *logits.logit_signals(ours[run], ours[runs[0]], theirs, texts[0]).scores[0].tolist()])
    print_table(["partial correlation of", *OPEN], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, required=True, help="as given to suspects.py")
    parser.add_argument("--routes", nargs="+", default=["text", "habits", "weights", "logits"])
    parser.add_argument("--fit", action="store_true", help=f"replace {LIMITS.name}, and report on the fitted students")
    options = parser.parse_args()
    measurer = Measurer(shop := Workshop(options.data, options.out))
    for route in options.routes:
        if route == "logits":
            report_logits(measurer)
            continue
        cases = []
        for suspect in (each for each in SUSPECTS if each.fitted == options.fit):
            if suspect.recipe and not (shop.has(suspect.name) if route == "weights" else shop.answered(suspect.name)):
                say(f"Left out, because suspects.py has not made it: {suspect.name}")
            elif route != "weights":
                cases.append(measurer.text(suspect, route))
            elif suspect.recipe:
                cases.append(measurer.weights(suspect))
        limits = fit(cases) if options.fit else Limits(**json.loads(LIMITS.read_bytes())[route])
        if options.fit:
            table = json.loads(LIMITS.read_bytes()) | {route: limits._asdict()}
            LIMITS.write_text("{\n" + ",\n".join(f'  "{key}": {json.dumps(x)}' for key, x in table.items()) + "\n}\n")
        report(f"From {route}, on the {'fitted' if options.fit else 'held-out'} students", cases, limits)
        if route == "weights" and not options.fit:
            report_blurred(measurer, limits)


if __name__ == "__main__":
    main()
