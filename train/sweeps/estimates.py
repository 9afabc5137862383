"""What a sweep will cost, scaled up from a small cache and a few steps of each kind of cell."""

import math
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path

from teachercache.cache.build import build_cache
from teachercache.cache.reader import TeacherCache
from teachercache.cache.sizing import estimate_cache
from teachercache.cache.stored import is_cache
from teachercache.evaluate.eval_options import EvalConfig
from teachercache.evaluate.pairs.benchmarks import find_benchmarks
from teachercache.options import Role
from teachercache.results.run_folder import RunFolder
from teachercache.runtime.terminal import say
from teachercache.train.run.training import time_steps
from teachercache.train.sweeps.cells import Cell

TRIAL_SENTENCES = 128
TRIAL_SECONDS = 2.0
FORWARD_SHARE = 1 / 3  # of a training step, for a token that is only validated or scored
CHARACTERS = 4  # in a token, roughly


@dataclass(frozen=True)
class Cost:
    name: str  # of a cache or a run
    seconds: float  # still to go
    bytes: int


def estimate(cells: Sequence[Cell], results: Path) -> list[Cost]:
    """Estimate the time and disk of each cache, then of each cell. Scoring the teacher is left out."""
    costs = []
    sizes = {}  # each cache's sequences and tokens
    for out, cell in {str(cell.train.from_cache): cell for cell in cells}.items():
        info = TeacherCache.open(out, allow_incomplete=True).info() if is_cache(out) else {}
        if not info.get("complete"):
            info = asdict(estimate_cache(cell.corpus, cell.cache)) | {"complete": False}
        costs.append(Cost(out, 0, 0) if info["complete"] else Cost(out, info["seconds"], info["bytes"]))
        sizes[out] = (info["sentences"], info["tokens"])

    @cache
    def pair_tokens(config: str) -> float:
        scoring = EvalConfig.model_validate_json(config)
        pairs = (pair for each in find_benchmarks(scoring, scoring.encoding) for pair in each.sample(scoring.limit))
        return sum(len(pair.good) + len(pair.bad) for pair in pairs) / CHARACTERS

    speeds = {}  # by the options that bear on a step's time
    with tempfile.TemporaryDirectory() as scratch:
        for cell in cells:
            record = RunFolder(results, cell.name).record() or {"status": None, "step": 0}
            if record["status"] == "finished":
                costs.append(Cost(cell.name, 0, 0))
                continue
            run = cell.train
            sentences, tokens = sizes[str(run.from_cache)]
            epoch = math.ceil((run.sentences or sentences) / run.batch_size)  # in steps
            steps = run.steps or (run.epochs or 1) * epoch
            kind = run.model_dump_json(include=run.names(Role.STEP_TIME))
            if kind not in speeds:
                folder = Path(scratch, str(list(sizes).index(str(run.from_cache))))
                speeds[kind] = _trial(cell, folder, math.ceil(steps / epoch))
            seconds_a_token, model_bytes = speeds[kind]
            every = run.validate_every or min(math.ceil(steps / 10), 1000)
            validated = run.validation_sentences / every if run.validation else 0  # rows a step
            work = (steps - record["step"]) * (run.batch_size + FORWARD_SHARE * validated) * tokens / sentences
            work += FORWARD_SHARE * pair_tokens(cell.eval.model_dump_json()) if cell.eval else 0
            costs.append(Cost(cell.name, work * seconds_a_token, model_bytes))
    return costs


def _trial(cell: Cell, folder: Path, epochs: int) -> tuple[float, int]:
    """The seconds per token, and the student's size in bytes. The cell's `epochs` decide which tail is timed."""
    if not folder.exists():
        say("Timing a few steps, on a small cache in a temporary folder.")
        limit = min(cell.cache.limit or TRIAL_SENTENCES, TRIAL_SENTENCES)
        build_cache(cell.corpus, folder, cell.cache.model_copy(update={"limit": limit}))
    plain = dict.fromkeys(["sentences", "steps", "validation", "validate_every", "patience", "local_copy"])
    return time_steps(
        cell.train.model_copy(update=plain | {"from_cache": str(folder), "epochs": epochs}), TRIAL_SECONDS
    )
