"""The trainer: a student, its optimiser and its losses. It takes batches from anywhere."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from teachercache.batches.batch import Batch
from teachercache.batches.ragged import runs_within
from teachercache.errors import TeacherCacheError
from teachercache.losses.attention_loss import match_layers
from teachercache.losses.distillation import Counts, HiddenLoss, distillation_loss, term_names
from teachercache.model.cpu.kernels import add_tied_rows_in_place
from teachercache.model.packed import PackedModel
from teachercache.model.teacher import Teacher
from teachercache.runtime.devices import DTYPES, autocast, fetch, seed_device
from teachercache.runtime.draws import Use, draw
from teachercache.runtime.memory import PassSize, out_of_memory_as
from teachercache.runtime.ranks import Ranks
from teachercache.train.engines import Engine, Replicated, Sharded, TrainableModules
from teachercache.train.optimizer import Optimizer
from teachercache.train.run.graphs import Graphs, Recorder, cuda_recorder
from teachercache.train.train_options import LossConfig, ResolvedConfig

SAVE_MEMORY = "Try --gradient-checkpointing, --lora or --fsdp, or build the cache with a lower --max-length."
TOO_LARGE = "The student and its optimiser do not fit the device. Use --lora, or --fsdp on several ranks."

PendingMetrics = Callable[[], dict[str, float]]  # calling it waits for the device


class DivergedError(TeacherCacheError):
    def __init__(self, what: str, step: int) -> None:
        super().__init__(
            f"{what} turned NaN or infinite at step {step}. Earlier metrics and checkpoints are kept. "
            "Start a run of another --name with a lower --lr, with --max-grad-norm 1, or with --precision fp32."
        )


class Trainer:
    """A live `teacher` gives its targets to the batches that come without any."""

    def __init__(
        self,
        student: PackedModel,
        config: ResolvedConfig,
        ranks: Ranks,
        teacher: Teacher | None = None,
        hidden_loss: HiddenLoss | None = None,
    ) -> None:
        self.student = student.train()
        self.ranks = ranks
        self.graphs: Graphs | None = None
        self._config = config
        self._teacher = teacher
        self._hidden_loss = hidden_loss
        self._modules = TrainableModules([student, hidden_loss] if hidden_loss else [student])
        self._terms = term_names(config) + (["hidden_loss"] if hidden_loss else [])
        self.engine = self._start_engine()
        named = dict(student.model.named_parameters())
        if hidden_loss:
            named.update(hidden_loss.named_parameters("hidden_loss"))
        self.parameters = {name: x for name, x in named.items() if x.requires_grad}  # by their names in a checkpoint
        self.optimizer = Optimizer(self.parameters, config, student.model, DTYPES[config.precision])
        self._pass_size = PassSize(config.micro_batch_tokens, ranks.device, SAVE_MEMORY)
        self._largest_pass = 0  # in tokens, of those that have fitted beside the optimiser's state

    def step(self, number: int, batches: Sequence[Batch], rate: float) -> PendingMetrics:
        """Take step `number` on this rank's share of each source. Nothing waits for a GPU."""
        device = self.ranks.device
        if not self.student.model.training:  # validation and scoring switch dropout off
            self.student.train()
        counts = self.count(batches)
        if self.graphs:
            self.graphs.check(self._modules, batches, counts)

        def accumulate(max_tokens: int) -> Tensor:
            # After memory has run out, this starts again with smaller micro-batches.
            self.optimizer.clear(keep_buffers=self.graphs is not None)
            seed_device(device, int(draw(Use.DROPOUT, self._config.seed, number, self.ranks.index)[0]))
            totals = torch.zeros(len(self._terms), device=device)
            for batch, last in self._micro_batches(batches, max_tokens):
                if batch and self.graphs and self.graphs.takes(batch):
                    totals += self.graphs(batch, counts)
                    continue
                # A pass that sums the ranks' gradients cannot be tried again, so it must be known to fit.
                tokens = batch.labels.numel() if batch else 0
                totals += self.forward_backward(batch, counts, sync=last and tokens <= self._largest_pass)
                self._largest_pass = max(self._largest_pass, tokens) if self.optimizer.has_state else 0
            return totals

        self.student.hold_weights(self.graphs is None)  # a graph has to record the casts
        try:
            totals = self._within_memory(accumulate, batches)
        finally:
            self.student.hold_weights(False)
        self.engine.finish_step()
        with out_of_memory_as(TOO_LARGE):
            self.optimizer.step(rate)
        self.optimizer.clear(keep_buffers=self.graphs is not None)
        losses = self._sum_over_ranks(self._terms, totals)
        return lambda: losses() | {"lr": rate, "tokens": counts.tokens}

    def forward_backward(
        self, batch: Batch | None, counts: Counts, sync: bool = False, measured: LossConfig | None = None
    ) -> Tensor:
        """Add a micro-batch's gradient, and give its loss and then the loss's terms, each over the step's `counts`.

        With `measured`, give those losses instead, in fp32 and without a gradient. None stands for an idle pass.
        """
        device = self.ranks.device
        config = measured or self._config
        precision = "fp32" if measured else self._config.precision

        def forward() -> Tensor:
            if batch is None:
                with autocast(device, precision):
                    return self.student.idle_loss(device)[None]
            live = self._teacher if batch.teacher is None else None
            inputs = live.targets(batch) if live else batch.to(device, non_blocking=True)
            matched = inputs.teacher if config.uses_attention else None
            pairs = match_layers(self.student.layers, matched, config.layer_map) if matched else []
            with autocast(device, precision):
                output = self.student(inputs, attention={layer for layer, _ in pairs})
            loss, *terms = (x for x in distillation_loss(output, inputs, config, whole=counts) if x is not None)
            if self._hidden_loss and not measured:
                term = self._hidden_loss(output.hidden, inputs) / counts.tokens
                loss = loss + self._config.alpha_hidden * term
                terms.append(term.detach())
            return torch.stack([loss, *terms])

        with self.engine.guarded(sync), torch.set_grad_enabled(not measured):
            terms = self.engine.forward(forward, sync)
            if not measured:
                (terms[0] * self.ranks.count).backward()
        return terms.detach()

    def measure(self, batches: Iterable[Batch], counts: Counts, losses: LossConfig) -> dict[str, float]:
        """The terms of these losses over all ranks' batches, whose `counts` are given, with no dropout."""
        self.student.eval()
        names = term_names(losses)
        zeros = torch.zeros(len(names), device=self.ranks.device)

        def add_up(whole: Batch, max_tokens: int) -> Tensor:
            pieces = self._micro_batches([whole], max_tokens)
            return sum((self.forward_backward(batch, counts, measured=losses) for batch, _ in pieces), zeros)

        totals = sum((self._within_memory(partial(add_up, whole), [whole]) for whole in batches), zeros)
        return self._sum_over_ranks(names, totals)()

    def count(self, batches: Iterable[Batch]) -> Counts:
        """The counts of all ranks' batches together."""
        own = np.sum([Counts.of(batch) for batch in batches], axis=0).tolist()
        return Counts(*map(int, self.ranks.sum(own)))

    def check_teacher(self, batches: Iterable[Batch]) -> None:
        """After a loss that is not finite, raise an error if the cause is a live teacher's output on these batches."""
        teacher = self._teacher
        if teacher is None:
            return
        for piece in (piece for batch in batches for piece in batch.split(teacher.budget)):
            targets = teacher.targets(piece)
            if not all(x.isfinite().all() for x in (targets.hidden, targets.attention) if x is not None):
                fix = "Build a cache with --precision fp32, and train with --from-cache."
                raise TeacherCacheError(
                    f"The teacher's output is NaN or overflows in {teacher.precision}. "
                    + ("Check its weights." if teacher.precision == "fp32" else fix)
                )

    def use_graphs(self, record: Recorder) -> None:
        self.graphs = Graphs(self.forward_backward, self.ranks.device, record, self._config.uses_attention)

    def _start_engine(self) -> Engine:
        config = self._config
        ranks = self.ranks
        if config.fsdp and ranks.count > 1:
            self.student.flat = None  # FSDP gathers a block's weights as its module is called
            return Sharded(self._modules, self.student, ranks, DTYPES[config.precision])
        with out_of_memory_as(TOO_LARGE):
            self._modules.to(ranks.device)
        self.student.compile_on_gpu(DTYPES[config.precision])
        # A graph replays one fixed list of kernels, on batches of one form.
        varies = self.student.router_weight or config.gradient_checkpointing or config.sampled_softmax
        mixed = isinstance(config.from_cache, list)
        replayable = self.student.is_uniform and (self._teacher is None or self._teacher.replayable)
        stream = None
        if ranks.device.type == "cuda" and config.graphs and replayable and not (varies or mixed):
            stream = torch.cuda.Stream(ranks.device)
            self.use_graphs(cuda_recorder(stream))
        if ranks.count > 1:
            # DDP ties each gradient to the stream that it starts on, and a graph cannot record the default one.
            with torch.cuda.stream(stream):
                engine = Replicated(self._modules, ranks, fixed_gradients=self.graphs is not None)
            if stream:
                stream.synchronize()
            return engine
        add_tied_rows_in_place(self.student.model)
        return Engine()

    def _micro_batches(self, batches: Sequence[Batch], max_tokens: int) -> Iterator[tuple[Batch | None, bool]]:
        """Yield each micro-batch, and whether it is the last. Sharded ranks even out their passes with idle ones."""
        if self.engine.sharded and not self.student.is_uniform:
            max_tokens = 1  # such a model runs once for each group of lengths, and a row alone is one group
        batches = [batch.arranged(max_tokens) for batch in batches]
        own = sum(1 for batch in batches for _ in runs_within(batch.lengths.numpy(), max_tokens))
        idle = max(self.ranks.gather(own)) - own if self.engine.sharded else 0
        pieces = (piece for batch in batches for piece in batch.split(max_tokens))
        for number, piece in enumerate(pieces, 1):
            yield piece, number == own
        yield from [(None, False)] * idle

    def _within_memory(self, work: Callable[[int], Tensor], batches: Sequence[Batch]) -> Tensor:
        lengths = torch.cat([batch.lengths for batch in batches]).tolist()
        return self._pass_size.attempt(work, sum(lengths), min(lengths, default=1))

    def _sum_over_ranks(self, names: list[str], totals: Tensor) -> PendingMetrics:
        fetched = fetch({"totals": self.ranks.sum_on_device(totals)})
        return lambda: dict(zip(names, fetched()["totals"].tolist(), strict=True))
