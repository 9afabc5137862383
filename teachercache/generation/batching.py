"""Continuous batching: when an answer ends, the next prompt takes its slot.

A pass is one packed row: the last token of each running answer, then the new prompts. Keys and values are written in
place, where transformers' `generate` copies all of them at each token.
"""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AttentionInterface, PreTrainedModel

from teachercache.batches.ragged import counting
from teachercache.errors import TeacherCacheError
from teachercache.model.attention import Pass, attention_map, packed_attention
from teachercache.model.layouts import Layout
from teachercache.model.packed import PackedModel
from teachercache.runtime.devices import token_budget
from teachercache.runtime.fast_paths import agree, passes

IMPLEMENTATION = "teachercache_slots"
GROWTH = 64  # the fewest positions by which the slots grow
Choose = Callable[[Tensor, np.ndarray, np.ndarray], Tensor]  # tokens, from logits, keys and places in the answers


class Slots:
    """The keys and values of the running sequences, which always fill the first slots."""

    def __init__(self, model: PackedModel, count: int) -> None:
        self._model, self._count, self._width = model, count, 0
        self._stored: dict[nn.Module, list[Tensor]] = {}  # each layer's keys and values, (slots, heads, width, d)
        self._lengths: list[int] = []

    def advance(self, tokens: Sequence[int], prompts: Sequence[Sequence[int]]) -> Tensor:
        """Add a token to each running sequence, and start the prompts. Gives the last hidden state of each."""
        device, running = self._model.model.device, len(self._lengths)
        lengths = np.array([len(prompt) for prompt in prompts], np.int64)
        slots = np.concatenate([np.arange(running), np.repeat(running + np.arange(len(prompts)), lengths)])
        positions = np.concatenate([np.array(self._lengths, np.int64), counting(lengths)])
        if (longest := int(positions.max()) + 1) > self._width:
            self._width = longest + max(longest // 4, GROWTH)
        self._places = [torch.from_numpy(x).to(device) for x in (slots, positions)]
        self._back = self._places[1][:running, None] - torch.arange(max(self._lengths, default=0) + 1, device=device)
        self._prompts = Pass(Layout(lengths, device), ()) if prompts else None
        ids = torch.tensor([*tokens, *(token for prompt in prompts for token in prompt)], device=device)
        hidden = self._model.run_with(IMPLEMENTATION, ids, self._places[1], self)
        self._lengths = [length + 1 for length in self._lengths] + lengths.tolist()
        return hidden[[*range(running), *(running + lengths.cumsum() - 1).tolist()]]

    def free(self, slot: int) -> None:
        """End a sequence. The last one moves into its slot."""
        length = self._lengths.pop()
        if slot < (last := len(self._lengths)):
            self._lengths[slot] = length
            for stored in (x for pair in self._stored.values() for x in pair):
                stored[slot, :, :length] = stored[last, :, :length]

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        """Attention on (1, heads, T, d) tensors, to (1, T, heads, d)."""
        running = len(self._lengths)
        if module not in self._stored:
            self._stored[module] = [x.new_zeros(self._count, x.shape[1], 0, x.shape[3]) for x in (key, value)]
        if more := self._width - self._stored[module][0].shape[2]:
            self._stored[module] = [F.pad(x, (0, 0, 0, more)) for x in self._stored[module]]
        slots, positions = (x.to(key.device) for x in self._places)
        for stored, new in zip(self._stored[module], (key, value), strict=True):
            stored[slots, :, positions] = new[0].transpose(0, 1)
        outputs = [self._attend_to_stored(module, query[0, :, :running], **options)] if running else []
        if self._prompts:
            q, k, v = (x[:, :, running:] for x in (query, key, value))
            outputs.append(packed_attention(module, q, k, v, None, packed=self._prompts, **options)[0])
        return torch.cat(outputs, 1)

    def _attend_to_stored(
        self,
        module: nn.Module,
        query: Tensor,
        scaling: float | None = None,
        softcap: float | None = None,
        sliding_window: int | None = None,
        **_: Any,
    ) -> Tensor:
        back = self._back.to(query.device)[:, None, None]  # how far each key lies behind its sequence's query
        visible = (back >= 0) & (back < sliding_window) if sliding_window else back >= 0
        keys, values = (x[: len(back), :, : back.shape[-1]] for x in self._stored[module])
        # The heads that share a key head stand where a row's queries would, so that no key is repeated.
        queries = query.transpose(0, 1).unflatten(1, (keys.shape[1], -1))
        scaling = query.shape[-1] ** -0.5 if scaling is None else scaling
        if softcap:
            output = attention_map(queries, keys, scaling, softcap, None, visible).to(values.dtype) @ values
        else:
            output = F.scaled_dot_product_attention(queries, keys, values, visible, scale=scaling)
        return output.flatten(1, 2)[None]


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, _: None, *, packed: Slots, **options: Any
) -> tuple[Tensor, None]:
    return packed.attend(module, query, key, value, **options), None


AttentionInterface.register(IMPLEMENTATION, _attention)


@dataclass
class _Answer:
    key: int
    tokens: list[int] = field(default_factory=list)


def continue_all(
    model: PackedModel, prompts: Mapping[int, list[int]], count: int, most: int, ends: Collection[int], choose: Choose
) -> Iterator[dict[int, list[int]]]:
    """Answer the prompts, `count` at a time and with at most `most` tokens each. Yields answers as they end."""
    slots = Slots(model, min(count, len(prompts)))
    waiting, running = deque(prompts), list[_Answer]()
    while waiting or running:
        tokens, starting, room = [answer.tokens[-1] for answer in running], [], token_budget(model.model.device)
        while waiting and len(running) < count and room > 0:
            running.append(_Answer(waiting.popleft()))
            starting.append(prompts[running[-1].key])
            room -= len(starting[-1])
        keys, places = np.array([(answer.key, len(answer.tokens)) for answer in running], np.uint64).T
        with torch.no_grad():
            chosen = choose(model.head.logits(slots.advance(tokens, starting)), keys, places).tolist()
        ended = {}
        for slot in reversed(range(len(running))):
            (answer := running[slot]).tokens.append(chosen[slot])
            if chosen[slot] in ends or len(answer.tokens) == most:
                ended[answer.key], running[slot] = answer.tokens, running[-1]
                running.pop()
                slots.free(slot)
        if ended:
            yield ended


def with_slots(model: PreTrainedModel) -> PackedModel | None:
    """The model ready for `continue_all`, or None if it needs transformers' own `generate`."""
    try:
        packed = PackedModel(model)
    except TeacherCacheError:
        return None
    # These rescale every position once any row is long, which would not match the keys that are stored.
    rope = str(getattr(model.config.get_text_config(), "rope_parameters", None))
    suits = packed.packs and "longrope" not in rope and "dynamic" not in rope
    return packed if suits and passes("continuous batching", model.device, partial(_check_slots, packed)) else None


@torch.no_grad()
def _check_slots(model: PackedModel) -> bool:
    """Whether tokens that are added beside other sequences give what one pass over them gives."""
    ids, slots, device = [i % len(model.head.weight) for i in range(1, 6)], Slots(model, 2), model.model.device
    slots.advance([], [ids[::-1], ids[:3]])
    slots.free(0)
    slots.advance(ids[3:4], [ids[:1]])
    whole, _ = model.run(
        torch.tensor(ids, device=device), torch.arange(5, device=device), Layout(np.array([5]), device)
    )
    return agree(slots.advance([ids[4], ids[1]], []), whole[[4, 1]], model.model.dtype)
