"""The elementwise parts of a block. Each has a faster form for a CPU, and elsewhere is plain torch."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F
from transformers import PreTrainedModel

from teachercache.model.cpu import tricks_enabled


def _suits(x: Tensor) -> bool:
    return x.is_cpu and not torch.compiler.is_compiling() and tricks_enabled()


def dropout(x: Tensor, p: float) -> Tensor:
    """Dropout that draws 16 random bits an element where torch draws 64, and so rounds p to 1/65,536."""
    if not (_suits(x) and 2**-16 < p < 1 - 2**-16):
        return F.dropout(x, p) if p else x
    dropped = round(p * 2**16)
    bits = torch.empty(-(-x.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
    kept = bits.view(torch.int16)[: x.numel()].view(x.shape) >= dropped - 2**15
    return x * kept.to(x.dtype).mul_(2**16 / (2**16 - dropped))


def gelu(x: Tensor) -> Tensor:
    return _Gelu.apply(x) if _suits(x) and x.dtype == torch.float32 else F.gelu(x, approximate="tanh")


def swiglu(x: Tensor) -> Tensor:
    """silu(gate) · up, of (T, 2n) values that hold the two side by side."""
    gate, up = x.chunk(2, -1)
    return _Swiglu.apply(x) if _suits(x) else F.silu(gate) * up


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    if _suits(x) and weight.dtype == torch.float32:
        return _RmsNorm.apply(x.float(), weight, epsilon)
    return F.rms_norm(x.to(weight.dtype), weight.shape, weight, epsilon)


class _Gelu(torch.autograd.Function):
    """GELU's tanh form as x · sigmoid(x · (A + B x²)), since torch's tanh takes four times as long."""

    A = 2 * math.sqrt(2 / math.pi)
    B = 0.044715 * A

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        gate = torch.addcmul(x.new_full((), _Gelu.A), x, x, value=_Gelu.B).mul_(x).sigmoid_()
        ctx.save_for_backward(x, gate)
        return x * gate

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_output: Tensor) -> Tensor:
        x, gate = ctx.saved_tensors
        slope = torch.addcmul(x.new_full((), _Gelu.A), x, x, value=3 * _Gelu.B).mul_(x)
        return torch.ops.aten.sigmoid_backward(slope, gate).add_(gate).mul_(d_output)


class _Swiglu(torch.autograd.Function):
    """It saves only its input, and writes both halves of the gradient in place."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        gate, up = x.chunk(2, -1)
        return F.silu(gate).mul_(up)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_output: Tensor) -> Tensor:
        [x] = ctx.saved_tensors
        gate, up = x.chunk(2, -1)
        d_x = torch.empty_like(x)
        d_gate, d_up = d_x.chunk(2, -1)
        torch.ops.aten.silu.out(gate, out=d_up).mul_(d_output)
        torch.ops.aten.silu_backward.grad_input(d_output, gate, grad_input=d_gate).mul_(up)
        return d_x


class _RmsNorm(torch.autograd.Function):
    """RMSNorm's gradient from LayerNorm's fused kernel. Autograd would take a dozen passes over the activations."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        factor = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(epsilon).rsqrt_()
        ctx.save_for_backward(x, weight, factor)
        return (x * factor).mul_(weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight, factor = ctx.saved_tensors
        d_output = d_output.contiguous()
        wanted = [True, ctx.needs_input_grad[1], False]
        d_x, d_weight, _ = torch.ops.aten.native_layer_norm_backward(
            d_output, x.contiguous(), weight.shape, torch.zeros_like(factor), factor, weight, None, wanted
        )
        # With a mean of 0, LayerNorm's gradient differs only by the term for the mean, which is added back.
        with torch.autocast("cpu", enabled=False):
            return d_x.add_((d_output @ weight)[..., None] * factor, alpha=1 / len(weight)), d_weight, None


def add_tied_rows_in_place(model: PreTrainedModel) -> None:
    """Make `backward` add a tied embedding's rows straight to `.grad`, which `torch.autograd.grad` would miss.

    Autograd would put them into a matrix of zeros, and add that to the head's gradient in yet another. For GPT-2 each
    is 154 MB of fresh memory at every step.
    """
    embedding = model.get_input_embeddings()
    weight = model.get_output_embeddings().weight
    if not (tricks_enabled() and weight.is_cpu and type(embedding) is nn.Embedding and embedding.weight is weight):
        return
    if embedding.padding_idx is not None or embedding.scale_grad_by_freq or embedding.sparse:
        return

    def divert(_: nn.Module, arguments: tuple[Any, ...], rows: Tensor) -> Tensor:
        if not rows.requires_grad or not arguments:
            return rows

        def add(gradient: Tensor) -> None:
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
            weight.grad.index_add_(0, arguments[0].flatten(), gradient.flatten(0, -2))

        leaf = rows.detach().requires_grad_()
        leaf.register_hook(add)
        return leaf.clone()  # some models change their embeddings in place, which a leaf forbids

    embedding.register_forward_hook(divert)
