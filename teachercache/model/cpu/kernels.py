"""Swaps faster CPU kernels into a model's forward pass, without changing the model."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from teachercache.model.cpu import tricks_enabled
from teachercache.model.cpu.matmul import linear


def fast_kernels(device: torch.device) -> AbstractContextManager[Any]:
    """A context in which linear layers, dropout and GPT-2's GELU use faster kernels on a CPU."""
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
