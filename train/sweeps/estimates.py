"""What a sweep will cost, scaled up from a small cache and a few steps of each kind of cell."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from teachercache.cache.build import build_cache
from teachercache.cache.reader import TeacherCache
from teachercache.cache.sizing import estimate_cache
from teachercache.cache.stored import is_cache
from teachercache.evaluate.eval_options import EvalConfig
from teachercache.evaluate.pairs.benchmarks import find_benchmarks
from teachercache.options import Role
from teachercache.results.run_folder import RunFolder
from teachercache.runtime.devices import choose_device
from teachercache.runtime.terminal import say
from teachercache.train.run.resolving import resolve
from teachercache.train.sweeps.cells import Cell
from teachercache.train.train_options import ResolvedConfig
from teachercache.train.trials import time_steps

TRIAL_SENTENCES, TRIAL_SECONDS = 128, 2.0
FORWARD_SHARE = 1 / 3  # of a training step, for a token that is only validated or scored
CHARACTERS = 4  # in a token, roughly


@dataclass(frozen=True)
class Cost:
    name: str  # of a cache or a run
    seconds: float  # still to go
    bytes: int


def estimate(cells: Sequence[Cell], results: Path) -> list[Cost]:
    """Estimate the time and disk of each cache, then of each cell. Scoring the teacher is left out."""
    costs, sizes, speeds, pair_tokens = [], {}, {}, {}
    for out, cell in {str(cell.train.from_cache): cell for cell in cells}.items():
        if is_cache(out) and (info := TeacherCache.open(out, allow_incomplete=True).info())["complete"]:
            sizes[out] = info["sentences"], info["tokens"]
            costs.append(Cost(out, 0, 0))
        else:
            whole = estimate_cache(cell.corpus, cell.cache)
            sizes[out] = whole.sentences, whole.tokens
            costs.append(Cost(out, whole.seconds, whole.bytes))
    with tempfile.TemporaryDirectory() as scratch:
        for cell in cells:
            config, record = cell.train, RunFolder(results, cell.name).record()
            if record and record["status"] == "finished":
                costs.append(Cost(cell.name, 0, 0))
                continue
            if (kind := config.model_dump_json(include=config.names(Role.STEP_TIME))) not in speeds:
                speeds[kind] = _trial(cell, Path(scratch, str(list(sizes).index(str(config.from_cache)))))
            if (scoring := str(cell.eval)) not in pair_tokens:
                pair_tokens[scoring] = _pair_tokens(cell.eval) if cell.eval else 0
            (seconds_a_token, model_bytes), (sentences, tokens) = speeds[kind], sizes[str(config.from_cache)]
            config = config.model_copy(update={"teacher": cell.cache.teacher})
            resolved = resolve(config, config.sentences or sentences, choose_device(config.device))
            work = _sentences(resolved, record["step"] if record else 0) * tokens / sentences
            costs.append(Cost(cell.name, (work + FORWARD_SHARE * pair_tokens[scoring]) * seconds_a_token, model_bytes))
    return costs


def _sentences(config: ResolvedConfig, done: int) -> float:
    """Count the rows left to train on, plus validation rows weighted by their lower cost."""
    validated = config.validation_sentences / config.validate_every if config.validate_every else 0
    return (config.steps - done) * (config.batch_size + FORWARD_SHARE * validated)


def _pair_tokens(config: EvalConfig) -> float:
    pairs = (pair for each in find_benchmarks(config, config.encoding) for pair in each.first(config.limit))
    return sum(len(pair.good) + len(pair.bad) for pair in pairs) / CHARACTERS


def _trial(cell: Cell, cache: Path) -> tuple[float, int]:
    """Time a few training steps. Return the seconds per token and the student's size in bytes."""
    if not cache.exists():
        say("Timing a few steps, on a small cache in a temporary folder.")
        limit = min(cell.cache.limit or TRIAL_SENTENCES, TRIAL_SENTENCES)
        build_cache(cell.corpus, cache, cell.cache.model_copy(update={"limit": limit}))
    plain = dict.fromkeys(["sentences", "validation", "validate_every", "patience", "local_copy"])
    return time_steps(cell.train.model_copy(update=plain | {"from_cache": str(cache)}), TRIAL_SECONDS)
