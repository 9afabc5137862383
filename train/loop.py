"""The steps of a run, with validation, scores and checkpoints between them, and the model that it publishes."""

import math
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from teachercache.evaluate.overlap import record_sentences
from teachercache.signals import deferred_signals
from teachercache.terminal import count, progress, say
from teachercache.train.checkpoints import Checkpoints, State
from teachercache.train.config import TrainConfig
from teachercache.train.curves import Curves
from teachercache.train.data import Data
from teachercache.train.journal import Journal
from teachercache.train.step import DivergedError, Learner

CHECKPOINT_SECONDS = 600
LAG = {"cuda": 1}  # steps that a device may be behind the host, so that it never idles while figures are written


@dataclass
class Loop:
    config: TrainConfig
    data: Data
    learner: Learner
    curves: Curves
    checkpoints: Checkpoints
    journal: Journal | None  # None on the ranks that write nothing
    state: State
    _unread: deque[tuple[int, Callable[[], dict[str, float]]]] = field(default_factory=deque)  # steps and their figures
    _loss: float = math.nan

    def run(self) -> None:
        config, state, ranks = self.config, self.state, self.learner.ranks.count
        assert config.steps is not None and config.sentences is not None
        self._say(
            f"{f'Resuming {config.name!r} after step {state.step}' if state.step else f'Training {config.name!r}'}: "
            f"{count(config.steps, 'step')} on {count(config.sentences, 'sentence')}, --kd {config.kd}, "
            f"on {f'{ranks} ranks, the first on ' * (ranks > 1)}{config.device} in {config.precision}."
        )
        try:
            self._train(config.steps)
            if self.journal:
                self.checkpoints.publish(state)
                record_sentences(self.journal.folder, self.data.train.token_ids())
        except BaseException as error:
            with suppress(OSError):  # a full disk must not hide the first fault
                if self.journal:
                    self.journal.flush("interrupted" if isinstance(error, KeyboardInterrupt) else "failed")
            raise
        if self.journal:
            self.journal.flush("finished")
            self.checkpoints.clear()

    def _train(self, steps: int) -> None:
        config, state, feed = self.config, self.state, self.data.train
        batches, saved = feed.from_step(state.step, config), time.monotonic()
        shown = progress("Training", steps, "steps", state.step, show=self.journal is not None)
        with shown as advance, deferred_signals() as interrupted:
            while not self._ended(steps):
                started = time.monotonic()
                self._unread.append((state.step + 1, self.learner.step(state.step + 1, next(batches))))
                state.step += 1
                self._read_figures(LAG.get(self.learner.ranks.device.type, 0), started)
                advance(1, f"loss {self._loss:.3f}")
                if config.validate_every and (state.step % config.validate_every == 0 or state.step == steps):
                    self._validate()
                if config.eval_every and (state.step % config.eval_every == 0 or self._ended(steps)):
                    self._score()
                every = config.checkpoint_every
                due = state.step % every == 0 if every else time.monotonic() - saved > CHECKPOINT_SECONDS
                save, stop = self.learner.ranks.sum([due, interrupted.is_set()])
                if (save or stop) and not self._ended(steps):
                    self._checkpoint(stop=bool(stop))
                    saved = time.monotonic()
        self._read_figures()
        if state.step < steps:
            self._say(f"Stopped early at step {state.step}: the validation loss was best at step {state.best_step}.")

    def _read_figures(self, leave: int = 0, started: float | None = None) -> None:
        """Wait for all steps but the last `leave`, and record them."""
        started, read = started or time.monotonic(), []
        while len(self._unread) > leave:
            step, figures = self._unread.popleft()
            read.append((step, figures()))
        self.state.seconds += time.monotonic() - started
        for step, values in read:
            self.state.tokens += int(values["tokens"])
            self._loss = values["loss"]
            if self.journal:
                self.journal.add(step, values)

    def _ended(self, steps: int) -> bool:
        return self.state.step >= steps or self.state.stale >= (self.config.patience or math.inf)

    def _validate(self) -> None:
        state = self.state
        assert self.data.validation is not None
        self._flush()
        figures = self.learner.validate(self.data.validation)
        if not math.isfinite(figures["val_loss"]):
            raise DivergedError("The validation loss", state.step)
        state.stale += 1
        if state.best_loss is None or figures["val_loss"] < state.best_loss:
            state.best_step, state.best_loss, state.stale = state.step, figures["val_loss"], 0
        if self.journal:
            self.journal.add(state.step, figures)
            if state.best_step == state.step:
                self.checkpoints.save_best(state)
        self._report(figures)

    def _score(self) -> None:
        self._flush()
        if self.journal:
            figures = self.curves.score(self.journal.folder, self.state.step)
            self.journal.add(self.state.step, figures)
            self._report(figures)

    def _flush(self) -> None:
        self._read_figures()
        if self.journal:
            self.journal.flush()

    def _report(self, figures: dict[str, float]) -> None:
        self._say(f"Step {self.state.step}: " + ", ".join(f"{name} {value:.4g}" for name, value in figures.items()))

    def _checkpoint(self, stop: bool) -> None:
        self._flush()  # first, so that the metrics always reach the checkpoint
        if self.journal:
            self.checkpoints.save(self.state)
        if stop:
            self._say(f"Saved a checkpoint at step {self.state.step}. Run the same command again to go on.")
            self.learner.ranks.wait()
            raise KeyboardInterrupt

    def _say(self, message: str) -> None:
        if self.journal:
            say(message)
