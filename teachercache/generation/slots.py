"""The running sequences of continuous batching, with their stored keys and values.

These are written in place, where transformers' `generate` copies all of them at each token.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from teachercache.batches.ragged import position_ids
from teachercache.model.attention import Pass, StoredKeys, attend_after, in_view
from teachercache.model.cpu import tricks_enabled
from teachercache.model.cpu.pages import Pages
from teachercache.model.layouts import Layout
from teachercache.model.packed import PackedModel
from teachercache.model.prefixes import Prefix

WIDTH_STEP = 64  # positions


class Slots(Pass):
    """The running sequences always fill the first slots."""

    def __init__(self, model: PackedModel, prefix: Prefix | None = None) -> None:
        device = model.model.device
        super().__init__(Layout(np.array([1]), device), prefix=prefix.stored if prefix else None)
        self._model = model
        self._shared_of = prefix.shared if prefix else lambda _: 0
        paged = device.type == "cpu" and tricks_enabled()
        self._store = Pages(self.prefix) if paged else Rectangles(self.prefix, device)
        self._lengths: list[int] = []
        self._shared: list[int] = []  # how many of each sequence's tokens are the prefix's

    def cost(self, prompt: Sequence[int]) -> int:
        """How many of a prompt's tokens have to run."""
        return len(prompt) - self._shared_of(prompt[:-1])

    def advance(self, tokens: Sequence[int], prompts: Sequence[Sequence[int]]) -> Tensor:
        """Add a token to each running sequence, and start the prompts. Gives the last hidden state of each."""
        device = self._model.model.device
        running = len(self._lengths)
        costs = np.array([self.cost(prompt) for prompt in prompts], np.int64)
        self._shared += [len(prompt) - cost for prompt, cost in zip(prompts, costs, strict=True)]
        shared = np.array(self._shared)
        slots = np.concatenate([np.arange(running), np.repeat(running + np.arange(len(prompts)), costs)])
        places = np.concatenate([np.array(self._lengths, np.int64), position_ids(costs) + shared[slots[running:]]])
        self._store.prepare(running, slots, places, shared)
        ids = [*tokens, *(x for prompt, cost in zip(prompts, costs, strict=True) for x in prompt[-cost:])]
        input_ids, positions = torch.from_numpy(np.stack([ids, places])).to(device)
        self._prompts = Pass(Layout(costs, device), prefix=self.prefix) if prompts else None
        if self._prompts:
            self._prompts.position_ids = positions[running:]
        hidden = self._model.run(input_ids, positions, self)
        self._lengths = [length + 1 for length in self._lengths] + [len(prompt) for prompt in prompts]
        return hidden[[*range(running), *(running + costs.cumsum() - 1).tolist()]] if prompts else hidden

    def free(self, slot: int) -> None:
        """End a sequence. The last one moves into its slot."""
        self._store.free(slot, self._lengths[-1] - self._shared[-1])
        for values in (self._lengths, self._shared):
            values[slot] = values[-1]
            values.pop()

    def attend(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scaling: float,
        dropout: float = 0.0,
        window: int | None = None,
        softcap: float | None = None,
    ) -> Tensor:
        running = len(self._lengths)
        self._store.write(module, key, value)
        outputs = [self._store.attend(module, query[:running], scaling, window, softcap)] if running else []
        if self._prompts:
            q, k, v = (x[running:] for x in (query, key, value))
            outputs.append(self._prompts.attend(module, q, k, v, scaling, 0.0, window, softcap))
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


class Rectangles:
    """Each layer's keys and values as (slots, heads, positions, d), for fused attention. They grow as they are needed.

    A slot holds only what follows its sequence's share of the prefix.
    """

    def __init__(self, prefix: StoredKeys | None, device: torch.device) -> None:
        self._prefix = prefix
        self._device = device
        self._size = (0, 0)  # slots and positions
        self._stored: dict[nn.Module, list[Tensor]] = {}

    def prepare(self, running: int, slots: np.ndarray, positions: np.ndarray, shared: np.ndarray) -> None:
        """Find room for a pass's tokens, of which the first continue the `running` sequences."""
        places = positions - shared[slots]
        longest = int(places.max()) + 1
        self._count = len(shared)
        if self._count > self._size[0] or longest > self._size[1]:  # slots that have emptied go now
            self._size = (self._count, -(-(longest + longest // 4) // WIDTH_STEP) * WIDTH_STEP)
        table = torch.from_numpy(np.stack([slots, places, shared[slots]])).to(self._device)
        self._slots, self._places, self._shared = table
        columns = torch.arange(places[:running].max(initial=0) + 1, device=self._device)
        self._back = self._places[:running, None, None, None] - columns  # how far each key lies behind its query

    def free(self, slot: int, length: int) -> None:
        """Move the last slot, which has so many positions, into this one."""
        self._count -= 1
        if slot < self._count:
            for stored in (x for pair in self._stored.values() for x in pair):
                stored[slot, :, :length] = stored[self._count, :, :length]

    def write(self, layer: nn.Module, key: Tensor, value: Tensor) -> None:
        count, width = self._size
        held = self._stored.get(layer, [])
        if not held or (len(held[0]), held[0].shape[2]) != self._size:
            self._stored[layer] = [x.new_zeros(count, x.shape[1], width, x.shape[2]) for x in (key, value)]
            for new, old in zip(self._stored[layer], held, strict=False):
                new[: len(old), :, : old.shape[2]] = old[:count, :, :width]
        for stored, new in zip(self._stored[layer], (key, value), strict=True):
            stored[self._slots.to(key.device), :, self._places.to(key.device)] = new

    def attend(
        self, layer: nn.Module, query: Tensor, scaling: float, window: int | None, softcap: float | None
    ) -> Tensor:
        """From the running sequences' (B, heads, d) queries to their outputs."""
        back = self._back.to(query.device)
        keys, values = (x[: len(query), :, : back.shape[-1]] for x in self._stored[layer])
        if self._prefix or softcap:
            prefix = self._prefix[layer] if self._prefix else (keys[0, :, :0], values[0, :, :0])
            shared = self._shared[: len(query)].to(query.device)
            places = back[:, 0, 0, :1]
            output = attend_after(prefix, shared, keys, values, scaling, window, softcap, query[:, :, None], places)
            return output[:, :, 0]
        visible = in_view(back, window)
        # The heads that share a key head stand where a row's queries would, so that no key is repeated.
        queries = query.unflatten(1, (keys.shape[1], -1))
        return F.scaled_dot_product_attention(queries, keys, values, visible, scale=scaling).flatten(1, 2)
