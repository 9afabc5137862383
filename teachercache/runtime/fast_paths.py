"""No fast path is trusted until it has matched the plain one on this device."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from teachercache.errors import gist
from teachercache.runtime.terminal import say

_verdicts: dict[Hashable, bool] = {}


def trusted(name: str, device: torch.device, check: Callable[[], bool], key: Hashable = ()) -> bool:
    """As `passes`, but the check runs only once in a process for each name, device and key."""
    if (name, device, key) not in _verdicts:
        _verdicts[name, device, key] = passes(name, device, check)
    return _verdicts[name, device, key]


def passes(name: str, device: torch.device, check: Callable[[], bool]) -> bool:
    """Whether a fast path may be used. If not, one line says why."""
    if fault := fault_of(device, check):
        say(f"Warning: going on without {name} on {device}: {fault}.")
    return fault is None


def fault_of(device: torch.device, check: Callable[[], bool]) -> str | None:
    """Run a check, clear of the caller's autocast, gradient mode and gradient checkpointing."""
    try:
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast(device.type, enabled=False),
            saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
        ):
            return None if check() else "its results differ from the plain path's"
    except Exception as error:  # a kernel that is missing or broken can fail in any way
        return f"it failed with {type(error).__name__} ({gist(error)})"


def agree(ours: Tensor, plain: Tensor, dtype: torch.dtype) -> bool:
    """Whether two results are equal to within the rounding of `dtype`, or of TF32. NaN agrees with nothing."""
    tolerance = 5e-3 if dtype == torch.float32 else 5e-2
    return bool((ours.float() - plain.float()).norm() <= tolerance * plain.float().norm())


def noise(*shape: int, device: torch.device, seed: int = 0) -> Tensor:
    """Normal values for a check, drawn without disturbing a run's generators."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device)
