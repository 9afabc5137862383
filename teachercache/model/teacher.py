"""A teacher: given a batch, it gives targets. Building a cache and training with `--corpus` need nothing else of it."""

import copy
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import nn
from transformers import PreTrainedModel

from teachercache.batches.batch import Batch, TeacherShape
from teachercache.model.finding import ModelSource
from teachercache.model.fingerprints import weights_fingerprint
from teachercache.model.head import Head
from teachercache.model.packed import PackedModel
from teachercache.model.prefixes import Prefix
from teachercache.model.weights.placement import Placement, is_spread, pass_tokens
from teachercache.model.weights.quantised import cast_plain_weights, is_quantised
from teachercache.runtime.devices import DTYPES, autocast, has_fast_bf16, token_budget

MOST_ROUNDING_KL = 0.01  # from fp32 to bf16. Most models stay well below it, but Pythia predicts quite otherwise


class Teacher(Protocol):
    shape: TeacherShape
    device: torch.device  # where its targets arrive
    precision: str  # of its computation
    weights_dtype: torch.dtype
    fingerprint: str  # of its weights
    budget: int  # tokens in a pass that keep it busy
    replayable: bool  # whether `targets` can be recorded in a CUDA graph
    prefix: Prefix | None  # that it need not run again

    def find_prefix(self, sample: Batch) -> None:
        """Look for a start that rows like these share."""

    @property
    def head(self) -> Head | None:
        """What turns its hidden states into logits, or None for a teacher that gives only a top k."""

    def targets(self, batch: Batch) -> Batch:
        """The batch with its targets: either hidden states and the head, or the top k and the tail."""


class LocalTeacher:
    """A model on this machine, loaded and hashed once. Its targets are exact, with the attention maps of `layers`."""

    head: Head
    prefix: Prefix | None

    def __init__(
        self,
        source: ModelSource,
        device: str | torch.device,
        precision: str = "auto",
        layers: tuple[int, ...] = (),
        max_memory: str | None = None,
    ) -> None:
        self.source = source
        self.placement = Placement(device, max_memory, precision)
        self.device = self.placement.device
        weights = source.load(placement=self.placement)
        self.fingerprint = weights_fingerprint(weights)
        self.model, precision, _ = freeze(weights, self.placement)
        self.use_precision(precision)
        self.replayable = self.model.is_uniform and not (is_spread(weights) or is_quantised(weights))
        # Attention maps take far more memory than a pass's activations, and only a GPU says when it runs out.
        self.budget = token_budget(self.device) if layers and self.device.type != "cuda" else pass_tokens(weights)
        self.shape = TeacherShape(len(self.head.weight), self.model.layers, layers)

    @torch.no_grad()
    def targets(self, batch: Batch) -> Batch:
        layers = self.shape.attention_layers
        if self.prefix and not layers:
            with autocast(self.device, self._autocast):
                hidden = self.prefix.hidden(batch)
            return replace(batch.to(self.device, non_blocking=True), hidden=hidden, head=self.head, teacher=self.shape)
        batch = batch.to(self.device, non_blocking=True)
        with autocast(self.device, self._autocast):
            output = self.model(batch, layers)
        attention = torch.stack([output.maps[layer].to(self.device) for layer in layers], 1) if layers else None
        return replace(batch, hidden=output.hidden, head=self.head, attention=attention, teacher=self.shape)

    def find_prefix(self, sample: Batch) -> None:
        with autocast(self.device, self._autocast):
            self.prefix = None if self.shape.attention_layers else Prefix.of_batch(self.model, sample)

    def weights(self) -> PreTrainedModel:
        """A separate, plain model on the CPU. Only a quantised, adapted or streamed teacher is loaded again."""
        model = self.model.model
        if is_quantised(model) or is_spread(model) or hasattr(model, "adapter_settings"):
            return self.source.load()
        # deepcopy takes these in place of the parameters, which it would copy on the teacher's own device.
        copies = {id(x): nn.Parameter(x.to("cpu", copy=True)) for x in model.parameters()}
        return copy.deepcopy(model, copies).cpu()

    def use_precision(self, name: str) -> None:
        """Compute in fp32, bf16 or fp16 from now on."""
        self._autocast = _cast(self.model.model, name)
        self.precision = name
        self.prefix = None
        self.model.hold_weights(not self.placement.max_memory)
        self.model.compile_on_gpu(DTYPES[name])
        self.weights_dtype = self.model.head.weight.dtype
        self.head = self.model.head.in_fp32()

    def use_fastest_precision(self, batch: Batch) -> str:
        """Switch to bf16 if the device is fast at it and the predictions on `batch` stay the same, or else to fp32."""
        model = self.model.model
        fast = has_fast_bf16(self.device)
        if (fast and model.dtype == torch.bfloat16) or not self.placement.holds_in_fp32(model):
            return self.precision
        self.use_precision("fp32")
        if fast and not is_quantised(model):  # whose plain weights would be rounded for good
            exact: Any = self.targets(batch).hidden
            self.use_precision("bf16")
            rounded: Any = self.targets(batch).hidden
            if self.head.mean_kls(exact[0], [rounded[0]])[0] > MOST_ROUNDING_KL:
                self.use_precision("fp32")
        return self.precision


def load_to_generate(source: ModelSource, placement: Placement) -> PreTrainedModel:
    """Load a model with its weights in the precision that it runs in. On a CPU, `auto` is fp32 unless bf16 is fast."""
    stored = source.config.dtype
    if placement.device.type == "cpu" and not (stored == torch.bfloat16 and has_fast_bf16(placement.device)):
        stored = torch.float32
    if placement.precision == "auto" and not stored:
        return source.load(placement=placement)
    precision = placement.precision_for(stored)
    return source.load(placement=replace(placement, precision=precision), dtype=DTYPES[precision])


def freeze(model: PreTrainedModel, placement: Placement) -> tuple[PackedModel, str, str]:
    """Ready a model for inference. Also gives the precision, resolved, and the one to run it under in autocast."""
    precision = placement.precision_for(model.dtype)
    autocast_precision = _cast(model, precision)
    if not (is_spread(model) or is_quantised(model)):
        model.to(placement.device)
    return PackedModel(model.eval().requires_grad_(False)), precision, autocast_precision


def _cast(model: PreTrainedModel, precision: str) -> str:
    """Cast the weights for computing in a precision, and give the one for autocast, where fp32 means none.

    In another precision than its checkpoint's, a model keeps fp32 weights and uses autocast, so its sums stay in fp32.
    """
    if is_quantised(model):  # autocast would reach into its kernels, where 8-bit sums overflow fp16
        cast_plain_weights(model, DTYPES[precision])
    if DTYPES[precision] == model.dtype:
        return "fp32"
    model.float()  # a streamed weight is cast as it arrives
    return precision
