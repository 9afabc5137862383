"""Choosing each answer's next token. The draw is keyed on the prompt and the place in its answer, not on the batch."""

import numpy as np
import torch
from torch import Tensor

from teachercache.errors import TeacherCacheError
from teachercache.generation.generate_options import GenerateConfig
from teachercache.runtime.draws import Use, uniform

CANDIDATES = 1024  # which nearly always hold the top p, so that the vocabulary need not be sorted


def next_tokens(logits: Tensor, keys: np.ndarray, places: np.ndarray | int, config: GenerateConfig) -> Tensor:
    """Choose (B,) tokens from (B, V) logits."""
    if logits.amax(-1).isnan().any():
        raise TeacherCacheError("The model's output is NaN. If it is so with --precision fp32 too, check its weights.")
    if config.temperature == 0:
        return logits.argmax(-1)
    probs = (logits / config.temperature).softmax(-1)
    mass = (nucleus(probs, config.top_p) if config.top_p < 1 else probs).cumsum(-1)
    draws = torch.from_numpy(uniform(Use.GENERATION, config.seed, keys, places)).to(mass.device)
    return torch.searchsorted(mass, draws[:, None] * mass[:, -1:])[:, 0]


def nucleus(probs: Tensor, top_p: float) -> Tensor:
    """Keep the fewest tokens of each row that hold `top_p` of its mass, and give the others 0."""
    top, ids = probs.topk(min(CANDIDATES, probs.shape[1]))
    if top.sum(-1).min() < top_p:
        top, ids = probs.sort(descending=True)
    return torch.zeros_like(probs).scatter_(1, ids, top.masked_fill(top.cumsum(-1) - top >= top_p, 0))
