"""How large a build will be and how long it will take, before it starts."""

import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from rich.filesize import decimal

from teachercache.batches.ragged import rows_of, runs_within
from teachercache.cache.build_options import CacheConfig
from teachercache.cache.plan import Plan, Sources, plan_build, plan_with
from teachercache.cache.store.destination import Destination
from teachercache.errors import TeacherCacheError
from teachercache.model.finding import ModelSource
from teachercache.model.teacher import Teacher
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
    """Estimate size and time from a small build in a temporary folder."""
    plan = plan_build(corpus, config or CacheConfig())
    manifest = plan.manifest
    ratios, tokens_per_second = _trial(plan)
    size = _bytes(plan, range(manifest.parts), ratios) + _head_bytes(plan) + _tokenizer_bytes(plan)
    return Estimate(manifest.sentences, manifest.tokens, manifest.parts, size, manifest.tokens / tokens_per_second)


def trial_pass(teacher: Teacher, source: ModelSource, sequences: Sequences, config: CacheConfig) -> tuple[float, float]:
    """The seconds and the bytes that a token will take to cache, from one pass of about 512 tokens."""
    plan = plan_with(teacher, source, sequences, config)
    ratios, tokens_per_second = _trial(plan)
    return 1 / tokens_per_second, _bytes(plan, range(plan.manifest.parts), ratios) / plan.manifest.tokens


def check_room(destination: Destination, plan: Plan, numbers: Sequence[int], resumed: bool) -> None:
    """Refuse to start on parts that the disk cannot hold."""
    free, extra = destination.free_bytes(), 0 if resumed else _head_bytes(plan)
    if free is None or not numbers or _bytes(plan, numbers, {}) + extra < free:  # it fits even uncompressed
        return
    if (needed := _bytes(plan, numbers, _trial(plan)[0]) + extra) > free:
        raise TeacherCacheError(
            f"The build needs about {decimal(needed)}, but the disk of {destination.folder.location} has "
            f"{decimal(free)} free. Make room, or store less with --no-attention, --layers, --max-length or --limit."
        )


def _head_bytes(plan: Plan) -> int:
    dtype = plan.teacher_pass.teacher.weights_dtype if plan.manifest.options["exact"] else torch.bfloat16
    return plan.manifest.teacher.vocab_size * (plan.manifest.head_width or 0) * dtype.itemsize


def _tokenizer_bytes(plan: Plan) -> int:
    with tempfile.TemporaryDirectory() as scratch:
        plan.source.tokenizer.save_pretrained(scratch)
        return sum(file.stat().st_size for file in Path(scratch).rglob("*"))


def _bytes(plan: Plan, numbers: Sequence[int], ratios: dict[str, float]) -> int:
    manifest, total = plan.manifest, 0.0
    for number in numbers:
        lengths = plan.corpus.lengths[manifest.records_of(number)]
        for name, encoding in manifest.arrays.items():
            total += int(rows_of(name, lengths).sum()) * encoding.row_bytes * ratios.get(name, 1.0)
    return round(total)


def _trial(plan: Plan) -> tuple[dict[str, float], float]:
    """Measure how well each array compresses, and the tokens a second, over the first few batches."""
    lengths = plan.corpus.lengths[: plan.manifest.part_size]  # a pass is never longer than a part
    records = next(runs_within(lengths, TRIAL_TOKENS))
    with tempfile.TemporaryDirectory() as scratch:
        plan.teacher_pass.write_part(Path(scratch, "warm-up"), plan.manifest, 0, plan.corpus, range(1))
        started = time.monotonic()
        part = plan.teacher_pass.write_part(Path(scratch, "trial"), plan.manifest, 0, plan.corpus, range(records.stop))
        seconds = time.monotonic() - started
    encodings = plan.manifest.arrays
    ratios = {name: a.bytes / (a.rows * encodings[name].row_bytes) for name, a in part.arrays.items()}
    return ratios, int(lengths[records].sum()) / seconds
