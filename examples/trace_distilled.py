"""Does distilling logits or attention leave a trace of the teacher in a student's text?

    python examples/trace_distilled.py stories.train --out traces

Tiny students learn to go on from a sentence of the text. Each teacher gets four: one that is not distilled and shares
only its tokenizer, one each from its cached logits and attention, and one from its own continuations, as in Wadhwa et
al. All then go on from held-out sentences, and are judged by what they write. The same command resumes.
"""

import argparse
import json
import random
import re
from pathlib import Path

from teachercache import CacheConfig, build_cache
from teachercache.attribution import StudyConfig, study
from teachercache.generation import GenerateConfig, generate
from teachercache.train import TrainConfig, train

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("text", type=Path, help="running prose in UTF-8")
parser.add_argument("--out", type=Path, required=True)
parser.add_argument("--teachers", nargs="+", default=["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
parser.add_argument("--train", type=int, default=800, help="passages that the students learn from")
parser.add_argument("--test", type=int, default=500, help="other sentences, which they go on from")
parser.add_argument("--steps", type=int, default=400)
parser.add_argument("--seed", type=int, default=0, help="of the students")
options = parser.parse_args()
out = options.out
results = out / "results"
out.mkdir(parents=True, exist_ok=True)
ROWS = {"prompt_column": "instruction", "completion_column": "output", "max_length": 64, "long_rows": "cut"}


def write(name: str, rows: list[tuple[str, str]]) -> Path:
    lines = (json.dumps({"instruction": prompt, "output": rest}) + "\n" for prompt, rest in rows)
    (out / name).write_text("".join(lines), encoding="utf-8")
    return out / name


def answers(model: str, prompts: Path, seed: int, tokens: int = 40) -> Path:
    """With one seed for all, two like models would draw alike, which is no trace of teaching."""
    config = GenerateConfig(max_new_tokens=tokens, batch_size=100, seed=seed)
    return generate(model, prompts, out / f"{Path(model).name}.{prompts.name}", config, results).out


# A passage is a short sentence and the 50 words after it. No two overlap.
text = " ".join(options.text.read_text(encoding="utf-8-sig").split())
passages = sorted(
    dict(re.findall(r"(?<=[.!?] )([A-Z](?:[^\s.!?]+ ){3,13}[^\s.!?]+[.!?])((?: \S+){50}) ", text)).items()
)
if len(passages) < options.train + options.test:
    parser.error(f"{options.text} has {len(passages)} passages. Give a longer text, or lower --train and --test.")
random.Random(0).shuffle(passages)
taught = write("train.jsonl", passages[: options.train])
held_out = write("test.jsonl", passages[-options.test :])

candidates = {}
students = {}
for number, teacher in enumerate(options.teachers, 1):
    name = Path(teacher).name
    candidates[name] = answers(teacher, held_out, number)
    # The teachers follow a line break with another. A student that sees no other line break then writes only those.
    build_cache(taught, out / f"{name}.cache", CacheConfig(teacher=teacher, separator="", attention=True, **ROWS))
    lessons = {kd: {"kd": kd, "from_cache": out / f"{name}.cache"} for kd in ("none", "logits", "attention")}
    # Training skips answers that are marked as cut off, and these continuations all are. So the mark is dropped.
    continued = map(json.loads, answers(teacher, taught, number, 52).read_bytes().splitlines())
    corpus = write(f"{name}.text.jsonl", [(row["instruction"], row["output"]) for row in continued])
    lessons["text"] = {"kd": "none", "corpus": corpus, "teacher": teacher, **ROWS}
    for lesson, source in lessons.items():
        schedule = {"student": "tiny", "steps": options.steps, "batch_size": 6, "lr": 2e-3, "seed": options.seed}
        run = train(TrainConfig(name=f"{name}-{lesson}-{options.seed}", **source, **schedule), results).run
        students.setdefault(lesson, {})[name] = answers(run, held_out, 1000 + options.seed)

findings = []
for lesson, written in students.items():
    config = StudyConfig(method=["templates", "ngrams"])
    tables = study(list(written.items()), candidates, out / f"{lesson}-{options.seed}", config, results).tables
    for method, _, share, low, high in tables["table-2"].rows:
        findings.append(f"{lesson}: {method} gives {share:.1%} of answers to their teacher ({low:.1%} to {high:.1%})")
print(*findings, sep="\n")
