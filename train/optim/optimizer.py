"""A run's learning rate, and its optimiser: AdamW, or Muon on the hidden matrices and AdamW on the rest."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from teachercache.runtime.launch import launched
from teachercache.runtime.shards import own_slice
from teachercache.train.optim.muon import Muon, hidden_matrices
from teachercache.train.train_options import OptimizerOptions


def learning_rate(config: OptimizerOptions, step: int, steps: int, start: int = 0) -> float:
    """The rate at a step, counted from 1, of a schedule that runs from after step `start` to step `steps`.

    A decay reaches 0 one step after the last, so that no step is wasted.
    """
    step -= start
    steps -= start
    warmup = max(config.warmup * steps, 1)
    rate = config.lr * min(1, step / max(warmup, config.warmup_steps))
    if config.schedule == "constant":
        return rate
    peak = max(warmup, (1 - config.cooldown) * steps) if config.schedule == "wsd" else warmup
    left = min(1, (steps + 1 - step) / (steps + 1 - peak))
    return rate * (math.sin(left * math.pi / 2) ** 2 if config.schedule == "cosine" else left)


@torch.no_grad()
def dither(parameters: Iterable[Tensor]) -> None:
    """Move each fp32 weight of a bf16 checkpoint to a random place among the values that round to it.

    Otherwise all of them start in the middle of their rounding steps, which are far wider than an update. A pass in
    bf16 would see none of the first updates, and keep asking for more while the fp32 weights overshoot. From random
    places, the right share of them round to their neighbours, so that bf16 sees each update on average.
    """
    for number, parameter in enumerate(parameters):
        weights = own_slice(parameter.detach())
        if weights.ndim > 1 and torch.equal(weights, weights.bfloat16().float()):
            shard = launched().rank if weights.shape != parameter.shape else 0  # replicas must draw alike
            generator = torch.Generator().manual_seed(number * 2**20 + shard)
            offsets = torch.randint(1 - 2**15, 2**15, weights.shape, dtype=torch.int32, generator=generator)
            weights.view(torch.int32).add_(offsets.to(weights.device) * (weights != 0))


class Optimizer:
    """`parameters` are all that is learnt, of `model` and beside it. `dtype` is that of Muon's matmuls."""

    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        config: OptimizerOptions,
        model: PreTrainedModel,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self.parameters = parameters
        self._max_grad_norm = config.max_grad_norm
        self._names: dict[Tensor, str] = {parameter: name for name, parameter in parameters.items()}
        hidden = hidden_matrices(model) if config.optimizer == "muon" else set()
        by_decay = defaultdict(list)
        for parameter in parameters.values():
            if parameter not in hidden:
                spared = config.weight_decay_on == "matrices" and parameter.ndim < 2
                by_decay[0.0 if spared else config.weight_decay].append(parameter)
        self._parts: list[torch.optim.Optimizer] = [
            torch.optim.AdamW(group, config.lr, weight_decay=decay, fused=True) for decay, group in by_decay.items()
        ]
        if matrices := [parameter for parameter in parameters.values() if parameter in hidden]:
            self._parts.append(Muon(matrices, config.lr, config.weight_decay, dtype))

    @property
    def has_state(self) -> bool:
        return any(part.state for part in self._parts)

    def step(self, rate: float) -> None:
        """Clip and apply the gradients."""
        if self._max_grad_norm is not None:
            nn.utils.clip_grad_norm_(self.parameters.values(), self._max_grad_norm)
        for part in self._parts:
            part.param_groups[0]["lr"] = rate
            part.step()

    def clear(self, keep_buffers: bool) -> None:
        """Clear the gradients. A CUDA graph needs their buffers kept."""
        for part in self._parts:
            part.zero_grad(set_to_none=not keep_buffers)

    def moments(self) -> dict[str, Tensor]:
        """The optimiser's state, as PARAMETER/MOMENT."""
        return {
            f"{self._names[parameter]}/{moment}": tensor
            for part in self._parts
            for parameter, state in part.state.items()
            for moment, tensor in state.items()
        }

    def restore(self, moments: Mapping[str, Tensor]) -> None:
        saved: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in moments.items():
            name, _, moment = key.rpartition("/")
            saved[name][moment] = tensor
        for part in self._parts:
            names = [self._names[parameter] for parameter in part.param_groups[0]["params"]]
            state = {index: saved[name] for index, name in enumerate(names) if name in saved}
            part.load_state_dict(part.state_dict() | {"state": state})
