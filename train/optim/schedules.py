"""The learning rate, as a pure function of the step."""

import math

from teachercache.train.train_options import OptimizerOptions


def learning_rate(config: OptimizerOptions, step: int, steps: int, start: int = 0) -> float:
    """The rate at a step, counted from 1, of a schedule that runs from after step `start` to step `steps`.

    A decay reaches 0 one step after the last, so that no step is wasted.
    """
    step, steps = step - start, steps - start
    warmup = max(config.warmup * steps, 1)
    if step <= warmup or config.schedule == "constant":
        return config.lr * min(1, step / warmup)
    peak = max(warmup, (1 - config.cooldown) * steps) if config.schedule == "wsd" else warmup
    left = min(1, (steps + 1 - step) / (steps + 1 - peak))
    return config.lr * (math.sin(left * math.pi / 2) ** 2 if config.schedule == "cosine" else left)
