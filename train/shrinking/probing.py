"""Runs a model with some of its parts left out, without changing it."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from teachercache.batches.batch import NO_TARGET, Batch
from teachercache.model.packed import PackedModel
from teachercache.runtime.devices import autocast, has_fast_bf16
from teachercache.train.shrinking.anatomy import find_layers

Forwards = Mapping[nn.Module, Callable[..., Any]]


class LayerProbe:
    def __init__(self, model: PreTrainedModel) -> None:
        self.packed = PackedModel(model.eval().requires_grad_(False))
        self.layers = list(find_layers(model))
        self.precision = "bf16" if has_fast_bf16(model.device) else "fp32"
        outputs: list[Any] = []
        with self.layers[0].register_forward_hook(lambda _, __, output: outputs.append(output)):
            model(input_ids=torch.ones(1, 2, dtype=torch.int64, device=model.device), use_cache=False)
        self._extras = len(outputs[0]) - 1 if isinstance(outputs[0], tuple | list) else None

    def hidden(self, batch: Batch, kept: Collection[int], forwards: Forwards | None = None) -> Tensor:
        """The (T, d) input of the head when only the `kept` layers run, and `forwards` stand in for some modules."""
        skipped = {layer: self._skip for index, layer in enumerate(self.layers) if index not in kept}
        with _replacing({**skipped, **(forwards or {})}), autocast(batch.input_ids.device, self.precision):
            return self.packed(batch).hidden[0]

    def at_targets(self, batches: Sequence[Batch], kept: Collection[int]) -> Tensor:
        """As `hidden`, for the positions that have a target."""
        return torch.cat([self.hidden(batch, kept)[batch.labels[0] != NO_TARGET] for batch in batches])

    def _skip(self, hidden_states: Tensor, *_: Any, **__: Any) -> Any:
        return hidden_states if self._extras is None else (hidden_states, *[None] * self._extras)


@contextmanager
def _replacing(forwards: Forwards) -> Iterator[None]:
    for module, forward in forwards.items():
        module.forward = forward
    try:
        yield
    finally:
        for module in forwards:
            del module.forward
