"""The teacher's last hidden state as a target. An exact cache holds it."""

import numpy as np
import torch
from torch import Tensor, nn

from teachercache.batches.batch import NO_TARGET, Batch
from teachercache.batches.loader import SequenceSource


class HiddenLoss(nn.Module):
    """The mean squared error of a learnt linear map from the student's last hidden state to the teacher's.

    A few of GPT-2's dimensions are a hundred times the others, so each is standardised by the cache's first block.
    """

    mean: Tensor
    scale: Tensor

    def __init__(self, width: int, cache: SequenceSource) -> None:
        super().__init__()
        block = cache.read(0, min(cache.block_size, len(cache)), ["hidden"])
        states = torch.from_numpy(np.concatenate([sequence.arrays["hidden"] for sequence in block])).float()
        self.register_buffer("mean", states.mean(0), persistent=False)
        self.register_buffer("scale", states.std(0, correction=0).clamp_min(1e-3), persistent=False)
        self.map = nn.Linear(width, states.shape[1])

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        """The error of (1, T, d) states, averaged over dimensions and summed over the positions that have a target."""
        assert batch.hidden is not None
        errors = self.map(hidden.float()) - (batch.hidden - self.mean) / self.scale
        return (errors.square().mean(-1) * (batch.labels != NO_TARGET)).sum()
