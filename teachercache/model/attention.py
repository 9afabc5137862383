"""Attention over a packed row, as a function that transformers calls in each layer."""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from teachercache.model.layouts import Layout, MaskedRow


@dataclass
class Pass:
    """One forward pass, as the model hands it down to each of its attention layers."""

    layout: Layout | MaskedRow
    keep: Collection[int]  # the layers whose attention maps are wanted
    maps: dict[int, Tensor] = field(default_factory=dict)
    windowed: bool = False  # whether any layer named a sliding window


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
    layout, layer = packed.layout, getattr(module, "layer_idx", None)
    scaling = query.shape[-1] ** -0.5 if scaling is None else scaling
    rows = [x.squeeze(0).transpose(0, 1) for x in (query, key, value)]
    repeats = query.shape[1] // key.shape[1]  # query heads that share a key head
    # The fused kernels return no attention weights and have no soft cap, and the CPU's has no dropout.
    by_hand = layer in packed.keep or softcap or (dropout and query.is_cpu)
    plain = not (by_hand or dropout or sliding_window) and isinstance(layout, Layout) and layout.end_to_end
    if plain and _has_varlen(value.device, value.dtype, query.shape[-1], value.shape[-1]):
        return _varlen(rows, layout, scaling).unsqueeze(0), None  # type: ignore[arg-type]
    outputs, maps = [], []
    for group in zip(*map(layout.gather, rows), strict=True):
        q, k, v = (x.transpose(1, 2) for x in group)
        if by_hand or (sliding_window and sliding_window < q.shape[2]):
            if repeats > 1:
                k, v = k.repeat_interleave(repeats, 1), v.repeat_interleave(repeats, 1)
            maps.append(_attention_map(q, k, scaling, softcap, sliding_window, layout.mask))
            output = F.dropout(maps[-1].to(v.dtype), dropout) @ v
        else:
            output = F.scaled_dot_product_attention(
                q, k, v, layout.mask, dropout, layout.mask is None, scale=scaling, enable_gqa=repeats > 1
            )
        outputs.append(output.transpose(1, 2))
    if layer is not None and layer in packed.keep:
        packed.maps[layer] = layout.cells(maps)
    return layout.scatter(outputs).unsqueeze(0), None


def _attention_map(
    query: Tensor, key: Tensor, scaling: float, softcap: float | None, window: int | None, visible: Tensor | None
) -> Tensor:
    with torch.autocast(query.device.type, enabled=False):
        scores = (query.float() * scaling) @ key.float().transpose(-1, -2)
    if softcap:
        scores = torch.tanh(scores / softcap) * softcap
    if visible is None:
        visible = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    if window:
        visible = visible.triu(1 - window)
    return torch.where(visible, scores, -torch.inf).softmax(-1)


def _varlen(rows: list[Tensor], layout: Layout, scaling: float) -> Tensor:
    """Flash attention on (T, heads, d) query, key and value: one kernel, with nothing gathered or padded."""
    from torch.nn.attention.varlen import varlen_attn

    longest = layout.shapes[-1][1]
    q, k, v = (x.to(rows[2].dtype) for x in rows)  # under autocast, rotary positions leave q and k in fp32
    options: dict[str, Any] = {"scale": scaling, "window_size": (-1, 0), "enable_gqa": q.shape[1] > k.shape[1]}
    output: Any = varlen_attn(q, k, v, layout.starts, layout.starts, longest, longest, **options)
    return output


@cache
def _has_varlen(device: torch.device, dtype: torch.dtype, width: int, value_width: int) -> bool:
    """Whether the variable-length kernel works here. That changes with torch's release, so it is tried."""
    if device.type != "cuda" or dtype == torch.float32 or width != value_width:
        return False
    row = torch.arange(12 * width, device=device).sin().to(dtype).view(6, 2, width)
    halves = row.view(2, 3, 2, width).transpose(1, 2)
    expected = F.scaled_dot_product_attention(halves, halves, halves, is_causal=True, scale=0.1).transpose(1, 2)
    try:
        found = _varlen([row] * 3, Layout(np.array([3, 3]), device), 0.1)
    except (ImportError, RuntimeError, TypeError):
        return False
    return torch.allclose(found, expected.flatten(0, 1), atol=0.05)
