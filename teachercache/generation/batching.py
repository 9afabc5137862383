"""Continuous batching: when an answer ends, the next prompt takes its slot.

A pass is one packed row: the last token of each running answer, then the new prompts.
"""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from teachercache.errors import TeacherCacheError
from teachercache.generation.slots import Slots
from teachercache.model.attention import Pass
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
