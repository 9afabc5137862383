"""The blocks of a GGUF tensor, as (blocks, bytes) arrays.

Only the places of their scales and codes are listed here. What the bits mean is found by asking the `gguf` package to
unpack blocks that were made for the question.
"""

from functools import cache

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from gguf.quants import dequantize
from torch import Tensor

Type = GGMLQuantizationType

# Where a block's fp16 scales start, in bytes. Each weight is linear in them.
SCALES: dict[str, tuple[int, ...]] = {"Q2_K": (80, 82), "Q3_K": (108,), "Q6_K": (208,), "TQ1_0": (52,), "TQ2_0": (64,)}
SCALES |= dict.fromkeys(["Q4_1", "Q5_1", "Q4_K", "Q5_K"], (0, 2))
SCALES |= dict.fromkeys(["Q4_0", "Q5_0", "Q8_0", "IQ4_NL", "IQ4_XS", "IQ3_S", "IQ3_XXS"], (0,))
SCALES |= dict.fromkeys(["IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_S"], (0,))
# The bytes that hold its codes, for the types in which each weight has a code of its own.
CODES = {"Q4_0": (2, 18), "Q4_1": (4, 20), "Q5_0": (2, 22), "Q5_1": (4, 24), "IQ4_NL": (2, 18), "IQ4_XS": (8, 136)}
CODES |= {"Q2_K": (16, 80), "Q3_K": (0, 96), "Q4_K": (16, 144), "Q5_K": (16, 176), "Q6_K": (0, 192)}
GROUP = 16  # weights in the smallest part of a block that has a scale of its own
_FILLER = 0x3C  # a byte that makes no scale of any type 0


def unpack(blocks: np.ndarray, kind: Type) -> Tensor:
    """(blocks, weights in each) fp32 values."""
    return torch.from_numpy(dequantize(np.ascontiguousarray(blocks), kind))


def read_scales(blocks: np.ndarray, kind: Type) -> Tensor:
    """(scales in each, blocks, 1) values."""
    return torch.stack([torch.from_numpy(blocks[:, at : at + 2].copy().view(np.float16)) for at in SCALES[kind.name]])


def write_scales(blocks: np.ndarray, kind: Type, scales: Tensor) -> None:
    for at, values in zip(SCALES[kind.name], scales.half().cpu().numpy(), strict=True):
        blocks[:, at : at + 2] = np.ascontiguousarray(values).view(np.uint8)


def multiples(blocks: np.ndarray, kind: Type) -> list[tuple[Tensor, Tensor]]:
    """For each scale, what it is multiplied by in each weight: two factors that broadcast to (blocks, groups, GROUP).

    The first is a group's own. The second is a weight's, and takes one byte wherever the multiples are whole numbers.
    """
    found = []
    for is_minimum, scales in enumerate(torch.eye(len(SCALES[kind.name]))):
        probe = blocks.copy()
        write_scales(probe, kind, scales[:, None, None].expand(-1, len(blocks), 1))
        values = unpack(probe, kind).view(len(blocks), -1, GROUP)
        shared = torch.ones(len(blocks), 1, 1, dtype=torch.int8)
        if is_minimum:  # which is the same for a whole group
            shared, values = values[..., :1], shared
        elif "_K" in kind.name or kind == Type.IQ4_XS:  # each group has a whole-number scale of its own
            shared = values.short()
            while shared.shape[-1] > 1:
                shared = torch.gcd(*shared.chunk(2, -1))
            values /= shared.clamp_min(1)
        found.append((_narrowest(shared), _narrowest(values)))
    return found


def _narrowest(values: Tensor) -> Tensor:
    narrow = (values.to(dtype) for dtype in (torch.int8, torch.int16))
    return next((x for x in narrow if torch.equal(x.to(values.dtype), values)), values)


def grid(blocks: np.ndarray, kind: Type) -> tuple[Tensor, Tensor, Tensor]:
    """Under these blocks' scales, a weight whose code is c is low + span · levels[c]. Gives low, span and levels."""
    first, last = CODES[kind.name]
    ends = []
    for byte in (0x00, 0xFF):
        probe = blocks.copy()
        probe[:, first:last] = byte
        ends.append(unpack(probe, kind))
    return ends[0], ends[1] - ends[0], _layout(kind)[2]


def write_codes(blocks: np.ndarray, kind: Type, codes: Tensor) -> None:
    """Store (blocks, weights in each) codes."""
    first, last = CODES[kind.name]
    weights, shifts, _ = _layout(kind)
    blocks[:, first:last] = np.packbits(codes.numpy().astype(np.uint8)[:, weights] >> shifts & 1, 1, "little")


@cache
def _layout(kind: Type) -> tuple[np.ndarray, np.ndarray, Tensor]:
    """For each bit of the codes, whose it is and which of its bits; and each code's level, rising from 0 to 1."""
    first, last = CODES[kind.name]
    size, length = GGML_QUANT_SIZES[kind]
    bits = 8 * (last - first)

    def values(patterns: np.ndarray) -> np.ndarray:
        probes = np.full((len(patterns), length), _FILLER, np.uint8)
        probes[:, first:last] = np.packbits(patterns, 1, "little")
        return unpack(probes, kind).numpy()

    changes = np.abs(values(np.eye(bits, dtype=np.uint8)) - values(np.zeros((1, bits), np.uint8)))
    weights = changes.argmax(1)
    shifts = np.empty(bits, np.uint8)
    shifts[np.lexsort((changes.max(1), weights))] = np.tile(np.arange(bits // size), size)
    levels = values((np.arange(2 ** (bits // size))[:, None] >> shifts & 1).astype(np.uint8))[:, 0]
    return weights, shifts, torch.from_numpy((levels - levels[0]) / (levels[-1] - levels[0]))
