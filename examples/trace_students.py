"""The experiment of Wadhwa et al. at a size for two cores: a student of each teacher, then every method on them.

    python examples/trace_students.py llama.json mistral.json gemma.json --out study

Each file is a JSON array or JSON Lines of `instruction` and `output`, on the same prompts. The same command resumes.
"""

import argparse
import json
import random
from pathlib import Path

import duckdb

from teachercache.attribution import StudyConfig, study
from teachercache.generation import GenerateConfig, generate
from teachercache.train import TrainConfig, train

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("teachers", nargs="+", type=Path, help="each teacher's answers")
parser.add_argument("--out", type=Path, required=True)
parser.add_argument("--student", default="distilbert/distilgpt2")
parser.add_argument("--bert-model", default="distilbert/distilbert-base-uncased")
parser.add_argument("--teacher-model", action="append", help="STEM=MODEL for every teacher, for perplexity")
parser.add_argument("--train", type=int, default=300, help="prompts that the students learn from")
parser.add_argument("--test", type=int, default=400, help="other prompts, which they answer")
options = parser.parse_args()
out = options.out
results = out / "results"
out.mkdir(parents=True, exist_ok=True)


def write(name: str, rows: list[dict[str, str]]) -> Path:
    (out / name).write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return out / name


files = {path.name.partition(".json")[0]: path for path in options.teachers}
query = "SELECT instruction, output FROM read_json(?)"
answers = {name: dict(duckdb.execute(query, [str(path)]).fetchall()) for name, path in files.items()}
prompts = sorted(set.intersection(*map(set, answers.values())))
random.Random(0).shuffle(prompts)
taught = [prompt for prompt in prompts if len(prompt) <= 250][: options.train]  # these leave room for an answer
held_out = [{"instruction": prompt} for prompt in prompts if prompt not in taught][: options.test]

students = []
for name in files:
    corpus = write(f"{name}.train.jsonl", [{"prompt": p, "completion": answers[name][p]} for p in taught])
    settings = {"kd": "none", "pretrained": True, "lr": 2e-4, "batch_size": 4, "epochs": 2}
    settings |= {"max_length": 128, "long_rows": "cut"}
    run = train(TrainConfig(corpus=corpus, teacher=options.student, name=f"student-of-{name}", **settings), results).run
    sampling = GenerateConfig(max_new_tokens=128, batch_size=50)
    written = generate(run, write("held-out.jsonl", held_out), out / f"{run}.jsonl", sampling, results)
    students.append((name, written.out))

# 90 words are about 128 tokens. Uncut, the teachers' answers would differ from every student's by their length alone.
config = StudyConfig(max_words=90, bert_model=options.bert_model, bert_tokens=64, teacher_model=options.teacher_model)
print(study(students, files, out / "report", config, results).page)
