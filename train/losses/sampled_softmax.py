"""A sampled softmax: the student's head runs on a shortlist of the vocabulary that is drawn anew for each pass.

The shortlist has every token that a label or a stored target names, and a sample of the others. A token that was
drawn with probability π stands for 1/π like it, so the softmax's normaliser is estimated without bias.
"""

from dataclasses import replace

import torch
from torch import Tensor

from teachercache.batches.targets import Shortlist
from teachercache.errors import TeacherCacheError
from teachercache.model.head import Head

PROBES = 8  # positions at which the whole softmax is taken, to see where the student puts its mass


@torch.no_grad()
def draw_shortlist(hidden: Tensor, head: Head, named: list[Tensor], samples: int) -> Shortlist:
    """Draw about `samples` tokens beside the `named` ones, for (T, d) hidden states."""
    if head.softcap is not None:
        raise TeacherCacheError("--sampled-softmax cannot weigh logits that the student soft-caps. Leave it out.")
    size = len(head.weight)
    certain = torch.zeros(size, dtype=torch.bool, device=hidden.device)
    for ids in named:
        certain[ids.flatten().clamp_max(size - 1)] = True
    # The root flattens the chances, since the other positions favour other tokens.
    chances = head.logits(hidden[:: -(-len(hidden) // PROBES)]).softmax(-1).mean(0).sqrt_().clamp_min_(1e-6)
    chances = chances.masked_fill_(certain, 0).mul_(samples / chances.sum().clamp_min(1e-6)).clamp_max_(1)
    chances = chances.nan_to_num_(1).masked_fill_(certain, 1)
    ids = (torch.rand_like(chances) < chances).nonzero()[:, 0]
    return Shortlist(ids, -chances[ids].log(), size)


def shortened(head: Head, shortlist: Shortlist) -> Head:
    """The head whose softmax estimates the whole one's on the shortlist."""
    rows, offsets = head.rows(shortlist.ids), shortlist.logweights / head.scale
    return replace(rows, bias=offsets if rows.bias is None else rows.bias + offsets)
