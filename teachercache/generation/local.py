"""Answers from a model on this machine."""

import sys
from collections.abc import Generator, Iterator, Mapping
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList

from teachercache.errors import TeacherCacheError
from teachercache.generation.batching import continue_all, with_slots
from teachercache.generation.generate_options import GenerateConfig
from teachercache.generation.next_tokens import next_tokens
from teachercache.generation.prompts import Prompt, Reply
from teachercache.model.cpu.kernels import fast_kernels
from teachercache.model.finding import find_model
from teachercache.model.fingerprints import tokenizer_fingerprint, weights_fingerprint
from teachercache.model.loading import check_fit
from teachercache.model.packed import PackedModel
from teachercache.model.teacher import load_to_generate
from teachercache.model.text_settings import layout_of, trained_options
from teachercache.model.weights.placement import Placement
from teachercache.runtime.memory import PassSize, out_of_memory_as
from teachercache.text.chat.messages import MalformedError
from teachercache.text.chat.reasoning import split_reasoning

SAVE_MEMORY = "Lower --max-new-tokens, shorten the prompt, or hold less of the model there with --max-memory."
GROUP = 8  # batches of prompts that refill one another's slots. A resumed job starts its group again


class LocalModel:
    """Generates with a local model. Prompts are formatted as in `tc train`, using a run's own options for a run."""

    def __init__(self, model: str, config: GenerateConfig, results: str | Path) -> None:
        source = find_model(model, results, config.revision, config.allow_pickle)
        given = config.model_dump(include={"chat_template", "template_var"})
        self._config, self._layout = config, layout_of(source, trained_options(source, **given))
        self._context, self._tokenizer = self._layout.context, self._layout.tokenizer
        self._model = load_to_generate(source, Placement(config.device, config.max_memory, config.precision))
        self._size = PassSize(sys.maxsize, self._model.device, SAVE_MEMORY)
        self._ends = self._layout.stop_ids
        # A checkpoint's own sampling settings would differ from model to model.
        self._model.generation_config = GenerationConfig(
            eos_token_id=self._ends or None,
            pad_token_id=next(iter(self._ends), 0),
            max_new_tokens=config.max_new_tokens,
        )
        self.identity = [weights_fingerprint(self._model), tokenizer_fingerprint(self._tokenizer)]
        self.identity.append(str([self._tokenizer.chat_template, self._ends]))

    def check(self, prompts: Mapping[int, Prompt]) -> None:
        for key, ids in self._encode(prompts).items():
            check_fit(self._model.config, "model", 0, max(ids))
            if self._context and len(ids) + self._config.max_new_tokens > self._context:
                raise TeacherCacheError(
                    f"{prompts[key].place}: the prompt's {len(ids):,} tokens and {self._config.max_new_tokens:,} new "
                    f"ones exceed the model's context of {self._context:,}. Lower --max-new-tokens, or shorten the "
                    "prompt (a preset's with --document-words)."
                )

    def answer(self, prompts: Mapping[int, Prompt], done: set[int]) -> Generator[dict[int, Reply], None, None]:
        """Yield answers, longest prompts first. A resumed job forms the same groups, so rounding matches."""
        rows, packed = self._encode(prompts), self._packed
        order, size = sorted(rows, key=lambda key: -len(rows[key])), self._config.batch_size * (GROUP if packed else 1)
        for start in range(0, len(order), size):
            left = {key: rows[key] for key in order[start : start + size]}
            while not done.issuperset(left):
                width = max(map(len, left.values())) + self._config.max_new_tokens
                count = min(max(self._size.tokens // width, 1), self._config.batch_size, len(left))
                answers = self._continue(dict(left), count)
                while not done.issuperset(left) and (new := self._size.once(answers.__next__, width * count, count)):
                    replies = {key: self._reply(left.pop(key), tokens) for key, tokens in new.items()}
                    yield {key: reply for key, reply in replies.items() if key not in done}

    @cached_property
    def _packed(self) -> PackedModel | None:
        with out_of_memory_as(f"{self._model.device} ran out of memory on a single row. {SAVE_MEMORY}"):
            return with_slots(self._model)

    def _encode(self, prompts: Mapping[int, Prompt]) -> dict[int, list[int]]:
        rows = {}
        for key, prompt in prompts.items():
            try:
                rows[key] = self._layout.prompt_ids(prompt.asked)
            except MalformedError as error:
                raise error.at(prompt.place, "Fix the row, or give another --chat-template") from None
        return rows

    def _continue(self, rows: dict[int, list[int]], count: int) -> Iterator[dict[int, list[int]]]:
        choose = partial(next_tokens, config=self._config)
        if self._packed:
            return continue_all(self._packed, rows, count, self._config.max_new_tokens, self._ends, choose)
        keys = list(rows)
        return (self._padded({key: rows[key] for key in keys[i : i + count]}) for i in range(0, len(keys), count))

    def _padded(self, rows: dict[int, list[int]]) -> dict[int, list[int]]:
        """Answer one batch with transformers' `generate`, whose greedy search is left only the token that is drawn."""
        device, width, keys = self._model.device, max(map(len, rows.values())), np.array(list(rows), np.uint64)
        ids = torch.tensor([[0] * (width - len(row)) + row for row in rows.values()], device=device)
        mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows.values()], device=device)

        def draw(so_far: Tensor, logits: Tensor) -> Tensor:
            chosen = next_tokens(logits, keys, so_far.shape[1] - width, self._config)
            return logits.fill_(-torch.inf).scatter_(1, chosen[:, None], 0)

        with fast_kernels(device):
            output = self._model.generate(ids, attention_mask=mask, logits_processor=LogitsProcessorList([draw]))
        return dict(zip(rows, output[:, width:].tolist(), strict=True))

    def _reply(self, prompt: list[int], new: list[int]) -> Reply:
        tokenizer, end = self._tokenizer, next((i for i, token in enumerate(new) if token in self._ends), None)
        ending = "length" if end is None else "stop"
        reasoning, text = split_reasoning(tokenizer.decode(new[:end]), tokenizer.decode(prompt[-8:]))
        # Special tokens are dropped only now, since they may be what marks the reasoning.
        for token in set(new[:end]):
            if not tokenizer.decode([token], skip_special_tokens=True) and "tool_call" not in (
                x := tokenizer.decode([token])
            ):
                reasoning, text = reasoning.replace(x, ""), text.replace(x, "")
        return Reply(text, reasoning, ending)
