"""The optimiser of a run: AdamW, or Muon on the hidden matrices and AdamW on the rest."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from teachercache.train.optim.muon import Muon, hidden_matrices
from teachercache.train.train_options import OptimizerOptions


class Optimizer:
    """`parameters` are all that is learnt, of `model` and beside it. `dtype` is that of Muon's matmuls."""

    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        config: OptimizerOptions,
        model: PreTrainedModel,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self.parameters, self._max_grad_norm = parameters, config.max_grad_norm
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
