"""How a run's ranks share its student: not at all, as copies under DDP, or as shards under FSDP2.

Losses are already divided by the whole step's counts, so the ranks' gradients must add up. Both of torch's engines
average them, which a factor on the loss undoes.
"""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from teachercache.model.packed import PackedModel
from teachercache.runtime.memory import out_of_memory_as
from teachercache.runtime.ranks import Ranks

_T = TypeVar("_T")
_IN_STEP = (
    "A rank ran out of memory in a pass that the others take part in, so it cannot try a smaller one alone. "
    "Run the same command with a lower --micro-batch-tokens or with --gradient-checkpointing; it resumes."
)


class Learnt(nn.ModuleList):
    """All that a run learns, as the one module that an engine wraps. Calling it does some work with those modules."""

    def forward(self, work: Callable[[], _T]) -> _T:
        return work()


class Engine:
    """One rank."""

    sharded = False  # if so, every rank must make the same passes

    def run(self, work: Callable[[], _T]) -> _T:
        """Do one pass, or several, without gradient."""
        return work()

    def learn(self, forward: Callable[[], Tensor], last: bool = False) -> Tensor:
        """Add to the gradient that of the first value that `forward` gives. After the `last` pass, it is all ranks'."""
        values = forward()
        values[0].backward()
        return values.detach()

    def finish(self) -> None:
        """Sum the ranks' gradients, if no pass was the last."""


class Replicated(Engine):
    """Each rank has the whole student. Only a step's last pass goes through DDP, which sums gradients as they come."""

    def __init__(self, learnt: Learnt, ranks: Ranks, fixed_gradients: bool) -> None:
        self._ranks, self._summed = ranks, False
        self._parameters = [parameter for parameter in learnt.parameters() if parameter.requires_grad]
        self._ddp = DistributedDataParallel(
            learnt, forward_sync_buffers=False, gradient_as_bucket_view=not fixed_gradients
        )

    def learn(self, forward: Callable[[], Tensor], last: bool = False) -> Tensor:
        if not last:
            return _backward(forward(), self._ranks)
        self._summed = True
        with out_of_memory_as(_IN_STEP):
            return _backward(self._ddp(lambda: reaching(forward(), self._parameters)), self._ranks)

    def finish(self) -> None:
        if not self._summed:
            self.learn(lambda: torch.zeros(1, device=self._ranks.device), last=True)
        self._summed = False


class Sharded(Engine):
    """Each rank has a slice of every weight, and gathers one block at a time. The embeddings and the head stay
    gathered throughout a pass, since the fused loss reads the head's weight itself.
    """

    sharded = True

    def __init__(self, learnt: Learnt, student: PackedModel, ranks: Ranks, dtype: torch.dtype) -> None:
        self._ranks, mesh = ranks, init_device_mesh(ranks.device.type, (ranks.count,))
        # Autocast's own copies of the weights would be kept, whole, until the backward pass.
        policy = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, output_dtype=torch.float32)
        for block in reversed(student.blocks):  # inner ones first
            fully_shard(block, mesh=mesh, mp_policy=policy, reshard_after_forward=True)
        self._root: Any = fully_shard(learnt, mesh=mesh, reshard_after_forward=False)
        self._root.set_reduce_scatter_unused_params(True)

    def run(self, work: Callable[[], _T]) -> _T:
        with out_of_memory_as(_IN_STEP), torch.no_grad():
            result: _T = self._root(work)
        self._root.reshard()
        return result

    def learn(self, forward: Callable[[], Tensor], last: bool = False) -> Tensor:
        with out_of_memory_as(_IN_STEP):
            return _backward(self._root(forward), self._ranks)


def _backward(values: Tensor, ranks: Ranks) -> Tensor:
    (values[0] * ranks.count).backward()
    return values.detach()


def reaching(values: Tensor, parameters: Iterable[Tensor]) -> Tensor:
    """Make a backward pass visit every parameter, at no cost. DDP waits for each, whether a rank used it or not."""
    return _Reaching.apply(values, *parameters)


class _Reaching(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, *parameters: Tensor) -> Tensor:
        ctx.parameters = len(parameters)
        return values.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, *[None] * ctx.parameters
