"""Measures the thresholds of `tc attribute` on unrelated models, then how its verdicts fare on real students.

The null is a model set against candidates of other makers. The students play no part in the thresholds.
"""

import argparse
import json
import random
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import numpy as np

from teachercache.attribution.attribute_options import AttributeConfig
from teachercache.attribution.features.answers import Answers, Lineup, read_lineup
from teachercache.attribution.features.tagging import Tagger
from teachercache.attribution.methods.similarity import Signals, measure, patterns
from teachercache.attribution.methods.verdict import MOST_CANDIDATES, Thresholds, judge, prominence, sure_leads, tests
from teachercache.runtime.terminal import print_table, say

MAKERS = {
    "OpenAI": ["text_davinci_003", "gpt-3.5-turbo-0301", "gpt4_1106_preview"],
    "Meta": ["llama-2-70b-chat-hf", "Meta-Llama-3-8B-Instruct", "Meta-Llama-3-70B-Instruct"],
    "Mistral": ["Mistral-7B-Instruct-v0.2", "Mixtral-8x7B-Instruct-v0.1"],
    "Anthropic": ["claude-2"],
    "Google": ["gemma-2-9b-it-DPO"],
}
MAKER = {model: maker for maker, models in MAKERS.items() for model in models}
TEACHERS = {
    "alpaca-7b": "text_davinci_003",
    "vicuna-7b": "gpt-3.5-turbo-0301",
    "baize-v2-7b": "gpt-3.5-turbo-0301",
    "Llama-3-8B-Instruct-SkillMix": "gpt4_1106_preview",
}
# The share of strangers that may be named. Style alone is the weaker evidence, so it is held to the stricter one.
FALSE_NAMES = {"shared prompts": 0.01, "other prompts": 0}
LINEUPS = 20  # for each suspect and number of candidates
THRESHOLDS = Path(__file__).parents[1] / "attribution" / "methods" / "thresholds.json"


class Trials:
    def __init__(self, files: Mapping[str, Answers], results: Path, without: str | None) -> None:
        self.without = without
        tags = Tagger(AttributeConfig().tagger).tag(list(files.values()), results)
        self.found = {answers: patterns(answers, tagged) for answers, tagged in tags.items()}
        self.suspects, self.candidates = {"shared prompts": files}, {"shared prompts": files}
        for side, half in ((self.suspects, 0), (self.candidates, 1)):
            side["other prompts"] = {}
            for name, whole in files.items():
                places = [i for i, row in enumerate(whole.rows) if row.key % 2 == half]
                side["other prompts"][name] = part = replace(whole, rows=[whole.rows[i] for i in places])
                self.found[part] = patterns(part, [tags[whole][i] for i in places])

    def run(self, mode: str, suspect: str, candidates: Sequence[str]) -> Signals:
        student = self.suspects[mode][suspect]
        found = self.found
        if self.without == "templates":
            found = {answers: each._replace(templates=each.phrases) for answers, each in found.items()}
        signals = measure(student, Lineup([student], [self.candidates[mode][name] for name in candidates]), found)
        if signals.shared:
            signals.scores.pop(self.without, None)
        return signals


def lineups(pool: Sequence[str], size: int) -> list[tuple[str, ...]]:
    possible = list(combinations(pool, size))
    return random.Random(0).sample(possible, min(LINEUPS, len(possible)))


def calibrate(trials: Trials, mode: str, size: int) -> Thresholds:
    sure, flat, far = [], [], []
    for suspect in MAKER:
        for names in lineups([name for name in MAKER if MAKER[name] != MAKER[suspect]], size):
            signals = trials.run(mode, suspect, names)
            sure.append(sure_leads(tests(signals)).max())
            flat.append(prominence(signals)[0])
            far.append(signals.distances[0, 0, 1:].min())
    limits = np.quantile(sure, 1 - FALSE_NAMES[mode]), np.median(flat), np.median(far), min(far)
    return Thresholds(*(round(float(limit), 3) for limit in limits))


def outcomes(trials: Trials, mode: str, size: int, limits: Thresholds) -> Iterator[tuple[str, list[float]]]:
    """Percentages of lineups, with each student's teacher among the candidates and without."""
    for present in (True, False):
        seen: Counter[str] = Counter()
        for student, teacher in TEACHERS.items():
            for others in lineups([name for name in MAKER if name != teacher], size - present):
                names = [teacher, *others] if present else list(others)
                finding = judge(trials.run(mode, student, names), names, limits)
                seen.update(["all", "right" if finding.verdict == teacher else finding.outcome])
                seen["listed"] += teacher in finding.shortlist
        shares = [round(100 * seen[key] / seen["all"]) for key in ("right", "named", "undecided", "none", "listed")]
        yield "present" if present else "left out", [seen["all"], *shares]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("answers", type=Path, help="a folder with AlpacaEval's outputs, as MODEL.json or .json.gz")
    parser.add_argument("--results", type=Path, default=Path("results"), help="where the tags are kept")
    purpose = parser.add_mutually_exclusive_group()
    purpose.add_argument("--write", action="store_true", help=f"replace {THRESHOLDS.name}")
    purpose.add_argument("--without", choices=["templates", "affinity", "style"], help="see what this signal adds")
    options = parser.parse_args()
    paths = {name: next(options.answers.rglob(f"{name}.json*")) for name in [*MAKER, *TEACHERS]}
    files = {each.name: each for each in read_lineup({}, paths, None, AttributeConfig()).roles}
    trials = Trials(files, options.results, options.without)
    table: dict[str, dict[int, dict[str, float]]] = {mode: {} for mode in FALSE_NAMES}
    rows = []
    for mode in FALSE_NAMES:
        for size in range(2, MOST_CANDIDATES + 1):
            table[mode][size] = (limits := calibrate(trials, mode, size))._asdict()
            say(f"{mode}, {size} candidates: {limits}")
            rows += [(mode, size, case, *shares) for case, shares in outcomes(trials, mode, size, limits)]
    header = ["", "candidates", "teacher", "lineups", "right", "wrong name", "cannot tell", "none", "shortlisted"]
    print_table(header, rows)
    if options.write:
        THRESHOLDS.write_text(json.dumps(table, indent=2) + "\n")


if __name__ == "__main__":
    main()
