"""Causal attention in bf16 with a backward pass of plain matmuls.

torch's own backward pass in bf16 takes five times as long as its forward pass on long rows, and more on short ones.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from teachercache.model.cpu import tricks_enabled
from teachercache.runtime.fast_paths import agree, noise, trusted

MATMUL_GRADIENT = "the matmul backward pass of attention"
QUERIES = 128  # in a block, whose attention weights then stay in the CPU's cache
LARGEST_SCORE = 1024  # bf16 rounds a normaliser up to this by at most 2. Pythia's go far beyond, and would overflow


def causal_attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Scaled dot-product attention on (sequences, heads, n, d) tensors. Query heads may share key heads."""
    suits = value.is_cpu and value.dtype == torch.bfloat16 and query.requires_grad and query.shape[3] == value.shape[3]
    if suits and tricks_enabled() and trusted(MATMUL_GRADIENT, value.device, check_gradient):
        return _Attention.apply(query.bfloat16(), key.bfloat16(), value, scale)
    return _plain(query, key, value, scale)


def check_gradient() -> bool:
    cpu = torch.device("cpu")
    *inputs, d_out = (noise(2, n, QUERIES + 9, 16, device=cpu, seed=i).bfloat16() for i, n in enumerate([4, 2, 2, 4]))
    q, k, v = (x.requires_grad_() for x in inputs)
    outputs = _Attention.apply(q, k, v, 0.3), _plain(q.float(), k.float(), v.float(), 0.3)
    gradients = (torch.autograd.grad((output * d_out).sum(), inputs) for output in outputs)
    return all(map(partial(agree, dtype=torch.bfloat16), *gradients))


def _plain(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    shared = query.shape[1] > key.shape[1]
    return F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale, enable_gqa=shared)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu  # the public call drops the normalisers
        output, normalisers = flash(query, key, value, is_causal=True, scale=scale)
        ctx.scale = scale
        ctx.save_for_backward(query, key, value, output, normalisers)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, normalisers = ctx.saved_tensors
        if normalisers.abs().amax() > LARGEST_SCORE:
            with torch.enable_grad():
                q, k, v = (x.detach().requires_grad_() for x in (query, key, value))
                return *torch.autograd.grad(_plain(q, k, v, ctx.scale), (q, k, v), d_output), None
        sequences, heads, length, _ = key.shape
        shared = query.shape[1] // heads

        def fold(x: Tensor) -> Tensor:
            """(sequences · key heads, n · shared, d), so that a block of positions is a block of rows."""
            return x.unflatten(1, (heads, -1)).transpose(2, 3).reshape(sequences * heads, -1, x.shape[-1])

        # Scores are rounded to bf16 only after their normaliser is taken off, so large ones lose nothing. What
        # rounding the normaliser itself does to a row's weights is undone in that row's gradient.
        shift = normalisers[..., None].bfloat16()
        d_out = (d_output * (shift - normalisers[..., None]).exp_()).bfloat16()
        mean = torch.linalg.vecdot(d_out.float(), output.float())[..., None].bfloat16()
        q, k, v, d_out, shift, mean = (fold(x).contiguous() for x in (query, key, value, d_out, shift, mean))
        causal = q.new_full((QUERIES, QUERIES), -torch.inf).triu_(1).repeat_interleave(shared, 0)
        d_q = torch.empty_like(q)
        d_k = torch.zeros(k.shape)  # these two are sums over blocks, so in fp32
        d_v = torch.zeros(v.shape)
        for start in range(0, length, QUERIES):
            stop = min(start + QUERIES, length)
            rows = slice(start * shared, stop * shared)
            weights = torch.baddbmm(shift[:, rows], q[:, rows], k[:, :stop].mT, beta=-1, alpha=ctx.scale)
            weights[..., start:] += causal[: (stop - start) * shared, : stop - start]
            weights.clamp_min_(-40).exp_()  # a result that underflows takes ten times as long
            d_scores = torch.baddbmm(mean[:, rows], d_out[:, rows], v[:, :stop].mT, beta=-1).mul_(weights)
            d_q[:, rows] = d_scores @ k[:, :stop]
            d_k[:, :stop] += d_scores.mT @ q[:, rows]
            d_v[:, :stop] += weights.mT @ d_out[:, rows]
        d_q = d_q.mul_(ctx.scale).view(sequences, heads, length, shared, -1).transpose(2, 3).flatten(1, 2)
        return d_q, d_k.mul_(ctx.scale).view(key.shape), d_v.view(value.shape), None
