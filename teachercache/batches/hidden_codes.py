"""Hidden states in a few bits a dimension: evenly spaced levels, and an fp16 scale for each position."""

import torch
from torch import Tensor

# The distance between levels, in standard deviations, that rounds a normal variable with the least squared error.
SPACING = {2: 0.9957, 4: 0.3352, 8: 0.0308}


def pack(states: Tensor, bits: int) -> Tensor:
    """Turn (T, d) states, whose dimensions are about normal and alike, into (T, d · bits / 8 + 2) bytes."""
    middle = (2**bits - 1) / 2
    spread = states.square().mean(-1, keepdim=True).sqrt().clamp_min(1e-20)
    codes = (states / (SPACING[bits] * spread) + middle).round_().clamp_(0, 2 * middle)
    # Least squares would shrink a state, and so flatten its distribution. This scale keeps its length along itself.
    scale = states.square().sum(-1, keepdim=True) / (states * (codes - middle)).sum(-1, keepdim=True).clamp_min(1e-20)
    pieces = codes.to(torch.uint8).chunk(8 // bits, -1)
    packed = torch.stack([piece << (bits * i) for i, piece in enumerate(pieces)]).sum(0, dtype=torch.uint8)
    return torch.cat([packed, scale.half().view(torch.uint8)], -1)


def unpack(stored: Tensor, bits: int) -> Tensor:
    """The inverse of `pack`, but for its rounding."""
    codes = torch.cat([(stored[:, :-2] >> shift) & (2**bits - 1) for shift in range(0, 8, bits)], -1)
    scale = stored[:, -2:].clone(memory_format=torch.contiguous_format).view(torch.float16)
    return ((codes.float() - (2**bits - 1) / 2) * scale).bfloat16()
