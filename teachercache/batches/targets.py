"""The teacher's distribution at T positions, in each of the forms that a batch can give it.

Each form has two methods, over a student's (T, V) distribution q:
- `kl(log_q)` is the forward KL at each position. It is plain torch, and autograd can differentiate it.
- `subtract_(q, share)` takes `share` (T, 1) times the target from q in place. With a share of 1 the result is the
  gradient of `kl` by the student's logits, which is how the fused loss does without autograd.
"""

import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from teachercache.batches.batch import Batch
from teachercache.errors import TeacherCacheError

Tail = Literal["auto", "exact", "sampled", "bucket", "drop"]
LOG_ZERO = -1e4  # stands in for minus infinity, which would turn 0 · log 0 into NaN


class Dense(NamedTuple):
    logprobs: Tensor  # (T, V'), no wider than the student

    def kl(self, log_q: Tensor) -> Tensor:
        return torch.linalg.vecdot(self.logprobs.exp(), self.logprobs - log_q[:, : self.logprobs.shape[1]])

    def subtract_(self, q: Tensor, share: Tensor) -> None:
        q[:, : self.logprobs.shape[1]].addcmul_(self.logprobs.exp(), share, value=-1)


class Sparse(NamedTuple):
    ids: Tensor  # (T, slots)
    weights: Tensor  # (T, slots), summing to 1
    logprobs: Tensor  # (T, slots) the teacher's own, so that the KL of its copy is 0 whatever the weights

    def kl(self, log_q: Tensor) -> Tensor:
        return self.kl_of_slots(log_q.gather(1, self.ids))

    def kl_of_slots(self, log_q: Tensor) -> Tensor:
        return (self.weights * (self.logprobs - log_q)).sum(-1)

    def subtract_(self, q: Tensor, share: Tensor) -> None:
        q.scatter_add_(1, self.ids, -share * self.weights)


class Bucket(NamedTuple):
    """k + 1 outcomes: each of the top k, and all other tokens as one."""

    top: Sparse  # its weights sum to the top's mass
    logmass: Tensor  # (T,) of the rest

    def kl(self, log_q: Tensor) -> Tensor:
        rest = log_q.scatter(1, self.top.ids, LOG_ZERO).logsumexp(-1)
        return self.top.kl(log_q) + self.logmass.exp() * (self.logmass - rest)

    def subtract_(self, q: Tensor, share: Tensor) -> None:
        top = q.gather(1, self.top.ids)
        rest = q.scatter_(1, self.top.ids, 0).sum(-1, keepdim=True).clamp_min(1e-30)
        q.mul_(1 - share * self.logmass.exp()[:, None] / rest).scatter_(1, self.top.ids, top)
        self.top.subtract_(q, share)


Target = Dense | Sparse | Bucket


def teacher_target(
    batch: Batch, positions: Tensor | slice, vocab_size: int, temperature: float = 1.0, tail: Tail = "auto"
) -> Target:
    """The target at some positions of a batch, for a student whose logits are `vocab_size` wide.

    A narrower student lacks only the teacher's padding rows; the target is renormalised without them.
    """
    if tail == "auto":
        sampled = batch.tail_ids is not None and batch.tail_ids.shape[-1] > 0
        tail = "exact" if batch.hidden is not None else "sampled" if sampled else "bucket"

    def take(field: Tensor | None) -> Tensor:
        if field is None or batch.teacher is None:
            raise TeacherCacheError(
                "The batch lacks the teacher's logits in the form that this loss needs. Let the loader read them, "
                "and for exact targets build the cache with --exact."
            )
        return field[0, positions]

    if tail == "exact":
        hidden = take(batch.hidden)
        assert batch.head is not None
        logits = batch.head.logits(hidden)[:, :vocab_size]
        logits = logits if temperature == 1 else logits.div_(temperature)
        return Dense(logits.log_softmax(-1).clamp_min_(LOG_ZERO))

    ids, logprobs = take(batch.top_ids), take(batch.top_logprobs).clamp_min(LOG_ZERO)
    logmass = take(batch.tail_logmass).clamp_min(LOG_ZERO)[:, None]
    logweights = logprobs
    if tail == "sampled":
        drawn = take(batch.tail_logprobs).clamp_min(LOG_ZERO)
        # max(p, τ), scaled to the tail's known mass: a slight bias that makes the weights sum to 1.
        estimate = torch.maximum(drawn, take(batch.tail_threshold)[:, None]).log_softmax(-1) + logmass
        ids = torch.cat([ids, take(batch.tail_ids)], 1)
        logprobs, logweights = torch.cat([logprobs, drawn], 1), torch.cat([logprobs, estimate], 1)
    # A slot stands for weight / p tokens like itself, each of which weighs p^(1/T) at temperature T.
    logweights = (logweights - logprobs + logprobs / temperature).masked_fill(ids >= vocab_size, -torch.inf)
    total = logweights.logsumexp(-1, keepdim=True)
    if tail == "bucket":
        assert batch.teacher is not None
        others = math.log(max(batch.teacher.vocab_size - ids.shape[1], 1))
        logmass = others + (logmass - others) / temperature  # as if spread evenly
        total = torch.logaddexp(total, logmass)
    slots = Sparse(ids.clamp_max(vocab_size - 1), (logweights - total).exp(), logprobs / temperature - total)
    return Bucket(slots, (logmass - total)[:, 0]) if tail == "bucket" else slots
