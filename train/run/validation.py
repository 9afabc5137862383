"""Validation: rows that the run does not train on, scored with the weights that it would publish."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch

from teachercache.evaluate.overlap import row_hashes
from teachercache.losses.distillation import Counts
from teachercache.runtime.devices import DTYPES
from teachercache.runtime.terminal import announce, count
from teachercache.train.run.feed import Feed, token_rows
from teachercache.train.run.trainer import Trainer
from teachercache.train.train_options import ResolvedConfig

VALIDATION_BATCH = 256  # rows; split by the token budget like any other
HELD_OUT_TOKENS = 4096
HELD_OUT_SHARE = 0.05  # of the rows, at most
FEWEST_TO_HOLD_OUT = 100  # rows. Fewer have none to spare, and a twentieth of them would be only noise
STEPS_PER_KL_BATCH = 10  # so that the true KL costs little beside the run
MOST_KL_BATCHES = 16


@dataclass(frozen=True)
class Validation:
    feed: Feed
    prefix: str  # of its metrics: `val`, or `train` where no row could be held out

    @classmethod
    def apart_from(cls, train: Feed, feed: Feed) -> "Validation":
        """Validation on those rows of `feed` that `train` has no copy of."""
        trained = np.concatenate(
            [row_hashes(token_rows(*each)) for each in zip(train.sources, train.rows, strict=True)]
        )
        unseen = [
            np.asarray(rows)[~np.isin(row_hashes(token_rows(source, rows)), trained)]
            for source, rows in zip(feed.sources, feed.rows, strict=True)
        ]
        left = sum(map(len, unseen))
        if not left:
            announce("No row is held out from training, so the checks measure training rows, as train_loss.")
            return cls(feed, "train")
        if left < feed.size:
            announce(f"Validating on {count(left, 'row')}, without {feed.size - left:,} that are also in training.")
            return cls(feed.only(unseen), "val")
        return cls(feed, "val")

    def measure(self, trainer: Trainer, config: ResolvedConfig) -> dict[str, float]:
        """Every term that the rows have targets for. `loss` adds up those that the run trains on."""
        teacher = self.feed.teacher
        attention = bool(teacher and teacher.attention_layers and (trainer.student.packs or config.uses_attention))
        losses = config.model_copy(
            update={
                "kd": "both" if attention else "logits" if teacher else "none",
                "tail": "auto",
                "divergence": config.divergence if config.uses_logits else "forward",
                "alpha_logits": config.alpha_logits if config.uses_logits else 0,
                "alpha_attention": config.alpha_attention if config.uses_attention else 0,
            }
        )
        if not (losses.alpha_ce or losses.distils):  # a loss of 0 could not tell the best model
            losses = losses.model_copy(update={"alpha_ce": 1.0})
        counts = trainer.count(self.feed.epoch(VALIDATION_BATCH))
        with _rounded(trainer, DTYPES[config.save_dtype]):
            return trainer.measure(self.feed.epoch(VALIDATION_BATCH, True, attention), counts, losses)


def hold_out(train: Feed) -> tuple[Feed, Feed]:
    """Take a few rows from the end of each source, for a run that was given no validation data."""
    if train.size < FEWEST_TO_HOLD_OUT:
        return train, train
    kept = []
    held_out = []
    for source, rows in zip(train.sources, train.rows, strict=True):
        length = np.mean([len(ids) for ids in token_rows(source, rows[: source.block_size * 8])])
        share = min(HELD_OUT_TOKENS / (length * train.size), HELD_OUT_SHARE)
        first = len(source) - min(math.ceil(share * len(rows)), len(rows) - 1)
        kept.append(rows[:first])  # all of them, where --sentences has left others unused
        held_out.append(np.arange(first, len(source)))
    return Feed(train.sources, kept, train.ranks, train.teacher, train.weights), train.only(held_out)


def true_kl(trainer: Trainer, feed: Feed, config: ResolvedConfig) -> float:
    """The KL over the whole vocabulary on a sample of the training rows, for a run whose own is an estimate."""
    rows = config.batch_size * min(math.ceil(config.steps / STEPS_PER_KL_BATCH), MOST_KL_BATCHES)
    batches = [next(iter(loader)) for loader in feed.loaders(rows, logits=True)]
    losses = config.model_copy(update={"kd": "logits", "tail": "auto"})
    return trainer.measure(batches, trainer.count(batches), losses)["logit_kl"]


def check_attention_mapping(trainer: Trainer, feed: Feed, config: ResolvedConfig) -> None:
    """Try the attention loss on one row, so that a wrong --layer-map or --head-map fails before any work."""
    if feed.teacher and feed.teacher.attention_layers and config.uses_attention:
        batches = [next(iter(loader)) for loader in feed.loaders(1, attention=True)]
        trainer.measure(batches, Counts(1, 1, 1), config.model_copy(update={"kd": "attention"}))


@contextmanager
def _rounded(trainer: Trainer, dtype: torch.dtype) -> Iterator[None]:
    """Give the weights the values that saving in `dtype` would. Their copies take the room of the gradients."""
    weights = [parameter.detach() for parameter in trainer.parameters.values()] if dtype != torch.float32 else []
    copies = [weight.clone() for weight in weights]
    for weight in weights:
        weight.copy_(weight.to(dtype))
    try:
        yield
    finally:
        for weight, copy in zip(weights, copies, strict=True):
            weight.copy_(copy)
