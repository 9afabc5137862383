"""Turning minutes into tokens and steps.

The teacher is timed first, and decides how much text to cache. The student is timed once it exists, and fills the
time that is then left with steps.
"""

import math
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from teachercache.batches.batch import collate
from teachercache.batches.ragged import TokenSequence
from teachercache.cache.sizing import trial_pass
from teachercache.errors import TeacherCacheError
from teachercache.text.sequences import Sequences
from teachercache.train.distilling.distil_options import DistilConfig
from teachercache.train.distilling.inputs import DistilInputs
from teachercache.train.run.data import Data
from teachercache.train.run.resolving import resolve
from teachercache.train.run.training import seconds_a_token
from teachercache.train.students.student import Student

# On top of the defaults of any student with trained weights. Cross-entropy would pull it away from its teacher.
RECIPE: dict[str, Any] = {"pretrained": True, "alpha_ce": 0, "alpha_logits": 1, "dropout": 0}

STEP_TOKENS = 512  # in a step of a short job. A long one takes larger steps, up to MOST_STEP_TOKENS
GPU_STEP_TOKENS = 8192  # fewer would leave it waiting for the optimiser and the host
MOST_STEP_TOKENS = 2**17
GOOD_STEPS = 2000
FEWEST_STEPS = 20  # a job with no time for these is refused
MOST_EPOCHS = 10
VALIDATIONS = 3
HEAD_SHARE = 1 / 3  # of the parameters, past which the softmax is sampled
SAMPLED = 2048  # tokens
SHORTLIST = 4 * SAMPLED  # roughly, with those that the targets name
TRIAL_SHARE = 0.02  # of the time that is left, for timing the student. One step alone can be a third off
MOST_TRIAL_SECONDS = 30

CUT_SHARE = 0.15  # of the time, less its fixed costs
CUT_TOKENS = (2048, 2**17)  # the fewest and the most
CUT_COST = 3.0  # a token of the cut, in tokens of the teacher's pass
# Quantising, in cuts (the importance matrix, a backward pass, the rounding's sums) and in tokens of the teacher's pass
# (converting, solving for the codes, llama.cpp's scores). Most of it gains nothing from a teacher in 16 bits.
QUANTISING_COSTS = {"fp32": (3, 50_000), "bf16": (3.8, 130_000), "fp16": (3.8, 130_000)}
CACHE_SHARE = 0.25  # of the time after the cut, at most. Past that, another epoch is cheaper than new text
TRAINING_COST = 3.3  # a token of training, in tokens of a forward pass
SAMPLES_COST = 1500  # a model's sample outputs, likewise

DISK = 10 * 4  # bytes a parameter: two checkpoints with their moments, the best model, the run's, --out and the cut
GGUF_DISK = 10  # the unquantised file, what it is converted from, and as many quantised ones


class Speeds(NamedTuple):
    caching: float  # seconds a token
    training: float
    fixed: float  # seconds that no number of tokens changes


class Budget(NamedTuple):
    cut_tokens: int
    cached_tokens: int
    trained_tokens: int
    seconds: float


@dataclass(frozen=True)
class DistilPlan:
    spans: list[tuple[int, int]]  # of the training passages, with a cache for each
    cut_tokens: int
    trained_tokens: int
    recipe: dict[str, Any]  # stored, so that a job resumes under a later release too
    precision: str  # of the teacher
    seconds: float
    bytes: int


def make_plan(inputs: DistilInputs, config: DistilConfig, started: float) -> DistilPlan:
    """Time the teacher on a few rows, and divide what is left of the minutes. Refuses too few of them."""
    minutes = config.minutes
    passages = inputs.corpus.preview()
    tokenising = time.monotonic()
    preview = Sequences(inputs.corpus, inputs.layout)
    for place, passage in enumerate(passages):
        preview.add(passage, place)
    preview_tokens = int(preview.finish(0).lengths.sum())
    tokenising = (time.monotonic() - tokenising) / preview_tokens
    tokens_a_character = preview_tokens / inputs.corpus.characters(passages)

    teacher = inputs.teacher
    openings = [row.arrays["input_ids"][:97] for row in preview.read(0, min(8, len(preview)))]
    precision = teacher.use_fastest_precision(collate([TokenSequence(0, 0, 0, {"input_ids": x}) for x in openings]))
    forward, bytes_a_token = trial_pass(teacher, inputs.source, preview, inputs.cache_config())

    whole = inputs.student.model if inputs.student else teacher.model.model
    parameters = inputs.shape.parameters if inputs.shape else whole.num_parameters()
    student_forward = forward * parameters / teacher.model.model.num_parameters()
    training = TRAINING_COST * student_forward
    head = inputs.student.model.get_output_embeddings().weight if inputs.student else teacher.head.weight
    if not config.gguf and _samples_softmax(head, parameters, teacher.device):
        training *= 1 - (1 - SHORTLIST / len(head)) * head.numel() / parameters
    test, validation = (tokens_a_character * x["characters"].sum() for x in (inputs.test, inputs.validation))
    cuts, closing = QUANTISING_COSTS[precision] if config.gguf else (bool(inputs.shape), SAMPLES_COST)
    fixed = forward * (test + validation + closing)
    fixed += student_forward * (2 * (test + SAMPLES_COST) + (VALIDATIONS + 1) * validation)
    speeds = Speeds(forward + tokenising, training, fixed + inputs.corpus.seconds / 2)

    ends = np.cumsum(inputs.training["characters"]) * tokens_a_character
    spans = inputs.cached_spans()
    cached = spans[-1][1] if spans else 0
    spent = time.monotonic() - started
    budget = divide(60 * minutes - spent, speeds, ends[-1], ends[cached - 1] if cached else 0, cuts)
    if spent + budget.seconds > 1.1 * 60 * minutes:
        raise TeacherCacheError(
            f"--minutes {minutes:g} leaves no time to train on this machine. This job needs --minutes "
            f"{math.ceil((spent + budget.seconds) / 50)} or more, or a smaller teacher."
        )
    stop = min(int(np.searchsorted(ends, budget.cached_tokens)) + 1, len(ends))
    spans = [span for span in spans if span[0] < stop]
    if stop > 1.25 * cached:  # a few more passages are not worth another cache
        spans.append((cached, stop))
    size = (GGUF_DISK if config.gguf else DISK) * parameters + round(budget.cached_tokens * bytes_a_token)
    recipe = RECIPE | {"precision": "auto" if precision == "bf16" else "fp32"}  # a student is often of its family
    # A cut of the teacher has the right embeddings already, and so few tokens would only add noise to most of them.
    if inputs.shape and not inputs.student and budget.trained_tokens < teacher.head.weight.numel():
        recipe["freeze_embeddings"] = True
    return DistilPlan(spans, budget.cut_tokens, budget.trained_tokens, recipe, precision, spent + budget.seconds, size)


def divide(seconds: float, speeds: Speeds, available: float, cached: float, cuts: float) -> Budget:
    """Share the time among the cut, the teacher's pass and training. Of the `available` tokens, some are `cached`.

    If the fewest useful steps do not fit, the budget is for those, and takes longer than `seconds`.
    """
    cut_seconds = CUT_SHARE * (seconds - speeds.fixed)
    cut_tokens = min(np.clip(cut_seconds / (CUT_COST * speeds.caching), *CUT_TOKENS), max(available, 64))
    fixed = speeds.fixed + cuts * CUT_COST * speeds.caching * cut_tokens
    left = max(seconds - fixed, 0)

    def affordable(epochs: int) -> float:
        both = (left + cached * speeds.caching) / (speeds.caching + epochs * speeds.training)
        return min(both, left / (epochs * speeds.training))

    tokens = min(affordable(1), cached + CACHE_SHARE * left / speeds.caching)
    tokens = min(max(tokens, affordable(MOST_EPOCHS), FEWEST_STEPS * STEP_TOKENS / 3), available)
    caching = max(tokens - cached, 0) * speeds.caching
    trained = min(max((left - caching) / speeds.training, FEWEST_STEPS * STEP_TOKENS), MOST_EPOCHS * tokens)
    return Budget(int(cut_tokens), math.ceil(tokens), math.ceil(trained), fixed + caching + trained * speeds.training)


def schedule(trained_tokens: float, tokens: int, rows: int, device: torch.device) -> dict[str, int]:
    """The options that train on so many tokens of caches that hold `tokens` in `rows`."""
    trained_tokens = min(trained_tokens, MOST_EPOCHS * tokens)
    step_tokens = min(max(trained_tokens / GOOD_STEPS, STEP_TOKENS), MOST_STEP_TOKENS)
    if device.type == "cuda":
        step_tokens = max(step_tokens, min(GPU_STEP_TOKENS, trained_tokens / (10 * FEWEST_STEPS)))
    batch_size = min(max(round(step_tokens * rows / tokens), 1), rows)
    steps = max(round(trained_tokens / tokens * math.ceil(rows / batch_size)), 1)
    return {"batch_size": batch_size, "steps": steps, "validate_every": math.ceil(steps / VALIDATIONS)}


def fastest_softmax(student: Student, data: Data) -> dict[str, int]:
    """The option of a sampled softmax, where the head would otherwise take much of a CPU's step."""
    head = student.model.head
    model = student.model.model
    # A quantised student starts very near its teacher, and the sample's noise is untried there.
    suits = not head.softcap and not hasattr(model, "gguf")
    sampled = suits and _samples_softmax(head.weight, model.num_parameters(), data.ranks.device)
    return {"sampled_softmax": SAMPLED} if sampled else {}


def _samples_softmax(head: torch.Tensor, parameters: int, device: torch.device) -> bool:
    return device.type == "cpu" and head.numel() > HEAD_SHARE * parameters and len(head) > 8 * SAMPLED


def fit_schedule(student: Student, data: Data, tokens: int, deadline: float, overhead: float = 0) -> None:
    """Time the student, and give the run the steps that end by the deadline, beside `overhead` forward tokens."""
    assert data.validation
    data.config = data.config.model_copy(update=fastest_softmax(student, data))
    validated = sum(batch.labels.numel() for batch in data.validation.feed.epoch(256)) * (VALIDATIONS + 1)
    for _ in range(2):  # again if the new number of epochs takes another tail, which has another cost
        tails = data.train.tails(resolve(data, student.model))
        cost = seconds_a_token(student, data, min(TRIAL_SHARE * (deadline - time.monotonic()), MOST_TRIAL_SECONDS))
        affordable = (deadline - time.monotonic()) / cost - (validated + overhead) / TRAINING_COST
        options = schedule(max(affordable, FEWEST_STEPS * STEP_TOKENS), tokens, data.train.size, data.ranks.device)
        data.config = data.config.model_copy(update=options)
        if data.train.tails(resolve(data, student.model)) == tails:
            return
