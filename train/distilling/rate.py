"""A learning rate that the student can bear. The recipe's suits most models, but wrecks a small Pythia."""

import math

from teachercache.runtime.terminal import say, silenced
from teachercache.train.train_options import TrainConfig
from teachercache.train.trials import first_step

# One step at 2e-4 multiplies the KL of SmolLM2-135M by 1.0, of a cut of GPT-2 by 1.3, and of a cut of Pythia-70M by 7.
MOST_GROWTH = 2.0
DIVISORS = (1, 4, 16, 64)
SHARE = 0.25  # of the held-out rows, on which a rate is tried


def choose_rate(config: TrainConfig, held_out: int) -> float:
    """The config's rate, divided by 4 until one step at it leaves the loss on some of the held-out rows in bounds."""
    rates, rows = [config.lr / divisor for divisor in DIVISORS], math.ceil(SHARE * held_out)
    for rate in rates[:-1]:
        with silenced():
            before, after = first_step(config.model_copy(update={"lr": rate, "validation_sentences": rows}))
        if after <= MOST_GROWTH * before:
            return rate
        say(f"One step at a learning rate of {rate:g} takes the KL from {before:.3f} to {after:.3f}. Lowering it.")
    return rates[-1]
