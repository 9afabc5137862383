"""Continuous batching: when an answer ends, the next prompt takes its slot.

A pass is one packed row: the last token of each running answer, then the new prompts. Keys and values are written in
place, where transformers' `generate` copies all of them at each token.
"""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AttentionInterface, PreTrainedModel

from teachercache.batches.ragged import position_ids
from teachercache.errors import TeacherCacheError
from teachercache.model.attention import Pass, attention_map, packed_attention
from teachercache.model.layouts import Layout
from teachercache.model.packed import PackedModel
from teachercache.runtime.devices import token_budget
from teachercache.runtime.fast_paths import agree, passes

IMPLEMENTATION = "teachercache_slots"
GROWTH = 64  # the fewest positions by which the slots grow
LOOP_TOKENS = 1024  # an answer loops if its last so many tokens hold no more than a quarter as many distinct 16-grams
LOOP_CHECK = 256  # tokens between two looks for a loop


@dataclass
class Draft:
    """An answer that is being written."""

    key: int
    prompt: list[int]
    room: int  # the most tokens that it may have
    stops: Collection[int]
    ends_loops: bool  # a base model that repeats itself would otherwise run on to the end of its context
    tokens: list[int] = field(default_factory=list)
    finish_reason: str | None = None

    def add(self, token: int) -> None:
        if self.finish_reason:
            return
        self.tokens.append(token)
        length = len(self.tokens)
        if token in self.stops:
            self.finish_reason = "stop"
        elif length == self.room:
            self.finish_reason = "length"
        elif self.ends_loops and length >= LOOP_TOKENS and length % LOOP_CHECK == 0:
            grams = {tuple(self.tokens[i : i + 16]) for i in range(length - LOOP_TOKENS, length - 15)}
            self.finish_reason = "loop" if len(grams) <= LOOP_TOKENS // 4 else None


class Slots:
    """The keys and values of the running sequences, which always fill the first slots. They grow as they are needed."""

    def __init__(self, model: PackedModel) -> None:
        self._model = model
        self._size = (0, 0)  # slots and positions
        self._stored: dict[nn.Module, list[Tensor]] = {}  # each layer's keys and values, (slots, heads, positions, d)
        self._lengths: list[int] = []

    def advance(self, tokens: Sequence[int], prompts: Sequence[Sequence[int]]) -> Tensor:
        """Add a token to each running sequence, and start the prompts. Gives the last hidden state of each."""
        device = self._model.model.device
        running = len(self._lengths)
        lengths = np.array([len(prompt) for prompt in prompts], np.int64)
        slots = np.concatenate([np.arange(running), np.repeat(running + np.arange(len(prompts)), lengths)])
        positions = np.concatenate([np.array(self._lengths, np.int64), position_ids(lengths)])
        longest = int(positions.max()) + 1
        if running + len(prompts) > self._size[0] or longest > self._size[1]:  # slots that have emptied go now
            self._size = (running + len(prompts), longest + max(longest // 4, GROWTH))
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
        last = len(self._lengths)
        if slot < last:
            self._lengths[slot] = length
            for stored in (x for pair in self._stored.values() for x in pair):
                stored[slot, :, :length] = stored[last, :, :length]

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        """Attention on (1, heads, T, d) tensors, to (1, T, heads, d)."""
        running = len(self._lengths)
        count, width = self._size
        if module not in self._stored:
            self._stored[module] = [x.new_zeros(count, x.shape[1], width, x.shape[3]) for x in (key, value)]
        held_count, _, held_width, _ = self._stored[module][0].shape
        if (held_count, held_width) != self._size:  # a negative pad cuts
            padding = (0, 0, 0, width - held_width, 0, 0, 0, count - held_count)
            self._stored[module] = [F.pad(x, padding) for x in self._stored[module]]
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


def continue_in_slots(
    model: PackedModel, drafts: Sequence[Draft], count: int, sample: Callable[[Tensor, list[Draft]], Tensor]
) -> Iterator[list[Draft]]:
    """Finish the drafts, `count` at a time, and yield them as they end. `sample` draws their tokens from logits."""
    slots = Slots(model)
    waiting = deque(drafts)
    running: list[Draft] = []
    while waiting or running:
        tokens = [draft.tokens[-1] for draft in running]
        starting = []
        budget = token_budget(model.model.device)
        while waiting and len(running) < count and budget > 0:
            running.append(waiting.popleft())
            starting.append(running[-1].prompt + running[-1].tokens)
            budget -= len(starting[-1])
        with torch.no_grad():
            chosen = sample(model.head.logits(slots.advance(tokens, starting)), running).tolist()
        ended = []
        for slot in reversed(range(len(running))):
            running[slot].add(chosen[slot])
            if running[slot].finish_reason:
                ended.append(running[slot])
                running[slot] = running[-1]
                running.pop()
                slots.free(slot)
        if ended:
            yield ended


def with_slots(model: PreTrainedModel) -> PackedModel | None:
    """The model ready for `continue_in_slots`, or None if it needs transformers' own `generate`."""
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
    device = model.model.device
    ids = [i % len(model.head.weight) for i in range(1, 6)]
    slots = Slots(model)
    slots.advance([], [ids[::-1], ids[:3]])
    slots.free(0)
    slots.advance(ids[3:4], [ids[:1]])
    layout = Layout(np.array([5]), device)
    whole, _ = model.run(torch.tensor(ids, device=device), torch.arange(5, device=device), layout)
    return agree(slots.advance([ids[4], ids[1]], []), whole[[4, 1]], model.model.dtype)
