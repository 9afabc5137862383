"""Continuous batching: when an answer ends, the next prompt takes its slot.

A pass is one packed row: the last token of each running answer, then the new prompts. Keys and values are written in
place, where transformers' `generate` copies all of them at each token.
"""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PreTrainedModel

from teachercache.batches.ragged import position_ids
from teachercache.errors import TeacherCacheError
from teachercache.model.attention import Pass, attend_after
from teachercache.model.cpu.allocator import release_freed_blocks
from teachercache.model.cpu.decoding import BLOCK, bag_mix, bag_scores, bags_suit, keys_for_bags
from teachercache.model.head import Head
from teachercache.model.layouts import Layout
from teachercache.model.packed import PackedModel
from teachercache.model.prefixes import Prefix
from teachercache.runtime.devices import token_budget
from teachercache.runtime.fast_paths import passes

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
    rivals: list[dict[int, float]] | None = None  # if wanted: the likeliest tokens at each place, with their log-probs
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


class Slots(Pass):
    """The keys and values of the running sequences, which always fill the first slots. They grow as they are needed.

    A slot holds only what follows the sequence's share of the prefix.
    """

    def __init__(self, model: PackedModel, prefix: Prefix | None = None) -> None:
        super().__init__(Layout(np.array([1]), model.model.device), prefix=prefix.stored if prefix else None)
        self._model = model
        self._shared_of = prefix.shared if prefix else lambda _: 0
        self._size = (0, 0)  # slots and positions
        self._stored: dict[nn.Module, list[Tensor]] = {}  # each layer's keys and values, (slots, heads, positions, d)
        self._lengths: list[int] = []
        self._shared: list[int] = []

    def cost(self, prompt: Sequence[int]) -> int:
        """How many of a prompt's tokens have to run."""
        return len(prompt) - self._shared_of(prompt[:-1])

    def advance(self, tokens: Sequence[int], prompts: Sequence[Sequence[int]]) -> Tensor:
        """Add a token to each running sequence, and start the prompts. Gives the last hidden state of each."""
        device = self._model.model.device
        running = len(self._lengths)
        lengths = np.array([self.cost(prompt) for prompt in prompts], np.int64)
        self._shared += [len(prompt) - length for prompt, length in zip(prompts, lengths, strict=True)]
        slots = np.concatenate([np.arange(running), np.repeat(running + np.arange(len(prompts)), lengths)])
        places = np.concatenate([np.array(self._lengths, np.int64), position_ids(lengths)])
        longest = int(places.max()) + 1
        grows = running + len(prompts) > self._size[0] or longest > self._size[1]
        if grows:  # slots that have emptied go now
            self._size = (running + len(prompts), -(-(longest + longest // 8) // BLOCK) * BLOCK)
        ids = [*tokens, *(x for prompt, length in zip(prompts, lengths, strict=True) for x in prompt[-length:])]
        table = np.stack([ids, places + np.array(self._shared)[slots], slots, places])
        input_ids, positions, self._slots, self._places = torch.from_numpy(table).to(device)
        self._bands = _bands(self._lengths, self._places)
        self._prompts = Pass(Layout(lengths, device), prefix=self.prefix) if prompts else None
        if self._prompts:
            self._prompts.position_ids = positions[running:]
        hidden = self._model.run(input_ids, positions, self)
        if grows:
            release_freed_blocks()
        self._lengths = [length + 1 for length in self._lengths] + lengths.tolist()
        return hidden[[*range(running), *(running + lengths.cumsum() - 1).tolist()]] if prompts else hidden

    def free(self, slot: int) -> None:
        """End a sequence. The last one moves into its slot."""
        length = self._lengths.pop()
        shared = self._shared.pop()
        last = len(self._lengths)
        if slot < last:
            self._lengths[slot] = length
            self._shared[slot] = shared
            for stored in (x for pair in self._stored.values() for x in pair):
                stored[slot, :, :length] = stored[last, :, :length]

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
        for stored, new in zip(self._room_for(module, key, value), (key, value), strict=True):
            stored[self._slots.to(key.device), :, self._places.to(key.device)] = new.to(stored.dtype)
        outputs = [self._attend_to_stored(module, *band, query, scaling, window, softcap) for band in self._bands]
        if self._prompts:
            q, k, v = (x[running:] for x in (query, key, value))
            outputs.append(self._prompts.attend(module, q, k, v, scaling, 0.0, window, softcap))
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]

    def _room_for(self, module: nn.Module, key: Tensor, value: Tensor) -> list[Tensor]:
        """A layer's stored keys and values, which move if the slots have changed in number or width."""
        count, width = self._size
        held = self._stored.get(module, [])
        if not held or (len(held[0]), held[0].shape[2]) != self._size:
            keys = (keys_for_bags if bags_suit(key) else key.new_zeros)((count, key.shape[1], width, key.shape[2]))
            self._stored[module] = [keys, value.new_zeros(count, value.shape[1], width, value.shape[2])]
            for new, old in zip(self._stored[module], held, strict=False):
                new[: len(old), :, : old.shape[2]] = old[:count, :, :width]
        return self._stored[module]

    def _attend_to_stored(
        self,
        module: nn.Module,
        band: slice,
        back: Tensor,
        query: Tensor,
        scaling: float,
        window: int | None,
        softcap: float | None,
    ) -> Tensor:
        query = query[band]
        back = back.to(query.device)[:, None, None]
        keys, values = (x[band, :, : back.shape[-1]] for x in self._stored[module])
        if self.prefix or softcap:
            prefix = self.prefix[module] if self.prefix else (keys[0, :, :0], values[0, :, :0])
            places = back[:, 0, 0, :1]
            shared = self.position_ids[band].to(query.device) - places[:, 0]
            attend = partial(attend_after, prefix, shared, keys, values, scaling, window, softcap)
            return attend(query[:, :, None], places, bags_suit(keys))[:, :, 0]
        visible = (back >= 0) & (back < window) if window else back >= 0
        # The heads that share a key head stand where a row's queries would, so that no key is repeated.
        queries = query.unflatten(1, (keys.shape[1], -1))
        if bags_suit(keys):
            scores = bag_scores(queries.float() * scaling, keys).where(visible, -torch.inf)
            return bag_mix(scores.softmax(-1).to(values.dtype), values).flatten(1, 2)
        return F.scaled_dot_product_attention(queries, keys, values, visible, scale=scaling).flatten(1, 2)


def _bands(lengths: list[int], places: Tensor) -> list[tuple[slice, Tensor]]:
    """Runs of slots of similar length, and in each how far every key lies behind its sequence's query.

    The longest prompts start first, and on a CPU all others would pay for their width. A GPU takes one run.
    `places` starts with the same lengths, on the model's device.
    """
    device = places.device
    widths = np.maximum.accumulate(np.array(lengths[::-1], np.int64))[::-1] + 1
    sizes = np.ceil(np.log2(np.maximum(widths, BLOCK))) * (device.type == "cpu")
    edges = [*np.flatnonzero(np.diff(sizes, prepend=-1)), len(lengths)]
    return [(slice(a, b), places[a:b, None] - torch.arange(widths[a], device=device)) for a, b in pairwise(edges)]


def continue_in_slots(
    model: PackedModel,
    head: Head,
    prefix: Prefix | None,
    drafts: Sequence[Draft],
    count: int,
    sample: Callable[[Tensor, list[Draft]], Tensor],
) -> Iterator[list[Draft]]:
    """Finish the drafts, `count` at a time, and yield them as they end. `sample` draws their tokens from logits."""
    slots = Slots(model, prefix)
    waiting = deque(sorted(drafts, key=lambda draft: -len(draft.prompt)))
    running: list[Draft] = []
    while waiting or running:
        tokens = [draft.tokens[-1] for draft in running]
        starting = []
        budget = token_budget(model.model.device)
        while waiting and len(running) < count and budget > 0:
            running.append(waiting.popleft())
            starting.append(running[-1].prompt + running[-1].tokens)
            budget -= slots.cost(starting[-1])
        with torch.no_grad():
            chosen = sample(head.logits(slots.advance(tokens, starting)), running).tolist()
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


def with_slots(model: PreTrainedModel, hold: bool = True, consume: bool = False) -> PackedModel | None:
    """The model ready for `continue_in_slots`, or None if it needs transformers' own `generate`."""
    try:
        packed = PackedModel(model)
    except TeacherCacheError:
        return None
    if not (packed.is_uniform and passes("continuous batching", model.device, partial(_check_slots, packed))):
        return None
    packed.hold_weights(hold, few_rows=True, consume=consume)
    packed.compile_on_gpu(model.dtype)
    return packed


@torch.no_grad()
def _check_slots(model: PackedModel) -> bool:
    """Whether tokens that are added beside other sequences give what one pass over them gives."""
    device = model.model.device
    ids = model.probe_ids(range(5)).tolist()
    slots = Slots(model)
    states = [slots.advance([], [ids[::-1], ids[:3]])[1:]]
    slots.free(0)
    states += [slots.advance(ids[3:4], [ids[:1]]), slots.advance([ids[4], ids[1]], [])]
    layout = Layout(np.array([5]), device)
    whole = model.run(torch.tensor(ids, device=device), torch.arange(5, device=device), Pass(layout))
    return model.agrees(torch.cat(states), whole[[2, 3, 0, 4, 1]])
