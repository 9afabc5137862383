"""How large a build will be and how long it will take, before it starts."""

import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from rich.filesize import decimal

from teachercache.batches.ragged import rows_of
from teachercache.cache.build_options import CacheConfig
from teachercache.cache.plan import Plan, Sources, plan_build, plan_with
from teachercache.cache.store.destination import Destination
from teachercache.errors import TeacherCacheError
from teachercache.model.finding import ModelSource
from teachercache.model.teacher import Teacher
from teachercache.runtime.devices import token_budget
from teachercache.text.sequences import Sequences

TRIAL_TOKENS = 512


@dataclass(frozen=True)
class Estimate:
    sentences: int
    tokens: int
    parts: int
    bytes: int
    seconds: float


def estimate_cache(corpus: Sources, config: CacheConfig | None = None) -> Estimate:
    """Estimate size and time from one pass of the teacher, which is written to a temporary folder."""
    plan = plan_build(corpus, config or CacheConfig())
    tokens = plan.manifest.tokens
    seconds_a_token, bytes_a_token = _trial(plan)
    size = round(bytes_a_token * tokens) + _head_bytes(plan)
    return Estimate(plan.manifest.sentences, tokens, plan.manifest.parts, size, seconds_a_token * tokens)


def trial_pass(teacher: Teacher, source: ModelSource, sequences: Sequences, config: CacheConfig) -> tuple[float, float]:
    """The seconds and the bytes that a token will take to cache. The bytes leave out the head, which is stored once."""
    return _trial(plan_with(teacher, source, sequences, config))


def check_room(destination: Destination, plan: Plan, parts: list[int], begun: bool) -> None:
    """Refuse to start on parts that the disk cannot hold."""
    free = destination.free_bytes()
    tokens = plan.tokens_in(parts)
    fixed = 0 if begun else _head_bytes(plan)
    if free is None or not parts or fixed + tokens * sum(_uncompressed_bytes(plan).values()) < free:
        return
    needed = fixed + round(tokens * _trial(plan)[1])
    if needed > free:
        raise TeacherCacheError(
            f"The build needs about {decimal(needed)}, but the disk of {destination.folder.location} has "
            f"{decimal(free)} free. Make room, or store less with --no-attention, --layers, --hidden-bits or --limit."
        )


def _trial(plan: Plan) -> tuple[float, float]:
    """The seconds and the bytes a token, from caching the first rows. Planning has already warmed the teacher up."""
    teacher = plan.teacher_pass.teacher
    # A GPU, a server and a streamed teacher reach their speed only on a whole pass.
    resident = teacher.device.type == "cpu" and teacher.budget <= token_budget(teacher.device)
    ends = plan.corpus.lengths[: plan.manifest.part_size].cumsum()
    costs = np.cumsum([plan.teacher_pass.cost(row) for row in plan.corpus.read(0, min(len(ends), teacher.budget))])
    last = min(int(np.searchsorted(costs, TRIAL_TOKENS if resident else teacher.budget)), len(costs) - 1)
    seconds = []
    for _ in range(2 if resident else 1):  # so short a pass can be a third off, and other work only ever slows it
        with tempfile.TemporaryDirectory() as scratch:
            started = time.monotonic()
            part = plan.teacher_pass.write_part(Path(scratch, "trial"), plan.manifest, 0, plan.corpus, range(last + 1))
            seconds.append(time.monotonic() - started)
    size = 0.0
    for name, uncompressed in _uncompressed_bytes(plan).items():
        written = part.arrays[name]
        size += uncompressed * written.bytes / (written.rows * plan.manifest.arrays[name].row_bytes)
    return min(seconds) / int(ends[last]), size


def _uncompressed_bytes(plan: Plan) -> dict[str, float]:
    """Of each array, for a token. Attention maps grow with the square of a row, so this is of the whole corpus."""
    return {
        name: int(rows_of(name, plan.corpus.lengths).sum()) * encoding.row_bytes / plan.manifest.tokens
        for name, encoding in plan.manifest.arrays.items()
    }


def _head_bytes(plan: Plan) -> int:
    itemsize = plan.teacher_pass.teacher.weights_dtype.itemsize if plan.manifest.options["exact"] else 2
    return plan.manifest.teacher.vocab_size * (plan.manifest.head_width or 0) * itemsize
