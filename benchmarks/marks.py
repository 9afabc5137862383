"""What a mark costs, what it outlives, and how often it is found where it is not.

    python benchmarks/marks.py TEXT OTHER_TEXT --work FOLDER

Each text has a sentence or a paragraph on a line. The same command resumes.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer

from teachercache import CacheConfig, build_cache
from teachercache.attribution import AttributeConfig
from teachercache.attribution.methods.mark_test import Counts, expected_counts, judge_mark, leanings, word_counts
from teachercache.evaluate import EvalConfig, evaluate
from teachercache.generation import GenerateConfig, generate
from teachercache.model.marks import Mark
from teachercache.train import ShrinkConfig, TrainConfig, export, shrink, train

TEACHER = "openai-community/gpt2"
SMALL = "distilbert/distilgpt2"
OTHER_TOKENIZER = "HuggingFaceTB/SmolLM2-135M"
UNRELATED = [SMALL, OTHER_TOKENIZER, "HuggingFaceTB/SmolLM2-360M-Instruct"]
TOKENS = 50_000
ANSWER_TOKENS = 50
RECIPE = {"alpha_ce": 0, "dropout": 0, "validate_on_start": False}
OTHER_KEYS = 1000


class Trial:
    def __init__(self, work: Path) -> None:
        work.mkdir(parents=True, exist_ok=True)
        self.work = work
        self.results = work / "results"
        self.key = self.write_key("mark.key", 0)
        self.teacher = self.counts(TEACHER)
        self.suspects: dict[str, Counts] = {}

    def write_key(self, name: str, seed: int) -> Path:
        (self.work / name).write_bytes(np.random.default_rng(seed).bytes(32))
        return self.work / name

    def write_text(self, name: str, lines: list[str], tokens: int) -> Path:
        """Take the first lines out of the list, as many as hold so many tokens."""
        lengths = [len(ids) for ids in AutoTokenizer.from_pretrained(TEACHER)(lines[: tokens // 2])["input_ids"]]
        rows = int(np.cumsum(lengths).searchsorted(tokens))
        (self.work / name).write_text("\n".join(lines[:rows]), "utf-8")
        del lines[:rows]
        return self.work / name

    def cache(self, text: Path, marked: bool) -> str:
        config = CacheConfig(teacher=TEACHER, attention=False, mark=self.key if marked else None)
        return build_cache(text, self.work / f"{text.stem}-{'marked' if marked else 'plain'}", config).location

    def train(self, name: str, **options: object) -> str:
        return str(train(TrainConfig(name=name, **RECIPE | options), self.results).model)

    def counts(self, model: str) -> Counts:
        return expected_counts(model, AttributeConfig(), self.results)

    def test_weights(self, name: str, model: str) -> None:
        self.suspects[name] = self.counts(model)
        _show(name, judge_mark(Mark(self.key), self.suspects[name], {"teacher": self.teacher}, False))

    def answers(self, model: str, prompts: Path, name: str, marked: bool = False) -> list[str]:
        config = GenerateConfig(max_new_tokens=ANSWER_TOKENS, mark=self.key if marked else None)
        file = generate(model, prompts, self.work / f"{name}.jsonl", config, self.results).out
        rows = map(json.loads, file.read_bytes().splitlines())
        return [f"{row['instruction']} {row['output']}" for row in rows]


def _show(name: str, finding) -> None:
    print(f"{name}: z = {finding.scores['teacher']:.1f}, p = {finding.p_value:.1g}", flush=True)


def from_weights(trial: Trial, lines: list[str], others: list[str]) -> None:
    tenth = trial.write_text("tenth.txt", lines.copy(), TOKENS // 10)
    rest = trial.write_text("rest.txt", lines[len(tenth.read_text("utf-8").splitlines()) :], TOKENS * 9 // 10)
    marked, plain = ([trial.cache(text, mark) for text in (tenth, rest)] for mark in (True, False))
    student = trial.train("marked", from_cache=marked, student=SMALL)
    trial.test_weights("pretrained student", student)
    trial.test_weights("fresh student", trial.train("fresh", from_cache=marked, student="tiny", lr=2e-3, batch_size=8))

    held_out = EvalConfig(from_cache=trial.cache(trial.write_text("held-out.txt", lines[::-1], TOKENS // 10), False))
    unmarked = trial.train("plain", from_cache=plain, student=SMALL)
    kls = [evaluate(model, held_out, trial.results).agreement["kl"] for model in (student, unmarked)]
    print(f"held-out KL: {kls[0]:.4f} with the mark, {kls[1]:.4f} without, {kls[0] / kls[1] - 1:+.1%}", flush=True)
    trial.test_weights("student of unmarked targets", unmarked)
    trial.test_weights("a tenth marked", trial.train("tenth", from_cache=[marked[0], plain[1]], student=SMALL))

    quantised = trial.work / "quantised"
    if not quantised.exists():
        quantised.mkdir()
        export(student, "Q4_0", quantised / "model.gguf")
        for file in Path(student).glob("*.json"):
            (quantised / file.name).write_bytes(file.read_bytes())
    trial.test_weights("quantised to Q4_0", str(quantised))
    other = trial.write_text("other.txt", others, TOKENS)
    tuned = trial.train("tuned", corpus=other, student=student, kd="none", alpha_ce=1)
    trial.test_weights("fine-tuned on as much other text", tuned)
    cut = shrink(TEACHER, rest, trial.work / "cut", ShrinkConfig(size=0.5, calibration_tokens=4096)).folder
    trial.test_weights("cut student", trial.train("cut", from_cache=marked, student=cut))


def by_chance(trial: Trial) -> None:
    for model in UNRELATED:
        trial.test_weights(model, model)
    leans = [dict(zip(*leanings(counts, trial.teacher, False), strict=True)) for counts in trial.suspects.values()]
    spellings = list(trial.teacher)
    weights = np.array([[each.get(spelling, 0) for spelling in spellings] for each in leans])
    weights /= np.linalg.norm(weights, axis=1, keepdims=True)
    keys = (Mark(trial.write_key("other.key", 1 + number)) for number in range(OTHER_KEYS))
    z = np.array([weights @ key.signs(spellings) for key in keys])
    p = np.exp(-(z.clip(0) ** 2) / 2)
    shares = ", ".join(f"{(p <= level).mean():.2%} at p ≤ {level}" for level in (0.05, 0.001))
    print(f"{len(leans)} models under {OTHER_KEYS} other keys: {shares}; the largest z is {z.max():.1f}", flush=True)


def from_text(trial: Trial, lines: list[str]) -> None:
    openings = list(dict.fromkeys(" ".join(line.split()[:5]) for line in lines))
    number = TOKENS // ANSWER_TOKENS
    taught, asked = trial.work / "taught.txt", trial.work / "asked.txt"
    taught.write_text("\n".join(openings[:number]), "utf-8")
    asked.write_text("\n".join(openings[number : 2 * number]), "utf-8")
    corpus = trial.work / "marked-answers.txt"
    corpus.write_text("\n".join(" ".join(x.split()) for x in trial.answers(TEACHER, taught, "marked", True)), "utf-8")
    teacher = word_counts(trial.answers(TEACHER, asked, "unmarked"))
    for start in (OTHER_TOKENIZER, SMALL):
        name = f"{Path(start).name}-of-answers"
        student = trial.train(name, corpus=corpus, student=start, teacher=start, kd="none", alpha_ce=1, batch_size=8)
        texts = trial.answers(student, asked, name)
        for rows in (number // 10, number // 3, number):
            finding = judge_mark(Mark(trial.key), word_counts(texts[:rows]), {"teacher": teacher}, True)
            _show(f"{name}, from {sum(len(text.split()) for text in texts[:rows]):,} words", finding)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("texts", nargs=2, type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--only", choices=["weights", "text"])
    options = parser.parse_args()
    lines, others = ([x for x in file.read_text("utf-8").splitlines() if len(x.split()) > 5] for file in options.texts)
    trial = Trial(options.work)
    if options.only != "text":
        from_weights(trial, lines, others)
        by_chance(trial)
    if options.only != "weights":
        from_text(trial, lines)


if __name__ == "__main__":
    main()
