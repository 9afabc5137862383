"""The plan of a distillation: what is held out, cached and trained on. It is made once, from a few timed passes."""

import math
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from teachercache.cache.build import build_cache
from teachercache.cache.build_options import DEFAULT_BITS, SAMPLED_EPOCHS, CacheConfig
from teachercache.cache.sizing import estimate_cache
from teachercache.cache.stored import is_cache
from teachercache.errors import TeacherCacheError
from teachercache.model.finding import ModelSource
from teachercache.model.fingerprints import config_fingerprint, weights_fingerprint
from teachercache.model.text_settings import layout_of
from teachercache.model.weights.placement import Placement
from teachercache.runtime.hashes import fingerprint
from teachercache.runtime.terminal import silenced
from teachercache.text.sequences import read_sequences
from teachercache.text.text_options import TextOptions
from teachercache.train.distilling.budget import (
    STEP_TOKENS,
    VALIDATIONS,
    Speeds,
    divide,
    rows_in_a_step,
)
from teachercache.train.distilling.distil_options import DistilConfig
from teachercache.train.distilling.precision import choose_precision
from teachercache.train.shrinking.shapes import StudentShape, student_config
from teachercache.train.train_options import TrainConfig
from teachercache.train.trials import time_steps

HELD_OUT_TOKENS, HELD_OUT_SHARE = 4096, 0.1  # the most, of the rows
SAMPLE_TOKENS = 2**16  # from which the length of a row is judged
TRIAL_SECONDS = 4.0
SHOWCASE_SECONDS = 10.0  # loading and saving models, and their sample outputs
# Chosen on validation KL; docs/distil.md has what each adds.
RECIPE: dict[str, Any] = {"pretrained": True, "alpha_ce": 0, "alpha_logits": 1, "dropout": 0, "max_grad_norm": 1}
RECIPE |= {"lr": 2e-4, "schedule": "linear", "warmup": 0.05, "validate_on_start": True}


@dataclass(frozen=True)
class DistilPlan:
    held_out: int  # rows
    caches: list[dict[str, Any]]  # for each, its `skip`, its `limit` and its `tail`
    cut_tokens: int
    batch_size: int
    steps: int
    recipe: dict[str, Any]  # stored, so that a job resumes under a later release too
    precision: str  # of the teacher
    tokens: int
    epochs: float
    seconds: float
    bytes: int


class Material:
    """A teacher and a corpus, checked and fingerprinted, and the folder of the caches that they share."""

    def __init__(self, teacher: ModelSource, corpus: list[str], config: DistilConfig, results: str | Path) -> None:
        self.teacher, self.corpus, self._config, started = teacher, corpus, config, time.monotonic()
        layout = layout_of(teacher, config)
        for limit in (16, 256, 4096):  # few, in case they are books
            self.sample = read_sequences(corpus, layout, limit)
            if self.sample.lengths.sum() >= SAMPLE_TOKENS or self.sample.drawn < limit:
                break
        self.reading_seconds = (time.monotonic() - started) / 2
        if self.sample.counts.read < 3:
            raise TeacherCacheError("The corpus needs three rows or more, since some are held out. Split it up.")
        self.text = self.sample.layout.options.model_dump(include=set(TextOptions.model_fields))
        weights = teacher.load(placement=Placement(config.device, config.max_memory))
        self.fingerprints = {
            "the teacher": [config_fingerprint(teacher.name, teacher.revision), weights_fingerprint(weights)],
            "the corpus": [self.sample.fingerprint, *(source.hash for source in self.sample.sources)],
        }
        identity = fingerprint([self.fingerprints, TextOptions(**self.text).identity()])[:8]
        self._root = Path(results).expanduser() / "caches" / f"{Path(teacher.name).name}-{identity}"

    def cache_config(self, precision: str, tail: str = "sampled", **rows: Any) -> CacheConfig:
        model = {"teacher": self.teacher.name, "revision": self.teacher.revision, "precision": precision}
        model |= self._config.model_dump(include={"device", "allow_pickle", "max_memory"})
        rows |= {"exact": tail == "exact", "hidden_bits": DEFAULT_BITS if tail == "smooth" else 0}
        return CacheConfig(attention=False, **self.text, **model, **rows)

    def cache_folder(self, precision: str, skip: int, limit: int, tail: str) -> Path:
        return self._root / precision / f"{skip}-{limit}-{tail}"

    def build(self, precision: str, **rows: Any) -> Path:
        build_cache(self.corpus, folder := self.cache_folder(precision, **rows), self.cache_config(precision, **rows))
        return folder

    def earlier_caches(self, precision: str, skip: int, tail: str) -> list[dict[str, Any]]:
        """The caches of other students that follow one another from this row on."""
        for folder in sorted(self._root.glob(f"{precision}/{skip}-*-{tail}")):
            if is_cache(folder):
                _, limit, found = folder.name.split("-")
                rows = {"skip": skip, "limit": int(limit), "tail": found}
                return [rows, *self.earlier_caches(precision, skip + int(limit), tail)]
        return []


def make_plan(
    material: Material, student: ModelSource | StudentShape, config: DistilConfig, started: float
) -> DistilPlan:
    """Cache the held-out rows, time the teacher and the student on them, and divide what is left of the minutes."""
    sample, tokens = material.sample, int(material.sample.lengths.sum())
    row_tokens, length = tokens / sample.drawn, tokens / len(sample)
    held_out = max(min(math.ceil(HELD_OUT_TOKENS / row_tokens), int(HELD_OUT_SHARE * sample.counts.read)), 1)
    with silenced():
        precision = choose_precision(material.teacher, sample, config)
        recipe = RECIPE | {"precision": "auto" if precision == "bf16" else "fp32"}  # a student is often of its family
        trial = estimate_cache(material.corpus, material.cache_config(precision, limit=sample.drawn))
        cache = material.build(precision, skip=0, limit=held_out, tail="exact")
        timed = recipe | {"from_cache": cache, "batch_size": rows_in_a_step(STEP_TOKENS, length)}
        training, student_bytes = _time_training(material, student, config, timed)
    caching, cuts = trial.seconds / trial.tokens, isinstance(student, StudentShape)
    scoring = (VALIDATIONS + 4) * held_out * row_tokens * caching
    trying = 2 * STEP_TOKENS * training  # the rate
    speeds = Speeds(caching, training, SHOWCASE_SECONDS + scoring + trying + 2 * material.reading_seconds)
    spent = time.monotonic() - started
    for reusable in ("*", "smooth"):  # a long job cannot use an earlier student's sampled tails
        caches = material.earlier_caches(precision, held_out, reusable)
        cached = sum(rows["limit"] for rows in caches)
        budget = divide(
            60 * config.minutes - spent, speeds, sample.counts.read - held_out, cached, row_tokens, length, cuts
        )
        if budget.epochs <= SAMPLED_EPOCHS:
            break
    size = student_bytes * (6 if cuts else 5)  # a checkpoint with its moments, the best model, the result, and the cut
    if budget.rows > cached:
        tail = "smooth" if reusable == "smooth" else "sampled"
        caches.append({"skip": held_out + cached, "limit": budget.rows - cached, "tail": tail})
        hidden = material.teacher.config.get_text_config().hidden_size * DEFAULT_BITS / 8 if tail == "smooth" else 0
        size += round((budget.rows - cached) * row_tokens * (trial.bytes / trial.tokens + hidden))
    return DistilPlan(
        held_out,
        caches,
        budget.cut_tokens,
        budget.batch_size,
        budget.steps,
        recipe,
        precision,
        round(budget.steps * budget.batch_size * length),
        budget.epochs,
        spent + budget.seconds,
        size,
    )


def _time_training(
    material: Material, student: ModelSource | StudentShape, config: DistilConfig, recipe: dict[str, Any]
) -> tuple[float, int]:
    """Time the student, which also shows that it fits the teacher. One that is not cut yet has random weights."""
    options = recipe | config.model_dump(include={"device", "allow_pickle", "retokenize"})
    with tempfile.TemporaryDirectory() as scratch:
        if isinstance(student, StudentShape):
            student_config(material.teacher.config, student, range(student.layers)).save_pretrained(scratch)
            options |= {"student": scratch, "pretrained": False}
        else:
            options["student"] = student.name
        return time_steps(TrainConfig(tail="sampled", **options), TRIAL_SECONDS)
