"""Sentences packed end to end, with whatever the teacher said about them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from teachercache.batches import ragged
from teachercache.batches.ragged import Block, TokenSequence, offsets, position_ids, runs_within, triangle
from teachercache.batches.token_arrays import STORAGE, TokenTargets, split_columns
from teachercache.runtime.devices import send

NO_TARGET = -100
_TENSORS = ("input_ids", "position_ids", "labels", *STORAGE, "attention")


class TeacherHead(Protocol):
    """What turns the teacher's (T, d) hidden states into its (T, V) logits."""

    def logits(self, hidden: Tensor) -> Tensor: ...

    def rows(self, ids: Tensor) -> Self: ...

    def to(self, where: torch.device | torch.dtype) -> Self: ...


@dataclass(frozen=True)
class TeacherShape:
    vocab_size: int
    layers: int
    attention_layers: tuple[int, ...]  # those whose attention maps are kept
    top_k: int = 0
    hidden_bits: int = 0  # of `hidden_codes`


@dataclass(frozen=True)
class Batch(TokenTargets):
    """B sequences as one row of T positions. Targets that were not read are None.

    `attention` holds the lower triangle of each sequence's attention map, row by row, one sequence after another:
    C = Σ n(n + 1)/2 cells, of one attention weight each.
    """

    indices: Tensor  # (B,) which records these are; stays on the CPU
    lengths: Tensor  # (B,) positions in each; stays on the CPU
    input_ids: Tensor  # (1, T)
    position_ids: Tensor  # (1, T) from 0 in each sequence
    labels: Tensor  # (1, T) the token that each position predicts, already shifted; -100 if no target
    head: TeacherHead | None = None
    attention: Tensor | None = None  # (C, layers, heads)
    teacher: TeacherShape | None = None
    padded_cells: int | None = None  # C, in a batch that `padded` made
    read_attention: Callable[[list[int]], Tensor] | None = None  # of some records, where `split` is left to read it

    def tensors(self) -> dict[str, Any]:
        """The tensors that go to the device, by name."""
        return {name: getattr(self, name) for name in _TENSORS if getattr(self, name) is not None}

    def to(self, device: torch.device | str, non_blocking: bool = False) -> "Batch":
        """Move to a device. `non_blocking` copies to CUDA through pinned memory, without waiting."""
        where = torch.device(device)
        move = send if non_blocking else Tensor.to
        moved: dict[str, Any] = {name: move(tensor, where) for name, tensor in self.tensors().items()}
        return replace(self, head=self.head and self.head.to(where), **moved)

    def with_top_k(self, teacher: TeacherShape, ids: Tensor, logprobs: Tensor, tail_logmass: Tensor) -> "Batch":
        """With (1, T, k) targets, and of the other tokens only their (1, T) mass."""
        top: dict[str, Any] = {"top_ids": ids, "top_logprobs": logprobs, "tail_logmass": tail_logmass}
        top |= {"tail_ids": ids[..., :0], "tail_logprobs": logprobs[..., :0]}
        return replace(self, teacher=teacher, tail_threshold=torch.full_like(tail_logmass, -torch.inf), **top)

    def padded(self, tokens: int, cells: int) -> "Batch":
        """Pad to a fixed shape with sequences of one token and no target, so that its losses stay the same."""
        spare = tokens - self.input_ids.shape[1]

        def pad(name: str, tensor: Tensor) -> Tensor:
            if name == "attention":
                return F.pad(tensor, (0, 0, 0, 0, 0, cells - len(tensor)))
            return F.pad(tensor, (0, 0) * (tensor.ndim - 2) + (0, spare), value=NO_TARGET if name == "labels" else 0)

        filled: dict[str, Any] = {name: pad(name, tensor) for name, tensor in self.tensors().items()}
        indices = F.pad(self.indices, (0, spare), value=-1)
        lengths = F.pad(self.lengths, (0, spare), value=1)
        return replace(self, indices=indices, lengths=lengths, padded_cells=cells, **filled)

    def arranged(self, max_tokens: int) -> "Batch":
        """The same sequences, in an order in which `split` makes fewer micro-batches if there is one."""
        lengths = self.lengths.numpy()
        order = ragged.tighter_order(lengths, max_tokens) if self.attention is None else None
        if order is None:
            return self
        places = torch.from_numpy(ragged.elements(lengths, order))
        moved: dict[str, Any] = {name: tensor[:, places] for name, tensor in self.tensors().items()}
        return replace(self, indices=self.indices[order], lengths=self.lengths[order], **moved)

    def split(self, max_tokens: int) -> Iterator["Batch"]:
        """Micro-batches of whole sequences and at most `max_tokens` positions. A longer sequence goes alone."""
        lengths = self.lengths.numpy()
        tokens = offsets(lengths)
        cells = offsets(triangle(lengths))
        per_position = {name: tensor for name, tensor in self.tensors().items() if name != "attention"}
        for run in runs_within(lengths, max_tokens):
            positions = slice(tokens[run.start], tokens[run.stop])
            pieces = {name: tensor[:, positions] for name, tensor in per_position.items()}
            if self.read_attention:
                pieces["attention"] = self.read_attention(self.indices[run].tolist())
            elif self.attention is not None:
                pieces["attention"] = self.attention[cells[run.start] : cells[run.stop]]
            yield replace(self, indices=self.indices[run], lengths=self.lengths[run], read_attention=None, **pieces)


def collate(
    sequences: Sequence[TokenSequence], teacher: TeacherShape | None = None, head: TeacherHead | None = None
) -> Batch:
    block = Block.of(sequences)
    lengths = block.lengths
    stored = block.arrays
    positions = position_ids(lengths)
    # Each sequence has one token more than positions.
    places = np.arange(len(positions)) + np.repeat(np.arange(len(lengths)), lengths)
    ids = stored["input_ids"].astype(np.int64)
    labels = ids[places + 1]
    if "target_mask" in stored:
        labels[~stored["target_mask"]] = NO_TARGET
    else:
        labels[positions < np.repeat(block.target_starts, lengths)] = NO_TARGET
    arrays = {
        "indices": block.records,
        "lengths": lengths.copy(),
        "input_ids": ids[None, places],
        "position_ids": positions[None],
        "labels": labels[None],
        "attention": stored.get("attention"),
    }
    tensors: dict[str, Any] = {name: torch.from_numpy(x) for name, x in arrays.items() if x is not None}
    for name, columns in split_columns(stored, teacher.top_k if teacher else 0).items():
        dtype = getattr(torch, STORAGE[name].batch_dtype)  # torch converts fp16 ten times as fast as NumPy
        tensors[name] = torch.from_numpy(columns).to(dtype, memory_format=torch.contiguous_format).contiguous()
    return Batch(teacher=teacher, head=head, **tensors)
