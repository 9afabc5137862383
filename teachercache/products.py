"""fp32 matrix products through oneDNN, on the CPUs where torch's default wastes half of the hardware.

torch gives them to MKL, which uses AVX-512 only on Intel's CPUs. oneDNN ships in the same wheel and uses it on AMD's
too. On AMD's without AVX-512, oneDNN wins only at a product as wide as a vocabulary.
`torch.backends.mkldnn.enabled = False` switches this off.
"""

import math
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

MIN_WEIGHTS = 2**16  # oneDNN compiles a kernel for each new shape, which a smaller product does not repay
WIDE = 2**14  # outputs
ALIGNMENT = 64  # elements


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`, by the faster library."""
    suits = x.is_cpu and x.dtype == weight.dtype == torch.float32 and x.numel() and weight.numel() >= MIN_WEIGHTS
    return _Linear.apply(x, weight, bias) if suits and _pays(len(weight)) else F.linear(x, weight, bias)


def aligned_linear(x: Tensor, weight: Tensor) -> Tensor:
    """(T, d) by (V, d) to (T, V or a little more), without gradient. The caller fills the columns past V.

    A vocabulary's size is often odd, so that no row of logits after the first starts on a cache line. Where oneDNN
    takes every product, it makes its own output, and there are no spare columns.
    """
    if len(weight) % ALIGNMENT == 0 or (x.is_cpu and _pays(0)):
        return linear(x, weight)
    output = x.new_empty(len(x), aligned(len(weight)))
    torch.mm(x, weight.T, out=output[:, : len(weight)])
    return output


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def _pays(outputs: int) -> bool:
    enabled = torch.backends.mkldnn.enabled and not torch.is_autocast_enabled("cpu")
    return bool(enabled) and outputs >= _fewest_outputs()


@cache
def _fewest_outputs() -> float:
    """For which oneDNN is the faster on this CPU."""
    features = torch.cpu.get_capabilities()
    if "AMD" not in features.get("cpu_name", "") or not hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        return math.inf
    return 0 if features.get("avx512_f") else WIDE


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        if not (weight.is_contiguous() or weight.T.is_contiguous()):
            weight = weight.contiguous()  # oneDNN's code for other strides is a hundred times slower
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (wants_x, wants_weight, wants_bias) = ctx.saved_tensors, ctx.needs_input_grad
        inputs, d_rows = x.reshape(-1, x.shape[-1]), d_output.reshape(-1, len(weight))
        d_weight = None
        if wants_weight:  # laid out like the weight, or autograd would copy it
            d_weight = linear(d_rows.T, inputs.T) if weight.is_contiguous() else linear(inputs.T, d_rows.T).T
        return linear(d_output, weight.T) if wants_x else None, d_weight, d_rows.sum(0) if wants_bias else None
