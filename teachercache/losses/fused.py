"""The head and the token losses as one operation, a chunk of tokens at a time.

The gradient of CE and of the forward KL by the logits is softmax minus target, and the other divergences have closed
forms too. So each chunk's logits become its gradient in place during the forward pass, and no (tokens, vocabulary)
tensor outlives its chunk.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from teachercache.batches.targets import Bucket, Dense, Sparse, Target
from teachercache.losses.divergences import Divergence, reverse_kl
from teachercache.model.cpu.matmul import aligned, linear, slabs
from teachercache.model.head import Head
from teachercache.runtime.fast_paths import agree, noise, trusted

FUSED_LOSS = "the fused loss"

# A chunk's (C,) CE and KL, its (C, V) gradient by the logits, and that gradient's (C, 1) factor, which saves a pass if
# it goes on the narrow matrices.
_Outcome = tuple[Tensor, Tensor, Tensor, Tensor]


@dataclass(frozen=True)
class TokenLoss:
    """Σ ce_weights · CE + Σ kl_weights · KL, over T tokens. The KL is taken at the temperature."""

    labels: Tensor  # (T,)
    ce_weights: Tensor  # (T,)
    kl_weights: Tensor  # (T,)
    target: Callable[[slice], Target] | None  # None for no KL
    temperature: float = 1.0
    divergence: Divergence | None = None  # in place of the forward KL; its targets must be dense

    def dense(self, logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The formula itself, on whole (T, V) logits: the total, and each token's CE and KL."""
        ce = torch.nn.functional.cross_entropy(logits, self.labels, reduction="none")
        kl = torch.zeros_like(ce)
        if self.target is not None:
            target = self.target(slice(None))
            log_q = (logits / self.temperature).log_softmax(-1)
            if self.divergence and isinstance(target, Dense):
                kl, _ = self.divergence(target.logprobs, log_q)
            else:
                kl = target.kl(log_q)
        return self.total(ce, kl), ce, kl

    def fused(self, hidden: Tensor, head: Head, dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor, Tensor]:
        """The same from (T, d) hidden states, with the matmuls taken in `dtype`. Only the total has a gradient."""
        with torch.autocast(hidden.device.type, enabled=False):
            return _Fused.apply(hidden, head.weight, head.bias, head, self, dtype, torch.is_grad_enabled())

    def total(self, ce: Tensor, kl: Tensor) -> Tensor:
        return (self.ce_weights * ce + self.kl_weights * kl).sum()

    def gradient_scale(self, run: slice) -> tuple[Tensor, Tensor]:
        """The (C, 1) weight of these tokens' gradients, and the teacher's share in it. One that weighs 0 has none."""
        kl_scale = self.kl_weights[run, None] / self.temperature
        scale = self.ce_weights[run, None] + kl_scale
        return scale, kl_scale / scale.clamp_min(1e-30)


def can_fuse(device: torch.device, dtype: torch.dtype) -> bool:
    return trusted(FUSED_LOSS, device, partial(check_fused_loss, device, dtype), dtype)


def check_fused_loss(device: torch.device, dtype: torch.dtype) -> bool:
    """Compare the fused loss and its gradients with the formula's, for each form of target."""
    tokens = 24
    width = 32
    vocabulary = 301
    hidden = noise(tokens, width, device=device).requires_grad_()
    head = Head(noise(vocabulary, width, device=device, seed=1).div_(4).requires_grad_())
    teacher = noise(tokens, vocabulary, device=device, seed=2).mul_(3).log_softmax(-1)
    top, ids = teacher.topk(8)
    weights = torch.full((tokens,), 1 / tokens, device=device)
    sparse = TokenLoss(ids[:, 1], weights, weights, lambda run: Sparse(ids[run], top[run].softmax(-1), top[run]))
    rest = (1 - top.exp().sum(-1)).log()
    bucket = replace(sparse, target=lambda run: Bucket(Sparse(ids[run], top[run].exp(), top[run]), rest[run]))
    dense = replace(sparse, target=lambda run: Dense(teacher[run]), temperature=2.0)
    for loss in (sparse, bucket, dense, replace(dense, divergence=reverse_kl)):
        totals = loss.fused(hidden, head, dtype)[0], loss.dense(hidden @ head.weight.T)[0]
        results = ((total, *torch.autograd.grad(total, (hidden, head.weight))) for total in totals)
        if not all(agree(ours, plain, dtype) for ours, plain in zip(*results, strict=True)):
            return False
    return True


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        head: Head,
        loss: TokenLoss,
        dtype: torch.dtype,
        training: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        matrix = _operand(weight, dtype, centre=head.softcap is None)
        ce, kl = (hidden.new_zeros(len(hidden), dtype=torch.float32) for _ in range(2))
        d_hidden = torch.empty_like(hidden)
        d_weight = d_bias = None
        size = len(weight)
        for run in head.chunks(len(hidden)):
            ce[run], kl[run], gradient, scale = _chunk(hidden[run], head, matrix, loss, run, training)
            if not training:
                continue
            if ctx.needs_input_grad[2]:
                d_bias = _accumulate(d_bias, gradient[:, :size].T, scale, size)
            gradient = gradient[:, : len(matrix)].to(dtype)
            d_hidden[run] = linear(gradient, matrix.T) * scale
            if ctx.needs_input_grad[1]:
                d_weight = _accumulate(d_weight, gradient.T, (hidden[run] * scale).to(dtype), size)
        ctx.gradients = d_hidden, d_weight, None if d_bias is None else d_bias[:, 0]
        ctx.mark_non_differentiable(ce, kl)
        return loss.total(ce, kl), ce, kl

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_total: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.gradients is None:
            raise RuntimeError("The fused loss gives its gradients away, so it allows only one backward pass.")
        gradients = ctx.gradients
        ctx.gradients = None  # with no other owner, autograd need not copy them
        return *(None if gradient is None else gradient.mul_(d_total) for gradient in gradients), *[None] * 4


def _chunk(hidden: Tensor, head: Head, matrix: Tensor, loss: TokenLoss, run: slice, training: bool) -> _Outcome:
    target = loss.target and loss.target(run)
    is_plain = head.bias is None and head.scale == 1 and head.softcap is None and loss.temperature == 1
    if is_plain and matrix.dtype != torch.float32 and isinstance(target, Sparse | None):
        return _narrow_chunk(head.aligned_logits(hidden, matrix, matrix.dtype), target, loss, run)
    logits = head.aligned_logits(hidden, matrix)
    slope = 1 - (logits / head.softcap).clamp_min_(-1).square_() if head.softcap and training else None
    ce, kl, gradient, scale = (_divergence_chunk if loss.divergence else _kl_chunk)(logits, target, loss, run, training)
    return ce, kl, gradient if slope is None else gradient.mul_(slope), scale * head.scale


def _narrow_chunk(logits: Tensor, target: Sparse | None, loss: TokenLoss, run: slice) -> _Outcome:
    """As `_kl_chunk`, on logits that stay in bf16. That moves a fifth of the bytes, which is what a GPU waits for.

    At the tokens that the targets name, the gradient is a small difference of large numbers, so those are in fp32. If
    all of them underflow, which takes a loss of 85, the loss is understated and the gradient is still right.
    """
    labels = loss.labels[run, None]
    ids = torch.cat([labels, target.ids], 1) if target else labels
    places = torch.searchsorted(ids.sort().values, ids)  # the same for a token that is named twice

    def summed_by_token(values: Tensor) -> Tensor:
        return torch.zeros_like(values).scatter_add_(1, places, values).gather(1, places)

    # On a CPU, `gather` and `scatter_` would each copy all of the logits to fp32.
    cells = torch.arange(len(ids), device=ids.device)[:, None], ids
    named = logits[cells].float()
    copies = summed_by_token(torch.ones_like(named))
    q = torch.softmax(logits, -1, out=logits)
    mass = (q[cells] / copies).sum(-1, True).clamp_min(1e-37)
    rest = q.index_put_(cells, q.new_zeros(())).sum(-1, True)
    log_q = named - (named - copies.log()).logsumexp(-1, True) - (rest / mass).log1p()
    scale, share = loss.gradient_scale(run)
    wanted = torch.cat([1 - share, share * target.weights], 1) if target else 1 - share
    q[cells] = (log_q.exp() - summed_by_token(wanted)).to(q.dtype)
    return -log_q[:, 0], target.kl_of_slots(log_q[:, 1:]) if target else torch.zeros_like(log_q[:, 0]), q, scale


def _kl_chunk(logits: Tensor, target: Target | None, loss: TokenLoss, run: slice, training: bool) -> _Outcome:
    """The outcome of (C, V) logits, which are overwritten with the gradient."""
    labels = loss.labels[run, None]
    temperature = loss.temperature
    tempered = (logits / temperature).log_softmax(-1) if target and temperature != 1 else None
    if tempered is None and (target is None or isinstance(target, Sparse)):
        # Only a few log-probabilities are wanted, so one exponential of each logit does. The likeliest token's
        # probability cannot underflow, and gives the normaliser.
        wanted = logits.gather(1, torch.cat([labels, target.ids], 1) if target else labels) - logits.amax(-1, True)
        q = torch.softmax(logits, -1, out=logits)
        wanted += q.amax(-1, True).log()
        ce = -wanted[:, 0]
        kl = target.kl_of_slots(wanted[:, 1:]) if target else torch.zeros_like(wanted[:, 0])
    else:
        assert target is not None
        log_q = torch.log_softmax(logits, -1, out=logits)
        ce = -log_q.gather(1, labels)[:, 0]
        kl = target.kl(log_q if tempered is None else tempered)
        q = log_q.exp_() if training else log_q
    scale, share = loss.gradient_scale(run)
    if training:
        if target and tempered is None:
            target.subtract_(q, share)
        elif target and tempered is not None:
            target.subtract_(tempered.exp_(), torch.ones_like(share))
            q.lerp_(tempered, share)
        q.scatter_add_(1, labels, share - 1)
    return ce, kl, q, scale


def _divergence_chunk(logits: Tensor, target: Target | None, loss: TokenLoss, run: slice, training: bool) -> _Outcome:
    """As `_kl_chunk`, for a divergence other than the forward KL."""
    labels = loss.labels[run, None]
    assert loss.divergence and isinstance(target, Dense)
    divergence, gradient = loss.divergence(target.logprobs, (logits / loss.temperature).log_softmax(-1))
    log_q = torch.log_softmax(logits, -1, out=logits)
    ce = -log_q.gather(1, labels)[:, 0]
    weights = loss.ce_weights[run, None]
    if training:
        gradient.mul_(loss.kl_weights[run, None] / loss.temperature)
        gradient.addcmul_(log_q.exp_(), weights).scatter_add_(1, labels, -weights)
    return ce, divergence, gradient, torch.ones_like(weights)


def _operand(weight: Tensor, dtype: torch.dtype, centre: bool) -> Tensor:
    """The weight in `dtype`. A copy gets spare rows, since tensor cores need a round number of them.

    GPT-2's logits lie near -100, where bf16 moves in steps of 0.5. Taking the mean row out of the head brings them
    to around 0 and changes no softmax.
    """
    if weight.dtype == dtype:
        return weight
    matrix = weight.new_empty(aligned(len(weight)), weight.shape[1], dtype=dtype)
    mean = weight.mean(0) if centre else 0
    for rows in slabs(weight):
        torch.sub(weight[rows], mean, out=matrix[rows])
    matrix[len(weight) :].zero_()
    return matrix


def _accumulate(total: Tensor | None, left: Tensor, right: Tensor, rows: int) -> Tensor:
    """total + (left · right)[:rows] in fp32. On a CPU it makes no temporary of the head's size."""
    if left.dtype == torch.float32:
        return linear(left, right.T) if total is None else total.addmm_(left, right)
    add = Tensor.copy_ if total is None else Tensor.add_
    total = left.new_empty(rows, right.shape[1], dtype=torch.float32) if total is None else total
    for slab in slabs(total):  # each is multiplied with a round number of rows, which tensor cores need
        add(total[slab], (left[slab.start : aligned(slab.stop)] @ right)[: slab.stop - slab.start])
    return total
