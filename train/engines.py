"""How a run's ranks share its student: not at all, as copies under DDP, or as shards under FSDP2.

Losses are already divided by the whole step's counts, so the ranks' gradients must add up. Both of torch's engines
average them, which the trainer undoes with a factor on the loss.
"""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from inspect import signature
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from teachercache.model.packed import PackedModel
from teachercache.runtime.memory import out_of_memory_as
from teachercache.runtime.ranks import Ranks

_T = TypeVar("_T")
_NO_RETRY = (
    "A rank ran out of memory in a pass that the others take part in, so it cannot try a smaller one alone. "
    "Run the same command with a lower --micro-batch-tokens or with --gradient-checkpointing; it resumes."
)


class TrainableModules(nn.Module):
    """All that a run trains, as the one module that an engine wraps. Calling it does some work with those modules."""

    def __init__(self, parts: Iterable[nn.Module]) -> None:
        super().__init__()
        self.parts = nn.ModuleList(parts)

    def forward(self, work: Callable[[], _T]) -> _T:
        return work()


class Engine:
    """One rank. `sync` marks a step's last pass, in which ranks may sum their gradients as these are computed."""

    sharded = False  # if so, every rank must make the same passes

    def forward(self, work: Callable[[], _T], sync: bool = False) -> _T:
        return work()

    def guarded(self, sync: bool = False) -> AbstractContextManager[None]:
        """A context for a pass. Where other ranks take part, running out of memory is an error and not a retry."""
        return out_of_memory_as(_NO_RETRY) if self.sharded else nullcontext()

    def finish_step(self) -> None:
        """Sum the ranks' gradients, if no pass has."""


class Replicated(Engine):
    """Each rank has the whole student. Only a step's last pass goes through DDP."""

    def __init__(self, modules: TrainableModules, ranks: Ranks, fixed_gradients: bool) -> None:
        self._device = ranks.device
        self._synced = False
        self._parameters = [parameter for parameter in modules.parameters() if parameter.requires_grad]
        # torch 2.11 has only the name that later releases deprecate.
        known = signature(DistributedDataParallel).parameters
        name = "forward_sync_buffers" if "forward_sync_buffers" in known else "broadcast_buffers"
        buffers: dict[str, Any] = {name: False}
        self._ddp = DistributedDataParallel(modules, gradient_as_bucket_view=not fixed_gradients, **buffers)

    def forward(self, work: Callable[[], Any], sync: bool = False) -> Any:
        if not sync:
            return work()
        self._synced = True
        return self._ddp(lambda: touch_all_parameters(work(), self._parameters))

    def guarded(self, sync: bool = False) -> AbstractContextManager[None]:
        return out_of_memory_as(_NO_RETRY) if sync else nullcontext()

    def finish_step(self) -> None:
        if not self._synced:
            with self.guarded(sync=True):
                self.forward(lambda: torch.zeros((), device=self._device), sync=True).backward()
        self._synced = False


class Sharded(Engine):
    """Each rank has a slice of every weight, and gathers one block at a time.

    The embeddings and the head stay gathered throughout a pass, since the fused loss reads the head's weight itself.
    """

    sharded = True

    def __init__(self, modules: TrainableModules, student: PackedModel, ranks: Ranks, dtype: torch.dtype) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard  # takes a second to import

        mesh = init_device_mesh(ranks.device.type, (ranks.count,))
        # Autocast's own copies of the weights would be kept, whole, until the backward pass.
        policy = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, output_dtype=torch.float32)
        for block in reversed(student.blocks):  # inner ones first
            fully_shard(block, mesh=mesh, mp_policy=policy, reshard_after_forward=True)
        self._root: Any = fully_shard(modules, mesh=mesh, reshard_after_forward=False)
        self._head = student.model.get_output_embeddings()
        self._others = modules.parts[1:]

    def forward(self, work: Callable[[], Any], sync: bool = False) -> Any:
        def work_with_every_gradient() -> Any:
            """Ranks sum the same list of gradients, and a pass with no rows or no targets does not reach these."""
            values = work()
            if not torch.is_grad_enabled():
                return values
            return values + 0 * sum(x.sum() for x in (*self._head.parameters(), *self._others.parameters()))

        result = self._root(work_with_every_gradient)
        if not torch.is_grad_enabled():  # otherwise the backward pass does it
            self._root.reshard()
        return result


def touch_all_parameters(values: Tensor, parameters: Iterable[Tensor]) -> Tensor:
    """Make a backward pass visit every parameter, at no cost. DDP waits for each, whether a rank used it or not."""
    return _Touch.apply(values, *parameters)


class _Touch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, *parameters: Tensor) -> Tensor:
        ctx.parameters = len(parameters)
        return values.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, *[None] * ctx.parameters
