"""One training step, and the same losses on held-out data."""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from teachercache.batches.batch import Batch
from teachercache.errors import TeacherCacheError
from teachercache.model.attention_loss import match_layers
from teachercache.model.cpu.tied import add_tied_rows_in_place
from teachercache.model.packed import PackedModel
from teachercache.runtime.devices import DTYPES, autocast, seed_device
from teachercache.runtime.draws import Use, draw
from teachercache.runtime.ranks import Ranks
from teachercache.runtime.transfers import fetch
from teachercache.train.losses.distillation import Counts, distillation_loss, term_names
from teachercache.train.losses.hidden import HiddenLoss
from teachercache.train.optim.optimizer import Optimizer
from teachercache.train.optim.schedules import learning_rate
from teachercache.train.run.feed import Feed
from teachercache.train.run.graphs import Graphs, Recorder, cuda_recorder
from teachercache.train.train_options import LossConfig, ResolvedConfig

VALIDATION_BATCH = 256  # sequences; split by the token budget like any other
PendingMetrics = Callable[[], dict[str, float]]  # calling it waits for the device


class DivergedError(TeacherCacheError):
    def __init__(self, what: str, step: int) -> None:
        super().__init__(
            f"{what} turned NaN or infinite at step {step}. Earlier metrics and checkpoints are kept. "
            "Start a run of another --name with a lower --lr, with --max-grad-norm 1, or with --precision fp32."
        )


class Learner:
    """A student, its optimiser, and the feed that it learns from."""

    def __init__(self, student: PackedModel, config: ResolvedConfig, feed: Feed, ranks: Ranks) -> None:
        self.student, self._config, self._feed, self.ranks = student.to(ranks.device).train(), config, feed, ranks
        self.parameters = dict(student.model.named_parameters())  # all that is learnt, by its name in a checkpoint
        self._terms, self._hidden = term_names(config), None
        if config.alpha_hidden:
            self._hidden = HiddenLoss(student.head.weight.shape[1], feed.sources[0]).to(ranks.device)
            self.parameters |= dict(self._hidden.named_parameters("hidden_loss"))
            self._terms.append("hidden_loss")
        self.optimizer = Optimizer(self.parameters, config, student.model, DTYPES[config.precision])
        add_tied_rows_in_place(student.model)
        self.extended_from = 0  # the step after which the schedule starts
        self.graphs: Graphs | None = None
        if ranks.device.type == "cuda" and config.graphs and student.packs and feed.replayable:
            self.use_graphs(cuda_recorder(ranks.device))

    def step(self, number: int, batches: Sequence[Batch]) -> PendingMetrics:
        """Take step `number`, counted from 1, on this rank's share of each source. Nothing waits for a GPU."""
        config, ranks = self._config, self.ranks
        seed_device(ranks.device, int(draw(Use.DROPOUT, config.seed, number, ranks.index)[0]))
        if not self.student.model.training:  # validation and scoring switch dropout off
            self.student.train()
        counts, rate = self._count(batches), learning_rate(config, number, config.steps, self.extended_from)

        totals = torch.zeros(len(self._terms), device=ranks.device)
        for micro_batch in (piece for batch in batches for piece in batch.split(config.micro_batch_tokens)):
            learn = self.graphs if self.graphs and self.graphs.takes(micro_batch) else self._forward_backward
            totals += learn(micro_batch, counts)
        ranks.sum_gradients(self.parameters.values())
        self.optimizer.step(rate, keep_buffers=self.graphs is not None)

        losses = self._summed(self._terms, totals)
        return lambda: _finite(losses(), number) | {"lr": rate, "tokens": counts.tokens}

    def _forward_backward(self, micro_batch: Batch, counts: Counts) -> Tensor:
        """Add a micro-batch's gradient to the student's, and give the terms of its loss."""
        micro_batch = self._feed.with_targets(micro_batch)
        hidden, (loss, *terms) = self._forward(micro_batch, counts, self._config)
        if self._hidden:
            terms.append(self._hidden(hidden, micro_batch) / counts.tokens)
            loss = loss + self._config.alpha_hidden * terms[-1]
        loss.backward()
        return torch.stack([term.detach() for term in (loss, *terms)])

    def _forward(self, micro_batch: Batch, counts: Counts, config: LossConfig) -> tuple[Tensor, list[Tensor]]:
        """The student's last hidden states, and the loss followed by its terms."""
        teacher = micro_batch.teacher if config.uses_attention else None
        pairs = match_layers(self.student.layers, teacher, config.layer_map) if teacher else []
        with autocast(self.ranks.device, self._config.precision):
            output = self.student(micro_batch, attention={ours for ours, _ in pairs})
        losses = distillation_loss(output, micro_batch, config, whole=counts)
        return output.hidden, [term for term in losses if term is not None]

    def use_graphs(self, record: Recorder) -> None:
        self.graphs = Graphs(self._forward_backward, self.ranks.device, record, self._config.uses_attention)

    def rehearse(self, *feeds: Feed | None) -> None:
        """Try the attention loss on one sequence, so that a wrong --layer-map or --head-map fails before any work."""
        for feed in feeds:
            if feed and feed.shape and feed.shape.attention_layers and self._config.uses_attention:
                batches = [next(iter(loader)) for loader in feed.loaders(1, 0, logits=False, attention=True)]
                self._measure(batches, feed, self._config.model_copy(update={"kd": "attention"}), Counts(1, 1, 1))

    def validate(self, feed: Feed) -> dict[str, float]:
        """Measure every term that the data has targets for. `val_loss` adds up those that the run trains on."""
        config, shape = self._config, feed.shape
        attention = bool(shape and shape.attention_layers and (self.student.packs or config.uses_attention))
        measured = config.model_copy(
            update={
                "kd": "both" if attention else "logits" if shape else "none",
                "tail": "auto",
                "divergence": config.divergence if config.uses_logits else "forward",
                "alpha_logits": config.alpha_logits if config.uses_logits else 0,
                "alpha_attention": config.alpha_attention if config.uses_attention else 0,
            }
        )
        if not (measured.alpha_ce or measured.distils):  # a loss of 0 could not tell the best model
            measured = measured.model_copy(update={"alpha_ce": 1.0})
        self.student.eval()
        counts = self._count(feed.epoch(VALIDATION_BATCH, logits=False, attention=False))
        batches = feed.epoch(VALIDATION_BATCH, logits=True, attention=attention)
        return {f"val_{name}": value for name, value in self._measure(batches, feed, measured, counts).items()}

    @torch.no_grad()
    def _measure(self, batches: Iterable[Batch], feed: Feed, config: LossConfig, counts: Counts) -> dict[str, float]:
        totals = torch.zeros(len(term_names(config)), device=self.ranks.device)
        for batch in batches:
            for micro_batch in batch.split(self._config.micro_batch_tokens):
                totals += torch.stack(self._forward(feed.with_targets(micro_batch), counts, config)[1])
        return self._summed(term_names(config), totals)()

    def _count(self, batches: Iterable[Batch]) -> Counts:
        own = np.sum([Counts.of(batch) for batch in batches], axis=0).tolist()
        return Counts(*map(int, self.ranks.sum(own)))

    def _summed(self, names: list[str], totals: Tensor) -> PendingMetrics:
        fetched = fetch({"totals": self.ranks.sum_on_device(totals)})
        return lambda: dict(zip(names, fetched()["totals"].tolist(), strict=True))


def _finite(losses: dict[str, float], step: int) -> dict[str, float]:
    if not math.isfinite(losses["loss"]):
        raise DivergedError("The loss", step)
    return losses
