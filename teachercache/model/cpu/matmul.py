"""fp32 matmuls through oneDNN, on the CPUs where torch's default wastes half of the hardware.

torch gives them to MKL, which uses AVX-512 only on Intel's CPUs. oneDNN ships in the same wheel and uses it on AMD's
too. On AMD's without AVX-512, oneDNN wins only at an output as wide as a vocabulary.
`torch.backends.mkldnn.enabled = False` switches this off.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from teachercache.model.cpu import tricks_enabled
from teachercache.runtime.devices import has_fast_bf16
from teachercache.runtime.fast_paths import agree, noise, trusted

MIN_WEIGHTS = 2**16  # oneDNN compiles a kernel for each new shape, which a smaller matmul does not repay
WIDE = 2**14  # outputs
FEW_ROWS = 32
ALIGNMENT = 64  # elements
SLAB = 2**21  # elements


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`, by the faster library."""
    if torch.compiler.is_compiling() or not x.is_cpu:
        return F.linear(x, weight, bias)
    if weight.is_mkldnn:
        return _onednn_linear(x, weight, bias)
    suits = x.dtype == weight.dtype == torch.float32 and x.numel() and weight.numel() >= MIN_WEIGHTS
    plain = {type(x), type(weight)} <= {Tensor, nn.Parameter}  # not quantised, sharded or fake
    return _Linear.apply(x, weight, bias) if suits and plain and _pays(len(weight)) else F.linear(x, weight, bias)


def prepacked(weight: Tensor) -> Tensor:
    """A copy of a weight for `linear`, in oneDNN's own order. A few rows then multiply up to twice as fast."""
    dtype = weight.dtype
    is_fast = weight.is_cpu and (dtype == torch.float32 or (dtype == torch.bfloat16 and has_fast_bf16(weight.device)))
    suits = is_fast and weight.numel() >= MIN_WEIGHTS and tricks_enabled() and torch.backends.mkldnn.enabled
    if suits and trusted("prepacked weights", weight.device, partial(_check_prepacking, dtype), dtype):
        return _prepack(weight)
    return weight


def aligned_linear(x: Tensor, weight: Tensor) -> Tensor:
    """Multiply (T, d) by (V, d)ᵀ into a (T, V or a little more) output, without gradient.

    A vocabulary's size is often odd, so that no row of logits after the first starts on a cache line. Where oneDNN
    takes every matmul, it makes its own output, and there are no spare columns. The caller fills any.
    """
    # MPS can leave a slice of columns unwritten when it is the output of `mm`.
    if len(weight) % ALIGNMENT == 0 or not (x.is_cpu or x.is_cuda) or (x.is_cpu and _pays(0)):
        return linear(x, weight)
    output = x.new_empty(len(x), aligned(len(weight)))
    torch.mm(x, weight.T, out=output[:, : len(weight)])
    return output


@contextmanager
def bf16_operands(they_are: bool, device: torch.device) -> Iterator[None]:
    """Give fp32 matmuls to AMX or tensor cores, if the operands hold only bf16 values. Both sum in fp32."""
    on_gpu = device.type == "cuda"
    settings: Any = torch.backends.cuda.matmul if on_gpu else torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before = settings.fp32_precision
    if they_are and (on_gpu or (tricks_enabled() and torch.cpu.get_capabilities().get("amx_bf16"))):
        settings.fp32_precision = "tf32" if on_gpu else "bf16"
    try:
        yield
    finally:
        settings.fp32_precision = before


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def slabs(matrix: Tensor) -> list[slice]:
    """Runs of rows to work on in turn. A CPU's temporaries then stay in its cache, and need no fresh pages."""
    size = max(SLAB // matrix.shape[1] if matrix.is_cpu else len(matrix), 1)
    return [slice(start, min(start + size, len(matrix))) for start in range(0, len(matrix), size)]


def _prepack(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), FEW_ROWS)


def _check_prepacking(dtype: torch.dtype) -> bool:
    x = noise(3, 40, device=torch.device("cpu")).to(dtype)
    return agree(_onednn_linear(x, _prepack(x), None), F.linear(x, x), x.dtype)


def _pays(outputs: int) -> bool:
    enabled = tricks_enabled() and torch.backends.mkldnn.enabled and not torch.is_autocast_enabled("cpu")
    return bool(enabled) and outputs >= _min_outputs()


@cache
def _min_outputs() -> float:
    """The narrowest output at which oneDNN beats MKL on this CPU."""
    features = torch.cpu.get_capabilities()
    x = torch.arange(6.0, dtype=torch.float32, device="cpu").view(2, 3)
    with suppress(AttributeError, RuntimeError, TypeError):  # the call is private, so a release may change or remove it
        if "AMD" in features.get("cpu_name", "") and torch.equal(_onednn_linear(x, x, None), F.linear(x, x)):
            return 0 if features.get("avx512_f") else WIDE
    return math.inf


def _onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        if not (weight.is_contiguous() or weight.T.is_contiguous()):
            weight = weight.contiguous()  # oneDNN's code for other strides is a hundred times slower
        return _onednn_linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad
        inputs = x.reshape(-1, x.shape[-1])
        d_rows = d_output.reshape(-1, len(weight))
        d_weight = None
        if wants_weight:  # laid out like the weight, or autograd would copy it
            d_weight = linear(d_rows.T, inputs.T) if weight.is_contiguous() else linear(inputs.T, d_rows.T).T
        return linear(d_output, weight.T) if wants_x else None, d_weight, d_rows.sum(0) if wants_bias else None
