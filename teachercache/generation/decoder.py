"""From prompts' token ids to their answers', with a model that is loaded."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedModel

from teachercache.errors import TeacherCacheError
from teachercache.generation.batching import LOOP_CHECK, Draft, continue_in_slots, with_slots
from teachercache.generation.generate_options import GenerateConfig
from teachercache.generation.prompts import RIVALS
from teachercache.model.constraints import Constraint
from teachercache.model.cpu.matmul import prepacked
from teachercache.model.head import Head
from teachercache.model.loading import short_context
from teachercache.model.prefixes import Prefix
from teachercache.runtime.draws import Use, uniform
from teachercache.runtime.memory import PassSize, out_of_memory_as

SAVE_MEMORY = "Lower --max-new-tokens, shorten the prompt, or hold less of the model there with --max-memory."
SLOTS = 64  # answers at a time. Each step reads all of the weights, however few there are
GPU_SLOTS = 256
GROUP = 8  # batches of prompts that refill one another's slots. A GPU's are all as wide as the longest answer


class Decoder:
    """The model's weights must not change while it lives. It looks for a shared prefix in a `sample` of prompts.

    Let it `consume` a model that has no other use, and a CPU holds the weights once instead of twice.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        config: GenerateConfig,
        sample: Sequence[list[int]],
        constraint: Constraint | None = None,
        shifts: Tensor | None = None,
        consume: bool = False,
    ) -> None:
        self._model = model
        self._config = config
        self._constraint = constraint
        self._shifts = None if shifts is None else shifts.to(model.device)  # of a mark
        with out_of_memory_as(f"{model.device} ran out of memory on a single row. {SAVE_MEMORY}"):
            self._packed = packed = with_slots(model, hold=not config.max_memory, consume=consume)
            self._prefix = Prefix.of(packed, [ids[:-1] for ids in sample], sum(map(len, sample))) if packed else None
            self._head = _head_for_decoding(packed.head, hold=not config.max_memory) if packed else None
        slots = config.batch_size or (GPU_SLOTS if model.device.type == "cuda" else SLOTS)
        self._size = PassSize(slots, model.device, SAVE_MEMORY)  # a pass has one token of each answer
        self.group = slots * (GROUP if packed else 1)  # how many drafts to give `finish` at a time

    def finish(self, drafts: Sequence[Draft]) -> Iterator[Draft]:
        """Write the drafts to their ends, and yield each as it gets there."""
        while left := [draft for draft in drafts if not draft.finish_reason]:  # again after running out of memory
            count = min(self._size.tokens, len(left))
            if self._packed and self._head:
                ended = continue_in_slots(self._packed, self._head, self._prefix, left, count, self._sample)
            else:
                ended = self._padded(left, count)
            while finished := self._size.once(partial(next, ended, []), count, count):
                yield from finished

    def _sample(self, logits: Tensor, drafts: list[Draft]) -> Tensor:
        if self._shifts is not None:
            logits += self._shifts
        if self._constraint:
            self._constraint.apply(logits, [draft.tokens for draft in drafts])
        keys = np.array([draft.key for draft in drafts], np.uint64)
        places = np.array([len(draft.tokens) for draft in drafts], np.uint64)
        if drafts[0].rivals is not None:
            logprobs, ids = logits.log_softmax(-1).topk(RIVALS)
            for draft, *top in zip(drafts, ids.tolist(), logprobs.tolist(), strict=True):
                draft.rivals = [*(draft.rivals or ())[: len(draft.tokens)], dict(zip(*top, strict=True))]
        return next_tokens(logits, keys, places, self._config)

    def _padded(self, drafts: list[Draft], count: int) -> Iterator[list[Draft]]:
        """Answer with transformers' `generate`, in rounds, so that the rows that have ended leave the batch."""
        device = self._model.device
        short = short_context(self._model.config)
        while batch := [draft for draft in drafts if not draft.finish_reason][:count]:
            # A batch's rows share their rotations, so it stays on one side of longrope's limit.
            batch = [draft for draft in batch if len(draft.prompt) + len(draft.tokens) <= short] or batch
            rows = [draft.prompt + draft.tokens for draft in batch]
            width = max(map(len, rows))
            ids = torch.tensor([[0] * (width - len(row)) + row for row in rows], device=device)
            mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows], device=device)
            steps = min(LOOP_CHECK, *(draft.room - len(draft.tokens) for draft in batch))
            steps = int(min(steps, short - width + 1)) if width <= short else steps

            def force(_: Tensor, logits: Tensor, batch: list[Draft] = batch) -> Tensor:
                """Leave greedy search only the token that is drawn."""
                chosen = self._sample(logits, batch)
                for draft, token in zip(batch, chosen.tolist(), strict=True):
                    draft.add(token)
                return logits.fill_(-torch.inf).scatter_(1, chosen[:, None], 0)

            # A checkpoint's own sampling settings would differ from model to model.
            plain = GenerationConfig(eos_token_id=list(batch[0].stops) or None, pad_token_id=0, use_cache=True)
            with patch.object(self._model, "generation_config", plain):
                forced = LogitsProcessorList([force])
                self._model.generate(ids, attention_mask=mask, max_new_tokens=steps, logits_processor=forced)
            if finished := [draft for draft in batch if draft.finish_reason]:
                yield finished


@torch.no_grad()
def _head_for_decoding(head: Head, hold: bool) -> Head:
    """A copy in fp32, unless memory is short."""
    if not hold:
        return head
    head = head.in_fp32()
    return replace(head, weight=prepacked(head.weight))


def next_tokens(logits: Tensor, keys: np.ndarray, places: np.ndarray | int, config: GenerateConfig) -> Tensor:
    """Choose (B,) tokens from (B, V) logits. A draw is keyed on its prompt and its place, and not on the batch."""
    if logits.amax(-1).isnan().any():
        raise TeacherCacheError("The model's output is NaN. If it is so with --precision fp32 too, check its weights.")
    if config.temperature == 0:
        return logits.argmax(-1)
    probs = (logits / config.temperature).softmax(-1)
    mass = (nucleus(probs, config.top_p) if config.top_p < 1 else probs).cumsum(-1)
    draws = torch.from_numpy(uniform(Use.GENERATION, config.seed, keys, places)).to(mass.device)
    return torch.searchsorted(mass, draws[:, None] * mass[:, -1:])[:, 0]


def nucleus(probs: Tensor, top_p: float) -> Tensor:
    """Keep the fewest tokens of each row that hold `top_p` of its mass, and any that tie with them. Others get 0."""
    # numpy's sort is vectorised, and on a CPU many times faster than torch's.
    rising = torch.from_numpy(np.sort(probs.numpy())) if probs.is_cpu else probs.sort().values
    dropped = (rising[:, :-1].cumsum(-1) <= 1 - top_p).sum(-1, keepdim=True)
    return probs * (probs >= rising.gather(1, dropped))
