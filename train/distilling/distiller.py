"""`tc distil` as a function. It checks the options, and hands over to the kind of job that they describe."""

import time
from collections.abc import Sequence
from pathlib import Path

from teachercache.errors import TeacherCacheError
from teachercache.model.finding import ModelSource, find_model
from teachercache.results.run_folder import RunFolder
from teachercache.runtime.hashes import fingerprint
from teachercache.runtime.launch import launched
from teachercache.storage.work import OutFolder
from teachercache.text.task import Task, read_task
from teachercache.text.text_options import TextOptions
from teachercache.train.distilling.distil_options import DistilConfig
from teachercache.train.distilling.gguf_job import distil_gguf
from teachercache.train.distilling.stages import DistilResult
from teachercache.train.distilling.task_job import distil_task
from teachercache.train.distilling.text_job import distil_text
from teachercache.train.exporting.llama_cpp import check_type

GGUF_SHARE = 0.3  # of the time, where another student is trained first


def distil(
    teacher: str | Path,
    corpus: str | Path | Sequence[str | Path],
    out: str | Path,
    config: DistilConfig | None = None,
    results: str | Path = "results",
    started: float | None = None,
) -> DistilResult:
    """Make a student of a teacher, within `config.minutes` of `started`, a time of `time.monotonic`."""
    started = started or time.monotonic()
    config = config or DistilConfig()
    results = Path(results).expanduser()
    locations = [str(each) for each in ([corpus] if isinstance(corpus, str | Path) else corpus)]
    task = read_task(config, config.encoding)
    _check_together(config, task, locations)
    if config.gguf:
        config = config.model_copy(update={"gguf": check_type(config.gguf)})
    source = ModelSource(str(teacher))
    if config.endpoint is None:
        source = find_model(str(teacher), results, config.revision, config.allow_pickle, own=config.name)
    start = find_model(config.student, results, None, config.allow_pickle, own=config.name) if config.student else None
    folder = OutFolder(out, "distil")
    folder.check_usable(results)

    def unquantised(folder: OutFolder, config: DistilConfig) -> DistilResult:
        if task:
            return distil_task(source, start, task, locations, folder, config, results, started)
        return distil_text(source, start, locations, folder, config, results, started)

    with folder.locked():
        if not config.gguf:
            return unquantised(folder, config)
        if not (task or start or config.size):
            return distil_gguf(source, locations, folder, config, results, started)
        # The quantised student comes last, and its teacher is the student of all the other options.
        first = config.model_copy(update={"gguf": None, "minutes": (1 - GGUF_SHARE) * config.minutes})
        kept = OutFolder(results / "students" / fingerprint([str(folder.path.resolve()), str(first)])[:8], "distil")
        earlier = unquantised(kept, first)
        rows = [str(RunFolder(results, earlier.run).path / "answers" / "train.jsonl")] if task else locations
        options = config.model_dump(
            include={"gguf", "device", "seed", *(() if task else TextOptions.model_fields)}, exclude_unset=True
        )
        last = DistilConfig(minutes=GGUF_SHARE * config.minutes, name=f"{earlier.run}-gguf", **options)
        return distil_gguf(ModelSource(str(kept.path)), rows, folder, last, results, time.monotonic(), earlier)


def _check_together(config: DistilConfig, task: Task | None, locations: list[str]) -> None:
    if launched().ranks > 1:
        raise TeacherCacheError("`tc distil` uses one device. Run it without torchrun, or run its steps with torchrun.")
    if not locations and (task or config.size or config.student or not config.gguf):
        raise TeacherCacheError("Give the text to distil on, or a task's inputs.")
    if not task and (config.test or config.endpoint):
        raise TeacherCacheError("--test and --endpoint are for a task. Give its prompt with --system.")
    if config.endpoint and (config.rounds or not config.student):
        raise TeacherCacheError("A served teacher cannot be cut or run in rounds. Give a --student, and no --rounds.")
    if config.gguf and config.rounds and not (task or config.student or config.size):
        raise TeacherCacheError("--gguf alone keeps the teacher's own answers, and needs no --rounds. Leave them out.")
    if config.retokenize and (config.size or task or not config.student):
        raise TeacherCacheError("Only a --student that is not cut, and has no task, needs --retokenize. Leave it out.")
