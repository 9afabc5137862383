"""`tc distil` as a function. Each step resumes by itself, so the same call again goes on where one stopped."""

import json
import shutil
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from rich.filesize import decimal

from teachercache.cache.reader import TeacherCache
from teachercache.errors import TeacherCacheError
from teachercache.evaluate.agreement import Agreement, agreement_row, measure_agreement
from teachercache.model.finding import ModelSource, find_model
from teachercache.model.fingerprints import weights_fingerprint
from teachercache.model.loading import load_model
from teachercache.model.packed import PackedModel
from teachercache.results.jobs import Job
from teachercache.results.run_folder import RunFolder
from teachercache.runtime.devices import choose_device
from teachercache.runtime.launch import launched
from teachercache.runtime.ranks import Ranks
from teachercache.runtime.terminal import count, duration, say, silenced
from teachercache.storage.work import NEW_FOLDER, Inputs, OutFolder
from teachercache.text.sequences import Sequences, tokenise
from teachercache.train.distilling.card import model_card, score_rows
from teachercache.train.distilling.distil_options import DEFAULT_SIZE, DistilConfig
from teachercache.train.distilling.inputs import DistilInputs
from teachercache.train.distilling.planning import DistilPlan, fit_schedule, make_plan, schedule
from teachercache.train.distilling.showcase import Showcase, sample_questions, showcase, why_unfit
from teachercache.train.run.data import Data
from teachercache.train.run.resolving import with_student_defaults
from teachercache.train.run.training import train_student
from teachercache.train.shrinking.shapes import StudentShape, plan_shape
from teachercache.train.shrinking.shrink_options import ShrinkConfig
from teachercache.train.shrinking.shrinker import cut_model
from teachercache.train.students.student import LoadedModel, make_student
from teachercache.train.train_options import TrainConfig


@dataclass(frozen=True)
class DistilResult:
    run: str
    model: Path  # a folder for `from_pretrained`
    held_out: Path  # the cache of the test rows, for `tc eval --from-cache`
    teacher: Showcase
    start: Showcase  # the student before any training
    student: Showcase
    prompts: list[str]  # that their samples continue
    failure: str | None  # why the student is not worth using, and what would work


def distil(
    teacher: str | Path,
    corpus: str | Path | Sequence[str | Path],
    out: str | Path,
    config: DistilConfig | None = None,
    results: str | Path = "results",
    started: float | None = None,
) -> DistilResult:
    """Make a student of a teacher from some text, within `config.minutes` of `started`, a time of `time.monotonic`."""
    started = started or time.monotonic()
    config = config or DistilConfig()
    locations = [str(each) for each in ([corpus] if isinstance(corpus, str | Path) else corpus)]
    source = find_model(str(teacher), results, config.revision, config.allow_pickle, own=config.name)
    start = _starting_point(source, config, results)
    folder = OutFolder(out, "distil")
    folder.check_usable(results)

    with folder.locked():
        inputs = DistilInputs(source, start, locations, config, results)
        job = Job(results, "distil", config.name, config, inputs.fingerprints)
        if folder.record() and not folder.has_weights_of(job.folder.path / "model"):
            raise TeacherCacheError(
                f"{folder.path} holds the student of other inputs or options, or of a run that is gone. {NEW_FOLDER}"
            )
        plan, deadline = _plan(job, inputs, started)

        say("\n[1/4] Running the teacher")
        samples = [inputs.test, inputs.validation, *(inputs.training[first:stop] for first, stop in plan.spans)]
        test_text, validation_text, *texts = tokenise(inputs.corpus, inputs.layout, samples)
        say(texts[-1].describe())
        with silenced():
            test = inputs.cache("test", test_text, exact=True)
            validation = inputs.cache("validation", validation_text, exact=True)
        caches = [inputs.cache("train-{}-{}".format(*span), text) for span, text in zip(plan.spans, texts, strict=True)]
        questions = sample_questions(test, test_text.layout)
        device = inputs.teacher.device
        of_teacher = showcase(inputs.teacher.model.model, measure_agreement(None, test, device), questions)

        def show(model: PackedModel) -> Showcase:
            return showcase(model.model, measure_agreement(model.to(device), test, device), questions)

        say("\n[2/4] " + (f"Starting from {config.student}" if inputs.student else "Cutting the student"))
        name, loaded = (
            (start.name, inputs.student) if isinstance(start, ModelSource) else _cut(inputs, plan, texts, job)
        )
        del inputs  # and with it the teacher, whose memory the optimiser needs
        tokens = sum(cache.manifest.tokens for cache in caches)
        data = _training_data(job, plan, name, caches, validation, tokens)
        student = make_student(data, loaded)
        showing = time.monotonic()
        of_start = show(student.model)
        showing = time.monotonic() - showing
        say(f"Untrained, its KL to the teacher is {of_start.kl:.3f}.")
        if fault := why_unfit(of_start, of_teacher):
            say(f"It {fault}. If training does not mend that, the job will fail. {_advice(config)}")

        say("\n[3/4] Training")
        if deadline and not job.folder.record():
            fit_schedule(student, data, tokens, deadline - 1.5 * showing)  # which leaves time to score and save
        trained = train_student(student, data, results)
        del student, loaded

        say("\n[4/4] Scoring the student as it was saved")
        of_student = show(PackedModel(load_model(str(trained.model), dtype=torch.float32)))
        step = trained.best_step or 0
        _store_scores(job.folder, test, {0: of_start, step: of_student})
        failure = _failure(of_teacher, of_start, of_student, step, config)
        if not folder.record():
            scores = score_rows(of_teacher, of_start, of_student)
            parent = start if isinstance(start, ModelSource) else None
            card = model_card(
                source, parent, locations, config, trained.tokens * step // trained.steps, scores, failure
            )
            with folder.publishing({"run": trained.run}) as draft:
                shutil.copytree(trained.model, draft, dirs_exist_ok=True)
                (draft / "README.md").write_text(card, encoding="utf-8")
    asked = test.tokenizer.batch_decode(questions.prompts, skip_special_tokens=True)
    return DistilResult(trained.run, folder.path, Path(test.location), of_teacher, of_start, of_student, asked, failure)


def _starting_point(teacher: ModelSource, config: DistilConfig, results: str | Path) -> ModelSource | StudentShape:
    """The model that the student starts as, or the shape to cut."""
    if launched().ranks > 1:
        raise TeacherCacheError("`tc distil` uses one device. Run it without torchrun, or run its steps with torchrun.")
    if config.student and config.size:
        raise TeacherCacheError("Give --size to cut a student, or --student to train one that you have, and not both.")
    if config.retokenize and not config.student:
        raise TeacherCacheError("A student that is cut from the teacher has its tokenizer. Leave out --retokenize.")
    if config.student:
        return find_model(config.student, results, None, config.allow_pickle, own=config.name)
    return plan_shape(teacher.config, ShrinkConfig(size=config.size or DEFAULT_SIZE))


def _plan(job: Job[DistilConfig], inputs: DistilInputs, started: float) -> tuple[DistilPlan, float | None]:
    """The job's plan and its deadline. Timings differ from call to call, so only the first call makes or has either."""
    for row in job.folder.read("jobs", "job"):
        say(f"Going on with {job.folder.name!r}.")
        plan = DistilPlan(**json.loads(json.loads(row["config"])["plan"]))
        inputs.teacher.use_precision(plan.precision)
        return plan, None
    if job.folder.record() or job.folder.scored_model():
        raise TeacherCacheError(f"The name {job.folder.name!r} is taken. Choose another --name.")
    plan = make_plan(inputs, job.config.minutes, started)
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


def _cut(
    inputs: DistilInputs, plan: DistilPlan, texts: list[Sequences], job: Job[DistilConfig]
) -> tuple[str, LoadedModel]:
    """Cut a copy of the teacher on the first of the training rows. Gives the cut's folder, and the cut."""
    assert isinstance(inputs.start, StudentShape)
    rows = []
    for text in texts:  # a sixteenth more, which the cut holds out for its own check
        rows += text.read(0, int(text.lengths.cumsum().searchsorted(plan.cut_tokens * 17 / 16)) + 2)
    made_from = Inputs({"size": job.config.size, "calibration_tokens": plan.cut_tokens}, inputs.fingerprints)
    teacher = inputs.teacher
    folder = job.folder.path / "cut"
    model, _ = cut_model(
        teacher.weights(), inputs.source, inputs.start, rows, folder, made_from, teacher.placement, plan.cut_tokens
    )
    return str(folder), LoadedModel(model.cpu(), weights_fingerprint(model))


def _training_data(
    job: Job[DistilConfig],
    plan: DistilPlan,
    student: str,
    caches: list[TeacherCache],
    validation: TeacherCache,
    tokens: int,
) -> Data:
    """The run's data and options. A run that has begun keeps the schedule that it began with."""
    options = schedule(plan.trained_tokens, tokens, sum(map(len, caches)), choose_device(job.config.device))
    if begun := job.folder.record():
        options = {name: json.loads(begun["config"])[name] for name in [*options, "sampled_softmax"]}
    config = TrainConfig(
        name=job.folder.name,
        student=student,
        from_cache=[cache.location for cache in caches],
        validation=validation.location,
        **plan.recipe,
        **options,
        **job.config.model_dump(include={"seed", "save_dtype", "retokenize", "device", "allow_pickle"}),
    )
    return Data(with_student_defaults(config), Ranks(config.device), [*caches, validation])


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
        return "A larger --student, or several times the --minutes, would help."
    size = (1 + (config.size or DEFAULT_SIZE)) / 2
    return f"A small pretrained --student would work best; or else --size {size:.2g}, or several times the --minutes."


def _store_scores(folder: RunFolder, test: TeacherCache, scores: dict[int, Showcase]) -> None:
    """Store a row of `agreements` for each step. The last is the model's, where `tc eval` looks for it."""
    with folder.locked():
        for step, shown in scores.items():
            agreement = Agreement(**{name: getattr(shown, name) for name in Agreement.__dataclass_fields__})
            stem = test.manifest.identity if step == max(scores) else f"{test.manifest.identity}-{step}"
            folder.write("agreements", stem, [agreement_row(agreement, test, test.location, step)])
