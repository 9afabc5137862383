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


def attend_in_bags(queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor, scaling: float) -> Tensor:
    """As `scaled_dot_product_attention` of (B, heads, m, d) queries, with a (B, 1, 1, n) mask of the first n keys."""
    slots, heads, each, size = queries.shape
    seen = visible.shape[-1]
    key_rows, value_rows = _rows(slots * heads, each, size, keys.shape[2], seen)
    weights = (queries.float() * scaling)[..., None, :].expand(-1, -1, -1, -(-seen // BLOCK), -1)
    scores = _sums(keys.mT.view(-1, BLOCK), key_rows, weights).view(slots, heads, each, -1)[..., :seen]
    weights = scores.where(visible, -torch.inf).softmax(-1).to(values.dtype)
    return _sums(values.flatten(0, 2), value_rows, weights).view(slots, heads, each, -1)


def _sums(table: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    return F.embedding_bag(rows, table, mode="sum", per_sample_weights=weights.reshape(rows.shape))


@lru_cache(8)  # a step's layers ask for the same ones, for each band of slots
def _rows(heads: int, each: int, size: int, positions: int, seen: int) -> tuple[Tensor, Tensor]:
    """The tables' rows in each bag: a block's keys, one dimension after another; and a head's values."""
    head = torch.arange(heads).repeat_interleave(each)[:, None]
    first_blocks = (head * size + torch.arange(size)) * (positions // BLOCK)
    key_rows = first_blocks[:, None] + torch.arange(-(-seen // BLOCK))[:, None]
    return key_rows.flatten(0, 1), head * positions + torch.arange(seen)
