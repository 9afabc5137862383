"""The gradient of an embedding that shares its weight with the head.

Autograd puts a batch's few rows into a matrix of zeros, and adds that to the head's gradient in yet another matrix.
For GPT-2 each is 154 MB of fresh memory at every step.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from teachercache.model.cpu import tricks_enabled


def add_tied_rows_in_place(model: PreTrainedModel) -> None:
    """Make `backward` add those rows straight to `.grad`, which `torch.autograd.grad` would miss."""
    embedding = model.get_input_embeddings()
    weight = model.get_output_embeddings().weight
    if not (tricks_enabled() and weight.is_cpu and type(embedding) is nn.Embedding and embedding.weight is weight):
        return
    if embedding.padding_idx is not None or embedding.scale_grad_by_freq or embedding.sparse:
        return

    def divert(_: nn.Module, arguments: tuple[Any, ...], rows: Tensor) -> Tensor:
        if not rows.requires_grad or not arguments:
            return rows

        def add(gradient: Tensor) -> None:
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
            weight.grad.index_add_(0, arguments[0].flatten(), gradient.flatten(0, -2))

        leaf = rows.detach().requires_grad_()
        leaf.register_hook(add)
        return leaf.clone()  # some models change their embeddings in place, which a leaf forbids

    embedding.register_forward_hook(divert)
