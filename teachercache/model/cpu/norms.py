"""RMSNorm's gradient from LayerNorm's fused kernel. Autograd would take a dozen passes over the activations."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from teachercache.model.cpu import tricks_enabled
from teachercache.runtime.fast_paths import noise


def plain_rms_norms(model: nn.Module) -> list[nn.Module]:
    """The modules that compute weight · x / rms(x), as Llama's do. Each is tried, since others have the same name."""
    named = (x for x in model.modules() if type(x).__name__.endswith("RMSNorm") and hasattr(x, "variance_epsilon"))
    return [module for module in named if _is_plain(module)] if tricks_enabled() else []


@contextmanager
def fused_norms(norms: Sequence[nn.Module]) -> Iterator[None]:
    swapped = [norm for norm in norms if "forward" not in vars(norm)]
    for norm in swapped:
        norm.forward = partial(_forward, norm)
    try:
        yield
    finally:
        for norm in swapped:
            del norm.forward


def _is_plain(norm: Any) -> bool:
    weight = getattr(norm, "weight", None)
    if type(weight) is not nn.Parameter or not weight.is_cpu or weight.dtype != torch.float32 or weight.ndim != 1:
        return False
    x = noise(1, 2, len(weight), device=weight.device)
    return torch.allclose(_RmsNorm.apply(x, weight, norm.variance_epsilon), norm(x), atol=1e-5)


def _forward(norm: Any, x: Tensor, *others: Any, **options: Any) -> Tensor:
    suits = torch.is_grad_enabled() and x.is_cpu and x.dtype == norm.weight.dtype == torch.float32
    if others or options or not suits:
        return type(norm).forward(norm, x, *others, **options)
    return _RmsNorm.apply(x, norm.weight, norm.variance_epsilon)


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        factor = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(epsilon).rsqrt_()
        ctx.save_for_backward(x, weight, factor)
        return (x * factor).mul_(weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight, factor = ctx.saved_tensors
        d_output, wanted = d_output.contiguous(), [True, ctx.needs_input_grad[1], False]
        d_x, d_weight, _ = torch.ops.aten.native_layer_norm_backward(
            d_output, x, weight.shape, torch.zeros_like(factor), factor, weight, None, wanted
        )
        # With a mean of 0, LayerNorm's gradient differs only by the term for the mean, which is added back.
        with torch.autocast("cpu", enabled=False):
            return d_x.add_((d_output @ weight)[..., None] * factor, alpha=1 / len(weight)), d_weight, None
