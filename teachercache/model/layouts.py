"""How the sequences of a packed row are laid out for attention, so that each attends only to itself.

A block-diagonal mask costs the square of the whole row's length, so `Layout` gathers sequences of similar length into
rectangles. `MaskedRow` pays that price for shapes that do not depend on the lengths, as a CUDA graph needs.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from teachercache.batches.ragged import offsets, position_ids
from teachercache.runtime.devices import send

MIN_WIDTH = 8  # shorter sequences share one rectangle: padding them costs less than more calls
ALONE = 128  # on a CPU, a longer sequence shares its rectangle only with equals: a call costs less than padding


class Layout:
    """Groups a packed row into rectangles, padded on the right where the causal mask hides it.

    A slot is a place in a rectangle, real or padding. For a row in which sequences share prefixes, `tokens` gives the
    row's token at each position of each sequence. No rectangle has sequences on both sides of the length `divide`.
    """

    mask = None  # causal is enough

    def __init__(
        self, lengths: np.ndarray, device: torch.device, tokens: np.ndarray | None = None, divide: float = np.inf
    ) -> None:
        self.longest = int(lengths.max())
        self._tokens = tokens
        self._lengths = lengths
        self._device = device
        self.end_to_end = tokens is None
        tokens = np.arange(lengths.sum()) if tokens is None else tokens
        self.shapes: list[tuple[int, int]] = []  # (sequences, width) of each rectangle
        self._widths, first_slot, self._first_cell = (np.empty_like(lengths) for _ in range(3))
        slots = cells = 0
        sizes = np.ceil(np.log2(np.maximum(lengths, MIN_WIDTH)))
        if device.type == "cpu":
            sizes = np.where(lengths > ALONE, lengths, sizes)
        sizes = sizes + (lengths > divide) / 2
        for size in np.unique(sizes):
            members = np.flatnonzero(sizes == size)
            width = int(lengths[members].max())
            self.shapes.append((len(members), width))
            self._widths[members] = width
            first_slot[members] = slots + np.arange(len(members)) * width
            self._first_cell[members] = cells + np.arange(len(members)) * width**2
            slots += len(members) * width
            cells += len(members) * width**2
        real = np.repeat(first_slot, lengths) + position_ids(lengths)
        token_of_slot = np.zeros(slots, np.int64)  # padding reads the row's first token
        token_of_slot[real] = tokens
        self._token_of_slot = self._send(token_of_slot)
        slot_of_token = np.empty(tokens.max() + 1, np.int64)
        slot_of_token[tokens] = real
        self._slot_of_token = self._send(slot_of_token)

    def divided(self, length: float) -> "Layout":
        return Layout(self._lengths, self._device, self._tokens, length)

    def gather(self, row: Tensor) -> Iterator[Tensor]:
        """Split a (T, ...) row into a (sequences, width, ...) tensor for each rectangle."""
        pieces = _select(row, self._token_of_slot).split([count * width for count, width in self.shapes])
        return (piece.unflatten(0, shape) for piece, shape in zip(pieces, self.shapes, strict=True))

    def scatter(self, rectangles: Sequence[Tensor]) -> Tensor:
        """The inverse of `gather`."""
        return _select(torch.cat([piece.flatten(0, 1) for piece in rectangles]), self._slot_of_token)

    def cells(self, maps: Sequence[Tensor]) -> Tensor:
        """Flatten each rectangle's (sequences, heads, width, width) attention maps to (C, heads), as in a Batch."""
        return _select(torch.cat([piece.permute(0, 2, 3, 1).flatten(0, 2) for piece in maps]), self._cells)

    @cached_property
    def starts(self) -> Tensor:
        """(B + 1,) where each sequence starts, and the last one stops."""
        return self._send(offsets(self._lengths).astype(np.int32))

    @cached_property
    def _cells(self) -> Tensor:
        query = position_ids(self._lengths)
        rows = np.repeat(self._first_cell, self._lengths) + query * np.repeat(self._widths, self._lengths)
        return self._send(np.repeat(rows, query + 1) + position_ids(query + 1))

    def _send(self, array: np.ndarray) -> Tensor:
        return send(torch.from_numpy(array), self._device)


class MaskedRow:
    """The whole row as one rectangle. Everything follows from the positions, on their own device."""

    def __init__(self, position_ids: Tensor, cells: int) -> None:
        places = torch.arange(len(position_ids), device=position_ids.device)
        self.mask = (places <= places[:, None]) & (places >= (places - position_ids)[:, None])
        query, key = cell_positions(position_ids, cells)
        self._cells = query * len(places) + key

    def gather(self, row: Tensor) -> Iterator[Tensor]:
        yield row.unsqueeze(0)

    def scatter(self, rectangles: Sequence[Tensor]) -> Tensor:
        return rectangles[0].squeeze(0)

    def cells(self, maps: Sequence[Tensor]) -> Tensor:
        return maps[0].squeeze(0).flatten(1).index_select(1, self._cells).T


def square_maps(cells: Tensor, length: int) -> Tensor:
    """Unfold one sequence's (C, layers, heads) attention weights into (layers, heads, n, n) maps."""
    maps = cells.new_zeros(*cells.shape[1:], length, length)
    maps[(..., *torch.tril_indices(length, length))] = cells.permute(1, 2, 0)
    return maps


def cell_positions(position_ids: Tensor, cells: int) -> tuple[Tensor, Tensor]:
    """For each cell of `Batch.attention`, the places in the row of its query and its key. Spare cells get the last."""
    ends = (position_ids.flatten() + 1).cumsum(0)
    last = position_ids.numel() - 1
    cell = torch.arange(cells, device=ends.device)
    query = torch.searchsorted(ends, cell, right=True).clamp_max(last)
    return query, (query + 1 + cell - ends[query]).clamp_max(last)


def _select(rows: Tensor, index: Tensor) -> Tensor:
    return rows.index_select(0, index.to(rows.device))  # a model's layers may lie on several devices
