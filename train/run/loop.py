"""The steps of a run, with validation, scores and checkpoints between them, and the model that it publishes."""

import math
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import torch

from teachercache.batches.batch import Batch
from teachercache.evaluate.overlap import record_sentences
from teachercache.evaluate.pairs.pair_scores import forget_scores
from teachercache.results.run_folder import RunFolder
from teachercache.runtime.launch import on_main_rank
from teachercache.runtime.signals import deferred_signals
from teachercache.runtime.terminal import announce, count, progress
from teachercache.train.optimizer import dither, learning_rate
from teachercache.train.run.checkpoints import Checkpoints, State
from teachercache.train.run.curves import Curves
from teachercache.train.run.data import Data
from teachercache.train.run.journal import Journal
from teachercache.train.run.trainer import DivergedError, PendingMetrics, Trainer
from teachercache.train.run.validation import Validation, true_kl
from teachercache.train.trackers import Track
from teachercache.train.train_options import ResolvedConfig

CHECKPOINT_SECONDS = 600
LAG = {"cuda": 1}  # steps that a device may be behind the host, so that it never idles while metrics are written

# The guard. A student that has not beaten its start goes back to it, and on at a lower rate. In the first half of a
# run that happens only if it is much worse, since a high rate costs a little before it pays.
WRECKED = 1.25  # times the start's loss
BACKOFF = 4
MOST_BACKOFFS = 3


@dataclass
class Loop:
    config: ResolvedConfig
    data: Data
    trainer: Trainer
    curves: Curves
    checkpoints: Checkpoints
    folder: RunFolder
    journal: Journal
    state: State
    track: Track
    _unread: deque[tuple[int, Sequence[Batch], PendingMetrics]] = field(default_factory=deque)
    _loss: float = math.nan

    def run(self) -> None:
        config = self.config
        ranks = self.trainer.ranks
        doing = (
            f"Resuming {config.name!r} after step {self.state.step}" if self.state.step else f"Training {config.name!r}"
        )
        where = f"{ranks.count} ranks, the first on {config.device}" if ranks.count > 1 else config.device
        announce(
            f"{doing}: {count(config.steps, 'step')} on {count(config.sentences, 'row')}, --kd {config.kd}, "
            f"from {'trained' if config.pretrained else 'fresh'} weights, on {where} in {config.precision}."
        )
        if config.estimates:
            announce(f"Estimated from a sample: {', '.join(config.estimates)}.")
        try:
            self._train()
            self._publish()
        except BaseException as error:
            with suppress(OSError):  # a full disk must not hide the first fault
                self.journal.end_with(error)
            raise
        self.journal.flush("finished")
        self.checkpoints.clear()

    def _train(self) -> None:
        config = self.config
        state = self.state
        trainer = self.trainer
        validation = self.data.validation
        if validation and config.validate_on_start and not state.step:
            self._validate(validation)
        batches = self.data.train.from_step(state.step, config)
        saved = time.monotonic()
        with progress("Training", config.steps, "steps", state.step) as advance, deferred_signals() as interrupted:
            while not self._ended():
                started = time.monotonic()
                start = max(config.extended_from, state.restarted)
                if state.step == start and "bf16" in (config.precision, config.save_dtype):
                    dither(trainer.parameters.values())
                rate = learning_rate(config, state.step + 1, config.steps, start) / BACKOFF**state.backoffs
                batch = next(batches)
                self._unread.append((state.step + 1, batch, trainer.step(state.step + 1, batch, rate)))
                state.step += 1
                self._read_metrics(LAG.get(trainer.ranks.device.type, 0), started)
                advance(1, f"loss {self._loss:.3f}")

                if validation and (state.step % (config.validate_every or 1) == 0 or state.step == config.steps):
                    self._validate(validation)
                if config.eval_every and (state.step % config.eval_every == 0 or self._ended()):
                    self._score()
                every = config.checkpoint_every
                due = state.step % every == 0 if every else time.monotonic() - saved > CHECKPOINT_SECONDS
                save, stop = trainer.ranks.sum([due, interrupted.is_set()])
                if (save or stop) and not self._ended():
                    self._checkpoint(stop=bool(stop))
                    saved = time.monotonic()
        self._read_metrics()
        if state.step < config.steps:
            announce(f"Stopped early at step {state.step}: the validation loss was best at step {state.best_step}.")

    def _ended(self) -> bool:
        state = self.state
        out_of_patience = state.stale >= (self.config.patience or math.inf)
        return state.step >= self.config.steps or out_of_patience or state.backoffs > MOST_BACKOFFS

    def _validate(self, validation: Validation) -> None:
        state = self.state
        self._flush()
        metrics = validation.measure(self.trainer, self.config)
        loss = metrics["loss"]
        if not math.isfinite(loss):
            self.trainer.check_teacher(validation.feed.epoch(self.config.batch_size))
            self._diverged("The validation loss", state.step)
            return
        self._report({f"{validation.prefix}_{name}": value for name, value in metrics.items()})
        if state.best_loss is None or loss < state.best_loss:
            state.best_step = state.step
            state.best_loss = loss
            state.stale = 0
            self.checkpoints.save_best(state)
            return
        state.stale += 1
        tolerance = WRECKED if 2 * state.step < self.config.steps else 1
        if state.best_step == 0 and loss > tolerance * state.best_loss and state.step < self.config.steps:
            self._go_back(f"Training took the loss from {state.best_loss:.3f} to {loss:.3f}.")

    def _diverged(self, what: str, step: int) -> None:
        if not self.config.validate_on_start or self.state.best_step is None:
            raise DivergedError(what, step)
        self._unread.clear()
        self._go_back(f"{what} turned NaN or infinite at step {step}.")

    def _go_back(self, why: str) -> None:
        state = self.state
        state.backoffs += 1
        state.restarted = state.step
        self.checkpoints.go_back_to_best(state)
        if state.backoffs <= MOST_BACKOFFS:
            where = f"step {state.best_step}" if state.best_step else "the start"
            rate = self.config.lr / BACKOFF**state.backoffs
            announce(f"{why} Going back to {where}, with a learning rate of {rate:.2g}.")

    def _score(self) -> None:
        self._flush()
        engine = self.trainer.engine
        if self.trainer.ranks.is_main or engine.sharded:  # a sharded student runs only on all of its ranks together
            with engine.guarded(), torch.no_grad():
                self._report(engine.forward(partial(self.curves.score, self.folder, self.state.step)))

    def _checkpoint(self, stop: bool) -> None:
        self._flush()  # first, so that the metrics always reach the checkpoint
        self.checkpoints.save(self.state)
        if stop:
            announce(f"Saved a checkpoint at step {self.state.step}. Run the same command again to go on.")
            self.trainer.ranks.wait()
            raise KeyboardInterrupt

    def _publish(self) -> None:
        config = self.config
        feed = self.data.train
        step = self.state.published_step
        # Validation has the true KL already, if it has the teacher's targets.
        measured = self.data.validation and self.data.validation.feed.teacher
        if "logit_kl" in config.estimates and set(feed.best_tails) <= {"exact", "smooth"} and not measured:
            self._report({"train_logit_kl": true_kl(self.trainer, feed, config)})
        self.checkpoints.publish(self.state, config.save_dtype)
        rounded = config.save_dtype != "fp32" or (self.trainer.engine.sharded and config.precision != "fp32")
        if rounded and step > config.extended_from:
            # These scores are of weights in another precision, and `tc eval` would take them for the model's.
            on_main_rank(forget_scores)(self.folder, step - 1, step)
        record_sentences(self.folder, feed.trained_rows(step, config), self.trainer.ranks)

    def _read_metrics(self, leave: int = 0, started: float | None = None) -> None:
        """Wait for all steps but the last `leave`, and record them."""
        started = started or time.monotonic()
        read = []
        while len(self._unread) > leave:
            step, batches, pending = self._unread.popleft()
            metrics = pending()
            if not math.isfinite(metrics["loss"]):
                self.trainer.check_teacher(batches)
                self._diverged("The loss", step)
                break
            read.append((step, metrics))
        self.state.seconds += time.monotonic() - started
        for step, metrics in read:
            self.state.tokens += int(metrics["tokens"])
            self._loss = metrics["loss"]
            self.journal.add(step, metrics)
            self.track(step, metrics)

    def _flush(self) -> None:
        self._read_metrics()
        self.journal.flush()

    def _report(self, metrics: dict[str, float]) -> None:
        self.journal.add(self.state.step, metrics)
        self.track(self.state.step, metrics)
        announce(f"Step {self.state.step}: " + ", ".join(f"{name} {value:.4g}" for name, value in metrics.items()))
