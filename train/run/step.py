"""One training step, and the same losses on held-out data."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import numpy as np
import torch
from torch import Tensor

from teachercache.batches.batch import Batch
from teachercache.batches.ragged import runs_within
from teachercache.errors import TeacherCacheError
from teachercache.model.attention_loss import match_layers
from teachercache.model.cpu.tied import add_tied_rows_in_place
from teachercache.model.packed import PackedModel
from teachercache.runtime.devices import DTYPES, autocast, seed_device
from teachercache.runtime.draws import Use, draw
from teachercache.runtime.memory import PassSize, out_of_memory_as
from teachercache.runtime.ranks import Ranks
from teachercache.runtime.transfers import fetch
from teachercache.train.engines import Engine, Learnt, Replicated, Sharded
from teachercache.train.losses.distillation import Counts, distillation_loss, term_names
from teachercache.train.losses.hidden import HiddenLoss
from teachercache.train.optim.optimizer import Optimizer
from teachercache.train.optim.schedules import learning_rate
from teachercache.train.run.feed import Feed
from teachercache.train.run.graphs import Graphs, Recorder, cuda_recorder
from teachercache.train.train_options import LossConfig, ResolvedConfig

SAVE_MEMORY = "Try --gradient-checkpointing, --lora or --fsdp, or build the cache with a lower --max-length."
TOO_LARGE = "The student and its optimiser do not fit the device. Use --lora, or --fsdp on several ranks."
VALIDATION_BATCH = 256  # sequences; split by the token budget like any other
STEPS_PER_KL_BATCH, MOST_KL_BATCHES = 10, 16  # so that the true KL costs little beside the run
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
        self.student, self._config, self._feed, self.ranks = student.train(), config, feed, ranks
        self._terms, self._hidden, self._learnt = term_names(config), None, Learnt([student])
        if config.alpha_hidden:
            self._hidden = HiddenLoss(student.head.weight.shape[1], feed.sources[0])
            self._terms.append("hidden_loss")
            self._learnt.append(self._hidden)
        self.graphs: Graphs | None = None
        self.engine = self._start_engine(self._learnt)
        named = [
            *student.model.named_parameters(),
            *(self._hidden.named_parameters("hidden_loss") if self._hidden else ()),
        ]
        self.parameters = {name: x for name, x in named if x.requires_grad}  # by their names in a checkpoint
        self.optimizer = Optimizer(self.parameters, config, student.model, DTYPES[config.precision])
        self.extended_from = 0  # the step after which the schedule starts
        self._size = PassSize(config.micro_batch_tokens, ranks.device, SAVE_MEMORY)
        self._fitted = 0  # the most tokens in a pass that has fitted beside the optimiser's state

    def _start_engine(self, learnt: Learnt) -> Engine:
        config, ranks, student = self._config, self.ranks, self.student
        if config.fsdp and ranks.count > 1:
            return Sharded(learnt, student, ranks, DTYPES[config.precision])
        with out_of_memory_as(TOO_LARGE):
            learnt.to(ranks.device)
        varies = student.router_weight or config.gradient_checkpointing or config.sampled_softmax
        replayable = student.packs and self._feed.replayable and not varies
        if ranks.device.type == "cuda" and config.graphs and replayable:
            self.use_graphs(cuda_recorder(ranks.device))
        if ranks.count > 1:
            return Replicated(learnt, ranks, fixed_gradients=self.graphs is not None)
        add_tied_rows_in_place(student.model)
        return Engine()

    def step(self, number: int, batches: Sequence[Batch]) -> PendingMetrics:
        """Take step `number`, counted from 1, on this rank's share of each source. Nothing waits for a GPU."""
        config = self._config
        if not self.student.model.training:  # validation and scoring switch dropout off
            self.student.train()
        counts, rate = self._count(batches), learning_rate(config, number, config.steps, self.extended_from)
        if self.graphs:
            self.graphs.check(self._learnt, batches, counts)

        totals = self._within_memory(partial(self._gradient, number, batches, counts), batches)
        self.engine.finish()
        with out_of_memory_as(TOO_LARGE):
            self.optimizer.step(rate)
        self.optimizer.clear(keep_buffers=self.graphs is not None)

        losses = self._summed(self._terms, totals)
        return lambda: _finite(losses(), number, self._feed, batches) | {"lr": rate, "tokens": counts.tokens}

    def _gradient(self, number: int, batches: Sequence[Batch], counts: Counts, size: int) -> Tensor:
        """Compute this rank's gradient in passes of `size` tokens, and give the terms of its loss."""
        seed_device(self.ranks.device, int(draw(Use.DROPOUT, self._config.seed, number, self.ranks.index)[0]))
        totals = torch.zeros(len(self._terms), device=self.ranks.device)
        try:
            with self._casting_once():
                for piece, last in self._passes(batches, size):
                    totals += self._pass(piece, counts, last)
        except (RuntimeError, MemoryError):  # a smaller pass starts the gradient again
            self.optimizer.clear(keep_buffers=self.graphs is not None)
            raise
        return totals

    def _casting_once(self) -> AbstractContextManager[object]:
        """Autocast keeps its copies of the weights until its outermost context ends, so the passes share them."""
        shares = self.ranks.device.type == "cpu" and not (self.graphs or self.engine.sharded)
        return autocast(self.ranks.device, "fp32") if shares else nullcontext()

    def _pass(self, piece: Batch | None, counts: Counts, last: bool) -> Tensor | float:
        if piece is None:
            self.engine.learn(self._idle)
            return 0.0
        if self.graphs and self.graphs.takes(piece):
            return self.graphs(piece, counts)
        # A pass that sums gradients as it goes cannot be tried again, so it must be known to fit.
        tokens = piece.labels.numel()
        terms = self._learn(piece, counts, last and tokens <= self._fitted)
        self._fitted = max(self._fitted, tokens) if self.optimizer.has_state else 0
        return terms

    def _learn(self, micro_batch: Batch, counts: Counts, last: bool = False) -> Tensor:
        return self.engine.learn(
            partial(self._losses, micro_batch, counts, self._feed, self._config, self._hidden), last
        )

    def _losses(
        self, micro_batch: Batch, counts: Counts, feed: Feed, config: LossConfig, hidden_loss: HiddenLoss | None = None
    ) -> Tensor:
        """The loss of a micro-batch, followed by its terms."""
        micro_batch = feed.with_targets(micro_batch)
        teacher = micro_batch.teacher if config.uses_attention else None
        pairs = match_layers(self.student.layers, teacher, config.layer_map) if teacher else []
        with autocast(self.ranks.device, self._config.precision):
            output = self.student(micro_batch, attention={ours for ours, _ in pairs})
        loss, *terms = (x for x in distillation_loss(output, micro_batch, config, whole=counts) if x is not None)
        if hidden_loss:
            term = hidden_loss(output.hidden, micro_batch) / counts.tokens
            loss, terms = loss + self._config.alpha_hidden * term, [*terms, term.detach()]
        return torch.stack([loss, *terms])

    def _idle(self) -> Tensor:
        with autocast(self.ranks.device, self._config.precision):
            return self.student.idle_loss(self.ranks.device)[None]

    def _passes(self, batches: Sequence[Batch], size: int) -> Iterator[tuple[Batch | None, bool]]:
        """Yield each micro-batch, and whether it is the last. Sharded ranks even out their passes with idle ones."""
        if self.engine.sharded and not self.student.packs:
            size = 1  # such a model runs once for each group of lengths, and a row alone is one group
        batches = [batch.arranged(size) for batch in batches]
        own = sum(1 for batch in batches for _ in runs_within(batch.lengths.numpy(), size))
        idle = max(self.ranks.gather(own)) - own if self.engine.sharded else 0
        for number, piece in enumerate((piece for batch in batches for piece in batch.split(size)), 1):
            yield piece, number == own
        yield from [(None, False)] * idle

    def _within_memory(self, work: Callable[[int], Tensor], batches: Sequence[Batch]) -> Tensor:
        lengths = torch.cat([batch.lengths for batch in batches]).tolist()
        return self._size.attempt(work, sum(lengths), min(lengths, default=1))

    def use_graphs(self, record: Recorder) -> None:
        self.graphs = Graphs(self._learn, self.ranks.device, record, self._config.uses_attention)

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

    def true_kl(self) -> float:
        """The KL over the whole vocabulary, on a sample of each source of the training data."""
        config = self._config.model_copy(update={"kd": "logits", "tail": "auto"})
        rows = config.batch_size * min(math.ceil(config.steps / STEPS_PER_KL_BATCH), MOST_KL_BATCHES)
        batches = [next(iter(x)) for x in self._feed.loaders(rows, 0, logits=True, attention=False)]
        self.student.eval()
        return self._measure(batches, self._feed, config, self._count(batches))["logit_kl"]

    @torch.no_grad()
    def _measure(self, batches: Iterable[Batch], feed: Feed, config: LossConfig, counts: Counts) -> dict[str, float]:
        zeros = torch.zeros(len(term_names(config)), device=self.ranks.device)

        def measure(batch: Batch, size: int) -> Tensor:
            sums = zeros.clone()
            for piece, _ in self._passes([batch], size):
                if piece is None:
                    self.engine.run(self._idle)
                else:
                    sums += self.engine.run(partial(self._losses, piece, counts, feed, config))
            return sums

        totals = sum((self._within_memory(partial(measure, batch), [batch]) for batch in batches), zeros)
        return self._summed(term_names(config), totals)()

    def _count(self, batches: Iterable[Batch]) -> Counts:
        own = np.sum([Counts.of(batch) for batch in batches], axis=0).tolist()
        return Counts(*map(int, self.ranks.sum(own)))

    def _summed(self, names: list[str], totals: Tensor) -> PendingMetrics:
        fetched = fetch({"totals": self.ranks.sum_on_device(totals)})
        return lambda: dict(zip(names, fetched()["totals"].tolist(), strict=True))


def _finite(losses: dict[str, float], step: int, feed: Feed, batches: Sequence[Batch]) -> dict[str, float]:
    if not math.isfinite(losses["loss"]):
        feed.check_teacher(batches)
        raise DivergedError("The loss", step)
    return losses
