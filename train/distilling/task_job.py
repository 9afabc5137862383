"""Distilling a task: the prompted teacher answers the inputs, and a student learns to answer them with no prompt."""

import json
import math
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch

from teachercache.batches.batch import TeacherShape
from teachercache.cache.build import write_cache
from teachercache.cache.build_options import TOP_K_ONLY, CacheConfig
from teachercache.cache.reader import TeacherCache
from teachercache.cache.task_teacher import TaskTeacher, prompted, recorded
from teachercache.errors import TeacherCacheError
from teachercache.evaluate.task_scores import TaskScores, TaskTest, read_test
from teachercache.generation.answering import Answer, Answerer
from teachercache.generation.generate_options import GenerateConfig
from teachercache.generation.prompts import RIVALS, Prompt, with_keys
from teachercache.model.constraints import Constraint
from teachercache.model.finding import ModelSource
from teachercache.model.fingerprints import weights_fingerprint
from teachercache.model.loading import check_same_tokens, skeleton
from teachercache.model.model_files import save_model
from teachercache.model.teacher import LocalTeacher
from teachercache.model.text_settings import layout_of
from teachercache.runtime.files import staged, write_whole
from teachercache.runtime.hashes import fingerprint
from teachercache.runtime.terminal import count, say, silenced, warn
from teachercache.storage.work import OutFolder
from teachercache.text.chat.messages import is_whole
from teachercache.text.sequences import Sequences, read_sequences
from teachercache.text.task import Example, Task, read_examples
from teachercache.text.text_layout import TextLayout
from teachercache.text.text_options import TextOptions
from teachercache.train.distilling.card import model_card, score_rows
from teachercache.train.distilling.distil_options import DEFAULT_SIZE, DistilConfig
from teachercache.train.distilling.planning import RECIPE
from teachercache.train.distilling.rounds import Rounds
from teachercache.train.distilling.stages import (
    DistilJob,
    DistilResult,
    Training,
    cut_student,
    open_job,
    publish,
    stored_plan,
)
from teachercache.train.shrinking.shapes import plan_shape
from teachercache.train.shrinking.shrink_options import ShrinkConfig
from teachercache.train.shrinking.vocabulary import can_cut_vocabulary, cut_vocabulary
from teachercache.train.students.student import LoadedModel

FEWEST_INPUTS = 20
TRIAL_ROWS = 64  # of the test, by which the teacher is timed and first judged
HELD_OUT_SHARE = 0.1  # of the inputs: for validation and, without --test, as many for the scores
MOST_HELD_OUT = 128
TEACHER_SHARE = 0.5  # of the time after the test
CUT_TOKENS = 16384
VOCABULARY_SHARE = 0.25  # of a cut student's parameters, past which its vocabulary is cut too
POOR = 0.5  # a score below which the teacher is called poor, and a share of valid answers that fails a student
ROOM = 1.25  # for a student's answer, in the teacher's longest. An untrained start uses all of it
SAMPLES = 6


@dataclass(frozen=True)
class TaskShowcase(TaskScores):
    parameters: int | None  # None for a model on a server
    samples: list[str]  # its answers to the first test rows

    def described(self) -> dict[str, str]:
        speed = f"{self.answers_per_second:,.1f}" if self.answers_per_second else ""
        facts = {"parameters": f"{self.parameters:,}" if self.parameters else "", "answers a second": speed}
        return facts | {"rows scored": f"{self.rows:,}"} | super().described()


def distil_task(
    source: ModelSource,
    start: ModelSource | None,
    task: Task,
    locations: Sequence[str],
    folder: OutFolder,
    config: DistilConfig,
    results: Path,
    started: float,
) -> DistilResult:
    """`start` is the model that the student begins as, or is cut from, where that is not the teacher."""
    inputs, test = _read_inputs(task, locations, config)
    parent = start or replace(source)  # a copy, since its tokenizer gets another template
    if config.rounds:
        check_same_tokens(
            parent.name, parent.tokenizer, source.tokenizer, "For --rounds, choose one that has the same."
        )
    if config.size or not start:
        _check_size(parent, config)
    teacher = Answerer(source.name, _teacher_options(config, [*inputs, *test.examples], task), results, task)
    weights = parent.load(dtype=torch.float32)
    loaded = LoadedModel(weights, weights_fingerprint(weights))
    fingerprints = {"the teacher or its task": teacher.settings, "the student": loaded.fingerprint}
    fingerprints |= {"the inputs": fingerprint([each[:2] for each in inputs]), "the test": test.fingerprint}
    job = open_job(folder, config, fingerprints, results)
    deadline = None if stored_plan(job) else started + 60 * config.minutes

    def show(role: str, answers: list[Answer], parameters: int | None) -> TaskShowcase:
        samples = [answer["output"] for answer in answers[:SAMPLES]]
        return TaskShowcase(**asdict(test.score(role, answers)), parameters=parameters, samples=samples)

    say("\n[1/4] Scoring the teacher, and having it answer the inputs")
    tested = _test_teacher(teacher, test, config, started if deadline else None)
    of_teacher = show("teacher", tested, None if config.endpoint else skeleton(source.config).num_parameters())
    prompts = dict(with_keys(Prompt(x.text, x.place, label=x.label) for x in inputs))
    answers, _ = teacher.answer(_affordable(job, teacher, prompts, of_teacher.answers_per_second, deadline))
    del teacher
    files = _write_rows(job, task, answers, tested)

    say("\n[2/4] " + ("Cutting the student" if config.size or not start else f"Starting from {config.student}"))
    parent, layout, student = _make_start(job, parent, loaded, files, config.size or (None if start else DEFAULT_SIZE))
    del weights, loaded
    with silenced():
        train, validation, held_out = (_cache(x, rows, task, parent, layout, source.name) for x, rows in files.items())
    # The student answers as it will be served: with no prompt and no constraint.
    longest = max(len(layout.tokenizer.encode(answer["output"])) for rows in files.values() for answer in rows)
    room = math.ceil(ROOM * longest) + 8
    serving = {"temperature": 0, "max_new_tokens": room, "chat_template": layout.tokenizer.chat_template}
    bare = GenerateConfig(**serving, **config.model_dump(include={"device", "allow_pickle"}))
    training = Training(job, RECIPE, student, [train], validation, train.manifest.tokens)
    parameters = training.student.model.model.num_parameters()
    showing = time.monotonic()
    untrained, _ = Answerer(student[0], bare, results).answer(test.prompts)
    of_start = show("start", untrained, parameters)
    # The student will take about as long, but for the start's rambling.
    brevity = held_out.manifest.rows.targets / sum(answer["tokens"] or 1 for answer in untrained)
    showing = (time.monotonic() - showing) * min(max(brevity, 0.5), 2)

    say("\n[3/4] Training")
    rounds = _rounds(source, parent, task, layout, config) if config.rounds else None
    trained = training.run(deadline and deadline - showing, results, rounds)
    del training, student, rounds

    say("\n[4/4] Scoring the student as it was saved")
    of_student = show("student", Answerer(str(trained.model), bare, results).answer(test.prompts)[0], parameters)
    with job.folder.locked():
        page = test.store(job.folder, Path(config.test or "held-out inputs").name, trained.best_step or 0)
    failure = _failure(of_start, of_student, trained.best_step)
    learnt = "probabilities" if any(answer["logprobs"] for answer in answers) else "answers, with no probabilities"
    notes = [f"Give it the bare input as the only user message, at temperature 0. It learnt its teacher's {learnt}."]
    if verdict := _why_poor(of_teacher):
        notes.append(f"**{verdict}**")
    scores = score_rows(of_teacher, of_start, of_student)
    publish(folder, trained, model_card(source, start, locations, config, trained, scores, failure, notes))
    asked = [example.text for example in test.examples[:SAMPLES]]
    models = of_teacher, of_start, of_student
    return DistilResult(trained.run, folder.path, Path(held_out.location), *models, asked, failure, page)


def _read_inputs(task: Task, locations: Sequence[str], config: DistilConfig) -> tuple[list[Example], TaskTest]:
    """The distinct inputs that are not in the test, in an order that follows from their content; and the test."""
    options = TextOptions(encoding=config.encoding, prompt_column=config.prompt_column or config.text_column)
    distinct: dict[str, Example] = {}
    for example in read_examples(locations, task, options):
        if example.label or example.text not in distinct:
            distinct[example.text] = example
    inputs = sorted(distinct.values(), key=lambda example: fingerprint(example.text))
    test = read_test(config.test, task, options) if config.test else TaskTest(inputs[: _held_out(len(inputs))], task)
    tested = {example.text for example in test.examples}
    inputs = [example for example in inputs if example.text not in tested]
    say(f"{count(len(inputs), 'distinct input')} to learn from, and {len(test.examples):,} others for the scores.")
    if len(inputs) < FEWEST_INPUTS:
        raise TeacherCacheError(f"A task needs {FEWEST_INPUTS} inputs or more beside its test. Give more.")
    return inputs, test


def _held_out(rows: int) -> int:
    return min(math.ceil(HELD_OUT_SHARE * rows), MOST_HELD_OUT)


def _check_size(parent: ModelSource, config: DistilConfig) -> None:
    """Refuse, before the teacher has answered, a size that not even a vocabulary of a few thousand would reach."""
    size = config.size or DEFAULT_SIZE
    if config.rounds or not can_cut_vocabulary(parent.tokenizer):
        plan_shape(parent.config, ShrinkConfig(size=size))
        return
    smaller = replace(parent).config
    smaller.get_text_config().vocab_size = min(len(parent.tokenizer), 4096)
    ratio = skeleton(parent.config).num_parameters() / skeleton(smaller).num_parameters()
    plan_shape(smaller, ShrinkConfig(size=min(size * ratio, 1)))


def _teacher_options(config: DistilConfig, examples: Sequence[Example], task: Task) -> GenerateConfig:
    options = config.model_dump(include=GenerateConfig.model_fields.keys() - {"name", "seed"}, exclude_unset=True)
    if task.schema and not config.endpoint:  # a string that never closes would hold up the whole job
        characters = max(len(example.text) for example in examples) + len(json.dumps(task.schema))
        options["max_new_tokens"] = 2 ** math.ceil(math.log2(characters / 4 + 32))
    return GenerateConfig(**options)


def _test_teacher(teacher: Answerer, test: TaskTest, config: DistilConfig, started: float | None) -> list[Answer]:
    """Its answers to the test. A few come first, which show a poor teacher or too few minutes at once."""
    trial = dict(sorted(test.prompts.items())[:TRIAL_ROWS])
    examples = dict(zip(test.prompts, test.examples, strict=True))
    scores = TaskTest([examples[key] for key in trial], test.task).score("teacher", teacher.answer(trial)[0])
    if verdict := _why_poor(scores):
        warn(verdict)
    if started and scores.answers_per_second:
        # The rest of the test, and as long again for a few inputs and for the student.
        rows = len(test.examples) - len(trial) + 4 * FEWEST_INPUTS
        needed = (time.monotonic() - started + 1.25 * rows / scores.answers_per_second) / 60
        if needed > config.minutes:
            raise TeacherCacheError(
                f"--minutes {config.minutes:g} leaves no time to train once the test is answered. This job "
                f"needs --minutes {math.ceil(1.5 * needed)} or more, or a shorter --test. The answers so far are kept."
            )
    answers, _ = teacher.answer(test.prompts)
    test.teacher = [answer["output"] for answer in answers]
    say(f"The teacher: {_in_brief(test.score('teacher', answers))}")
    return answers


def _why_poor(teacher: TaskScores) -> str | None:
    if min(x for x in (teacher.accuracy, teacher.validity) if x is not None) >= POOR:
        return None
    return (
        f"The teacher is poor at this task, and a student learns its mistakes. On {count(teacher.rows, 'test row')}: "
        f"{_in_brief(teacher)}. Try a larger teacher, a clearer --system, more --examples, or labels for some inputs."
    )


def _in_brief(scores: TaskScores) -> str:
    return "; ".join(f"{measure} {value}" for measure, value in list(scores.described().items())[:3])


def _affordable(
    job: DistilJob, teacher: Answerer, prompts: dict[int, Prompt], speed: float | None, deadline: float | None
) -> dict[int, Prompt]:
    """The labelled inputs, and as many others as the teacher has time for. The first call stores that number."""
    unlabelled = {key: prompt for key, prompt in prompts.items() if not prompt.label}
    plan = stored_plan(job)
    if plan is None:
        new = TEACHER_SHARE * (deadline - time.monotonic()) * speed if deadline and speed else len(prompts)
        plan = {"answers": teacher.count_stored(unlabelled) + max(int(new), FEWEST_INPUTS)}
        with job.folder.locked():
            job.claim(plan=json.dumps(plan))
    late = set(list(unlabelled)[plan["answers"] :])
    if late:
        say(f"There is time to answer {plan['answers']:,} of {count(len(unlabelled), 'input')}.")
    return {key: prompt for key, prompt in prompts.items() if key not in late}


def _write_rows(job: DistilJob, task: Task, answers: list[Answer], tested: list[Answer]) -> dict[Path, list[Answer]]:
    """Write the whole, valid answers as the student's rows: for training, for validation and of the test."""
    answers, tested = ([x for x in each if is_whole(x["finish_reason"])] for each in (answers, tested))
    if len(answers) < FEWEST_INPUTS // 2 or not tested:
        raise TeacherCacheError(
            f"The teacher gave only {count(len(answers), 'valid answer')}. Try a larger teacher, a clearer --system or "
            "more --examples. To see what it said: tc sql 'FROM generations'"
        )
    held_out = _held_out(len(answers))
    turns = [message.content for message in task.context if message.role != "system"]
    examples = [{"instruction": x, "output": y, "logprobs": None} for x, y in zip(turns[::2], turns[1::2], strict=True)]
    asked = {answer["instruction"] for answer in (*answers, *tested)}
    examples = [example for example in examples if example["instruction"] not in asked]
    parts = {"train": answers[held_out:] + examples, "validation": answers[:held_out], "test": tested}
    files = {job.folder.path / "answers" / f"{name}.jsonl": rows for name, rows in parts.items()}
    for file, rows in files.items():
        lines = (json.dumps({"instruction": row["instruction"], "output": row["output"]}) + "\n" for row in rows)
        write_whole(file, "".join(lines).encode())
    return files


def _make_start(
    job: DistilJob, parent: ModelSource, loaded: LoadedModel, files: dict[Path, list[Answer]], size: float | None
) -> tuple[ModelSource, TextLayout, tuple[str, LoadedModel | None]]:
    """Cut the student if it has a `size`. Gives the model whose tokens it has, their layout, and the student."""
    options = TextOptions(
        **job.config.model_dump(include={"chat_template", "template_var"}) if not job.config.student else {}
    )
    layout = layout_of(parent, options).for_a_task().changed(chat_template=None, template_var=None)
    if not size:
        return parent, layout, (parent.name, loaded)
    model = loaded.model
    budget = size * model.num_parameters()
    tables = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
    tokens = int(VOCABULARY_SHARE * budget / sum(table.shape[1] for table in tables))
    train, validation, _ = files
    if tokens < len(parent.tokenizer) and not job.config.rounds and can_cut_vocabulary(parent.tokenizer):
        text = read_sequences([train, validation], layout)
        needed = {token for row in text.read(0, len(text)) for token in row.arrays["input_ids"].tolist()}
        tokenizer = cut_vocabulary(model, parent.tokenizer, needed, tokens)
        say(f"Keeping {len(tokenizer):,} of {count(len(parent.tokenizer), 'token')}.")
        folder = job.folder.path / "vocabulary" / Path(parent.name).resolve().name
        with staged(folder) as draft:
            save_model(model, tokenizer, draft)
        parent = ModelSource(str(folder))
        layout = layout_of(parent, TextOptions())
        model = parent.load()
    shape = plan_shape(parent.config, ShrinkConfig(size=min(budget / model.num_parameters(), 1)))
    # Every position counts here: a cut that fits only the few tokens of the answers would forget how to read.
    text = read_sequences([train], layout.changed(targets="all"))
    return parent, layout, cut_student(job, model, parent, shape, [text], CUT_TOKENS)


def _cache(
    file: Path, rows: list[Answer], task: Task, student: ModelSource, layout: TextLayout, teacher: str
) -> TeacherCache:
    """A cache in the student's tokens, from what the teacher gave with its answers. The teacher does not run again."""
    text = read_sequences([file], layout)
    steps = [json.loads(row["logprobs"] or "[]") for row in rows]
    architecture = student.config.get_text_config()
    shape = TeacherShape(architecture.vocab_size, architecture.num_hidden_layers, (), RIVALS)
    source = TaskTeacher(recorded(steps, text, shape.vocab_size), task, layout, shape, fingerprint(teacher))
    return write_cache(
        source, student, text, file.with_suffix(""), CacheConfig(teacher=teacher, top_k=RIVALS, **TOP_K_ONLY)
    )


def _rounds(source: ModelSource, student: ModelSource, task: Task, layout: TextLayout, config: DistilConfig) -> Rounds:
    local = LocalTeacher(source, config.device, max_memory=config.max_memory)
    own = layout_of(source, config)

    def teach(text: Sequences, out: Path) -> TeacherCache:
        shape = replace(local.shape, top_k=RIVALS)
        teacher = TaskTeacher(prompted(local, task, own, text), task, layout, shape, local.fingerprint, corrects=False)
        return write_cache(teacher, student, text, out, CacheConfig(teacher=source.name, top_k=RIVALS, **TOP_K_ONLY))

    return Rounds(config.rounds, teach, local.model.model.num_parameters(), Constraint.of(task, layout))


def _failure(start: TaskScores, student: TaskScores, step: int | None) -> str | None:
    fix = "Give more --minutes or more inputs, or a larger --student or --size."
    if (student.validity or 0) < POOR:
        return f"Only {student.validity:.0%} of the student's answers are valid and end. {fix}"
    if not step or (student.score or 0) <= (start.score or 0):
        return (
            f"The student is no better than its untrained start: {student.score:.1%} against {start.score:.1%}. {fix}"
        )
    return None
