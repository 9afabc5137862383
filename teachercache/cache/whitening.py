"""The basis in which hidden states are quantised, and the head that reads them there.

In a model's own basis a few dimensions are a hundred times the others, and matter little to its logits. In this one
the head's columns are uncorrelated and of one size, so rounding costs each dimension alike, and a rotation spreads the
large ones over all. It follows from the head alone, so shards, resumed builds and repairs all find the same one.
"""

import math
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from teachercache.model.head import Head
from teachercache.runtime.draws import Use, draw

SAMPLED_ROWS = 8192  # of the head, at least. Any basis gives the right logits, so a sample is enough
RIDGE = 1e-6


class Whitening:
    def __init__(self, head: Head) -> None:
        self._head = head
        vocab_size, width = head.weight.shape
        rows = head.weight[:: max(vocab_size // max(SAMPLED_ROWS, 4 * width), 1)].cpu().double()
        self._centre = rows.mean(0) * (head.softcap is None)  # a softmax does not see it, but a cap would
        rows = rows - self._centre
        gram = rows.T @ rows / len(rows)
        gram.diagonal().add_(RIDGE * gram.diagonal().mean() + 1e-20)
        self._factor, _ = torch.linalg.cholesky_ex(gram)  # a teacher with NaN weights gets its own message later
        self._rotation = _rotation(width, -(-width // 4) * 4)  # four codes of 2 bits fill a byte
        self._forward = (self._factor @ self._rotation).float().to(head.weight.device)

    def __call__(self, hidden: Tensor) -> Tensor:
        return hidden.float() @ self._forward

    @cached_property
    def head(self) -> Head:
        """The head for states in this basis, on the CPU. It is so well scaled that bf16 holds it."""
        inverse = torch.linalg.solve_triangular(self._factor.T, self._rotation, upper=True).float()
        head = self._head.to(torch.device("cpu"))
        pieces = [((rows - self._centre.float()) @ inverse).bfloat16() for rows in head.weight.split(SAMPLED_ROWS)]
        return replace(head, weight=torch.cat(pieces))


def _rotation(rows: int, columns: int) -> Tensor:
    """Orthonormal rows: those of the Hartley transform, with keyed signs."""
    signs = torch.from_numpy(draw(Use.ROTATION, np.arange(rows)) % 2 * 2.0 - 1)
    angles = torch.outer(torch.arange(rows), torch.arange(columns)).double() * (2 * math.pi / columns)
    return signs[:, None] * (angles.cos() + angles.sin()) / math.sqrt(columns)
