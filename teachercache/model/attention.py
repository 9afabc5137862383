"""Attention over a packed row. The flat blocks call it directly, and transformers as its attention function."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from inspect import signature
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from teachercache.model.cpu import kernels
from teachercache.model.cpu.block_attention import causal_attention
from teachercache.model.layouts import Layout, MaskedRow
from teachercache.runtime.fast_paths import agree, noise, trusted

VARLEN = "variable-length attention"
QUERIES = 1024  # in a block of attention that no fused kernel can do

StoredKeys = Mapping[nn.Module, tuple[Tensor, Tensor]]  # each layer's keys and values of a prefix, (heads, P, d)


class Pass:
    """One forward pass, as the model hands it down to each of its attention layers.

    With a `prefix`, a sequence whose first position is n follows the first n of its tokens.
    It is no dataclass, because FSDP copies those on their way into a layer.
    """

    def __init__(self, layout: Layout | MaskedRow, keep: Collection[int] = (), prefix: StoredKeys | None = None):
        self.layout = layout
        self.keep = keep  # the layers whose attention maps are wanted
        self.prefix = prefix
        self.position_ids = torch.empty(0)
        self.maps: dict[int, Tensor] = {}
        self.windowed = False  # whether any layer named a sliding window
        self.router_loss: Tensor | None = None

    def attend(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scaling: float,
        dropout: float = 0.0,
        window: int | None = None,
        softcap: float | None = None,
    ) -> Tensor:
        """Attend within each sequence, on (T, heads, d) tensors. Attention maps are kept as they are before dropout."""
        self.windowed |= bool(window)
        layout = self.layout
        layer = getattr(module, "layer_idx", None)
        rows = [query, key, value]
        # The fused kernels return no attention weights and have no soft cap, and the CPU's has no dropout.
        by_hand = layer in self.keep or softcap or (dropout and query.is_cpu)
        plain = not (by_hand or dropout or self.prefix) and isinstance(layout, Layout) and layout.end_to_end
        if plain and _has_varlen(value.device, value.dtype, query.shape[-1], value.shape[-1]):
            return _varlen(rows, layout, scaling, window)  # type: ignore[arg-type]
        outputs = []
        maps = []
        positions = layout.gather(self.position_ids.to(query.device)) if self.prefix else iter(())
        for group in zip(*map(layout.gather, rows), strict=True):
            q, k, v = (x.transpose(1, 2) for x in group)
            if self.prefix:
                after = partial(
                    attend_after, self.prefix[module], next(positions)[:, 0], k, v, scaling, window, softcap
                )
                places = torch.arange(q.shape[2], device=q.device)[None].split(QUERIES // 4, 1)
                output = torch.cat(list(map(after, q.split(QUERIES // 4, 2), places)), 2)
            elif by_hand or (window and window < q.shape[2]):
                k, v = (_for_each_head(x, q.shape[1]) for x in (k, v))
                weigh = partial(attention_map, scaling=scaling, softcap=softcap, window=window)
                if layer in self.keep or layout.mask is not None or q.shape[2] <= QUERIES:
                    maps.append(weigh(q, k, visible=layout.mask))
                    output = kernels.dropout(maps[-1].to(v.dtype), dropout) @ v
                else:
                    output = _in_blocks(q, k, v, weigh, dropout)
            elif layout.mask is None and not dropout:
                output = causal_attention(q, k, v, scaling)
            else:  # with a mask, only SDPA's slowest kernel takes heads that share their keys
                k, v = (_for_each_head(x, q.shape[1]) for x in (k, v))
                output = F.scaled_dot_product_attention(
                    q, k, v, layout.mask, dropout, layout.mask is None, scale=scaling
                )
            outputs.append(output.transpose(1, 2))
        if layer is not None and layer in self.keep:
            self.maps.setdefault(layer, layout.cells(maps))  # gradient checkpointing comes here twice
        return layout.scatter(outputs)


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
    """`Pass.attend` as transformers calls it: from (1, heads, T, d) tensors to (1, T, heads, d)."""
    if attention_mask is not None:
        raise NotImplementedError("This model makes a mask of its own, which a packed row cannot honour.")
    scaling = query.shape[-1] ** -0.5 if scaling is None else scaling
    query, key, value = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    return packed.attend(module, query, key, value, scaling, dropout, sliding_window, softcap).unsqueeze(0), None


def attend_after(
    prefix: tuple[Tensor, Tensor],
    shared: Tensor,
    key: Tensor,
    value: Tensor,
    scaling: float,
    window: int | None,
    softcap: float | None,
    query: Tensor,
    places: Tensor,
) -> Tensor:
    """Attend to the first `shared` (B,) tokens of a prefix, and then to a sequence's own (B, heads, n, d) keys.

    `places` (B, m) says where the queries stand among those. All sequences read the one copy of the prefix.
    """
    prefix_keys, prefix_values = prefix
    size = prefix_keys.shape[1]
    columns = torch.arange(size + key.shape[2], device=key.device)
    key_places = torch.where(columns < size, columns - shared[:, None], columns - size)  # the prefix's are below 0
    back = places[..., None] - key_places[:, None]
    hidden = ~in_view(back, window) | ((columns < size) & (key_places >= 0))[:, None]
    with torch.autocast(key.device.type, enabled=False):
        queries = (query.float() * scaling).unflatten(1, (key.shape[1], -1))  # (B, key heads, heads of each, m, d)
        early = torch.einsum("bhgmd,hpd->bhgmp", queries, prefix_keys.float())
        scores = torch.cat([early, torch.einsum("bhgmd,bhnd->bhgmn", queries, key.float())], -1)
    weights = soft_capped(scores, softcap).masked_fill_(hidden[:, None, None], -torch.inf).softmax(-1).to(value.dtype)
    output = torch.einsum("bhgmn,bhnd->bhgmd", weights[..., size:], value)
    return (output + torch.einsum("bhgmp,hpd->bhgmd", weights[..., :size], prefix_values)).flatten(1, 2)


def in_view(back: Tensor, window: int | None) -> Tensor:
    """Whether a query sees each key that lies so many positions `back`."""
    return (back >= 0) & (back < window) if window else back >= 0


def soft_capped(scores: Tensor, softcap: float | None) -> Tensor:
    return torch.tanh(scores / softcap) * softcap if softcap else scores


def _for_each_head(x: Tensor, heads: int) -> Tensor:
    """Repeat keys or values, whose heads are the second dimension, for each query head that shares them."""
    return x if x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], 1)


def _in_blocks(query: Tensor, key: Tensor, value: Tensor, weigh: Callable[..., Tensor], dropout: float) -> Tensor:
    """Attend a block of queries at a time, and again in the backward pass, so that memory is linear in the length."""

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return kernels.dropout(weigh(q, k).to(v.dtype), dropout) @ v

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
    if visible is None:
        visible = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril(earlier)
    if window:
        visible = visible.triu(earlier + 1 - window)
    return torch.where(visible, soft_capped(scores, softcap), -torch.inf).softmax(-1)


def _varlen(rows: list[Tensor], layout: Layout, scaling: float, window: int | None) -> Tensor:
    """Flash attention on (T, heads, d) query, key and value: one kernel, with nothing gathered or padded."""
    from torch.nn.attention.varlen import varlen_attn

    starts = layout.starts.to(rows[0].device)
    q, k, v = (x.to(rows[2].dtype) for x in rows)  # under autocast, rotary positions leave q and k in fp32
    options: dict[str, Any] = {"scale": scaling, "window_size": (window - 1 if window else -1, 0)}
    if "enable_gqa" in signature(varlen_attn).parameters:
        options["enable_gqa"] = q.shape[1] > k.shape[1]
    else:  # torch 2.11
        k, v = (_for_each_head(x, q.shape[1]) for x in (k, v))
    output: Any = varlen_attn(q, k, v, starts, starts, layout.longest, layout.longest, **options)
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
    for window in (None, 3):
        plain = []
        for sequence in zip(*(row.split(lengths) for row in rows), strict=True):
            q, k, v = (_for_each_head(x, 4).transpose(0, 1)[None].float() for x in sequence)
            plain.append((attention_map(q, k, scaling, None, window) @ v)[0].transpose(0, 1))
        outputs = _varlen(rows, Layout(np.array(lengths), device), scaling, window), torch.cat(plain)
        results = ((output, *torch.autograd.grad((output * d_out).sum(), rows)) for output in outputs)
        if not all(agree(ours, expected, dtype) for ours, expected in zip(*results, strict=True)):
            return False
    return True
