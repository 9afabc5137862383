"""What the teacher's probabilities add to its answers, where a task has few inputs.

    python benchmarks/few_inputs.py TASK --choices a,b,c --work FOLDER

TASK is a folder with prompt.txt, examples.csv, inputs.csv, test.csv and, without --choices, schema.json. Both students
take the same steps on the same rows. Give the --results of an earlier job of the task to have its answers free.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from teachercache.model.cpu.allocator import keep_large_blocks
from teachercache.results.views import sql
from teachercache.runtime.hashes import fingerprint
from teachercache.runtime.terminal import print_table
from teachercache.text.task import Task, read_examples
from teachercache.text.text_options import TextOptions
from teachercache.train import DistilConfig, distil

TEST_ROWS = "SELECT input, label, answer FROM task_answers WHERE run = ? AND role = 'teacher' ORDER BY item"


def write_rows(file: Path, rows: list[dict[str, str]]) -> Path:
    file.write_text("".join(json.dumps(row) + "\n" for row in rows), "utf-8")
    return file


def read_rows(file: Path) -> list[dict[str, str]]:
    return [json.loads(line) for line in file.read_bytes().splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--results", type=Path)
    parser.add_argument("--choices")
    parser.add_argument("--inputs", type=int, default=200)
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--student", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    keep_large_blocks()
    task = options.task
    work = options.work
    results = options.results or work / "results"
    work.mkdir(parents=True, exist_ok=True)
    config = DistilConfig(
        system=task / "prompt.txt",
        examples=task / "examples.csv",
        test=task / "test.csv",
        student=options.student,
        minutes=600,  # so that the most epochs end each job, and not the clock
        **{"choices": options.choices} if options.choices else {"schema": task / "schema.json"},
    )

    every = {example.text for example in read_examples([str(task / "inputs.csv")], Task(), TextOptions())}
    texts = sorted(every, key=fingerprint)[: options.inputs]  # the ones that a job answers first
    inputs = write_rows(work / "inputs.jsonl", [{"text": text} for text in texts])
    distilled = distil(options.teacher, inputs, work / "distilled", config, results)

    folder = results / "runs" / distilled.run / "answers"
    answers = {
        row["instruction"]: row["output"]
        for name in ("train", "validation")
        for row in read_rows(folder / f"{name}.jsonl")
    }
    labelled = [{"text": text, "label": answers[text]} for text in texts if text in answers]
    tuned = distil(options.teacher, write_rows(work / "labelled.jsonl", labelled), work / "tuned", config, results)

    students = {"distilled": distilled.student, "fine-tuned on the answers": tuned.student}
    rows = [(name, round(x.rows * (1 - x.agreement)), x.score) for name, x in students.items()]
    if options.choices:
        test = sql(TEST_ROWS, results, [distilled.run]).to_pydict()
        classifier = make_pipeline(TfidfVectorizer(), LogisticRegression(C=10))
        said = classifier.fit(list(answers), list(answers.values())).predict(test["input"])
        rows.append(("bag of words", int(np.sum(said != test["answer"])), float(np.mean(said == test["label"]))))
    print_table(["", f"disagreements in {distilled.teacher.rows}", "accuracy"], rows)


if __name__ == "__main__":
    main()
