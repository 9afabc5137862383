"""Tensors of which each rank may hold only a slice, as under FSDP. Others pass through these functions unchanged."""

from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor


def whole(tensor: Tensor) -> Tensor:
    """Gather the slices. Every rank must call it."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def own_slice(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def sliced_like(model: Tensor, tensor: Tensor) -> Tensor:
    """Cut a tensor that every rank has whole as `model` is cut."""
    if not isinstance(model, DTensor):
        return tensor
    return distribute_tensor(tensor.to(model.device), model.device_mesh, model.placements, src_data_rank=None)
