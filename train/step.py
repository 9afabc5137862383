"""One step of the optimiser, and the same losses on held-out data."""

import math
from collections.abc import Collection, Iterable

import numpy as np
import torch

from teachercache.batch import Batch
from teachercache.draws import Use, draw
from teachercache.errors import TeacherCacheError
from teachercache.evaluate.matching import match_layers
from teachercache.hardware import autocast
from teachercache.packed import PackedModel
from teachercache.train.config import TrainConfig
from teachercache.train.data import Feed
from teachercache.train.losses import Counts, Losses, distillation_loss
from teachercache.train.ranks import Ranks

VALIDATION_BATCH = 256  # sentences; split by the token budget like any other


class DivergedError(TeacherCacheError):
    def __init__(self, what: str, step: int) -> None:
        super().__init__(
            f"{what} turned NaN or infinite at step {step}. Earlier metrics and checkpoints are kept. "
            "Start a run of another --name with a lower --lr, with --max-grad-norm 1, or with --precision fp32."
        )


class Learner:
    """A student and its optimiser. `config` is resolved."""

    def __init__(self, student: PackedModel, config: TrainConfig, ranks: Ranks) -> None:
        self.student, self._config, self.ranks = student.to(ranks.device), config, ranks
        self.optimizer = torch.optim.AdamW(
            student.parameters(), config.lr, weight_decay=config.weight_decay, fused=True
        )

    def step(self, number: int, batch: Batch, feed: Feed) -> dict[str, float]:
        """Step `number`, counted from 1, on this rank's share of a batch. Gives the figures of the whole batch."""
        config, ranks = self._config, self.ranks
        assert config.steps is not None
        # Dropout is keyed on the step, so a checkpoint needs no generator state.
        torch.manual_seed(int(draw(Use.DROPOUT, config.seed, number, ranks.index)[0]))
        self.student.train()
        counts = self._count([batch])
        figures = self._losses([batch], feed, config, counts)
        if not math.isfinite(figures["loss"]):
            raise DivergedError("The loss", number)
        ranks.sum_gradients(self.student.parameters())
        if config.max_grad_norm is not None:
            torch.nn.utils.clip_grad_norm_(self.student.parameters(), config.max_grad_norm)
        rate = config.lr * min(1, number / max(config.warmup * config.steps, 1))
        self.optimizer.param_groups[0]["lr"] = rate
        self.optimizer.step()
        self.optimizer.zero_grad()
        return figures | {"lr": rate, "tokens": counts.tokens}

    @torch.no_grad()
    def rehearse(self, *feeds: Feed | None) -> None:
        """Try the maps of one sentence, so that a wrong --layer-map or --head-map fails before the run has a name."""
        self.student.eval()
        for feed in feeds:
            if feed and feed.shape and feed.shape.attention_layers and self._config.uses_attention:
                config = self._config.model_copy(update={"kd": "attention"})
                self._losses([next(feed.epoch(1, 0, logits=False, attention=True))], feed, config, Counts(1, 1, 1))

    @torch.no_grad()
    def validate(self, feed: Feed) -> dict[str, float]:
        """Measures every term that the data has targets for. `val_loss` adds up those that the run trains on."""
        config, shape = self._config, feed.shape
        maps = bool(shape and shape.attention_layers and (self.student.packs or config.uses_attention))
        measured = config.model_copy(
            update={
                "kd": "both" if maps else "logits" if shape else "none",
                "tail": "auto",
                "alpha_logits": config.alpha_logits * config.uses_logits,
                "alpha_attention": config.alpha_attention * config.uses_attention,
            }
        )
        self.student.eval()
        counts = self._count(feed.epoch(VALIDATION_BATCH, 0, logits=False, attention=False))
        figures = self._losses(feed.epoch(VALIDATION_BATCH, 0, logits=True, attention=maps), feed, measured, counts)
        return {f"val_{name}": value for name, value in figures.items()}

    def _count(self, batches: Iterable[Batch]) -> Counts:
        own = np.sum([Counts.of(batch) for batch in batches], axis=0).tolist()
        return Counts(*map(int, self.ranks.sum(own)))

    def _losses(self, batches: Iterable[Batch], feed: Feed, config: TrainConfig, counts: Counts) -> dict[str, float]:
        """Summed over micro-batches and ranks. Where gradients are on, this rank's are left in the student."""
        assert config.micro_batch_tokens is not None
        used = (True, True, config.uses_logits, config.uses_attention)
        names = [name for name, present in zip(Losses._fields, used, strict=True) if present]
        layers: Collection[int] = ()
        if config.uses_attention and feed.shape:
            layers = {ours for ours, _ in match_layers(self.student.layers, feed.shape, config.layer_map)}
        totals = torch.zeros(len(names), device=self.ranks.device)
        for micro_batch in (piece for batch in batches for piece in batch.split(config.micro_batch_tokens)):
            micro_batch = feed.complete(micro_batch)
            with autocast(self.ranks.device, config.precision):
                output = self.student(micro_batch, attention=layers)
            losses = distillation_loss(output, micro_batch, config, whole=counts)
            if torch.is_grad_enabled():
                losses.loss.backward()
            totals += torch.stack([getattr(losses, name).detach() for name in names])
        return dict(zip(names, self.ranks.sum(totals.tolist()), strict=True))
