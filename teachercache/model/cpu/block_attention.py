"""Causal attention in bf16 as plain matmuls, a block of queries at a time.

Without AMX, torch's fused kernel is no faster in bf16 than in fp32, and its backward pass is far slower.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from teachercache.model.cpu import tricks_enabled
from teachercache.runtime.fast_paths import agree, noise, trusted

BLOCK_ATTENTION = "attention in blocks"
QUERIES = 128  # in a block, whose attention weights then stay in the CPU's cache
SHORT = 96  # positions, up to which the fused kernel in fp32 is faster than starting so many small matmuls


def causal_attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Scaled dot-product attention on (sequences, heads, n, d) tensors. Query heads may share key heads."""
    suits = value.is_cpu and value.dtype == torch.bfloat16 and tricks_enabled()
    if not (suits and (query.requires_grad or not torch.cpu.get_capabilities().get("amx_bf16"))):
        return _plain(query, key, value, scale)
    if key.shape[2] > SHORT and trusted(BLOCK_ATTENTION, value.device, check_block_attention):
        return _in_blocks(query.bfloat16(), key.bfloat16(), value, scale)
    with torch.autocast("cpu", enabled=False):
        return _plain(query.float(), key.float(), value.float(), scale).bfloat16()


def check_block_attention() -> bool:
    cpu = torch.device("cpu")
    *inputs, d_out = (noise(2, n, QUERIES + 9, 16, device=cpu, seed=i).bfloat16() for i, n in enumerate([4, 2, 2, 4]))
    q, k, v = (x.requires_grad_() for x in inputs)
    outputs = _in_blocks(q, k, v, 0.3), _plain(q.float(), k.float(), v.float(), 0.3)
    results = ((output, *torch.autograd.grad((output * d_out).sum(), inputs)) for output in outputs)
    return all(map(partial(agree, dtype=torch.bfloat16), *results))


def _plain(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    shared = query.shape[1] > key.shape[1]
    return F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale, enable_gqa=shared)


def _in_blocks(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Each key head becomes one matrix, in which a block of positions is a block of rows."""
    sequences, heads, length, _ = key.shape
    folded = (x.unflatten(1, (heads, -1)).transpose(2, 3).contiguous() for x in (query, key, value))
    output = _Attention.apply(*(x.view(sequences * heads, -1, x.shape[-1]) for x in folded), scale)
    return output.view(sequences, heads, length, -1, value.shape[-1]).transpose(2, 3).flatten(1, 2)


def _weights(query: Tensor, key: Tensor, scale: float) -> Iterator[tuple[slice, Tensor]]:
    """Each block's rows, and their attention weights over the keys up to the block's end.

    bf16 would round a score of 100 to a half. So the matmul, which sums in fp32, first takes off one that is mostly
    near the row's largest: that of the first key or of the query's own. What is left to round is the gap to that.
    """
    length = key.shape[1]
    shared = query.shape[1] // length
    own = torch.linalg.vecdot(query.unflatten(1, (length, shared)), key[:, :, None]).flatten(1)
    shift = torch.maximum(own[..., None], query @ key[:, :1].mT)
    size = min(QUERIES, length)
    causal = query.new_full((size, size), -torch.inf).triu_(1).repeat_interleave(shared, 0)
    for start in range(0, length, QUERIES):
        stop = min(start + QUERIES, length)
        rows = slice(start * shared, stop * shared)
        scores = torch.baddbmm(shift[:, rows], query[:, rows], key[:, :stop].mT, beta=-scale, alpha=scale)
        scores[..., start:] += causal[: scores.shape[1], : stop - start]
        yield rows, torch.softmax(scores, -1, out=scores)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        ctx.scale = scale
        ctx.save_for_backward(query, key, value)
        return torch.cat([weights @ value[:, : weights.shape[2]] for _, weights in _weights(query, key, scale)], 1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value = ctx.saved_tensors
        d_query = torch.empty_like(query)
        d_key = torch.zeros(key.shape)  # these two are sums over blocks, so in fp32
        d_value = torch.zeros(value.shape)
        for rows, weights in _weights(query, key, ctx.scale):
            seen = weights.shape[2]
            d_weights = d_output[:, rows] @ value[:, :seen].mT
            d_scores = torch._softmax_backward_data(d_weights, weights, -1, weights.dtype)
            d_query[:, rows] = d_scores @ key[:, :seen]
            d_key[:, :seen] += d_scores.mT @ query[:, rows]
            d_value[:, :seen] += weights.mT @ d_output[:, rows]
        return d_query.mul_(ctx.scale), d_key.mul_(ctx.scale), d_value, None
