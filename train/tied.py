"""The gradient of an embedding that shares its weight with the head.

Autograd puts a batch's few rows into a matrix of zeros, and adds that to the head's gradient in yet another matrix.
For GPT-2 each is 154 MB of fresh memory at every step.
"""

from typing import Any

import torch
from torch import Tensor, nn

from teachercache.packed import PackedModel


def add_tied_rows_in_place(student: PackedModel) -> None:
    """From now on `backward` adds those rows straight to `.grad`. `torch.autograd.grad` would miss them."""
    embedding = student.model.get_input_embeddings()
    weight = student.head.weight
    if type(embedding) is not nn.Embedding or embedding.weight is not weight or embedding.padding_idx is not None:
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
