"""Faster CPU kernels for a model's linear layers, dropout, GELU and RMSNorm."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from teachercache.model.cpu import tricks_enabled
from teachercache.model.cpu.matmul import linear
from teachercache.runtime.fast_paths import noise


def fast_kernels(device: torch.device) -> AbstractContextManager[Any]:
    """A context in which linear layers, dropout and GPT-2's GELU use faster kernels on a CPU.

    It is a function mode, since many models call these as functions, where no module could be swapped.
    """
    return _Redirect() if device.type == "cpu" and tricks_enabled() else nullcontext()


def dropout(x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Dropout that draws 16 random bits an element where torch draws 64, and so rounds p to 1/65,536."""
    dropped = round(p * 2**16)
    if inplace or not x.is_cpu or not training or not 0 < dropped < 2**16:
        return F.dropout(x, p, training, inplace)
    bits = torch.empty(-(-x.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
    kept = bits.view(torch.int16)[: x.numel()].view(x.shape) >= dropped - 2**15
    return x * kept.to(x.dtype).mul_(2**16 / (2**16 - dropped))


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


class _Redirect(TorchFunctionMode):
    def __torch_function__(self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.dropout:
            return dropout(*args, **kwargs or {})
        if function is F.gelu and kwargs == {"approximate": "tanh"} and args[0].dtype == torch.float32:
            return _Gelu.apply(args[0])
        if function is F.linear and not kwargs and args[1].ndim == 2:
            return linear(*args)
        if function is torch.addmm and not kwargs and args[0].shape == args[2].shape[1:]:  # GPT-2's Conv1D
            return linear(args[1], args[2].T, args[0])
        return function(*args, **kwargs or {})


def fuse_norms(model: nn.Module) -> None:
    """Give a model that trains the fused gradient of each norm that computes weight · x / rms(x), as Llama's do."""
    if not (tricks_enabled() and any(x.requires_grad for x in model.parameters())):
        return
    named: list[Any] = [x for x in model.modules() if type(x).__name__.endswith("RMSNorm") and "forward" not in vars(x)]
    for norm in named:
        weight = getattr(norm, "weight", None)
        plain = type(weight) is nn.Parameter and weight.is_cpu and weight.dtype == torch.float32 and weight.ndim == 1
        if plain and hasattr(norm, "variance_epsilon"):
            x = noise(1, 2, len(norm.weight), device=norm.weight.device)  # others have the same name, so each is tried
            if torch.allclose(_RmsNorm.apply(x, weight, norm.variance_epsilon), norm(x), atol=1e-5):
                norm.forward = partial(_norm_forward, norm)


def _norm_forward(norm: Any, x: Tensor, *others: Any, **options: Any) -> Tensor:
    suits = torch.is_grad_enabled() and x.is_cpu and x.dtype == norm.weight.dtype == torch.float32
    if others or options or not suits:
        return type(norm).forward(norm, x, *others, **options)
    return _RmsNorm.apply(x, norm.weight, norm.variance_epsilon)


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
            d_output, x, weight.shape, torch.zeros_like(factor), factor, weight, None, wanted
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
