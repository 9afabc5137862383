"""Copies between the host and a CUDA device that make neither wait for the other. Elsewhere they are plain copies."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor


def pinned(tensor: Tensor, device: torch.device) -> Tensor:
    """The tensor in pinned memory, if an asynchronous copy to `device` needs that."""
    return tensor.pin_memory() if device.type == "cuda" and tensor.is_cpu else tensor


def send(tensor: Tensor, device: torch.device) -> Tensor:
    return pinned(tensor, device).to(device, non_blocking=device.type == "cuda")


def fetch(tensors: Mapping[str, Tensor]) -> Callable[[], dict[str, Tensor]]:
    """Start copying to the host. The result waits for these copies, and not for work that is queued after them."""
    copies = {name: tensor.to("cpu", non_blocking=tensor.is_cuda) for name, tensor in tensors.items()}
    devices = {tensor.device for tensor in tensors.values() if tensor.is_cuda}
    events = [torch.cuda.current_stream(device).record_event() for device in devices]

    def wait() -> dict[str, Tensor]:
        for event in events:
            event.synchronize()
        return copies

    return wait
