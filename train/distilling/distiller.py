"""`tc distil` as a function: a few of the public steps, each of which resumes by itself."""

import json
import math
import shutil
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from rich.filesize import decimal

from teachercache.cache.reader import TeacherCache
from teachercache.errors import TeacherCacheError
from teachercache.model.finding import ModelSource, find_input, find_model, locate
from teachercache.model.fingerprints import weights_fingerprint
from teachercache.results.jobs import Job
from teachercache.runtime.launch import launched
from teachercache.runtime.terminal import count, duration, say, silenced
from teachercache.storage.out_folder import NEW_FOLDER, OutFolder
from teachercache.train.distilling.budget import MAX_EPOCHS, VALIDATIONS
from teachercache.train.distilling.card import model_card, score_rows
from teachercache.train.distilling.distil_options import DEFAULT_SIZE, DistilConfig
from teachercache.train.distilling.planning import DistilPlan, Material, make_plan
from teachercache.train.distilling.rate import choose_rate
from teachercache.train.distilling.showcase import Showcase, sample_prompts, showcase
from teachercache.train.run.training import train
from teachercache.train.shrinking.shapes import StudentShape, plan_shape
from teachercache.train.shrinking.shrink_options import ShrinkConfig
from teachercache.train.shrinking.shrinker import shrink
from teachercache.train.train_options import TrainConfig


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
    started, config, folder = time.monotonic(), config or DistilConfig(), OutFolder(out, "distil")
    corpus = [str(each) for each in ([corpus] if isinstance(corpus, str | Path) else corpus)]
    source = _find(str(teacher), config, results, config.revision)
    start = _starting_point(source, config, results)
    # `tc eval` would take a folder's bare name for a run's.
    scored_as = f"./{teacher}" if Path(f"./{teacher}").exists() and not source.run else str(teacher)
    if config.name == scored_as:
        raise TeacherCacheError(f"The name {config.name!r} is the teacher's. Choose another --name.")
    folder.record()
    with folder.locked():
        return _distil(scored_as, source, start, corpus, folder, config, results, started)


def _distil(
    teacher: str,
    source: ModelSource,
    start: ModelSource | StudentShape,
    corpus: list[str],
    out: OutFolder,
    config: DistilConfig,
    results: str | Path,
    started: float,
) -> DistilResult:
    material = Material(source, corpus, config, results)
    say(material.sample.describe())
    inputs = material.fingerprints | {
        "the student": None if isinstance(start, StudentShape) else weights_fingerprint(start.load())
    }
    job = Job(results, "distil", config.name, config, inputs)
    run, published = job.folder.name, out.record()
    if published and not out.has_weights_of(job.folder.path / "model"):
        raise TeacherCacheError(
            f"{out.path} holds the student of other inputs or options, or of a run that is gone. {NEW_FOLDER}"
        )
    plan = _plan(job, material, start, started)
    loading = config.model_dump(include={"device", "allow_pickle"})

    say(f"\n[1/5] Holding out {count(plan.held_out, 'row')} (tc cache build --limit)")
    with silenced():  # planning has built it
        held_out = material.build(plan.precision, skip=0, limit=plan.held_out, tail="exact")

    if isinstance(start, StudentShape):
        say("\n[2/5] Cutting the student from the teacher (tc shrink)")
        cut = {"size": config.size or DEFAULT_SIZE, "calibration_tokens": plan.cut_tokens, "skip": plan.held_out}
        cutting = ShrinkConfig(revision=source.revision, **cut, **material.text, **loading)
        OutFolder(job.folder.path / "cut", "shrink").record()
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
    training, begun = TrainConfig(**plan.recipe, **schedule, **own, **data, **loading), job.folder.record()
    rate = json.loads(begun["config"])["lr"] if begun else choose_rate(training, plan.held_out)
    trained = train(training.model_copy(update={"lr": rate}), results)

    say("\n[5/5] Scoring the student against the teacher (tc eval --from-cache)")
    cache = TeacherCache.open(held_out)
    prompts = sample_prompts(cache)
    ours, theirs = (
        showcase(name, model, held_out, prompts, config, results)
        for name, model in [
            (run, ModelSource(str(trained.model))),
            (teacher, source),
        ]
    )
    if not published:
        parent = None if isinstance(start, StudentShape) else start
        tokens = plan.tokens * (trained.best_step or 0) // plan.steps
        card = model_card(source, parent, corpus, config, tokens, score_rows(theirs, ours))
        with out.publishing({"run": run}) as draft:
            shutil.copytree(trained.model, draft, dirs_exist_ok=True)
            (draft / "README.md").write_text(card, encoding="utf-8")
    texts = [cache.tokenizer.decode(ids, skip_special_tokens=True) for ids in prompts]
    return DistilResult(run, out.path, held_out, theirs, ours, texts)


def _find(model: str, config: DistilConfig, results: str | Path, revision: str | None = None) -> ModelSource:
    found = locate(find_input(model, results, config.name))
    if found == config.name:  # a Hub id, which the job's own run would hide
        return ModelSource(found, revision, config.allow_pickle)
    return find_model(found, results, revision, config.allow_pickle)


def _starting_point(teacher: ModelSource, config: DistilConfig, results: str | Path) -> ModelSource | StudentShape:
    """The model that the student starts as, or the shape to cut."""
    if launched().ranks > 1:
        raise TeacherCacheError("`tc distil` uses one device. Run it without torchrun, or run its steps with torchrun.")
    if config.student and config.size:
        raise TeacherCacheError("Give --size to cut a student, or --student to train one that you have, and not both.")
    if config.retokenize and not config.student:
        raise TeacherCacheError("A student that is cut from the teacher has its tokenizer. Leave out --retokenize.")
    if config.student:
        return _find(config.student, config, results)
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
    repeats = f" ({plan.epochs:.1f} epochs)" if plan.epochs > 1.05 else ""
    say(
        f"This will take about {duration(plan.seconds)} and {decimal(plan.bytes)} of disk, for "
        f"{count(plan.steps, 'step')} on {count(plan.tokens, 'token')}{repeats}. The teacher runs in {plan.precision}."
    )
    if plan.epochs == MAX_EPOCHS:
        say("That ends early, since more epochs would add little. More text would use the time better.")
    elif plan.seconds > 75 * job.config.minutes:
        say(
            f"Warning: --minutes {job.config.minutes:g} leaves no time for training, and the other steps overrun it. "
            f"For a useful student, give {math.ceil(plan.seconds / 15)} or more."
        )
    return plan
