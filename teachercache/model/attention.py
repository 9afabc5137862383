"""Attention over a packed row, as a function that transformers calls in each layer."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from teachercache.model.cpu.attention_gradient import causal_attention
from teachercache.model.cpu.kernels import fast_kernels
from teachercache.model.layouts import Layout, MaskedRow
from teachercache.runtime.fast_paths import agree, noise, trusted

VARLEN = "variable-length attention"
QUERIES = 1024  # in a block of attention that no fused kernel can do


class Pass:
    """One forward pass, as the model hands it down to each of its attention layers.

    It is no dataclass, because FSDP copies those on their way into a layer.
    """

    def __init__(self, layout: Layout | MaskedRow, keep: Collection[int]) -> None:
        self.layout = layout
        self.keep = keep  # the layers whose attention maps are wanted
        self.maps: dict[int, Tensor] = {}
        self.windowed = False  # whether any layer named a sliding window
        self.router_loss: Tensor | None = None


def packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    packed: Pass,
    scaling: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Attend within each sequence of a packed row. Attention maps are kept as they are before dropout.

    Query, key and value are (1, heads, T, d), and the output is (1, T, heads, d).
    """
    if attention_mask is not None:
        raise NotImplementedError("This model makes a mask of its own, which a packed row cannot honour.")
    packed.windowed |= bool(sliding_window)
    layout = packed.layout
    layer = getattr(module, "layer_idx", None)
    scaling = query.shape[-1] ** -0.5 if scaling is None else scaling
    rows = [x.squeeze(0).transpose(0, 1) for x in (query, key, value)]
    repeats = query.shape[1] // key.shape[1]  # query heads that share a key head
    # The fused kernels return no attention weights and have no soft cap, and the CPU's has no dropout.
    by_hand = layer in packed.keep or softcap or (dropout and query.is_cpu)
    plain = not (by_hand or dropout or sliding_window) and isinstance(layout, Layout) and layout.end_to_end
    if plain and _has_varlen(value.device, value.dtype, query.shape[-1], value.shape[-1]):
        return _varlen(rows, layout, scaling).unsqueeze(0), None  # type: ignore[arg-type]
    outputs = []
    maps = []
    for group in zip(*map(layout.gather, rows), strict=True):
        q, k, v = (x.transpose(1, 2) for x in group)
        if by_hand or (sliding_window and sliding_window < q.shape[2]):
            if repeats > 1:
                k = k.repeat_interleave(repeats, 1)
                v = v.repeat_interleave(repeats, 1)
            weigh = partial(attention_map, scaling=scaling, softcap=softcap, window=sliding_window)
            if layer in packed.keep or layout.mask is not None or q.shape[2] <= QUERIES:
                maps.append(weigh(q, k, visible=layout.mask))
                output = F.dropout(maps[-1].to(v.dtype), dropout) @ v
            else:
                output = _in_blocks(q, k, v, weigh, dropout)
        elif layout.mask is None and not dropout:
            output = causal_attention(q, k, v, scaling)
        else:
            output = F.scaled_dot_product_attention(
                q, k, v, layout.mask, dropout, layout.mask is None, scale=scaling, enable_gqa=repeats > 1
            )
        outputs.append(output.transpose(1, 2))
    if layer is not None and layer in packed.keep:
        packed.maps.setdefault(layer, layout.cells(maps))  # gradient checkpointing comes here twice
    return layout.scatter(outputs).unsqueeze(0), None


def _in_blocks(query: Tensor, key: Tensor, value: Tensor, weigh: Callable[..., Tensor], dropout: float) -> Tensor:
    """Attend a block of queries at a time, and again in the backward pass, so that memory is linear in the length."""

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with fast_kernels(q.device):  # or the second time would draw another dropout
            return F.dropout(weigh(q, k).to(v.dtype), dropout) @ v

    outputs = []
    stop = 0
    for block in query.split(QUERIES // 4, 2):
        stop += block.shape[2]
        outputs.append(checkpoint(attend, block, key[:, :, :stop], value[:, :, :stop], use_reentrant=False))
    return torch.cat(outputs, 2)


def attention_map(
    query: Tensor, key: Tensor, scaling: float, softcap: float | None, window: int | None, visible: Tensor | None = None
) -> Tensor:
    """The attention weights of the last queries of sequences, over all of their keys."""
    earlier = key.shape[2] - query.shape[2]
    with torch.autocast(query.device.type, enabled=False):
        scores = (query.float() * scaling) @ key.float().transpose(-1, -2)
    if softcap:
        scores = torch.tanh(scores / softcap) * softcap
    if visible is None:
        visible = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril(earlier)
    if window:
        visible = visible.triu(earlier + 1 - window)
    return torch.where(visible, scores, -torch.inf).softmax(-1)


def _varlen(rows: list[Tensor], layout: Layout, scaling: float) -> Tensor:
    """Flash attention on (T, heads, d) query, key and value: one kernel, with nothing gathered or padded."""
    from torch.nn.attention.varlen import varlen_attn

    longest = layout.shapes[-1][1]
    starts = layout.starts.to(rows[0].device)
    q, k, v = (x.to(rows[2].dtype) for x in rows)  # under autocast, rotary positions leave q and k in fp32
    options: dict[str, Any] = {"scale": scaling, "window_size": (-1, 0), "enable_gqa": q.shape[1] > k.shape[1]}
    output: Any = varlen_attn(q, k, v, starts, starts, longest, longest, **options)
    return output


def offers_varlen(device: torch.device, dtype: torch.dtype, width: int) -> bool:
    """Whether flash attention claims such heads: it needs an Ampere card or later, and half precision."""
    suits = device.type == "cuda" and dtype != torch.float32 and width % 8 == 0 and width <= 256
    return suits and torch.cuda.get_device_capability(device) >= (8, 0)


def _has_varlen(device: torch.device, dtype: torch.dtype, width: int, value_width: int) -> bool:
    offered = width == value_width and offers_varlen(device, dtype, width)
    return offered and trusted(VARLEN, device, partial(check_varlen, device, dtype, width), (dtype, width))


def check_varlen(device: torch.device, dtype: torch.dtype, width: int) -> bool:
    """Compare the kernel's output and gradients with the formula's, on sequences of unlike length with shared heads."""
    lengths = [5, 1, 140]
    scaling = 0.5 * width**-0.5
    *rows, d_out = (noise(sum(lengths), n, width, device=device, seed=i).to(dtype) for i, n in enumerate([4, 2, 2, 4]))
    rows = [row.requires_grad_() for row in rows]
    plain = []
    for sequence in zip(*(row.split(lengths) for row in rows), strict=True):
        q, k, v = (x.repeat_interleave(4 // x.shape[1], 1).transpose(0, 1)[None].float() for x in sequence)
        plain.append((attention_map(q, k, scaling, None, None) @ v)[0].transpose(0, 1))
    outputs = _varlen(rows, Layout(np.array(lengths), device), scaling), torch.cat(plain)
    results = ((output, *torch.autograd.grad((output * d_out).sum(), rows)) for output in outputs)
    return all(agree(ours, expected, dtype) for ours, expected in zip(*results, strict=True))
