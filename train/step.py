"""One step of the optimiser, and the same losses on held-out data."""

import math
from collections.abc import Callable, Collection, Iterable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from teachercache.batch import Batch
from teachercache.cache import TeacherCache
from teachercache.draws import Use, draw
from teachercache.errors import TeacherCacheError
from teachercache.evaluate.matching import match_layers
from teachercache.hardware import autocast
from teachercache.packed import PackedModel
from teachercache.train.config import TrainConfig
from teachercache.train.feed import Feed
from teachercache.train.graphs import Graphs, Recorder, cuda_recorder
from teachercache.train.hidden import HiddenLoss
from teachercache.train.losses import Counts, Losses, distillation_loss
from teachercache.train.ranks import Ranks
from teachercache.train.tied import add_tied_rows_in_place
from teachercache.transfers import fetch

VALIDATION_BATCH = 256  # sentences; split by the token budget like any other


class DivergedError(TeacherCacheError):
    def __init__(self, what: str, step: int) -> None:
        super().__init__(
            f"{what} turned NaN or infinite at step {step}. Earlier metrics and checkpoints are kept. "
            "Start a run of another --name with a lower --lr, with --max-grad-norm 1, or with --precision fp32."
        )


class Learner:
    """A student, its optimiser, and the feed that it learns from. `config` is resolved."""

    def __init__(self, student: PackedModel, config: TrainConfig, feed: Feed, ranks: Ranks) -> None:
        self.student, self._config, self._feed, self.ranks = student.to(ranks.device).train(), config, feed, ranks
        self.parameters = dict(student.model.named_parameters())  # all that is learnt, by its name in a checkpoint
        self._hidden: HiddenLoss | None = None
        if config.alpha_hidden:
            assert isinstance(feed.source, TeacherCache)
            self._hidden = HiddenLoss(student.head.weight.shape[1], feed.source).to(ranks.device)
            self.parameters |= dict(self._hidden.named_parameters("hidden_loss"))
        self.optimizer = torch.optim.AdamW(
            self.parameters.values(), config.lr, weight_decay=config.weight_decay, fused=True
        )
        if ranks.device.type == "cpu":
            add_tied_rows_in_place(student)
        self.graphs: Graphs | None = None
        if ranks.device.type == "cuda" and config.graphs and student.packs and feed.packs:
            self.use_graphs(cuda_recorder(ranks.device))

    def use_graphs(self, record: Recorder) -> None:
        run = partial(self._pass, feed=self._feed, config=self._config)
        self.graphs = Graphs(run, self.ranks.device, record, self._config.uses_attention)

    def step(self, number: int, batch: Batch) -> Callable[[], dict[str, float]]:
        """Start step `number`, counted from 1, on this rank's share of a batch.

        Nothing here waits for a GPU. Calling the result does, and gives the figures of the whole batch.
        """
        config, ranks = self._config, self.ranks
        assert config.steps is not None
        # Dropout is keyed on the step, so a checkpoint needs no generator state.
        _seed(ranks.device, int(draw(Use.DROPOUT, config.seed, number, ranks.index)[0]))
        if not self.student.model.training:  # validation and scoring switch dropout off
            self.student.train()
        counts = self._count([batch])
        losses = self._losses([batch], self._feed, config, counts, self.graphs)
        ranks.sum_gradients(self.parameters.values())
        if config.max_grad_norm is not None:
            torch.nn.utils.clip_grad_norm_(self.parameters.values(), config.max_grad_norm)
        rate = config.lr * min(1, number / max(config.warmup * config.steps, 1))
        self.optimizer.param_groups[0]["lr"] = rate
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=self.graphs is None)

        def figures() -> dict[str, float]:
            if not math.isfinite((values := losses())["loss"]):
                raise DivergedError("The loss", number)
            return values | {"lr": rate, "tokens": counts.tokens}

        return figures

    @torch.no_grad()
    def rehearse(self, *feeds: Feed | None) -> None:
        """Try the maps of one sentence, so that a wrong --layer-map or --head-map fails before the run has a name."""
        for feed in feeds:
            if feed and feed.shape and feed.shape.attention_layers and self._config.uses_attention:
                config = self._config.model_copy(update={"kd": "attention"})
                self._losses(
                    [next(iter(feed.loader(1, 0, logits=False, attention=True)))], feed, config, Counts(1, 1, 1)
                )()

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
        counts = self._count(feed.loader(VALIDATION_BATCH, 0, logits=False, attention=False))
        figures = self._losses(feed.loader(VALIDATION_BATCH, 0, logits=True, attention=maps), feed, measured, counts)
        return {f"val_{name}": value for name, value in figures().items()}

    def _count(self, batches: Iterable[Batch]) -> Counts:
        own = np.sum([Counts.of(batch) for batch in batches], axis=0).tolist()
        return Counts(*map(int, self.ranks.sum(own)))

    def _losses(
        self, batches: Iterable[Batch], feed: Feed, config: TrainConfig, counts: Counts, graphs: Graphs | None = None
    ) -> Callable[[], dict[str, float]]:
        """Summed over micro-batches and ranks. Where gradients are on, this rank's are left in the student."""
        assert config.micro_batch_tokens is not None
        used = (True, True, config.uses_logits, config.uses_attention)
        names = [name for name, present in zip(Losses._fields, used, strict=True) if present]
        names += ["hidden_loss"] * bool(self._hidden and torch.is_grad_enabled())
        totals = torch.zeros(len(names), device=self.ranks.device)
        for piece in (piece for batch in batches for piece in batch.split(config.micro_batch_tokens)):
            totals += (
                graphs(piece, counts) if graphs and graphs.takes(piece) else self._pass(piece, counts, feed, config)
            )
        fetched = fetch({"totals": self.ranks.sum_on_device(totals)})
        return lambda: dict(zip(names, fetched()["totals"].tolist(), strict=True))

    def _pass(self, micro_batch: Batch, counts: Counts, feed: Feed, config: TrainConfig) -> Tensor:
        """Forward and backward. Gives the terms of the loss that are in use."""
        layers: Collection[int] = ()
        if config.uses_attention and feed.shape:
            layers = {ours for ours, _ in match_layers(self.student.layers, feed.shape, config.layer_map)}
        micro_batch = feed.complete(micro_batch)
        with autocast(self.ranks.device, config.precision):
            output = self.student(micro_batch, attention=layers)
        losses = distillation_loss(output, micro_batch, config, whole=counts)
        terms = [term for term in losses if term is not None]
        if torch.is_grad_enabled():
            if self._hidden:
                terms.append(self._hidden(output.hidden, micro_batch) / counts.tokens)
                terms[0] = terms[0] + config.alpha_hidden * terms[-1]
            terms[0].backward()
        return torch.stack([term.detach() for term in terms])


def _seed(device: torch.device, seed: int) -> None:
    """`torch.manual_seed` also queues a call, with a stack trace, for each kind of device that has not started."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)
