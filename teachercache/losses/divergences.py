"""The divergences other than the forward KL. Each needs the teacher's probability of every token.

Each takes the teacher's (T, V') and the student's (T, V) log-probabilities, with V' ≤ V. It returns the (T,)
divergence, which autograd can differentiate, and its (T, V) gradient by the student's logits, for the fused loss.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.linalg import vecdot

Divergence = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
_LOG_2 = math.log(2)


def reverse_kl(log_p: Tensor, log_q: Tensor) -> tuple[Tensor, Tensor]:
    """Σ q (log q − log p).

    Tokens that only the student has would make it infinite. So q is renormalised over the teacher's tokens, and
    minus the log of its mass on them is added, which is also what those tokens cost in the forward KL.
    """
    width = log_p.shape[1]
    logmass = log_q[:, :width].logsumexp(-1)
    shared = log_q[:, :width] - logmass[:, None]
    q = shared.exp()
    log_ratio = shared - log_p
    kl = vecdot(q, log_ratio)
    with torch.no_grad():
        gradient = log_q.exp()
        gradient[:, :width].addcmul_(q, log_ratio - (kl[:, None] + 1))
    return kl - logmass, gradient


def jensen_shannon(log_p: Tensor, log_q: Tensor) -> tuple[Tensor, Tensor]:
    """½ KL(p ‖ m) + ½ KL(q ‖ m), where m = (p + q) / 2. It is at most log 2."""
    width = log_p.shape[1]
    q = log_q.exp()
    log_m = torch.logaddexp(log_p, log_q[:, :width]) - _LOG_2
    # Where only the student has a token, m is q / 2.
    log_ratio = torch.nn.functional.pad(log_q[:, :width] - log_m, (0, q.shape[1] - width), value=_LOG_2)
    kl = vecdot(q, log_ratio)
    jsd = (vecdot(log_p.exp(), log_p - log_m) + kl) / 2
    with torch.no_grad():
        return jsd, (log_ratio - kl[:, None]).mul_(q).div_(2)


DIVERGENCES: dict[str, Divergence] = {"reverse": reverse_kl, "jsd": jensen_shannon}
