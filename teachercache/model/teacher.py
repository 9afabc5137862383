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
from teachercache.model.weights.placement import Placement, is_spread, pass_tokens
from teachercache.model.weights.quantised import cast_plain_weights, is_quantised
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
        device: str | torch.device,
        precision: str = "auto",
        layers: tuple[int, ...] = (),
        max_memory: str | None = None,
    ) -> None:
        placement = Placement(device, max_memory, precision)
        weights = source.load(placement=placement)
        self.fingerprint, self.device = weights_fingerprint(weights), placement.device
        self.model, self.precision, self._autocast = freeze(weights, placement)
        self.weights_dtype = self.model.head.weight.dtype
        self.head = replace(self.model.head.to(torch.float32), bf16_values=self.weights_dtype == torch.bfloat16)
        self.replayable = self.model.packs and not (is_spread(weights) or is_quantised(weights))
        # Attention maps take far more memory than a pass's activations, and only a GPU says when it runs out.
        self.budget = token_budget(self.device) if layers and self.device.type != "cuda" else pass_tokens(weights)
        self.shape = TeacherShape(len(self.head.weight), self.model.layers, layers)

    @torch.no_grad()
    def targets(self, batch: Batch) -> Batch:
        batch, layers = batch.to(self.device, non_blocking=True), self.shape.attention_layers
        with autocast(self.device, self._autocast):
            output = self.model(batch, layers)
        attention = torch.stack([output.maps[layer].to(self.device) for layer in layers], 1) if layers else None
        return replace(batch, hidden=output.hidden, head=self.head, attention=attention, teacher=self.shape)


def load_to_generate(source: ModelSource, placement: Placement) -> PreTrainedModel:
    """Load a model with its weights in the precision that it runs in. On a CPU, `auto` is fp32."""
    if placement.precision == "auto" and placement.device.type != "cpu" and not source.config.dtype:
        return source.load(placement=placement)
    precision = placement.precision_for(torch.float32 if placement.device.type == "cpu" else source.config.dtype)
    return source.load(placement=replace(placement, precision=precision), dtype=DTYPES[precision])


def freeze(model: PreTrainedModel, placement: Placement) -> tuple[PackedModel, str, str]:
    """Ready a model for inference. Also gives the precision, resolved, and the one to run it under in autocast.

    In another precision than its checkpoint's, a model keeps fp32 weights and uses autocast, so its sums stay in fp32.
    """
    precision = placement.precision_for(model.dtype)
    if is_quantised(model):  # autocast would reach into its kernels, where 8-bit sums overflow fp16
        cast_plain_weights(model, DTYPES[precision])
    if not (stored := DTYPES[precision] == model.dtype):
        model.float()  # a streamed weight is cast as it arrives
    if not (is_spread(model) or is_quantised(model)):
        model.to(placement.device)
    packed = PackedModel(model.eval().requires_grad_(False))
    return packed, precision, "fp32" if stored else precision
