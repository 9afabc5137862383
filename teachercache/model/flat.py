"""The blocks of the Llama family and of GPT-2 as two plain functions, on the stock model's own weights.

Q, K and V take one matmul, and so do gate and up. The weights are cast to the working precision once for many passes.
Attention lies between the two functions, so neither sees a length, and on a GPU `torch.compile` fuses each.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from teachercache.model.attention import Pass
from teachercache.model.cpu.allocator import release_freed_blocks
from teachercache.model.cpu.kernels import dropout, gelu, rms_norm, swiglu
from teachercache.model.cpu.matmul import linear, prepacked
from teachercache.runtime.fast_paths import agree, noise, trusted
from teachercache.runtime.memory import free_bytes

FLAT_BLOCKS = "the flat blocks"
COMPILED_BLOCKS = "compiled blocks"
LLAMAS = ("llama", "mistral", "ministral", "qwen2", "qwen3", "smollm3")

Rotary = tuple[Tensor, Tensor]  # (T, 1, d) cosines, and sines whose first half is negated


class Affine(NamedTuple):
    weight: Tensor  # (outputs, inputs)
    bias: Tensor | None


class Norm(NamedTuple):
    weight: Tensor
    bias: Tensor | None  # an RMSNorm has none
    epsilon: float


class BlockWeights(NamedTuple):
    attention_norm: Norm
    qkv: Affine
    attention_out: Affine
    mlp_norm: Norm
    mlp_in: Affine  # gate and up, if `gated`
    mlp_out: Affine
    gated: bool
    heads: tuple[int, int, int]  # of Q, K and V
    head_norms: tuple[Norm, Norm] | None = None  # of Q and K


def before_attention(x: Tensor, block: BlockWeights, rotary: Rotary | None) -> tuple[Tensor, Tensor, Tensor]:
    """From the (T, width) residual stream to (T, heads, d) queries, keys and values."""
    qkv = _multiply(_normalise(x, block.attention_norm), block.qkv)
    query, key, value = qkv.unflatten(1, (sum(block.heads), -1)).split(block.heads, 1)
    if block.head_norms:
        query = _normalise(query, block.head_norms[0]).to(value.dtype)
        key = _normalise(key, block.head_norms[1]).to(value.dtype)
    if rotary:
        query = _rotate(query, *rotary)
        key = _rotate(key, *rotary)
    return query, key, value


def after_attention(x: Tensor, attended: Tensor, block: BlockWeights, rate: float) -> Tensor:
    """Add attention's (T, heads, d) output to the stream, and then the MLP's. `rate` is their dropout."""
    x = x + dropout(_multiply(attended.flatten(1), block.attention_out), rate)
    inner = _multiply(_normalise(x, block.mlp_norm), block.mlp_in)
    return x + dropout(_multiply(swiglu(inner) if block.gated else gelu(inner), block.mlp_out), rate)


def _multiply(x: Tensor, by: Affine) -> Tensor:
    return linear(x.to(by.weight.dtype), by.weight, by.bias)


def _normalise(x: Tensor, norm: Norm) -> Tensor:
    if norm.bias is None:
        return rms_norm(x, norm.weight, norm.epsilon)
    return F.layer_norm(x, norm.weight.shape, norm.weight, norm.bias, norm.epsilon)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), sin)


class FlatBlocks:
    def __init__(self, model: PreTrainedModel) -> None:
        self._body = model.base_model
        self._gpt2 = model.config.model_type == "gpt2"
        self._layers = self._body.h if self._gpt2 else self._body.layers
        self._held: dict[tuple[nn.Module, torch.dtype], BlockWeights] | None = None
        self._prepacks = False
        self._consumes = False
        self._before: Callable[..., tuple[Tensor, Tensor, Tensor]] = before_attention
        self._after: Callable[..., Tensor] = after_attention

    @classmethod
    def of(cls, model: PreTrainedModel) -> "FlatBlocks | None":
        config = model.config
        if config.model_type == "gpt2":
            suits = config.activation_function in ("gelu_new", "gelu_pytorch_tanh")
        else:
            suits = config.model_type in LLAMAS and config.hidden_act == "silu"
        return cls(model) if suits else None

    def is_usable(self) -> bool:
        """Whether the layers are still plain: not adapted, quantised, sharded, streamed or patched."""
        return self._held is not None or all(map(_is_plain, self._layers.modules()))

    def hold(self, holding: bool, few_rows: bool = False, consume: bool = False) -> None:
        """Keep the working weights from pass to pass, if there is room. Meanwhile the model's own must not change.

        For passes of `few_rows` without a gradient, as in decoding, a CPU also gets them in the order that it reads.
        That is a second copy, unless it may `consume` the model's own, which can then never run or be saved again.
        """
        self._held = None
        if holding and self.is_usable():
            size = sum(x.nbytes for x in self._layers.parameters())
            self._held = {} if consume or 2 * size < free_bytes(self._body.device) else None
        self._prepacks = few_rows and self._held is not None
        self._consumes = consume

    def compile(self, dtype: torch.dtype) -> bool:
        """Let `torch.compile` fuse the two functions, if one block then gives the same results on this device."""
        block = self._weights(self._layers[0], dtype)
        before = torch.compile(before_attention, dynamic=True)
        after = torch.compile(after_attention, dynamic=True)
        kind = block.gated, block.head_norms is None, block.qkv.bias is None, block.qkv.weight.requires_grad, dtype
        if trusted(COMPILED_BLOCKS, self._body.device, partial(self._check, before, after, dtype), kind):
            self._before = before
            self._after = after
        return self._before is not before_attention

    def __call__(self, input_ids: Tensor, position_ids: Tensor, state: Pass, dtype: torch.dtype) -> Tensor:
        """The (T, d) input of the head, with the matmuls in `dtype`."""
        body = self._body
        x = body.get_input_embeddings()(input_ids)
        if self._gpt2:
            x = dropout(x + body.wpe(position_ids), body.drop.p * body.training)
        rotary = self._rotary(position_ids, dtype)
        for layer in self._layers:
            run = partial(self._block, layer, self._weights(layer, dtype), rotary, state)
            x = checkpoint(run, x, use_reentrant=False) if layer.gradient_checkpointing and layer.training else run(x)
        return _normalise(x, _norm(body.ln_f if self._gpt2 else body.norm))

    def _block(self, layer: Any, block: BlockWeights, rotary: Rotary | None, state: Pass, x: Tensor) -> Tensor:
        if self._gpt2:
            attention = layer.attn
            rates = attention.attn_dropout.p, attention.resid_dropout.p
            window = None
        else:
            attention = layer.self_attn
            rates = attention.attention_dropout, 0.0
            config = attention.config
            window = config.sliding_window if config.model_type == "mistral" else vars(attention).get("sliding_window")
        query, key, value = self._before(x, block, rotary if getattr(attention, "use_rope", True) else None)
        attended = state.attend(attention, query, key, value, attention.scaling, rates[0] * layer.training, window)
        return self._after(x, attended, block, rates[1] * layer.training)

    def _rotary(self, position_ids: Tensor, dtype: torch.dtype) -> Rotary | None:
        if self._gpt2:
            return None
        cos, sin = self._body.rotary_emb(position_ids.to(dtype), position_ids[None])
        first, second = sin.transpose(0, 1).chunk(2, -1)
        return cos.transpose(0, 1), torch.cat([-first, second], -1)

    def _weights(self, layer: Any, dtype: torch.dtype) -> BlockWeights:
        if self._held and (layer, dtype) in self._held:
            return self._held[layer, dtype]

        def affine(*maps: Any) -> Affine:
            weight = _joined([each.weight for each in maps]).to(dtype)
            weight = weight.T if self._gpt2 else weight
            bias = None if maps[0].bias is None else torch.cat([each.bias for each in maps]).to(dtype)
            return Affine(prepacked(weight) if self._prepacks else weight, bias)

        mlp = layer.mlp
        if self._gpt2:
            attention = layer.attn
            first = _norm(layer.ln_1), affine(attention.c_attn), affine(attention.c_proj)
            second = _norm(layer.ln_2), affine(mlp.c_fc), affine(mlp.c_proj)
            block = BlockWeights(*first, *second, False, (attention.num_heads,) * 3)
        else:
            attention = layer.self_attn
            maps = attention.q_proj, attention.k_proj, attention.v_proj
            first = _norm(layer.input_layernorm), affine(*maps), affine(attention.o_proj)
            second = _norm(layer.post_attention_layernorm), affine(mlp.gate_proj, mlp.up_proj), affine(mlp.down_proj)
            queries, keys, values = (len(each.weight) // attention.head_dim for each in maps)
            norms = (_norm(attention.q_norm), _norm(attention.k_norm)) if hasattr(attention, "q_norm") else None
            block = BlockWeights(*first, *second, True, (queries, keys, values), norms)
        if self._held is not None:
            self._held[layer, dtype] = block
        if self._consumes and all(part.weight.is_mkldnn for part in block if isinstance(part, Affine)):
            for matrix in (x for x in layer.parameters() if x.ndim == 2):
                matrix.data = matrix.new_empty(0, 0)
            release_freed_blocks()
        return block

    def _check(self, before: Callable[..., Any], after: Callable[..., Tensor], dtype: torch.dtype) -> bool:
        """Whether these two functions give the plain ones' output for the first block, and in training its gradient."""
        layer = self._layers[0]
        learnt = [x for x in layer.parameters() if x.requires_grad]
        x = noise(67, self._body.config.hidden_size, device=self._body.device).to(self._body.dtype)
        rotary = self._rotary(torch.arange(len(x), device=x.device), dtype)

        def outcome(before: Callable[..., Any], after: Callable[..., Tensor]) -> Iterator[Tensor]:
            block = self._weights(layer, dtype)
            with torch.set_grad_enabled(bool(learnt)):
                stream = x.clone().requires_grad_(bool(learnt))
                query, key, value = before(stream, block, rotary)
                output = after(stream, query + (key * value).mean(1, keepdim=True), block, 0.0)
            yield output
            yield from torch.autograd.grad(output, [stream, *learnt], x) if learnt else ()

        return all(map(partial(agree, dtype=dtype), outcome(before, after), outcome(before_attention, after_attention)))


def _is_plain(module: nn.Module) -> bool:
    weight = getattr(module, "weight", None)
    is_known = type(module) in (nn.Linear, Conv1D) or type(module).__name__.endswith("Norm")
    has_weights = next(module.parameters(recurse=False), weight) is not None
    return "forward" not in vars(module) and (not has_weights or (is_known and type(weight) is nn.Parameter))


def _norm(module: Any) -> Norm:
    if isinstance(module, nn.LayerNorm):
        return Norm(module.weight, module.bias, module.eps)
    return Norm(module.weight, None, module.variance_epsilon)


def _joined(weights: list[nn.Parameter]) -> Tensor:
    """Matrices as one, with no copy: each keeps its values, and moves into its rows of the whole if it is not there."""
    if len(weights) == 1:
        return weights[0]
    storage = weights[0].untyped_storage()
    starts = [storage.data_ptr() + sum(x.nbytes for x in weights[:i]) for i in range(len(weights))]
    if storage.nbytes() != sum(x.nbytes for x in weights) or starts != [x.data_ptr() for x in weights]:
        with torch.inference_mode(False), torch.no_grad():
            whole = torch.cat([*weights])
        for weight, rows in zip(weights, whole.split([len(x) for x in weights]), strict=True):
            weight.data = rows
        release_freed_blocks()
    return _Whole.apply(*weights)


class _Whole(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *weights: Tensor) -> Tensor:
        ctx.rows = [len(weight) for weight in weights]
        width = weights[0].shape[1]
        return weights[0].data.as_strided((sum(ctx.rows), width), (width, 1))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return gradient.split(ctx.rows)
