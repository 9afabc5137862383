"""`tc distil` as a function: a few of the public steps, each of which resumes by itself."""

import json
import math
import shutil
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

from rich.filesize import decimal

from teachercache.cache.reader import TeacherCache
from teachercache.errors import TeacherCacheError
from teachercache.model.finding import ModelSource, find_model
from teachercache.model.fingerprints import weights_fingerprint
from teachercache.results.jobs import Job, resuming
from teachercache.runtime.files import staged
from teachercache.runtime.launch import launched
from teachercache.runtime.terminal import count, duration, say
from teachercache.train.distilling.budget import MAX_EPOCHS, VALIDATIONS
from teachercache.train.distilling.card import model_card, score_rows
from teachercache.train.distilling.distil_options import DEFAULT_SIZE, DistilConfig
from teachercache.train.distilling.planning import DistilPlan, Material, make_plan
from teachercache.train.distilling.showcase import Showcase, sample_prompts, showcase
from teachercache.train.run.training import train
from teachercache.train.shrinking.shapes import StudentShape, plan_shape
from teachercache.train.shrinking.shrink_options import ShrinkConfig
from teachercache.train.shrinking.shrinker import shrink
from teachercache.train.train_options import TrainConfig

RECORD = "distil.json"  # in the student's folder, which it marks as ours


@dataclass(frozen=True)
class DistilResult:
    run: str
    model: Path  # a folder for `from_pretrained`
    held_out: Path  # a cache, for `tc eval --from-cache`
    teacher: Showcase
    student: Showcase
    prompts: list[str]  # that their samples continue


def distil(
    teacher: str | Path,
    corpus: str | Path | Sequence[str | Path],
    out: str | Path,
    config: DistilConfig | None = None,
    results: str | Path = "results",
) -> DistilResult:
    """Make a student of a teacher from some text, in about `config.minutes`. The same call again resumes."""
    started, config, out = time.monotonic(), config or DistilConfig(), Path(out).expanduser()
    corpus = [str(each) for each in ([corpus] if isinstance(corpus, str | Path) else corpus)]
    source = find_model(str(teacher), results, config.revision, config.allow_pickle)
    start = _starting_point(source, config, results)
    _check_destination(out)
    material = Material(source, corpus, config, results)
    say(material.sample.describe(sampled=True))
    inputs = material.fingerprints | {
        "the student": None if isinstance(start, StudentShape) else weights_fingerprint(start.load())
    }
    job = resuming(
        partial(Job, results, "distil", config.name, inputs=inputs), config, results, config.name, "distil", "jobs"
    )
    _check_destination(out, run := job.folder.name)
    plan = _plan(job, material, start, started)
    loading = config.model_dump(include={"device", "allow_pickle"})

    say(f"\n[1/5] Holding out {count(plan.held_out, 'row')} (tc cache build --limit)")
    held_out = material.build(plan.precision, skip=0, limit=plan.held_out, exact=True)

    if isinstance(start, StudentShape):
        say("\n[2/5] Cutting the student from the teacher (tc shrink)")
        cut = {"size": config.size or DEFAULT_SIZE, "calibration_tokens": plan.cut_tokens, "skip": plan.held_out}
        cutting = ShrinkConfig(revision=source.revision, **cut, **material.text, **loading)
        student = shrink(source.name, corpus, job.folder.path / "cut", cutting, results).folder
    else:
        say(f"\n[2/5] Starting from {config.student}")
        student = start.name

    say("\n[3/5] Caching the teacher (tc cache build --skip --limit)")
    caches = [material.build(plan.precision, **rows) for rows in plan.caches]

    say("\n[4/5] Training (tc train)")
    schedule = {
        "steps": plan.steps,
        "batch_size": plan.batch_size,
        "validate_every": math.ceil(plan.steps / VALIDATIONS),
    }
    own = config.model_dump(include={"seed", "save_dtype", "retokenize"})
    data = {"from_cache": caches, "validation": held_out, "student": student, "name": run}
    trained = train(TrainConfig(**plan.recipe, **schedule, **own, **data, **loading), results)

    say("\n[5/5] Scoring the student against the teacher (tc eval --from-cache)")
    cache = TeacherCache.open(held_out)
    prompts = sample_prompts(cache)
    models = {str(teacher): source, run: ModelSource(str(trained.model))}
    ours, theirs = (
        showcase(name, model, held_out, prompts, config, results) for name, model in reversed(models.items())
    )
    if not (out / RECORD).exists():
        parent = None if isinstance(start, StudentShape) else start
        _publish(
            trained.model, out, run, model_card(source, parent, corpus, config, plan.tokens, score_rows(theirs, ours))
        )
    texts = [cache.tokenizer.decode(ids, skip_special_tokens=True) for ids in prompts]
    return DistilResult(run, out, held_out, theirs, ours, texts)


def _starting_point(teacher: ModelSource, config: DistilConfig, results: str | Path) -> ModelSource | StudentShape:
    """The model that the student starts as, or the shape to cut."""
    if launched().ranks > 1:
        raise TeacherCacheError("`tc distil` uses one device. Run it without torchrun, or run its steps with torchrun.")
    if config.student and config.size:
        raise TeacherCacheError("Give --size to cut a student, or --student to train one that you have, and not both.")
    if config.retokenize and not config.student:
        raise TeacherCacheError("A student that is cut from the teacher has its tokenizer. Leave out --retokenize.")
    if config.student:
        return find_model(config.student, results, allow_pickle=config.allow_pickle)
    return plan_shape(teacher.config, ShrinkConfig(size=config.size or DEFAULT_SIZE))


def _plan(job: Job[DistilConfig], material: Material, start: ModelSource | StudentShape, started: float) -> DistilPlan:
    """The job's stored plan, or a new one. Timings differ from call to call, so only the first call makes any."""
    with job.folder.locked():
        if stored := job.folder.read("jobs", "job"):
            say(f"Going on with {job.folder.name!r}.")
            return DistilPlan(**json.loads(json.loads(stored[0]["config"])["plan"]))
        if job.folder.record() or job.folder.scored_model():
            raise TeacherCacheError(f"The name {job.folder.name!r} is taken. Choose another --name.")
        say("Timing the teacher and the student.")
        plan = make_plan(material, start, job.config, started)
        if plan.bytes > (free := shutil.disk_usage(job.folder.path).free):
            raise TeacherCacheError(
                f"The job needs about {decimal(plan.bytes)}, but the disk of --results has {decimal(free)} free. "
                "Make room, choose another folder, or lower --minutes."
            )
        job.claim(plan=json.dumps(asdict(plan)))
    say(
        f"This will take about {duration(plan.seconds)} and {decimal(plan.bytes)} of disk, "
        f"for {count(plan.steps, 'step')} on {count(plan.tokens, 'token')} ({plan.epochs:.1f} epochs)."
    )
    if plan.epochs == MAX_EPOCHS:
        say("That ends early, since more epochs would add little. More text would use the time better.")
    elif plan.seconds > 75 * job.config.minutes:
        say(f"Warning: --minutes {job.config.minutes:g} leaves no time for training. Raise it for a useful student.")
    return plan


def _check_destination(out: Path, run: str | None = None) -> None:
    """Refuse a folder that holds anything but a student of ours, or given a `run`, anything but that run's."""
    if (out / RECORD).is_file():
        if run and (out / RECORD).read_text(encoding="utf-8") != _record(run):
            raise TeacherCacheError(f"{out} holds the student of other inputs or options. Give --out a new folder.")
    elif out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise TeacherCacheError(f"{out} holds something that `tc distil` did not write. Give --out a new folder.")


def _publish(model: Path, out: Path, run: str, card: str) -> None:
    with staged(out.resolve()) as draft:
        shutil.copytree(model, draft)
        (draft / "README.md").write_text(card, encoding="utf-8")
        (draft / RECORD).write_text(_record(run), encoding="utf-8")
        _check_destination(out, run)  # again, since much time has passed


def _record(run: str) -> str:
    return json.dumps({"run": run}) + "\n"
