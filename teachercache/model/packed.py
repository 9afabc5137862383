"""Runs any Hugging Face causal model on a packed batch, and stops short of its head."""

import copy
import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, PreTrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from teachercache.batches.batch import Batch
from teachercache.batches.ragged import position_ids
from teachercache.errors import TeacherCacheError
from teachercache.model.attention import Pass, packed_attention
from teachercache.model.flat import FLAT_BLOCKS, FlatBlocks
from teachercache.model.head import Head
from teachercache.model.layouts import Layout, MaskedRow
from teachercache.model.loading import quietly, short_context
from teachercache.runtime.fast_paths import passes

IMPLEMENTATION = "teachercache_packed"
AttentionInterface.register(IMPLEMENTATION, packed_attention)
# Not cuDNN's, which torch prefers on an H100: it plans each new shape for about a second, and a run has a thousand.
SDPA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
COMPILED_WIDTH = 512  # a narrower model's job is over before the compiler would have paid
ORDINARY_ID = 1000  # past the special tokens and the bytes that open a vocabulary
_CHECKPOINT = "_gradient_checkpointing_func"


@dataclass(frozen=True)
class Output:
    hidden: Tensor  # (1, T, d) what the head reads
    head: Head
    maps: dict[int, Tensor]  # (C, heads) attention weights of each layer that was asked for, as in `Batch.attention`
    layers: int  # how many the model has
    dtype: torch.dtype  # for the head's matmuls: autocast's, if the pass ran under it
    router_loss: Tensor | None = None  # a mixture of experts' balancing loss in training, times its config's weight

    @property
    def logits(self) -> Tensor:
        """All (1, T, V) logits at once. The losses never need that much memory."""
        return self.head.logits(self.hidden[0])[None]


class PackedModel(nn.Module):
    """Wraps a model, which stays usable as it was: `PackedModel(model)(batch)`.

    Architectures differ too much to trust a list, so each is probed once against its own eager forward pass. One that
    cannot take a packed row (ALiBi, state-space layers, attention sinks) runs on padded rectangles of similar length.
    The commonest families run as `FlatBlocks`, and all others through their own modules.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model
        self.layers: int = model.config.get_text_config().num_hidden_layers
        head = model.get_output_embeddings()
        if not isinstance(getattr(head, "original_module", head), nn.Linear):  # peft wraps one whose rows it trains
            raise TeacherCacheError(f"{type(model).__name__} has no linear head. Choose a causal language model.")
        self.blocks = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
        text = model.config.get_text_config()
        routes = getattr(text, "num_local_experts", None) != 0  # a dense Granite 4 has the weight all the same
        self.router_weight: float = routes * (getattr(text, "router_aux_loss_coef", None) or 0.0)
        self.short_context = short_context(model.config)
        self.flat: FlatBlocks | None = None
        _autocast_experts(model)
        was_training = model.training
        model.eval()
        with torch.no_grad(), quietly():
            self._configs = _attention_configs(model, IMPLEMENTATION)
            self._padded_attention = "eager"
            self._scale, self._softcap = self._probe_head()
            self.packs = self._probe_packing()
            first, _, second, _ = self._probe([1, 2], [1, 3], packs=False)[0]
            if _attention_configs(model, "sdpa"):  # whose memory does not grow with the square of a row
                self._padded_attention = "sdpa"
            if self.packs and (flat := FlatBlocks.of(model)) and flat.is_usable():
                self.flat = flat if passes(FLAT_BLOCKS, model.device, partial(self._probe_flat, flat)) else None
        model.train(was_training)
        # transformers also loads encoders such as BERT as causal models.
        if not _close(first, second, 1e-4 if model.dtype == torch.float32 else 2e-2):
            raise TeacherCacheError(f"{type(model).__name__} looks at later tokens. Choose a causal language model.")

    @property
    def head(self) -> Head:
        linear = self.model.get_output_embeddings()
        return Head(linear.weight, getattr(linear, "original_module", linear).bias, self._scale, self._softcap)

    @property
    def is_uniform(self) -> bool:
        """Whether it packs, and a token's state never depends on how long its row will be."""
        return self.packs and self.short_context == math.inf

    def forward(self, batch: Batch, attention: bool | Collection[int] = False) -> Output:
        """Run the model up to its head. `attention` asks for the attention maps of all layers, or of those listed."""
        keep = range(self.layers if attention else 0) if isinstance(attention, bool) else attention
        layout: Layout | MaskedRow
        if batch.padded_cells is not None and self.is_uniform:
            layout = MaskedRow(batch.position_ids[0], batch.padded_cells)
        else:
            layout = Layout(batch.lengths.numpy(), batch.input_ids.device)
        state = Pass(layout, keep)
        hidden = self.run(batch.input_ids[0], batch.position_ids[0], state)
        return Output(hidden[None], self.head, state.maps, self.layers, self._dtype(hidden.device), state.router_loss)

    def run(self, input_ids: Tensor, position_ids: Tensor, state: Pass) -> Tensor:
        """Give the (T, d) hidden states of a row of T tokens. `state` gets the attention maps and the router's loss."""
        state.position_ids = position_ids
        if isinstance(state.layout, Layout) and (padded := self.rectangles(state.layout)):
            state.layout = padded
            return self._hidden(input_ids, position_ids, state, packed=False)
        if self.flat and self.flat.is_usable():
            dtype = self._dtype(input_ids.device)
            with torch.autocast(input_ids.device.type, enabled=False), sdpa_kernel(SDPA_BACKENDS):
                return self.flat(input_ids, position_ids, state, dtype)
        return self._hidden(input_ids, position_ids, state, packed=True)

    def rectangles(self, layout: Layout) -> Layout | None:
        """The padded rectangles that a row has to run as, or None if it can run packed."""
        if layout.longest > self.short_context:
            return layout.divided(self.short_context)
        return None if self.packs else layout

    def hold_weights(self, holding: bool = True, few_rows: bool = False, consume: bool = False) -> None:
        """Promise that the weights will not change until the next call, so that passes can share their casts."""
        if self.flat:
            self.flat.hold(holding, few_rows, consume)

    def compile_on_gpu(self, dtype: torch.dtype) -> None:
        """Fuse the blocks for a long job whose matmuls are in `dtype`. On a CPU the compiler's code is slower."""
        weight = self.head.weight
        if self.flat and self.flat.is_usable() and weight.is_cuda and weight.shape[1] >= COMPILED_WIDTH:
            self.flat.compile(dtype)

    def idle_loss(self, device: torch.device) -> Tensor:
        """A loss of 0 that passes through every layer, for a rank with no rows that must keep in step with others."""
        zero = torch.zeros(1, dtype=torch.int64, device=device)
        return self.run(zero, zero, Pass(Layout(np.array([1]), device))).float().sum() * 0

    @torch.no_grad()
    def gives_maps(self) -> bool:
        ids = torch.ones(1, 2, dtype=torch.int64, device=self.model.device)
        return self.packs or _has_maps(self._body("eager", ids, output_attentions=True)[1], self.layers)

    def probe_ids(self, numbers: Sequence[int]) -> Tensor:
        """Ordinary tokens for a check. On its special ones, rounding to bf16 can move SmolLM2's states by 70%."""
        return (torch.tensor(numbers, device=self.model.device) + ORDINARY_ID) % len(self.head.weight)

    def agrees(self, ours: Tensor, plain: Tensor) -> bool:
        """Whether (T, d) hidden states differ only by rounding. In 16 bits, that can throw a few tokens far off."""
        if self.model.dtype == torch.float32:
            return _close(ours, plain, 1e-4)
        return sum(_close(*pair, 5e-2) for pair in zip(ours, plain, strict=True)) >= 0.75 * len(plain)

    def _dtype(self, device: torch.device) -> torch.dtype:
        kind = device.type
        return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else self.head.weight.dtype

    def _hidden(self, input_ids: Tensor, position_ids: Tensor, state: Pass, packed: bool) -> Tensor:
        """Run the model's own modules on one packed row, or else on padded rectangles."""
        if packed:
            results = [self._body(IMPLEMENTATION, input_ids[None], position_ids=position_ids[None], packed=state)]
        else:
            options = {"output_attentions": True} if state.keep else {}
            attention = "eager" if state.keep else self._padded_attention
            results = [self._body(attention, ids, **options) for ids in state.layout.gather(input_ids)]
        hidden, outputs = zip(*results, strict=True)
        losses = [output.aux_loss for output in outputs if isinstance(getattr(output, "aux_loss", None), Tensor)]
        if losses and self.model.training:
            state.router_loss = self.router_weight * torch.stack(losses).mean()
        if packed:
            return hidden[0].squeeze(0)
        if state.keep and not _has_maps(outputs[0], self.layers):
            raise TeacherCacheError(
                f"{type(self.model).__name__} does not give an attention map for each layer. "
                "Build with --no-attention, and train with --kd logits."
            )
        for layer in state.keep:
            state.maps[layer] = state.layout.cells([output.attentions[layer].float() for output in outputs])
        return state.layout.scatter(hidden)

    def _body(self, implementation: str, input_ids: Tensor, **inputs: Any) -> tuple[Tensor, Any]:
        """Give the head's input. All of the model runs, as some alter that after their layers, but not the head."""
        head = self.model.get_output_embeddings()
        taken: list[Tensor] = []

        def take(hidden: Tensor) -> Tensor:  # even for no tokens, the head's own pass would cast its whole weight
            taken.append(hidden)
            return hidden.new_empty(len(hidden), 0, len(head.weight))

        if self.router_weight and self.model.training:
            inputs["output_router_logits"] = True
        # Gradient checkpointing, whoever turned it on, must repeat a layer with this pass's attention.
        # It is never the reentrant kind, under which the attention maps would have no gradient.
        running = partial(self._running, implementation)
        plain = partial(checkpoint, use_reentrant=False)
        checkpointed = {x: getattr(x, _CHECKPOINT, plain) for x in self.blocks if x.gradient_checkpointing}
        for block in checkpointed:
            setattr(block, _CHECKPOINT, partial(plain, context_fn=lambda: (nullcontext(), running())))
        try:
            with running(), patch.object(head, "forward", take):
                output = self.model(input_ids=input_ids, use_cache=False, **inputs)
            return taken[0], output
        finally:
            for block, own in checkpointed.items():
                setattr(block, _CHECKPOINT, own)

    @contextmanager
    def _running(self, implementation: str) -> Iterator[None]:
        """Name the attention function. Between our passes the model has its own again."""
        before = [config._attn_implementation for config in self._configs]
        for config in self._configs:
            config._attn_implementation = {"": implementation}  # as a dict, it leaves nested configs alone
        try:
            with sdpa_kernel(SDPA_BACKENDS):
                yield
        finally:
            for config, own in zip(self._configs, before, strict=True):
                config._attn_implementation = {"": own}

    def _probe_head(self) -> tuple[float, float | None]:
        """Find what the model does to its head's output, by putting known values in that output's place."""
        inputs = torch.tensor([2.0**-12, 2.0**30, -40, -3, 7], device=self.model.device)
        linear = self.model.get_output_embeddings()
        hook = linear.register_forward_hook(lambda _, __, output: inputs[None, :, None].expand(output.shape).clone())
        with hook, self._running("eager"):
            ids = torch.ones(1, len(inputs), dtype=torch.int64, device=inputs.device)
            logits = self.model(input_ids=ids, use_cache=False).logits[0].float()
        scale = (logits[0, 0] / inputs[0]).item()
        limit = logits[1, 0].item()
        softcap = limit if limit < scale * 2.0**29 else None
        expected = Head(linear.weight, None, scale, softcap).finish(inputs)[:, None].expand(-1, len(linear.weight))
        if logits.shape != expected.shape or not torch.allclose(logits, expected, rtol=1e-4):
            raise TeacherCacheError(
                f"{type(self.model).__name__} does more to its logits than scale and cap them, so its targets "
                "would be wrong. Choose another model."
            )
        return scale, softcap

    def _probe_packing(self) -> bool:
        """Whether a packed row gives what its sequences give alone, with nothing leaking from one to the next."""
        plain, _ = self._probe(range(1, 7), range(7, 15), packs=False)
        try:
            packed, state = self._probe(range(1, 7), range(7, 15))
            changed, _ = self._probe(range(15, 21), range(7, 15))
        except Exception:  # a model that does not know the attention interface can fail in any way
            return False
        # No short probe would show a mask for long rows that the attention function is not told of.
        config = self.model.config.get_text_config()
        kinds = getattr(config, "layer_types", None) or ["sliding_attention"]
        slides = getattr(config, "sliding_window", None) and "sliding_attention" in kinds
        return (
            len(state.maps) == self.layers
            and not (getattr(config, "attention_chunk_size", None) or (slides and not state.windowed))
            and self.agrees(packed, plain)
            and _close(changed[6:], packed[6:], 1e-5)
        )

    @torch.no_grad()
    def _probe_flat(self, flat: FlatBlocks) -> bool:
        ids = self.probe_ids(range(8))
        own, _ = self._body("eager", ids[None])
        ours = flat(ids, torch.arange(8, device=ids.device), Pass(Layout(np.array([8]), ids.device)), own.dtype)
        return self.agrees(ours, own[0])

    def _probe(self, *rows: Sequence[int], packs: bool = True) -> tuple[Tensor, Pass]:
        lengths = np.array([len(row) for row in rows])
        ids = self.probe_ids([token for row in rows for token in row])
        state = Pass(Layout(lengths, ids.device), range(self.layers if packs else 0))
        positions = torch.from_numpy(position_ids(lengths)).to(ids.device)
        return self._hidden(ids, positions, state, packs), state


def _attention_configs(model: PreTrainedModel, name: str) -> list[PreTrainedConfig]:
    """The configs in which transformers lets us name this attention function. Its setter walks the whole model."""
    configs = [model.config.get_text_config(), *(x.config for x in model.modules() if isinstance(x, PreTrainedModel))]
    before = model.config._attn_implementation  # which has no public getter
    with suppress(ValueError):  # a model that takes only its own
        model.set_attn_implementation(name)
    switched = {id(config): config for config in configs if config._attn_implementation == name}
    model.set_attn_implementation(before)
    return list(switched.values())


def _autocast_experts(model: PreTrainedModel) -> None:
    """Autocast does not reach the grouped matmuls of a mixture of experts, which would so stay in fp32."""
    for module in model.modules():
        if hasattr(module, "has_gate") and "forward" not in vars(module):
            module.forward = partial(_run_experts, module)


def _run_experts(module: nn.Module, hidden: Tensor, *routing: Any, **options: Any) -> Tensor:
    if torch.is_autocast_enabled(hidden.device.type):
        dtype = torch.get_autocast_dtype(hidden.device.type)
        module = copy.copy(module)
        vars(module).update({name: x.to(dtype) for name, x in module.named_parameters(recurse=False)})
    return type(module).forward(module, hidden, *routing, **options)


def _close(a: Tensor, b: Tensor, tolerance: float) -> bool:
    return not (a.float() - b.float()).norm() > tolerance * b.float().norm()  # NaN gets its own message later


def _has_maps(output: Any, layers: int) -> bool:
    maps = getattr(output, "attentions", None) or ()
    return len(maps) == layers and all(isinstance(x, Tensor) and x.ndim == 4 for x in maps)
