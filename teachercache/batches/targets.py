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
from torch.nn import functional as F

from teachercache.batches.batch import Batch
from teachercache.batches.hidden_codes import unpack
from teachercache.errors import TeacherCacheError

Tail = Literal["auto", "exact", "smooth", "sampled", "bucket", "drop"]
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


class Shortlist(NamedTuple):
    """The tokens of a sampled softmax. They include every token that the targets store."""

    ids: Tensor  # (S,) ascending
    logweights: Tensor  # (S,) the log of how many tokens each stands for
    vocab_size: int  # of the student

    def places(self, ids: Tensor) -> Tensor:
        """Where these tokens stand in the list. One that the student lacks is past its end."""
        places = self.ids.new_full((self.vocab_size + 1,), len(self.ids))
        places[self.ids] = torch.arange(len(self.ids), device=ids.device)
        return places[ids.clamp_max(self.vocab_size)]


def best_tail(batch: Batch) -> Tail:
    if batch.hidden is not None or batch.hidden_codes is not None:
        return "exact" if batch.hidden is not None else "smooth"
    return "sampled" if batch.tail_ids is not None and batch.tail_ids.shape[-1] > 0 else "bucket"


def teacher_target(
    batch: Batch, positions: Tensor | slice, vocab: int | Shortlist, temperature: float = 1.0, tail: Tail = "auto"
) -> Target:
    """The target at some positions of a batch, for a student whose logits are `vocab` wide, or are of that shortlist.

    A narrower student lacks only the teacher's padding rows; the target is renormalised without them.
    """
    tail = best_tail(batch) if tail == "auto" else tail
    width = vocab if isinstance(vocab, int) else len(vocab.ids)

    def take(field: Tensor | None) -> Tensor:
        if field is None or batch.teacher is None:
            raise TeacherCacheError(
                "The batch lacks the teacher's logits in the form that this loss needs. Let the loader read them, "
                "and build the cache with --exact for an exact tail, or with --hidden-bits 8 for a smooth one."
            )
        return field[0, positions]

    def columns(field: Tensor | None) -> Tensor:
        return take(field) if isinstance(vocab, int) else vocab.places(take(field))

    if tail == "exact":
        return _dense(_logits(batch, take(batch.hidden), vocab), temperature)
    ids = columns(batch.top_ids)
    logprobs = take(batch.top_logprobs).clamp_min(LOG_ZERO)
    logmass = take(batch.tail_logmass).clamp_min(LOG_ZERO)[:, None]
    assert batch.teacher is not None
    if tail == "smooth":
        logits = _logits(batch, unpack(take(batch.hidden_codes), batch.teacher.hidden_bits), vocab)
        if (vocab if isinstance(vocab, int) else vocab.vocab_size) < batch.teacher.vocab_size:
            logits = F.pad(logits, (0, 1), value=LOG_ZERO)  # a column for the tokens that the student lacks
            ids = ids.clamp_max(width)
        total = torch.logaddexp(logprobs.logsumexp(-1, keepdim=True), logmass)
        torch.log_softmax(logits.scatter_(1, ids, LOG_ZERO), -1, out=logits)
        whole = logits.add_(logmass - total).scatter_(1, ids, logprobs - total)
        return Dense(whole) if temperature == 1 and whole.shape[1] <= width else _dense(whole[:, :width], temperature)

    logweights = logprobs
    if tail == "sampled":
        drawn = take(batch.tail_logprobs).clamp_min(LOG_ZERO)
        # max(p, τ), scaled to the tail's known mass: a slight bias that makes the weights sum to 1.
        estimate = torch.maximum(drawn, take(batch.tail_threshold)[:, None]).log_softmax(-1) + logmass
        ids = torch.cat([ids, columns(batch.tail_ids)], 1)
        logweights = torch.cat([logprobs, estimate], 1)
        logprobs = torch.cat([logprobs, drawn], 1)
    # A slot stands for weight / p tokens like itself, each of which weighs p^(1/T) at temperature T.
    logweights = (logweights - logprobs + logprobs / temperature).masked_fill(ids >= width, -torch.inf)
    total = logweights.logsumexp(-1, keepdim=True)
    if tail == "bucket":
        others = math.log(max(batch.teacher.vocab_size - ids.shape[1], 1))
        logmass = others + (logmass - others) / temperature  # as if spread evenly
        total = torch.logaddexp(total, logmass)
    slots = Sparse(ids.clamp_max(width - 1), (logweights - total).exp(), logprobs / temperature - total)
    return Bucket(slots, (logmass - total)[:, 0]) if tail == "bucket" else slots


def _logits(batch: Batch, states: Tensor, vocab: int | Shortlist) -> Tensor:
    """The teacher's logits for the student's columns, as far as it has those tokens."""
    assert batch.head is not None and batch.teacher is not None
    if isinstance(vocab, int):
        return batch.head.logits(states)[:, :vocab].contiguous()
    known = vocab.ids < batch.teacher.vocab_size
    return batch.head.rows(vocab.ids[known]).logits(states).add_(vocab.logweights[known])


def _dense(logits: Tensor, temperature: float) -> Dense:
    return Dense((logits if temperature == 1 else logits.div_(temperature)).log_softmax(-1).clamp_min_(LOG_ZERO))
