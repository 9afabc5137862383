"""Distilling on text or conversations. Each step resumes by itself, so a second call goes on where one stopped."""

import json
import shutil
import time
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch
from rich.filesize import decimal

from teachercache.cache.build import write_cache
from teachercache.cache.reader import TeacherCache
from teachercache.errors import TeacherCacheError
from teachercache.evaluate.agreement import Agreement, agreement_row, measure_agreement
from teachercache.model.finding import ModelSource
from teachercache.model.loading import load_model
from teachercache.model.packed import PackedModel
from teachercache.results.run_folder import RunFolder
from teachercache.runtime.terminal import count, duration, say
from teachercache.storage.work import OutFolder
from teachercache.train.distilling.card import model_card, score_rows
from teachercache.train.distilling.distil_options import DEFAULT_SIZE, DistilConfig
from teachercache.train.distilling.inputs import DistilInputs
from teachercache.train.distilling.planning import DistilPlan, make_plan
from teachercache.train.distilling.rounds import Rounds
from teachercache.train.distilling.showcase import Showcase, sample_questions, showcase, why_unfit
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


def distil_text(
    source: ModelSource,
    start: ModelSource | None,
    locations: Sequence[str],
    folder: OutFolder,
    config: DistilConfig,
    results: Path,
    started: float,
) -> DistilResult:
    """`start` is the model that the student begins as, or is cut from, where that is not the teacher."""
    size = config.size or (None if start else DEFAULT_SIZE)
    shape = plan_shape((start or source).config, ShrinkConfig(size=size)) if size else None
    if not (config.size or start):
        say(f"With no --system, --gguf, --student or --size, the student is the teacher cut to {size:.0%}.")
    inputs = DistilInputs(source, start, shape, locations, config, results)
    job = open_job(folder, config, inputs.fingerprints, results)
    plan, deadline = planned(job, inputs, started)

    say("\n[1/4] Running the teacher")
    test, validation, caches, texts = inputs.make_caches(plan.spans)
    questions = sample_questions(test, texts[0].layout)
    device = inputs.teacher.device
    of_teacher = showcase(inputs.teacher.model.model, measure_agreement(None, test, device), questions)

    def show(model: PackedModel) -> Showcase:
        return showcase(model.model, measure_agreement(model.to(device), test, device), questions)

    say("\n[2/4] " + ("Cutting the student" if shape else f"Starting from {config.student}"))
    student = (start or source).name, inputs.student
    if shape:
        whole = inputs.student.model if inputs.student else inputs.teacher.weights()
        student = cut_student(job, whole, start or source, shape, texts, plan.cut_tokens)
        del whole
    teach = partial(write_cache, inputs.teacher, source, config=inputs.cache_config())
    rounds = Rounds(config.rounds, teach, of_teacher.parameters) if config.rounds else None
    del inputs, teach  # and with them the teacher, whose memory the optimiser needs
    training = Training(job, plan.recipe, student, caches, validation, plan.trained_tokens)
    showing = time.monotonic()
    of_start = show(training.student.model)
    showing = time.monotonic() - showing
    say(f"Untrained, its KL to the teacher is {of_start.kl:.3f}.")
    if fault := why_unfit(of_start, of_teacher):
        say(f"It {fault}. If training does not mend that, the job will fail. {_advice(config)}")

    say("\n[3/4] Training")
    trained = training.run(deadline and deadline - 1.5 * showing, results, rounds)  # leaving time to score and save
    del training, student, rounds

    say("\n[4/4] Scoring the student as it was saved")
    of_student = show(PackedModel(load_model(str(trained.model), dtype=torch.float32)))
    step = trained.best_step or 0
    _store_scores(job.folder, test, {0: of_start, step: of_student})
    failure = _failure(of_teacher, of_start, of_student, step, config)
    scores = score_rows(of_teacher, of_start, of_student)
    publish(folder, trained, model_card(source, start, locations, config, trained, scores, failure))
    asked = test.tokenizer.batch_decode(questions.prompts, skip_special_tokens=True)
    return DistilResult(trained.run, folder.path, Path(test.location), of_teacher, of_start, of_student, asked, failure)


def planned(job: DistilJob, inputs: DistilInputs, started: float) -> tuple[DistilPlan, float | None]:
    """The job's plan and its deadline."""
    if stored := stored_plan(job):
        say(f"Going on with {job.folder.name!r}.")
        inputs.teacher.use_precision(stored["precision"])
        return DistilPlan(**stored), None
    plan = make_plan(inputs, job.config, started)
    with job.folder.locked():
        free = shutil.disk_usage(job.folder.path).free
        if plan.bytes > free:
            raise TeacherCacheError(
                f"The job needs about {decimal(plan.bytes)}, but the disk of --results has {decimal(free)} free. "
                "Make room, choose another folder, or lower --minutes."
            )
        job.claim(plan=json.dumps(asdict(plan)))
    say(
        f"This will take about {duration(plan.seconds)} and up to {decimal(plan.bytes)} of disk, to train on "
        f"{count(plan.trained_tokens, 'token')}. The teacher runs in {plan.precision}."
    )
    if plan.seconds < 45 * job.config.minutes:
        say("That ends early, since more epochs would add little. More text would use the time better.")
    return plan, started + 60 * job.config.minutes


def _failure(teacher: Showcase, start: Showcase, student: Showcase, step: int, config: DistilConfig) -> str | None:
    faults = []
    if not step or student.kl >= start.kl:
        faults.append(
            f"The student is no better than its untrained start: its KL to the teacher is {student.kl:.3f}, against "
            f"{start.kl:.3f}. Give more --minutes or more text."
        )
    if fault := why_unfit(student, teacher):
        faults.append(f"The student {fault}. {_advice(config)}")
    return " ".join(faults) or None


def _advice(config: DistilConfig) -> str:
    if config.student:
        return "A larger --student or --size, or several times the --minutes, would help."
    size = (1 + (config.size or DEFAULT_SIZE)) / 2
    return f"A small pretrained --student would work best; or else --size {size:.2g}, or several times the --minutes."


def _store_scores(folder: RunFolder, test: TeacherCache, scores: dict[int, Showcase]) -> None:
    """Store a row of `agreements` for each step. The last is the model's, where `tc eval` looks for it."""
    with folder.locked():
        for step, shown in scores.items():
            agreement = Agreement(**{name: getattr(shown, name) for name in Agreement.__dataclass_fields__})
            stem = test.manifest.identity if step == max(scores) else f"{test.manifest.identity}-{step}"
            folder.write("agreements", stem, [agreement_row(agreement, test, test.location, step)])
