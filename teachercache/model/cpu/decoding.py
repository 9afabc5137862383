"""Attention from one new token of each sequence to its stored keys and values, as two embedding bags.

For so few queries torch's fused kernel spends most of its time starting a matmul for each head. A bag is a weighted
sum of a table's rows, which is all that either product needs, and it runs at about the speed of memory.
"""

from functools import lru_cache

import torch
from torch import Tensor
from torch.nn import functional as F

from teachercache.model.cpu import tricks_enabled

BLOCK = 64  # positions in a row of the keys' table


def bags_suit(x: Tensor) -> bool:
    """torch's fast bags are fbgemm's, for x86."""
    return x.is_cpu and tricks_enabled() and bool(torch.cpu.get_capabilities().get("avx2"))


def keys_for_bags(shape: tuple[int, int, int, int]) -> Tensor:
    """Room for (slots, heads, positions, d) keys, in whole blocks, and with a dimension's positions side by side.

    They are in fp32 because a bag's sums have its table's precision, and bf16 would round a score of 100 to a half.
    """
    slots, heads, positions, size = shape
    return torch.zeros(slots, heads, size, positions, dtype=torch.float32, device="cpu").mT


def bag_scores(queries: Tensor, keys: Tensor) -> Tensor:
    """(B, heads, ..., d) queries times the first n positions of `keys_for_bags`, as (B, heads, ..., n)."""
    slots, heads, seen, size = keys.shape
    room = keys.stride(3)
    blocks = -(-seen // BLOCK)
    table = keys.as_strided((slots * heads * size * room // BLOCK, BLOCK), (BLOCK, 1))
    rows = _key_rows(slots * heads, queries.shape[2:-1].numel(), size, room // BLOCK, blocks)
    weights = queries.reshape(-1, 1, size).expand(-1, blocks, -1)
    return _sums(table, rows, weights).view(*queries.shape[:-1], -1)[..., :seen]


def bag_mix(weights: Tensor, values: Tensor) -> Tensor:
    """(B, heads, ..., n) weights times the first n positions of contiguous values, as (B, heads, ..., d)."""
    slots, heads, seen, size = values.shape
    room = values.stride(1) // size
    table = values.as_strided((slots * heads * room, size), (size, 1))
    rows = _value_rows(slots * heads, weights.shape[2:-1].numel(), room, seen)
    return _sums(table, rows, weights).view(*weights.shape[:-1], size)


def _sums(table: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    return F.embedding_bag(rows, table, mode="sum", per_sample_weights=weights.reshape(rows.shape))


@lru_cache(8)  # a step's layers ask for the same rows, for each band of slots
def _key_rows(heads: int, queries: int, size: int, stored_blocks: int, blocks: int) -> Tensor:
    """For each query and block, the table's rows that hold that block: one for each dimension."""
    dimensions = torch.arange(heads * size).view(heads, 1, size).repeat_interleave(queries, 0)
    return (dimensions * stored_blocks + torch.arange(blocks)[:, None]).flatten(0, 1)


@lru_cache(8)
def _value_rows(heads: int, queries: int, room: int, seen: int) -> Tensor:
    return torch.arange(heads).repeat_interleave(queries)[:, None] * room + torch.arange(seen)
