"""A sampled softmax: the student's head runs on shortlists of the vocabulary, drawn anew for every few positions.

A shortlist has every token that those positions' labels and stored targets name, and a sample of the others. A token
that was drawn with probability π stands for 1/π like it, so the softmax's normaliser is estimated without bias.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from teachercache.batches.targets import Shortlist
from teachercache.errors import TeacherCacheError
from teachercache.losses.fused import TokenLoss
from teachercache.model.head import Head
from teachercache.runtime.devices import token_budget

PROBES = 8  # positions at which the whole softmax is taken, to see where the student puts its mass
SHORTLISTS = 4  # in a full pass. Fewer positions name fewer tokens


def sampled_loss(
    loss_at: Callable[[slice, Shortlist], TokenLoss],
    hidden: Tensor,
    head: Head,
    dtype: torch.dtype,
    named: Tensor,
    samples: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """As `TokenLoss.fused`, for (T, d) states and the (T, n) tokens that they name. `loss_at` gives a run's loss."""
    if head.softcap is not None:
        raise TeacherCacheError("--sampled-softmax cannot weigh logits that the student soft-caps. Leave it out.")
    tokens = len(hidden)
    count = -(-len(hidden) * SHORTLISTS // token_budget(hidden.device))
    runs = [slice(tokens * i // count, tokens * (i + 1) // count) for i in range(count)]
    with torch.no_grad():  # sample from √p, which flattens the proposal: other positions favour other tokens
        proposal = head.logits(hidden[:: -(-tokens // PROBES)]).softmax(-1).mean(0).sqrt_().clamp_min_(1e-6)
    shortlists = [_draw(proposal, named[run], samples) for run in runs]
    rows = head.rows(torch.cat([each.ids for each in shortlists]))  # at once, since each gather has a dense gradient
    offsets = torch.cat([each.logweights for each in shortlists]) / head.scale + (0 if rows.bias is None else rows.bias)
    sizes = [len(each.ids) for each in shortlists]
    pieces = zip(runs, shortlists, rows.weight.split(sizes), offsets.split(sizes), strict=True)
    results = [
        loss_at(run, shortlist).fused(hidden[run], replace(head, weight=weight, bias=bias), dtype)
        for run, shortlist, weight, bias in pieces
    ]
    totals, ce, kl = zip(*results, strict=True)
    return torch.stack(totals).sum(), torch.cat(ce), torch.cat(kl)


def _draw(proposal: Tensor, named: Tensor, samples: int) -> Shortlist:
    named = named.flatten().clamp_max(len(proposal) - 1)
    probabilities = proposal.index_fill(0, named, 0)
    probabilities.mul_(samples / probabilities.sum().clamp_min(1e-6)).clamp_max_(1).nan_to_num_(1).index_fill_(
        0, named, 1
    )
    ids = (torch.rand_like(probabilities) < probabilities).nonzero()[:, 0]
    return Shortlist(ids, -probabilities[ids].log(), len(proposal))
