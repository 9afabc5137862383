"""The processes of a run, and tensors of which each holds a slice. With one process, all of it does nothing."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
from accelerate import PartialState
from torch import Tensor, distributed
from torch.distributed.tensor import DTensor, distribute_tensor

from teachercache.errors import TeacherCacheError
from teachercache.runtime.devices import choose_device
from teachercache.runtime.launch import launched

_T = TypeVar("_T")
PATIENCE = timedelta(hours=6)  # for a rank that is scoring or saving. NCCL would give up after ten minutes


class Ranks:
    def __init__(self, device: str) -> None:
        self.device = choose_device(device)
        self.index = launched().rank
        self.count = launched().ranks
        if self.count > 1 and self.device.type == "mps":
            raise TeacherCacheError(
                f"{self.count} ranks were started, but torch cannot join ranks on MPS. Run the command without a "
                "launcher, or pass --device cpu."
            )
        if self.count > 1:
            state = PartialState(cpu=self.device.type == "cpu")  # starts the process group
            if self.device.type != "cpu":
                self.device = state.device
            # Numbers that the host needs go between the hosts, so that none of them waits for its GPU.
            self._hosts = distributed.new_group(backend="gloo", timeout=PATIENCE)

    @property
    def is_main(self) -> bool:
        return self.index == 0

    def wait(self) -> None:
        if self.count > 1:
            distributed.barrier(self._hosts)

    def sum(self, values: Sequence[float]) -> list[float]:
        if self.count == 1:
            return list(values)
        totals = torch.tensor(values, dtype=torch.float64)
        distributed.all_reduce(totals, group=self._hosts)
        return totals.tolist()

    def sum_on_device(self, tensor: Tensor) -> Tensor:
        if self.count > 1:
            distributed.all_reduce(tensor)
        return tensor

    def gather(self, value: _T) -> list[_T]:
        """Each rank's value, in order."""
        values: list[Any] = [value] * self.count
        if self.count > 1:
            distributed.all_gather_object(values, value, self._hosts)
        return values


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
