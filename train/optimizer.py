"""A run's learning rate, and its optimiser: AdamW, or Muon on the hidden matrices and AdamW on the rest."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from teachercache.runtime.launch import launched
from teachercache.runtime.ranks import own_slice, sliced_like, whole
from teachercache.train.train_options import OptimizerOptions

MOMENTUM = 0.95
ITERATIONS = 5
QUINTIC = (3.4445, -4.7750, 2.0315)  # torch's coefficients
ADAMW_RMS = 0.2  # of a typical AdamW update, in units of the rate


def hidden_matrices(model: PreTrainedModel) -> set[Tensor]:
    """The weights of all linear layers but the head."""
    weights = {module.weight for module in model.modules() if isinstance(module, nn.Linear | Conv1D)}
    return weights - {model.get_output_embeddings().weight}


def orthogonalise(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """Bring a matrix's singular values near 1 by Newton-Schulz. With sides m ≤ n it takes 10m²(2n + m) FLOPs."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalise(matrix.T, dtype).T
    a, b, c = QUINTIC
    x = (matrix / matrix.norm().clamp_min(1e-7)).to(dtype).contiguous()
    for _ in range(ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Muon(torch.optim.Optimizer):
    """Momentum whose update is made nearly orthogonal, and scaled to the size of AdamW's so that one rate suits both.

    It follows `torch.optim.Muon` with `adjust_lr_fn="match_rms_adamw"`. That class always multiplies in bf16, which a
    CPU without bf16 instructions emulates many times slower than fp32.

    The scale is the same for a matrix and its transpose, so GPT-2's Conv1D, which is stored transposed, trains like
    a Linear.
    """

    def __init__(self, matrices: Iterable[Tensor], lr: float, weight_decay: float, dtype: torch.dtype) -> None:
        super().__init__(matrices, {"lr": lr, "weight_decay": weight_decay})
        self._dtype = dtype

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        [group] = self.param_groups
        for matrix in group["params"]:
            if matrix.grad is None:
                continue
            state = self.state[matrix]
            if not state:
                state["momentum"] = torch.zeros_like(matrix)
            momentum = state["momentum"].lerp_(matrix.grad, 1 - MOMENTUM)
            look_ahead = whole(matrix.grad.lerp(momentum, MOMENTUM))  # Nesterov's
            update = sliced_like(matrix, orthogonalise(look_ahead, self._dtype))
            matrix.mul_(1 - group["lr"] * group["weight_decay"])
            matrix.add_(update, alpha=-group["lr"] * ADAMW_RMS * math.sqrt(max(matrix.shape)))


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
