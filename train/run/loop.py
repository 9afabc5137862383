"""The steps of a run, with validation, scores and checkpoints between them, and the model that it publishes."""

import math
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from teachercache.evaluate.overlap import record_sentences
from teachercache.evaluate.pairs.pair_scores import forget_scores
from teachercache.results.run_folder import RunFolder
from teachercache.runtime.launch import on_main_rank
from teachercache.runtime.signals import deferred_signals
from teachercache.runtime.terminal import announce, count, progress
from teachercache.train.run.cache_checks import warn_of_long_use
from teachercache.train.run.checkpoints import Checkpoints, State
from teachercache.train.run.curves import Curves
from teachercache.train.run.data import Data
from teachercache.train.run.feed import Feed
from teachercache.train.run.journal import Journal
from teachercache.train.run.step import DivergedError, Learner, PendingMetrics
from teachercache.train.trackers import Track
from teachercache.train.train_options import ResolvedConfig

CHECKPOINT_SECONDS = 600
LAG = {"cuda": 1}  # steps that a device may be behind the host, so that it never idles while metrics are written


@dataclass
class Loop:
    config: ResolvedConfig
    data: Data
    learner: Learner
    curves: Curves
    checkpoints: Checkpoints
    folder: RunFolder
    journal: Journal
    state: State
    track: Track
    _unread: deque[tuple[int, PendingMetrics]] = field(default_factory=deque)  # steps and their metrics
    _loss: float = math.nan

    def run(self) -> None:
        config, state, ranks = self.config, self.state, self.learner.ranks.count
        where = f"{ranks} ranks, the first on {config.device}" if ranks > 1 else config.device
        announce(
            f"{f'Resuming {config.name!r} after step {state.step}' if state.step else f'Training {config.name!r}'}: "
            f"{count(config.steps, 'step')} on {count(config.sentences, 'row')}, --kd {config.kd}, "
            f"on {where} in {config.precision}."
        )
        warn_of_long_use(config, self.data.train)
        if config.estimates:
            announce(f"Estimated from a sample: {', '.join(config.estimates)}.")
        try:
            self._train(config.steps)
            self._publish()
            rows = self.data.train.trained_rows(state.published_step, config)
            record_sentences(self.folder, rows, self.learner.ranks)
        except BaseException as error:
            with suppress(OSError):  # a full disk must not hide the first fault
                self.journal.end_with(error)
            raise
        self.journal.flush("finished")
        self.checkpoints.clear()

    def _train(self, steps: int) -> None:
        config, state, feed, held_out = self.config, self.state, self.data.train, self.data.validation
        if held_out and config.validate_on_start and not state.step:
            self._validate(held_out)
        batches, saved = feed.from_step(state.step, config), time.monotonic()
        with progress("Training", steps, "steps", state.step) as advance, deferred_signals() as interrupted:
            while not self._ended(steps):
                started = time.monotonic()
                self._unread.append((state.step + 1, self.learner.step(state.step + 1, next(batches))))
                state.step += 1
                self._read_metrics(LAG.get(self.learner.ranks.device.type, 0), started)
                advance(1, f"loss {self._loss:.3f}")
                if held_out and (state.step % (config.validate_every or steps) == 0 or state.step == steps):
                    self._validate(held_out)
                if config.eval_every and (state.step % config.eval_every == 0 or self._ended(steps)):
                    self._score()
                every = config.checkpoint_every
                due = state.step % every == 0 if every else time.monotonic() - saved > CHECKPOINT_SECONDS
                save, stop = self.learner.ranks.sum([due, interrupted.is_set()])
                if (save or stop) and not self._ended(steps):
                    self._checkpoint(stop=bool(stop))
                    saved = time.monotonic()
        self._read_metrics()
        if "logit_kl" in config.estimates and set(feed.tails()) <= {"exact", "smooth"}:
            self._report({"train_logit_kl": self.learner.true_kl()})
        if state.step < steps:
            announce(f"Stopped early at step {state.step}: the validation loss was best at step {state.best_step}.")
        if state.best_step == 0:
            announce(
                "Warning: no step beat the start on validation, so the student is published untrained. "
                "Train for longer, or at a lower learning rate."
            )

    def _publish(self) -> None:
        config, step = self.config, self.state.published_step
        self.checkpoints.publish(self.state, config.save_dtype)
        rounded = config.save_dtype != "fp32" or (self.learner.engine.sharded and config.precision != "fp32")
        if rounded and step > config.extended_from:
            # These scores are of weights in another precision, and `tc eval` would take them for the model's.
            on_main_rank(forget_scores)(self.folder, step - 1, step)

    def _read_metrics(self, leave: int = 0, started: float | None = None) -> None:
        """Wait for all steps but the last `leave`, and record them."""
        started, read = started or time.monotonic(), []
        while len(self._unread) > leave:
            step, metrics = self._unread.popleft()
            read.append((step, metrics()))
        self.state.seconds += time.monotonic() - started
        for step, values in read:
            self.state.tokens += int(values["tokens"])
            self._loss = values["loss"]
            self.journal.add(step, values)
            self.track(step, values)

    def _ended(self, steps: int) -> bool:
        return self.state.step >= steps or self.state.stale >= (self.config.patience or math.inf)

    def _validate(self, held_out: Feed) -> None:
        state = self.state
        self._flush()
        metrics = self.learner.validate(held_out)
        if not math.isfinite(metrics["val_loss"]):
            held_out.check_teacher(held_out.epoch(self.config.batch_size, logits=False, attention=False))
            raise DivergedError("The validation loss", state.step)
        state.stale += 1
        if state.best_loss is None or metrics["val_loss"] < state.best_loss:
            state.best_step, state.best_loss, state.stale = state.step, metrics["val_loss"], 0
            self.checkpoints.save_best(state)
        self._report(metrics)

    def _score(self) -> None:
        self._flush()
        engine, is_main = self.learner.engine, self.learner.ranks.is_main
        if is_main or engine.sharded:  # a sharded student runs only on all of its ranks together
            self._report(engine.run(partial(self.curves.score, self.folder, self.state.step)))

    def _flush(self) -> None:
        self._read_metrics()
        self.journal.flush()

    def _report(self, metrics: dict[str, float]) -> None:
        self.journal.add(self.state.step, metrics)
        self.track(self.state.step, metrics)
        announce(f"Step {self.state.step}: " + ", ".join(f"{name} {value:.4g}" for name, value in metrics.items()))

    def _checkpoint(self, stop: bool) -> None:
        self._flush()  # first, so that the metrics always reach the checkpoint
        self.checkpoints.save(self.state)
        if stop:
            announce(f"Saved a checkpoint at step {self.state.step}. Run the same command again to go on.")
            self.learner.ranks.wait()
            raise KeyboardInterrupt
