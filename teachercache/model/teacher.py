"""A teacher: given a batch, it gives targets. Building a cache and training with `--corpus` need nothing else of it."""

from dataclasses import replace
from typing import Protocol

import torch
from transformers import PreTrainedModel

from teachercache.batches.batch import Batch, TeacherShape
from teachercache.model.finding import ModelSource
from teachercache.model.fingerprints import weights_fingerprint
from teachercache.model.head import Head
from teachercache.model.packed import PackedModel
from teachercache.runtime.devices import DTYPES, autocast, token_budget


class Teacher(Protocol):
    shape: TeacherShape
    device: torch.device  # where its targets arrive
    precision: str  # of its computation
    weights_dtype: torch.dtype
    fingerprint: str  # of its weights
    budget: int  # tokens in a pass that keep it busy
    replayable: bool  # whether `targets` can be recorded in a CUDA graph

    @property
    def head(self) -> Head | None:
        """What turns its hidden states into logits, or None for a teacher that gives only a top k."""

    def targets(self, batch: Batch) -> Batch:
        """The batch with its targets: either hidden states and the head, or the top k and the tail."""


class LocalTeacher:
    """A model on this machine. Its targets are exact, and have the attention maps of the chosen layers."""

    def __init__(
        self,
        source: ModelSource,
        device: torch.device,
        precision: str = "auto",
        layers: tuple[int, ...] = (),
        max_memory: str | None = None,
    ) -> None:
        weights = source.load()
        self.fingerprint, self.device, self.budget = weights_fingerprint(weights), device, token_budget(device)
        self.model, self.precision, self._autocast = freeze(weights, device, precision)
        self.head, self.replayable = self.model.head.to(torch.float32), self.model.packs
        self.weights_dtype = self.model.head.weight.dtype
        self.shape = TeacherShape(len(self.head.weight), self.model.layers, layers)

    @torch.no_grad()
    def targets(self, batch: Batch) -> Batch:
        batch, layers = batch.to(self.device, non_blocking=True), self.shape.attention_layers
        with autocast(self.device, self._autocast):
            output = self.model(batch, layers)
        attention = torch.stack([output.maps[layer] for layer in layers], 1) if layers else None
        return replace(batch, hidden=output.hidden, head=self.head, attention=attention, teacher=self.shape)


def freeze(model: PreTrainedModel, device: torch.device, precision: str) -> tuple[PackedModel, str, str]:
    """Ready a model for inference. Also gives the precision, resolved, and the one to run it under in autocast.

    In another precision than its checkpoint's, a model keeps fp32 weights and uses autocast, so its sums stay in fp32.
    """
    stored = next((name for name, dtype in DTYPES.items() if dtype == model.dtype), "fp32")
    precision = stored if precision == "auto" else precision
    if precision != stored or model.dtype not in DTYPES.values():
        model.float()
    packed = PackedModel(model.eval().requires_grad_(False).to(device))
    return packed, precision, "fp32" if precision == stored else precision
