"""Does distilling logits or attention leave a trace of the teacher in a student's text?

    python examples/trace_distilled.py stories.train stories.dev --out traces

Tiny students learn the same passages from each teacher's cache. They and the teachers then go on from the same held-out
lines, and `tc attribute` judges each student. One that was not distilled is the control: it shares its teacher's
tokenizer and nothing else. The same command resumes.
"""

import argparse
import json
import random
from pathlib import Path

from teachercache import sql
from teachercache.attribution import AttributeConfig, GenerateConfig, attribute, generate
from teachercache.train import sweep

TEACHERS = ["openai-community/gpt2", "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"]
MODES = ["none", "logits", "attention"]
SWEEP = """
corpus = "passages.jsonl"
cache = {{ limit = 1000, max_length = 64 }}
train = {{ student = "tiny", steps = 400, batch_size = 6, lr = 2e-3 }}
grid = {{ teacher = {teachers}, kd = {modes} }}
"""

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("train", type=Path, help="running text, a line after another")
parser.add_argument("held_out", type=Path, help="more of it, for prompts")
parser.add_argument("--out", type=Path, required=True)
parser.add_argument("--teachers", nargs="+", default=TEACHERS)
parser.add_argument("--prompts", type=int, default=400)
options = parser.parse_args()
out, results = options.out, options.out / "results"
out.mkdir(parents=True, exist_ok=True)


def write(name: str, texts: list[str]) -> Path:
    (out / name).write_text("".join(json.dumps(text) + "\n" for text in texts), encoding="utf-8")
    return out / name


lines, held_out = (
    [line for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    for path in (options.train, options.held_out)
)
write("passages.jsonl", ["\n".join(lines[i : i + 6]) for i in range(0, len(lines), 6)])  # so that they learn to go on
short = sorted({line for line in held_out if 4 <= len(line.split()) <= 12})
prompts = write("prompts.jsonl", random.Random(0).sample(short, options.prompts))
(out / "traces.toml").write_text(SWEEP.format(teachers=json.dumps(options.teachers), modes=json.dumps(MODES)))
students = [outcome.name for outcome in sweep(out / "traces.toml", results)]


def answers(model: str, seed: int) -> Path:
    """With one seed, two like models would draw alike, which is no trace of teaching."""
    config = GenerateConfig(max_new_tokens=40, batch_size=100, seed=seed)
    return generate(model, prompts, out / f"{Path(model).name}.jsonl", config, results).out


candidates = {Path(teacher).name: answers(teacher, seed) for seed, teacher in enumerate(options.teachers, 1)}
VOTES = "SELECT candidate, avg(vote) AS share FROM predictions WHERE run = ? GROUP BY ALL ORDER BY ALL"
for student in students:
    written = answers(student, 0)
    verdict = attribute(written, candidates, results=results)
    classified = attribute(written, candidates, AttributeConfig(method="ngrams"), results)
    votes = ", ".join(
        f"{row['candidate']} {row['share']:.0%}" for row in sql(VOTES, results, [classified.run]).to_pylist()
    )
    print(f"{student}: {verdict.outcome}, shortlist {verdict.shortlist}; the n-gram classifier's votes: {votes}")
