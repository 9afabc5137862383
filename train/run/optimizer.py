"""The optimiser, and its learning rate as a pure function of the step."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from teachercache.train.train_options import OptimizerOptions


def learning_rate(config: OptimizerOptions, step: int, steps: int) -> float:
    """The rate at a step, counted from 1, of a run of `steps`."""
    return config.lr * min(1, step / max(config.warmup * steps, 1))


class Optimizer:
    def __init__(self, parameters: Mapping[str, nn.Parameter], config: OptimizerOptions) -> None:
        self.parameters, self._max_grad_norm = parameters, config.max_grad_norm
        self._adamw = torch.optim.AdamW(parameters.values(), config.lr, weight_decay=config.weight_decay, fused=True)

    def step(self, rate: float, keep_buffers: bool) -> None:
        """Clip, apply and clear the gradients. A CUDA graph needs their buffers kept."""
        if self._max_grad_norm is not None:
            nn.utils.clip_grad_norm_(self.parameters.values(), self._max_grad_norm)
        self._adamw.param_groups[0]["lr"] = rate
        self._adamw.step()
        self._adamw.zero_grad(set_to_none=not keep_buffers)

    def moments(self) -> dict[str, Tensor]:
        """The optimiser's state, as PARAMETER/MOMENT."""
        return {
            f"{name}/{moment}": tensor
            for name, parameter in self.parameters.items()
            for moment, tensor in self._adamw.state.get(parameter, {}).items()
        }

    def restore(self, moments: Mapping[str, Tensor]) -> None:
        index = {name: i for i, name in enumerate(self.parameters)}
        state: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in moments.items():
            name, _, moment = key.rpartition("/")
            state[index[name]][moment] = tensor.clone()  # not a view of the file, which will be pruned
        self._adamw.load_state_dict(self._adamw.state_dict() | {"state": state})
