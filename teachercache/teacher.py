"""A live teacher: what a build stores, and what `tc train --corpus` uses on the spot."""

from dataclasses import replace

import torch
from torch import Tensor
from transformers import PreTrainedModel

from teachercache.batch import Batch, TeacherShape
from teachercache.hardware import DTYPES, autocast
from teachercache.packed import PackedModel


class Teacher:
    def __init__(
        self,
        model: PreTrainedModel,
        device: torch.device,
        precision: str = "auto",
        attention_layers: tuple[int, ...] = (),
    ) -> None:
        stored = next((name for name, dtype in DTYPES.items() if dtype == model.dtype), "fp32")
        self.precision = stored if precision == "auto" else precision
        self.device = device
        # A body in another precision than its checkpoint's runs under autocast, so that its sums stay in fp32.
        if self.precision != stored or model.dtype not in DTYPES.values():
            model.float()
        self.autocast = "fp32" if self.precision == stored else self.precision
        self.model = PackedModel(model.eval().requires_grad_(False).to(device))
        self.head = self.model.head.to(torch.float32)
        self.keep_maps(attention_layers)

    def keep_maps(self, layers: tuple[int, ...]) -> None:
        self.shape = TeacherShape(len(self.head.weight), self.model.layers, layers)

    @torch.no_grad()
    def annotate(self, batch: Batch) -> Batch:
        """The batch, on the teacher's device, with exact targets and the maps of the chosen layers."""
        batch = batch.to(self.device, non_blocking=True)
        with autocast(self.device, self.autocast):
            output = self.model(batch, self.shape.attention_layers)
        maps: list[Tensor] = [output.maps[layer] for layer in self.shape.attention_layers]
        attention = torch.stack(maps, 1) if maps else None
        return replace(batch, hidden=output.hidden, head=self.head, attention=attention, teacher=self.shape)
