"""Attention over a packed row, in which each sentence attends only to itself.

A block-diagonal mask would cost the square of the whole row's length. Instead, sentences of similar length are
gathered into rectangles, padded on the right where the causal mask hides the padding, and scattered back.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from teachercache.batch import counting

MIN_WIDTH = 8  # shorter sentences share one rectangle: padding them costs less than more calls


class Layout:
    """Where the positions of a packed row lie in the rectangles. A slot is a place in one, real or padding.

    `tokens` gives the row's token at each position of each sentence, for a row in which sentences share prefixes.
    """

    def __init__(self, lengths: np.ndarray, device: torch.device, tokens: np.ndarray | None = None) -> None:
        self._lengths, self._device = lengths, device
        tokens = np.arange(lengths.sum()) if tokens is None else tokens
        self.shapes: list[tuple[int, int]] = []  # (sentences, width) of each rectangle
        self._widths, first_slot, self._first_cell = (np.empty_like(lengths) for _ in range(3))
        slots = cells = 0
        sizes = np.ceil(np.log2(np.maximum(lengths, MIN_WIDTH)))
        for size in np.unique(sizes):
            members = np.flatnonzero(sizes == size)
            width = int(lengths[members].max())
            self.shapes.append((len(members), width))
            self._widths[members] = width
            first_slot[members] = slots + np.arange(len(members)) * width
            self._first_cell[members] = cells + np.arange(len(members)) * width**2
            slots, cells = slots + len(members) * width, cells + len(members) * width**2
        real = np.repeat(first_slot, lengths) + counting(lengths)
        token_of_slot, slot_of_token = np.zeros(slots, np.int64), np.empty(tokens.max() + 1, np.int64)
        token_of_slot[real], slot_of_token[tokens] = tokens, real
        self._token_of_slot = torch.from_numpy(token_of_slot).to(device)
        self._slot_of_token = torch.from_numpy(slot_of_token).to(device)
        self._cells: Tensor | None = None

    def gather(self, row: Tensor) -> Iterator[Tensor]:
        """(T, ...) to a (sentences, width, ...) for each rectangle."""
        pieces = row.index_select(0, self._token_of_slot).split([count * width for count, width in self.shapes])
        return (piece.unflatten(0, shape) for piece, shape in zip(pieces, self.shapes, strict=True))

    def scatter(self, rectangles: Sequence[Tensor]) -> Tensor:
        """The inverse of `gather`."""
        return torch.cat([piece.flatten(0, 1) for piece in rectangles]).index_select(0, self._slot_of_token)

    def cells(self, maps: Sequence[Tensor]) -> Tensor:
        """A (sentences, heads, width, width) for each rectangle to (C, heads), in the order of `Batch.attention`."""
        if self._cells is None:
            query = counting(self._lengths)
            rows = np.repeat(self._first_cell, self._lengths) + query * np.repeat(self._widths, self._lengths)
            self._cells = torch.from_numpy(np.repeat(rows, query + 1) + counting(query + 1)).to(self._device)
        return torch.cat([piece.permute(0, 2, 3, 1).flatten(0, 2) for piece in maps]).index_select(0, self._cells)


@dataclass
class Pass:
    """One forward pass, as the model hands it down to each of its attention layers."""

    layout: Layout
    keep: Collection[int]  # the layers whose maps are wanted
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
    """An attention function for transformers: (1, heads, T, d) thrice to (1, T, heads, d). Maps precede dropout."""
    if attention_mask is not None:
        raise NotImplementedError("This model makes a mask of its own, which a packed row cannot honour.")
    packed.windowed |= bool(sliding_window)
    layer = getattr(module, "layer_idx", None)
    scaling = query.shape[-1] ** -0.5 if scaling is None else scaling
    outputs, maps = [], []
    for group in zip(*(packed.layout.gather(x[0].transpose(0, 1)) for x in (query, key, value)), strict=True):
        q, k, v = (x.transpose(1, 2) for x in group)
        if (repeats := q.shape[1] // k.shape[1]) > 1:
            k, v = k.repeat_interleave(repeats, 1), v.repeat_interleave(repeats, 1)
        if layer in packed.keep or softcap or (sliding_window and sliding_window < q.shape[2]):
            maps.append(_attention_map(q, k, scaling, softcap, sliding_window))
            output = F.dropout(maps[-1].to(v.dtype), dropout) @ v
        else:
            output = F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True, scale=scaling)
        outputs.append(output.transpose(1, 2))
    if layer is not None and layer in packed.keep:
        packed.maps[layer] = packed.layout.cells(maps)
    return packed.layout.scatter(outputs)[None], None


def _attention_map(query: Tensor, key: Tensor, scaling: float, softcap: float | None, window: int | None) -> Tensor:
    with torch.autocast(query.device.type, enabled=False):
        scores = (query.float() * scaling) @ key.float().transpose(-1, -2)
    if softcap:
        scores = torch.tanh(scores / softcap) * softcap
    visible = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    if window:
        visible = visible.triu(1 - window)
    return scores.masked_fill(~visible, -torch.inf).softmax(-1)


def square_maps(cells: Tensor, length: int) -> Tensor:
    """One sentence's (C, layers, heads) to (layers, heads, n, n)."""
    maps = cells.new_zeros(*cells.shape[1:], length, length)
    maps[(..., *torch.tril_indices(length, length))] = cells.permute(1, 2, 0)
    return maps


def cell_positions(position_ids: Tensor) -> tuple[Tensor, Tensor]:
    """For each cell of `Batch.attention`, the places in the packed row of its query and its key."""
    widths = position_ids.flatten() + 1
    query = torch.repeat_interleave(widths)
    return query, query + 1 + torch.arange(len(query), device=query.device) - widths.cumsum(0)[query]
