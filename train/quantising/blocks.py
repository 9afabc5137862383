"""The blocks of a GGUF tensor, as (blocks, bytes) arrays.

Only the places of their scales and codes are listed here. What the bits mean is found by asking the `gguf` package to
unpack blocks that were made for the question.
"""

from collections.abc import Callable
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
# The bytes that hold the whole numbers by which each group multiplies the scales, and the values that they can take.
FACTORS = {"Q2_K": (0, 16, range(16)), "Q3_K": (96, 108, range(-32, 32)), "Q6_K": (192, 208, range(-128, 128))}
FACTORS |= {"Q4_K": (4, 16, range(64)), "Q5_K": (4, 16, range(64)), "IQ4_XS": (2, 8, range(-32, 32))}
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
        elif kind.name in FACTORS:
            shared = values.short()
            while shared.shape[-1] > 1:
                shared = torch.gcd(*shared.chunk(2, -1))
            values /= shared.clamp_min(1)
        found.append((_narrowest(shared), _narrowest(values)))
    return found


def _narrowest(values: Tensor) -> Tensor:
    narrow = (values.to(dtype) for dtype in (torch.int8, torch.int16))
    return next((x for x in narrow if torch.equal(x.to(values.dtype), values)), values)


def read_grids(blocks: np.ndarray, kind: Type) -> Tensor:
    """(1 or 2, blocks, groups in each) values: each group's step and, if the type has one, its minimum.

    A weight whose code is c is step · levels[c] + minimum.
    """
    first, last = CODES[kind.name]
    size = GROUP if kind.name in ("Q2_K", "Q3_K", "Q6_K") else 2 * GROUP
    ends = []
    for byte in (0x00, 0xFF):
        probe = blocks.copy()
        probe[:, first:last] = byte
        ends.append(unpack(probe, kind)[:, ::size])
    steps = (ends[1] - ends[0]) / (levels(kind)[-1] - levels(kind)[0])
    return torch.stack([steps, ends[0]][: len(SCALES[kind.name])])


def storable(blocks: np.ndarray, kind: Type, grids: Tensor) -> Tensor:
    """The nearest grids that these blocks can hold."""
    if kind.name not in FACTORS:
        return grids.half().float()
    return _factors(blocks, kind, grids) * _units(blocks, kind)


def write_grids(blocks: np.ndarray, kind: Type, grids: Tensor) -> None:
    if kind.name not in FACTORS:
        return write_scales(blocks, kind, grids)
    first, last, values = FACTORS[kind.name]
    factors = _factors(blocks, kind, grids).transpose(0, 1).flatten(1).int()
    zero = 0 if kind == Type.Q6_K else values[0]  # what no bits mean. Q6_K's are in two's complement
    _write_bits(blocks[:, first:last], factors - zero, *_places(kind, first, last, _flat_grids))


def write_codes(blocks: np.ndarray, kind: Type, codes: Tensor) -> None:
    """Store (blocks, weights in each) codes."""
    first, last = CODES[kind.name]
    _write_bits(blocks[:, first:last], codes, *_places(kind, first, last, unpack))


@cache
def levels(kind: Type) -> Tensor:
    """The whole number that each code stands for. They rise."""
    size, length = GGML_QUANT_SIZES[kind]
    first, last = CODES[kind.name]
    codes = torch.arange(2 ** (8 * (last - first) // size))
    probes = np.full((len(codes), length), _FILLER, np.uint8)
    write_scales(probes, kind, torch.eye(len(SCALES[kind.name]))[0, :, None, None].expand(-1, len(codes), 1))
    write_codes(probes, kind, codes[:, None].expand(-1, size))
    values = unpack(probes, kind)[:, 0]
    return values / np.gcd.reduce(values.int().numpy()) * (values[1] - values[0]).sign()


def _units(blocks: np.ndarray, kind: Type) -> Tensor:
    units = read_scales(blocks, kind).float()
    units[1:] *= -1  # a minimum is subtracted
    return units


def _factors(blocks: np.ndarray, kind: Type, grids: Tensor) -> Tensor:
    values = FACTORS[kind.name][2]
    return (grids / _units(blocks, kind)).nan_to_num_().round_().clamp_(values[0], values[-1])


def _flat_grids(blocks: np.ndarray, kind: Type) -> Tensor:
    return read_grids(blocks, kind).transpose(0, 1).flatten(1)


def _write_bits(field: np.ndarray, numbers: Tensor, owners: np.ndarray, shifts: np.ndarray) -> None:
    field[:] = np.packbits(numbers.numpy().astype(np.uint8)[:, owners] >> shifts & 1, 1, "little")


@cache
def _places(
    kind: Type, first: int, last: int, read: Callable[[np.ndarray, Type], Tensor]
) -> tuple[np.ndarray, np.ndarray]:
    """For each bit of these bytes, which of the values that are `read` it is part of, and which of its bits it is."""
    bits = 8 * (last - first)
    probes = np.full((bits + 1, GGML_QUANT_SIZES[kind][1]), _FILLER, np.uint8)
    probes[:, first:last] = np.packbits(np.eye(bits + 1, bits, dtype=np.uint8), 1, "little")
    values = read(probes, kind).numpy()
    changes = np.abs(values[:-1] - values[-1])
    owners = changes.argmax(1)
    shifts = np.empty(bits, np.uint8)
    shifts[np.lexsort((changes.max(1), owners))] = np.arange(bits) % (bits // values.shape[1])
    return owners, shifts
