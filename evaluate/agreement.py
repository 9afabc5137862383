"""How closely a model follows its teacher on a held-out cache. The teacher does not run."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from teachercache.batches.batch import NO_TARGET, Batch
from teachercache.batches.targets import teacher_target
from teachercache.cache.reader import TeacherCache
from teachercache.evaluate.intervals import interval, resampled_token_means
from teachercache.evaluate.overlap import TrainingSentences
from teachercache.evaluate.scorer import check_numbers
from teachercache.evaluate.subject import Subject
from teachercache.model.head import Head
from teachercache.model.loading import check_fit, check_same_tokens
from teachercache.model.packed import PackedModel
from teachercache.model.prefixes import SAMPLE_ROWS, Prefix
from teachercache.model.weights.placement import pass_tokens
from teachercache.runtime.devices import autocast, token_budget
from teachercache.runtime.hashes import fingerprint
from teachercache.runtime.memory import PassSize
from teachercache.runtime.terminal import progress, say, warn


@dataclass(frozen=True)
class Agreement:
    """Means over a cache's targets, and their 95% intervals."""

    tokens: int  # the number of targets
    perplexity: float
    kl: float  # KL(teacher ‖ model), in nats a target
    top1_agreement: float
    perplexity_low: float
    perplexity_high: float
    kl_low: float
    kl_high: float
    top1_low: float
    top1_high: float


@torch.no_grad()
def measure_agreement(
    model: PackedModel | None,
    cache: TeacherCache,
    device: torch.device,
    precision: str = "fp32",
    skip: Sequence[int] = (),
) -> Agreement:
    """Score a model that is on `device`, in eval mode. With None, score the teacher from its own exact cache.

    Its layers autocast to `precision`, and its head runs in fp32. The records in `skip` are left out.
    """
    loader = cache.loader(attention=False)
    loader.head = loader.head and loader.head.to(device)
    head = model.eval().head.to(torch.float32) if model else cast(Head, loader.head)
    budget = pass_tokens(model.model) if model else token_budget(device)
    size = PassSize(budget, device, "Use a lower --max-memory, or a cache of shorter rows.")

    with autocast(device, precision):
        prefix = model and Prefix.of_batch(model, next(iter(cache.loader(SAMPLE_ROWS, logits=False, attention=False))))

    def score(batch: Batch, max_tokens: int) -> np.ndarray:
        rows = []
        for piece in batch.split(max_tokens):
            with autocast(device, precision):
                hidden = prefix.hidden(piece) if prefix else None
                piece = piece.to(device)
                if not prefix:
                    hidden = model(piece).hidden if model else piece.hidden
            assert hidden is not None and piece.top_ids is not None
            cross_entropy, kl, predicted = compare_with_teacher(hidden[0], head, piece)
            agreed = predicted == piece.top_ids[piece.labels != NO_TARGET][:, 0]
            rows.append(torch.stack([cross_entropy, kl, agreed], 1).cpu().numpy())
        return np.concatenate(rows)

    skipped = torch.tensor(skip, dtype=torch.int64)
    values = []  # of each target, at 12 bytes each
    targets: list[int] = []  # in each sequence
    with progress("Comparing", cache.manifest.tokens, "tokens") as advance:
        for batch in loader:
            batch.labels[0, torch.isin(batch.indices, skipped).repeat_interleave(batch.lengths)] = NO_TARGET
            values.append(size.attempt(partial(score, batch), batch.labels.numel(), int(batch.lengths.min())))
            check_numbers(values[-1], precision)
            labels = batch.labels[0].split(batch.lengths.tolist())
            targets += [int((row != NO_TARGET).sum()) for row in labels]
            advance(batch.labels.numel())

    means = resampled_token_means(np.concatenate(values), np.array(targets))
    with np.errstate(over="ignore"):
        means[:, 0] = np.exp(means[:, 0])
    perplexity, kl, top1 = means[0].tolist()
    low, high = interval(means).tolist()
    return Agreement(sum(targets), perplexity, kl, top1, low[0], high[0], low[1], high[1], low[2], high[2])


def compare_with_teacher(hidden: Tensor, head: Head, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
    """At each target of a batch: the cross-entropy, the KL to the teacher, and the model's likeliest token.

    `hidden` is (T, d). The logits are made a chunk at a time, so memory does not grow with targets × vocabulary.
    """
    targets = (batch.labels[0] != NO_TARGET).nonzero()[:, 0]
    cross_entropy = torch.empty(len(targets), device=targets.device)
    kl = torch.empty_like(cross_entropy)
    predicted = torch.empty_like(targets)
    for chunk in head.chunks(len(targets)):
        places = targets[chunk]
        log_q = head.logits(hidden[places]).log_softmax(-1)
        cross_entropy[chunk] = -log_q.gather(1, batch.labels[0, places, None])[:, 0]
        kl[chunk] = teacher_target(batch, places, log_q.shape[1]).kl(log_q)
        predicted[chunk] = log_q.argmax(-1)
    return cross_entropy, kl, predicted


def agreement_row(agreement: Agreement, cache: TeacherCache, location: str, step: int) -> dict[str, Any]:
    """The row of `agreements`, which is stored under the stem `cache.manifest.identity`."""
    manifest = cache.manifest
    return {
        "step": step,
        "cache": location,
        "cache_hash": manifest.identity,
        "teacher": manifest.teacher.name,
        "tail": manifest.best_tail,
        **asdict(agreement),
    }


class AgreementJob:
    """`tc eval --from-cache`. A cache that does not suit the model fails on construction, before any work."""

    def __init__(self, location: str, subject: Subject) -> None:
        self._location = location
        self._subject = subject
        self._cache = TeacherCache.open(location)
        fix = "They are compared token by token, so use a cache of a teacher with the model's tokenizer."
        check_same_tokens(subject.folder.name, subject.source.tokenizer, self._cache.tokenizer, fix)
        longest = self._cache.manifest.longest
        largest_id = self._cache.tokenizer.vocab_size - 1
        check_fit(subject.source.config, "model", longest, largest_id, "Build a new cache with --max-length {}.")

    def run(self) -> dict[str, Any]:
        """The row of `agreements`, measured and stored unless it is stored already."""
        cache = self._cache
        seen: list[int] = []  # records that the run trained on
        if training := TrainingSentences.of(self._subject):
            starts = range(0, len(cache), cache.block_size)
            blocks = (cache.read(start, min(start + cache.block_size, len(cache)), ()) for start in starts)
            rows = [sequence.arrays["input_ids"].tolist() for block in blocks for sequence in block]
            seen = np.flatnonzero(training.contains(rows)).tolist()
        skip = seen if len(seen) < len(cache) else []
        if skip:
            say(f"Leaving out {len(seen):,} of the {len(cache):,} rows of {self._location}: the run trained on them.")
        elif seen:
            warn(f"{self._location} is the run's training data, so this is no held-out score.")

        def measure() -> dict[str, Any]:
            scorer = self._subject.scorer
            agreement = measure_agreement(scorer.model, cache, scorer.device, scorer.precision, skip)
            return agreement_row(agreement, cache, self._location, self._subject.step)

        stem = fingerprint([cache.manifest.identity, skip]) if skip else cache.manifest.identity
        return self._subject.stored("agreements", stem, measure)
