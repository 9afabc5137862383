"""Muon: momentum whose update is made nearly orthogonal, for a model's hidden matrices.

It follows `torch.optim.Muon` with `adjust_lr_fn="match_rms_adamw"`. That class always multiplies in bf16, which a CPU
without bf16 instructions emulates many times slower than fp32.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from teachercache.runtime.shards import sliced_like, whole

MOMENTUM = 0.95
ITERATIONS = 5
QUINTIC = (3.4445, -4.7750, 2.0315)  # torch's coefficients
ADAMW_RMS = 0.2  # of a typical AdamW update, in units of the rate


def hidden_matrices(model: PreTrainedModel) -> set[Tensor]:
    """The weights of all linear layers but the head."""
    weights = {module.weight for module in model.modules() if isinstance(module, nn.Linear | Conv1D)}
    return weights - {model.get_output_embeddings().weight}


def orthogonalise(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """Bring a matrix's singular values near 1 by Newton-Schulz. With sides m ≤ n it takes 10m²(2n + m) FLOPs."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalise(matrix.T, dtype).T
    a, b, c = QUINTIC
    x = (matrix / matrix.norm().clamp_min(1e-7)).to(dtype).contiguous()
    for _ in range(ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Muon(torch.optim.Optimizer):
    """Scales each update to the size of AdamW's, so that one rate suits both.

    The scale is the same for a matrix and its transpose, so GPT-2's Conv1D, which is stored transposed, trains like
    a Linear.
    """

    def __init__(self, matrices: Iterable[Tensor], lr: float, weight_decay: float, dtype: torch.dtype) -> None:
        super().__init__(matrices, {"lr": lr, "weight_decay": weight_decay})
        self._dtype = dtype

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        [group] = self.param_groups
        for matrix in group["params"]:
            if matrix.grad is None:
                continue
            state = self.state[matrix]
            if not state:
                state["momentum"] = torch.zeros_like(matrix)
            momentum = state["momentum"].lerp_(matrix.grad, 1 - MOMENTUM)
            look_ahead = whole(matrix.grad.lerp(momentum, MOMENTUM))  # Nesterov's
            update = sliced_like(matrix, orthogonalise(look_ahead, self._dtype))
            matrix.mul_(1 - group["lr"] * group["weight_decay"])
            matrix.add_(update, alpha=-group["lr"] * ADAMW_RMS * math.sqrt(max(matrix.shape)))
