"""Sentences packed end to end, with whatever the teacher said about them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from teachercache.head import Head
from teachercache.transfers import send

NO_TARGET = -100
_PER_POSITION = (
    *("input_ids", "position_ids", "labels", "top_ids", "top_logprobs"),
    *("tail_ids", "tail_logprobs", "tail_logmass", "tail_threshold", "hidden"),
)


class Sentence(NamedTuple):
    """One record, as the arrays of docs/format.md. Only `input_ids` is always there."""

    record: int
    source_row: int
    target_start: int
    arrays: dict[str, np.ndarray]

    @property
    def length(self) -> int:
        return len(self.arrays["input_ids"]) - 1


@dataclass(frozen=True)
class TeacherShape:
    vocab_size: int
    layers: int
    attention_layers: tuple[int, ...]  # those whose maps are kept
    top_k: int = 0


@dataclass(frozen=True)
class Batch:
    """B sentences as one row of T positions. Targets that were not read are None.

    `attention` holds the lower triangle of each sentence's map, row by row, one sentence after another:
    C = Σ n(n + 1)/2 cells.
    """

    indices: Tensor  # (B,) which records these are; stays on the CPU
    lengths: Tensor  # (B,) positions in each; stays on the CPU
    input_ids: Tensor  # (1, T)
    position_ids: Tensor  # (1, T) from 0 in each sentence
    labels: Tensor  # (1, T) the token that each position predicts, already shifted; -100 in a prompt
    top_ids: Tensor | None = None  # (1, T, k) most likely first
    top_logprobs: Tensor | None = None  # (1, T, k)
    tail_ids: Tensor | None = None  # (1, T, m) a priority sample of the other tokens
    tail_logprobs: Tensor | None = None  # (1, T, m)
    tail_logmass: Tensor | None = None  # (1, T) log of the mass outside the top k
    tail_threshold: Tensor | None = None  # (1, T) log τ of the sample
    hidden: Tensor | None = None  # (1, T, d) what the teacher's head reads
    head: Head | None = None  # the teacher's
    attention: Tensor | None = None  # (C, layers, heads)
    teacher: TeacherShape | None = None
    padded_cells: int | None = None  # C, in a batch that `padded` made

    def tensors(self) -> dict[str, Any]:
        """Those that go to the device."""
        return {name: tensor for name in (*_PER_POSITION, "attention") if (tensor := getattr(self, name)) is not None}

    def to(self, device: torch.device | str, non_blocking: bool = False) -> "Batch":
        """`non_blocking` copies to a CUDA device through page-locked memory, without waiting for it."""
        where = torch.device(device)
        moved: dict[str, Any] = {
            name: send(x, where) if non_blocking else x.to(where) for name, x in self.tensors().items()
        }
        return replace(self, head=self.head and self.head.to(where), **moved)

    def padded(self, tokens: int, cells: int) -> "Batch":
        """Filled up to a fixed shape with sentences of one token and no target, so that its losses stay the same."""
        spare = tokens - self.input_ids.shape[1]

        def pad(name: str, tensor: Tensor) -> Tensor:
            if name == "attention":
                return F.pad(tensor, (0, 0, 0, 0, 0, cells - len(tensor)))
            return F.pad(tensor, (0, 0) * (tensor.ndim - 2) + (0, spare), value=NO_TARGET if name == "labels" else 0)

        filled: dict[str, Any] = {name: pad(name, tensor) for name, tensor in self.tensors().items()}
        indices, lengths = F.pad(self.indices, (0, spare), value=-1), F.pad(self.lengths, (0, spare), value=1)
        return replace(self, indices=indices, lengths=lengths, padded_cells=cells, **filled)

    def split(self, max_tokens: int) -> Iterator["Batch"]:
        """Micro-batches of whole sentences and at most `max_tokens` positions. A longer sentence goes alone."""
        lengths = self.lengths.numpy()
        tokens, cells = offsets(lengths), offsets(triangle(lengths))
        for run in runs_within(lengths, max_tokens):
            pieces: dict[str, Any] = {
                name: tensor[:, tokens[run.start] : tokens[run.stop]]
                for name in _PER_POSITION
                if (tensor := getattr(self, name)) is not None
            }
            attention = None if self.attention is None else self.attention[cells[run.start] : cells[run.stop]]
            yield replace(self, indices=self.indices[run], lengths=self.lengths[run], attention=attention, **pieces)


def triangle(lengths: Any) -> Any:
    """How many cells the causal map of a sentence has."""
    return lengths * (lengths + 1) // 2


def offsets(lengths: np.ndarray) -> np.ndarray:
    """Where each piece starts when they lie end to end, and then where the last one stops."""
    return np.concatenate([[0], np.cumsum(lengths)])


def counting(lengths: np.ndarray) -> np.ndarray:
    """0, 1, ... n - 1 for each n, end to end."""
    starts = offsets(lengths)
    return np.arange(starts[-1]) - np.repeat(starts[:-1], lengths)


def runs_within(lengths: np.ndarray, budget: int) -> Iterator[slice]:
    """Consecutive runs, each as long as the budget allows and never empty."""
    starts, first = offsets(lengths), 0
    while first < len(lengths):
        stop = max(int(np.searchsorted(starts, starts[first] + budget, side="right")) - 1, first + 1)
        yield slice(first, stop)
        first = stop


def collate(sentences: Sequence[Sentence], teacher: TeacherShape | None = None, head: Head | None = None) -> Batch:
    tokens = [sentence.arrays["input_ids"] for sentence in sentences] or [np.zeros(1, np.int64)]
    lengths = np.array([len(ids) - 1 for ids in tokens[: len(sentences)]], np.int64)
    positions = counting(lengths)
    ids, places = np.concatenate(tokens, dtype=np.int64), np.arange(len(positions))
    places += np.repeat(np.arange(len(lengths)), lengths)  # each sentence has one token more than positions
    labels = ids[places + 1]
    labels[positions < np.repeat([sentence.target_start for sentence in sentences], lengths)] = NO_TARGET
    rows = {"input_ids": ids[places], "position_ids": positions, "labels": labels}
    tensors: dict[str, Any] = {name: torch.from_numpy(row[None]) for name, row in rows.items()}

    def joined(name: str) -> Tensor:
        return torch.from_numpy(np.concatenate([sentence.arrays[name] for sentence in sentences])[None])

    present = sentences[0].arrays if sentences else {}
    if "slot_ids" in present:
        assert teacher is not None
        for name, dtype in [("ids", torch.int64), ("logprobs", torch.float32)]:
            top, tail = joined(f"slot_{name}").tensor_split([teacher.top_k], -1)
            tensors[f"top_{name}"], tensors[f"tail_{name}"] = top.to(dtype), tail.to(dtype)
        tensors["tail_logmass"], tensors["tail_threshold"] = (x.contiguous() for x in joined("tail").unbind(-1))
    if "hidden" in present:
        tensors["hidden"] = joined("hidden")
    return Batch(
        indices=torch.from_numpy(np.array([sentence.record for sentence in sentences], np.int64)),
        lengths=torch.from_numpy(lengths),
        attention=joined("attention")[0] if "attention" in present else None,
        teacher=teacher,
        head=head,
        **tensors,
    )
