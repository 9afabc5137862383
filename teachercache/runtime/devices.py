"""Devices, their precision, and copies to and from a CUDA device that make neither side wait."""

import os
import platform
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from teachercache.errors import TeacherCacheError
from teachercache.runtime.launch import launched

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_device(name: str) -> torch.device:
    present = []  # the fastest first
    if torch.cuda.is_available():
        present += ["cuda", *(f"cuda:{i}" for i in range(torch.cuda.device_count()))]
    if torch.backends.mps.is_available():
        present.append("mps")
    present.append("cpu")
    if name != "auto" and name not in present:
        raise TeacherCacheError(f"--device {name} is not present. Choose from: auto, {', '.join(present)}.")
    device = torch.device(present[0] if name == "auto" else name)
    if device == torch.device("cuda"):  # under a launcher, each process of a machine takes its own
        device = torch.device("cuda", launched().local_rank % torch.cuda.device_count())
    if device.type == "cuda":
        torch.cuda.set_device(device)  # or pinned memory and streams would also take room on the first GPU
    return device


def has_fast_bf16(device: torch.device) -> bool:
    """Whether the device has bf16 instructions. Emulated bf16 is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    features = torch.cpu.get_capabilities()
    return device.type == "cpu" and bool(features.get("avx512_bf16") or features.get("amx_bf16"))


def autocast(device: torch.device, precision: str) -> AbstractContextManager[Any]:
    if precision == "fp32":
        return torch.autocast(device.type, enabled=False)
    return torch.autocast(device.type, DTYPES[precision])


def token_budget(device: torch.device) -> int:
    """Tokens in one forward pass: enough to keep the device busy. GPT-2 small trains in 0.9 MB a token."""
    return 8192 if device.type == "cuda" else 1024


def describe_hardware(device: torch.device) -> dict[str, Any]:
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "cpu": torch.cpu.get_capabilities().get("cpu_name") or platform.machine(),
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "platform": platform.platform(),
    }


def seed_device(device: torch.device, seed: int) -> None:
    """Seed the CPU and one device. `torch.manual_seed` is slow: it queues a call for each kind of device."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)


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
