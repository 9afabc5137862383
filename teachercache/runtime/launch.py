"""This process's place among those that torchrun or accelerate started."""

import os
from collections.abc import Callable
from functools import wraps
from typing import NamedTuple, ParamSpec

_P = ParamSpec("_P")


class Launch(NamedTuple):
    rank: int
    ranks: int
    local_rank: int


def launched() -> Launch:
    rank, ranks, local_rank = (int(os.environ.get(name) or 0) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
    return Launch(rank, ranks, local_rank) if ranks > 1 else Launch(0, 1, 0)


def on_main_rank(function: Callable[_P, None]) -> Callable[_P, None]:
    """Make a function do nothing on every rank but the first."""

    @wraps(function)
    def guarded(*args: _P.args, **kwargs: _P.kwargs) -> None:
        if launched().rank == 0:
            function(*args, **kwargs)

    return guarded
