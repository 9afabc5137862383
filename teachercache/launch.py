"""This process's place among those that torchrun or accelerate started."""

import os
from typing import NamedTuple


class Launch(NamedTuple):
    rank: int
    ranks: int
    local_rank: int


def launched() -> Launch:
    rank, ranks, local_rank = (int(os.environ.get(name) or 0) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
    return Launch(rank, ranks, local_rank) if ranks > 1 else Launch(0, 1, 0)
