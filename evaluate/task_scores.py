"""How well a model's generated answers do a task, and the page that shows where they go wrong."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from teachercache.errors import TeacherCacheError
from teachercache.evaluate.eval_options import EvalConfig
from teachercache.evaluate.intervals import mean_interval, wilson
from teachercache.evaluate.subject import Subject
from teachercache.generation.answering import Answer, Answerer
from teachercache.generation.generate_options import GenerateConfig
from teachercache.generation.prompts import Prompt, with_keys
from teachercache.results.run_folder import RunFolder
from teachercache.runtime.hashes import fingerprint
from teachercache.text.task import Example, Task, read_examples, read_task
from teachercache.text.text_options import TextOptions

MEASURES = {
    "accuracy": "accuracy",
    "field_accuracy": "accuracy by field",
    "validity": "valid answers",
    "agreement": "agreement with the teacher",
    "unfinished": "answers that loop or do not stop",
}
SHOWN = 25  # confusions, and disagreements


@dataclass(frozen=True)
class TaskScores:
    """Shares of the test rows. One is None where the rows lack the labels, the fields or the teacher that it needs."""

    rows: int
    accuracy: float | None
    field_accuracy: float | None
    validity: float | None
    agreement: float | None
    unfinished: float | None
    fields: dict[str, float]  # the accuracy of each
    intervals: dict[str, tuple[float, float]]  # 95%, of each measure and each field
    answers_per_second: float | None

    @property
    def score(self) -> float | None:
        """The finest measure that there is of doing the task."""
        return next((x for x in (self.field_accuracy, self.accuracy, self.agreement) if x is not None), None)

    def shares(self) -> dict[str, float]:
        named = {name: getattr(self, name) for name in MEASURES} | {f"field {x}": y for x, y in self.fields.items()}
        return {name: share for name, share in named.items() if share is not None}

    def described(self) -> dict[str, str]:
        return {
            MEASURES.get(name, name): "{:.1%} ({:.1%} to {:.1%})".format(share, *self.intervals[name])
            for name, share in self.shares().items()
        }


class TaskTest:
    """Test rows, and the answers of some models to them, by their roles."""

    def __init__(self, examples: Sequence[Example], task: Task) -> None:
        self.examples = examples
        self.prompts = dict(with_keys(Prompt(example.text, example.place) for example in examples))
        self.fingerprint = fingerprint([[example[:2] for example in examples], task.fingerprint])
        self.teacher: list[str] | None = None  # its answers
        self._rows: dict[str, list[dict[str, Any]]] = {}
        self._scores: dict[str, TaskScores] = {}
        labels = [example.label for example in examples if example.label]
        self.task = task
        if labels and not (task.choices or task.schema):  # the labels then show the form
            if all(_fields(label) for label in labels):
                self.task = replace(task, schema={"type": "object"})
            elif 2 * len(set(labels)) <= len(labels):
                self.task = replace(task, choices=tuple(labels))

    def score(self, role: str, answers: Sequence[Answer]) -> TaskScores:
        """Score a model's answers to the first rows, or to all."""
        rows = []
        values: dict[str, list[float]] = {name: [] for name in MEASURES}
        for item, (example, answer) in enumerate(zip(self.examples, answers, strict=False)):
            said = answer["output"]
            unfinished = answer["finish_reason"] in ("length", "loop")
            theirs = self.teacher[item] if self.teacher and role != "teacher" else None
            given = _fields(said)
            fields = {name: given.get(name, ...) == x for name, x in _fields(example.label or "").items()}
            row = {"item": item, "input": example.text, "label": example.label, "answer": said, "role": role}
            row |= {"teacher_answer": theirs, "finish_reason": answer["finish_reason"]}
            row["correct"] = None if example.label is None else _same(said, example.label) and not unfinished
            row["field_accuracy"] = sum(fields.values()) / len(fields) if fields else None
            row["valid"] = self.task.is_valid(said) and not unfinished
            row["agrees"] = None if theirs is None else _same(said, theirs)
            rows.append(row)
            measured = row["correct"], row["field_accuracy"], row["valid"], row["agrees"], unfinished
            for name, value in [*zip(MEASURES, measured, strict=True), *((f"field {x}", y) for x, y in fields.items())]:
                values.setdefault(name, []).extend([] if value is None else [value])
        shares = {name: float(np.mean(each)) for name, each in values.items() if each}
        intervals = {name: wilson(int(sum(values[name])), len(values[name])) for name in shares}
        if "field_accuracy" in shares:  # a row's fields are not independent
            intervals["field_accuracy"] = mean_interval(*np.unique(values["field_accuracy"], return_counts=True))
        by_field = {name.removeprefix("field "): share for name, share in shares.items() if name not in MEASURES}
        seconds = [answer["seconds"] for answer in answers if answer.get("seconds") is not None]
        speed = len(seconds) / sum(seconds) if any(seconds) else None
        measures = {name: shares.get(name) for name in MEASURES}
        self._rows[role] = rows
        self._scores[role] = TaskScores(
            len(rows), **measures, fields=by_field, intervals=intervals, answers_per_second=speed
        )
        return self._scores[role]

    def store(self, folder: RunFolder, name: str, step: int) -> Path:
        """Write every answer and score, and the page of the last model that was scored. The caller holds the lock."""
        from teachercache.results.rendering import write_page  # matplotlib takes a second to import

        for role, scores in self._scores.items():
            where = {"step": step if role not in ("teacher", "start") else 0, "test": name, "role": role}
            stem = f"{self.fingerprint}-{role}-{where['step']}"
            folder.write("task_answers", stem, [row | where for row in self._rows[role]])
            measures = [
                dict(zip(("measure", "value", "low", "high"), (x, share, *scores.intervals[x]), strict=True))
                for x, share in scores.shares().items()
            ]
            folder.write("task_scores", stem, [row | where | {"n": scores.rows} for row in measures])
        rows = self._rows[role]
        confusions = Counter(pair for row in rows for pair in _confusions(row))
        wrong = [row for row in rows if row["agrees"] is False or (row["agrees"] is None and row["correct"] is False)]
        # First those that the model has wrong and its teacher right, and of these the ones with most fields wrong.
        wrong.sort(
            key=lambda row: (
                bool(row["correct"]),
                not _same(row["teacher_answer"], row["label"]),
                row["field_accuracy"] or 0,
            )
        )
        table = {role: scores.described() for role, scores in self._scores.items()}
        page = folder.path / f"task-{self.fingerprint[:8]}.html"
        values = {"run": folder.name, "test": name, "role": role, "rows": len(rows), "table": table}
        write_page(
            page, __package__, "task.html", confusions=confusions.most_common(SHOWN), wrong=wrong[:SHOWN], **values
        )
        return page


def read_test(location: str, task: Task, options: TextOptions) -> TaskTest:
    examples = list(read_examples([location], task, options, "test"))
    if not any(example.label for example in examples):
        raise TeacherCacheError(
            f"--test {location} has no row with a label. Put the right answers in a column 'label'."
        )
    return TaskTest(examples, task)


class TaskJob:
    """`tc eval --test`. A model with a prompt answers as a teacher does, and one without as it will be served."""

    def __init__(self, location: str, config: EvalConfig, subject: Subject, results: str | Path) -> None:
        self._location = location
        self._subject = subject
        self._results = Path(results).expanduser()
        task = read_task(config, config.encoding) or Task()
        self._prompted = task if task.context else None
        self._test = read_test(location, task, TextOptions(**config.model_dump(include={"encoding", "prompt_column"})))
        longest = max(len(example.label or "") for example in self._test.examples)
        shared = {"device", "max_memory", "precision", "allow_pickle", "chat_template", "template_var"}
        options = config.model_dump(include=shared) | {"revision": subject.source.revision}
        self._config = GenerateConfig(temperature=0, max_new_tokens=config.max_new_tokens or longest + 32, **options)

    def run(self) -> dict[str, Any]:
        subject = self._subject
        test = self._test
        subject.unload()
        answers, _ = Answerer(subject.source.name, self._config, self._results, self._prompted).answer(test.prompts)
        stored = (
            row
            for file in subject.folder.files("task_answers")
            for row in subject.folder.read("task_answers", file.stem)
        )
        theirs = {row["input"]: row["answer"] for row in stored if row["role"] == "teacher"}
        if all(example.text in theirs for example in test.examples):
            test.teacher = [theirs[example.text] for example in test.examples]
        scores = test.score("prompted model" if self._prompted else "model", answers)
        page = test.store(subject.folder, Path(self._location).name, subject.step)
        return vars(scores) | {"page": page}


def _fields(answer: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        value = json.loads(answer)
        return value if isinstance(value, dict) else {}
    return {}


def _same(a: str | None, b: str | None) -> bool:
    return a is not None and b is not None and (_fields(a) or a) == (_fields(b) or b)


def _confusions(row: Mapping[str, Any]) -> list[tuple[str, str]]:
    """What was wanted and what was said. Of JSON, which field and how it was wrong."""
    wanted = row["label"] or row["teacher_answer"]
    given = _fields(row["answer"])
    if not (wanted and _fields(wanted)):
        return [] if wanted is None or _same(wanted, row["answer"]) else [(wanted[:60], row["answer"][:60])]
    return [
        (f"{name}: {'null' if value is None else 'a value'}", "nothing" if given.get(name) is None else "another value")
        for name, value in _fields(wanted).items()
        if given.get(name, ...) != value
    ]
