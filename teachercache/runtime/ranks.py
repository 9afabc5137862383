"""The processes of a run. Without a launcher there is one, and each of these methods does nothing."""

from collections.abc import Iterable, Sequence

import torch
from accelerate import PartialState
from torch import Tensor, distributed, nn

from teachercache.runtime.devices import choose_device
from teachercache.runtime.launch import launched


class Ranks:
    def __init__(self, device: str) -> None:
        self.device, (self.index, self.count, _) = choose_device(device), launched()
        if self.count > 1:
            state = PartialState(cpu=self.device.type == "cpu")  # starts the process group
            if self.device.type != "cpu":
                self.device = state.device
            # Numbers that the host needs go between the hosts, so that none of them waits for its GPU.
            self._hosts = None if self.device.type == "cpu" else distributed.new_group(backend="gloo")

    @property
    def is_main(self) -> bool:
        return self.index == 0

    def wait(self) -> None:
        if self.count > 1:
            PartialState().wait_for_everyone()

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

    def sum_gradients(self, parameters: Iterable[nn.Parameter]) -> None:
        """Sum the ranks' gradients. DistributedDataParallel would need every rank to have a share of every step."""
        if self.count == 1:
            return
        parameters = list(parameters)
        used = self.sum([parameter.grad is not None for parameter in parameters])
        pending = []
        for parameter in (parameter for parameter, users in zip(parameters, used, strict=True) if users):
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            pending.append(distributed.all_reduce(parameter.grad, async_op=True))
        for work in pending:
            work.wait()
