"""The losses of Yamakoshi et al. (2025), as functions of a student's output and a batch."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from teachercache.batches.batch import NO_TARGET, Batch
from teachercache.batches.loader import SequenceSource
from teachercache.batches.targets import Shortlist, Target, best_tail, teacher_target
from teachercache.errors import TeacherCacheError
from teachercache.losses.attention_loss import squared_error
from teachercache.losses.divergences import DIVERGENCES
from teachercache.losses.fused import TokenLoss, can_fuse
from teachercache.losses.loss_options import LossConfig
from teachercache.losses.sampled_softmax import sampled_loss
from teachercache.model.layouts import cell_positions
from teachercache.model.packed import Output

_METRICS = {"forward": "logit_kl", "reverse": "logit_reverse_kl", "jsd": "logit_jsd"}


class Counts(NamedTuple):
    """What the losses are averaged over. Those of a whole step make the losses of its micro-batches add up.

    Each is a number, or in a CUDA graph a scalar tensor.
    """

    tokens: Any
    sentences: Any
    cells: Any

    @classmethod
    def of(cls, batch: Batch) -> "Counts":
        counted = batch.labels != NO_TARGET
        return cls(int(counted.sum()), len(batch.lengths), int((batch.position_ids[counted] + 1).sum()))


class Losses(NamedTuple):
    """The loss and its terms, as scalars. Only `loss` has a gradient, and a term that is not in use is None."""

    loss: Tensor
    ce: Tensor
    logit_kl: Tensor | None  # the divergence that the config names
    attention_loss: Tensor | None


def term_names(config: LossConfig) -> list[str]:
    """The names, as metrics, of the fields of `Losses` that are in use."""
    used = {_METRICS[config.divergence]: config.uses_logits, "attention_loss": config.uses_attention}
    return ["loss", "ce", *(name for name in used if used[name])]


def distillation_loss(
    output: Any, batch: Batch, config: LossConfig | None = None, whole: Batch | Counts | None = None
) -> Losses:
    """α · CE + α · T² · divergence + α · attention loss, with the terms that `config.kd` names.

    `output` comes from a `PackedModel`, and then the head is fused with the loss, or from a plain Hugging Face model.
    `whole` is the batch that this one was split from, if any: the losses of its pieces then add up to its own.
    """
    config = config or LossConfig()
    config.check_divergence(batch.hidden is not None, "the batch")
    config.check_sampled_softmax()
    counts = whole if isinstance(whole, Counts) else Counts.of(whole or batch)
    counts = Counts(*(n.clamp_min(1) if isinstance(n, Tensor) else max(n, 1) for n in counts))
    loss, ce, kl = _token_losses(output, batch, config, counts)
    if not config.uses_attention:
        return Losses(loss, ce, kl, None)
    attention = _attention_loss(output, batch, config, counts)
    return Losses(loss + config.alpha_attention * attention, ce, kl, attention.detach())


def _token_losses(
    output: Any, batch: Batch, config: LossConfig, counts: Counts
) -> tuple[Tensor, Tensor, Tensor | None]:
    counted = batch.labels[0] != NO_TARGET
    ce_shares = kl_shares = counted / counts.tokens
    if config.kl_average == "sentences":
        sequence = (batch.position_ids[0] == 0).cumsum(0) - 1
        sizes = torch.zeros_like(sequence).scatter_add_(0, sequence, counted.long())[sequence]
        kl_shares = counted / (sizes.clamp_min(1) * counts.sentences)
    # Leaving out the positions without a target saves their logits, but a GPU would have to stop and count them.
    skips = counted.is_cpu and batch.padded_cells is None
    positions = counted.nonzero()[:, 0] if skips else torch.arange(len(counted), device=counted.device)
    ce_shares = ce_shares[positions]
    kl_shares = kl_shares[positions]
    labels = batch.labels[0, positions].clamp_min(0)
    packed = isinstance(output, Output)
    # The factor T² keeps the KL's gradient about as large at any temperature (Hinton et al., 2015).
    kl_weight = config.alpha_logits * config.temperature**2 if config.uses_logits else 0

    def loss_at(some: slice, vocab: int | Shortlist) -> TokenLoss:
        def target(run: slice) -> Target:
            return teacher_target(batch, positions[some][run], vocab, config.temperature, config.tail)

        return TokenLoss(
            labels=labels[some] if isinstance(vocab, int) else vocab.places(labels[some]),
            ce_weights=ce_shares[some] * config.alpha_ce,
            kl_weights=kl_shares[some] * kl_weight,
            target=target if config.uses_logits else None,
            temperature=config.temperature,
            divergence=DIVERGENCES.get(config.divergence) if config.uses_logits else None,
        )

    if packed and can_fuse(counted.device, output.dtype):
        hidden = output.hidden.squeeze(0).index_select(0, positions)
        head = output.head
        if config.sampled_softmax and torch.is_grad_enabled() and len(positions):
            named = torch.cat([labels[:, None], *(ids[0, positions] for ids in _stored_ids(batch, config))], 1)
            total, ce, kl = sampled_loss(loss_at, hidden, head, output.dtype, named, config.sampled_softmax)
        else:
            total, ce, kl = loss_at(slice(None), len(head.weight)).fused(hidden, head, output.dtype)
    else:
        logits = output.logits[0, positions].float()
        total, ce, kl = loss_at(slice(None), logits.shape[1]).dense(logits)
    if packed and output.router_loss is not None:
        total = total + output.router_loss * ce_shares.sum()
    return total, (ce.detach() * ce_shares).sum(), (kl.detach() * kl_shares).sum() if config.uses_logits else None


def _stored_ids(batch: Batch, config: LossConfig) -> list[Tensor]:
    """The tokens whose stored probabilities the loss uses."""
    sampled = (best_tail(batch) if config.tail == "auto" else config.tail) == "sampled"
    used = (batch.top_ids, batch.tail_ids if sampled else None) if config.uses_logits else ()
    return [ids for ids in used if ids is not None]


def _attention_loss(output: Any, batch: Batch, config: LossConfig, counts: Counts) -> Tensor:
    if batch.attention is None:
        raise TeacherCacheError(
            "The batch has no attention maps. Build the cache with them, and let the loader read them."
        )
    if isinstance(output, Output):
        maps = output.maps
        layers = output.layers
    else:
        query, key = cell_positions(batch.position_ids, len(batch.attention))
        maps = {layer: square[0, :, query, key].T.float() for layer, square in enumerate(output.attentions or ())}
        layers = len(maps)
    if not maps:
        raise TeacherCacheError(
            "The student's output has no attention maps. Call a PackedModel with attention=True, "
            "or a model with eager attention with output_attentions=True."
        )
    error, heads = squared_error(maps, layers, batch, config.layer_map, config.head_map)
    return error / (counts.sentences if config.attention_scale == "sum" else counts.cells * heads)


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
        states = states[states.any(1)]  # a position without a target has zeros
        self.register_buffer("mean", states.mean(0), persistent=False)
        self.register_buffer("scale", states.std(0, correction=0).clamp_min(1e-3), persistent=False)
        self.map = nn.Linear(width, states.shape[1])

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        """The error of (1, T, d) states, averaged over dimensions and summed over the positions that have a target."""
        assert batch.hidden is not None
        errors = self.map(hidden.float()) - (batch.hidden - self.mean) / self.scale
        return (errors.square().mean(-1) * (batch.labels != NO_TARGET)).sum()
