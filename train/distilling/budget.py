"""Turning minutes into rows, tokens and steps."""

import math
from dataclasses import dataclass

STEP_TOKENS = 1024  # in a step of a short job. A long one takes larger steps, up to MAX_STEP_TOKENS
MAX_STEP_TOKENS, GOOD_STEPS = 2**17, 2000
CUT_SHARE, CUT_TOKENS = 0.15, (2048, 2**17)  # of the time; and the fewest and the most tokens
CUT_COST = 3.0  # a token of the cut, in tokens of a cache build
MAX_EPOCHS = 10
VALIDATIONS = 4


@dataclass(frozen=True)
class Speeds:
    caching: float  # seconds a token
    training: float
    overhead: float  # seconds that no number of tokens changes


@dataclass(frozen=True)
class Budget:
    cut_tokens: int
    rows: int  # to train on
    batch_size: int
    steps: int
    epochs: float
    seconds: float  # that the rest of the job should take


def divide(
    seconds: float, speeds: Speeds, rows: int, cached: int, row_tokens: float, length: float, cuts: bool
) -> Budget:
    """Spend the time on as many new rows as can be both cached and trained on, and what is left on more epochs.

    Of the corpus's `rows`, `cached` are in a cache already. A row has `row_tokens`, in sequences of `length` tokens.
    """
    least, most = CUT_TOKENS
    cut_tokens = int(
        min(max(CUT_SHARE * seconds / (CUT_COST * speeds.caching), least), most, max(rows * row_tokens, 64))
    )
    fixed = speeds.overhead + (CUT_COST * speeds.caching * cut_tokens if cuts else 0)
    to_cache, to_train, left = speeds.caching * row_tokens, speeds.training * row_tokens, max(seconds - fixed, 0)
    used = int(min(max(min(left / to_train, (left + cached * to_cache) / (to_cache + to_train)), 1), rows))
    used = cached if cached < used < 1.25 * cached else used  # too few more to be worth another cache
    caching = max(used - cached, 0) * to_cache
    epochs = min(max((left - caching) / (used * to_train), 1), MAX_EPOCHS)
    tokens = epochs * used * row_tokens
    batch_size = rows_in_a_step(min(max(tokens / GOOD_STEPS, STEP_TOKENS), MAX_STEP_TOKENS), length)
    batch_size = min(batch_size, math.ceil(used * row_tokens / length))
    steps = max(round(tokens / (batch_size * length)), 1)
    return Budget(cut_tokens, used, batch_size, steps, epochs, fixed + caching + tokens * speeds.training)


def rows_in_a_step(tokens: float, length: float) -> int:
    return max(round(tokens / length), 1)
