"""Answers from a model on this machine."""

import sys
from collections.abc import Generator, Mapping
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, TopPLogitsWarper

from teachercache.errors import TeacherCacheError
from teachercache.generation.generate_options import GenerateConfig
from teachercache.generation.prompts import Prompt, Reply
from teachercache.model.cpu.kernels import fast_kernels
from teachercache.model.finding import find_model
from teachercache.model.fingerprints import tokenizer_fingerprint, weights_fingerprint
from teachercache.model.loading import check_fit
from teachercache.model.teacher import load_to_generate
from teachercache.model.text_settings import layout_of, trained_options
from teachercache.model.weights.placement import Placement
from teachercache.runtime.draws import Use, uniform
from teachercache.runtime.memory import PassSize
from teachercache.text.chat.messages import MalformedError
from teachercache.text.chat.reasoning import split_reasoning


class LocalModel:
    """Generates with a local model. Prompts are formatted as in `tc train`, using a run's own options for a run."""

    def __init__(self, model: str, config: GenerateConfig, results: str | Path) -> None:
        source = find_model(model, results, config.revision, config.allow_pickle)
        given = config.model_dump(include={"chat_template", "template_var"})
        given["layout_version"] = min(trained_options(source).layout_version, config.layout_version)
        self._config, self._layout = config, layout_of(source, trained_options(source, **given))
        self._context, self._tokenizer = self._layout.context, self._layout.tokenizer
        self._model = load_to_generate(source, Placement(config.device, config.max_memory, config.precision))
        fix = "Lower --max-new-tokens, shorten the prompt, or hold less of the model there with --max-memory."
        self._size = PassSize(sys.maxsize, self._model.device, fix)  # until memory runs out, --batch-size is the limit
        self._ends = self._layout.stop_ids
        # A checkpoint's own sampling settings would differ from model to model.
        self._model.generation_config = GenerationConfig(
            eos_token_id=self._ends or None,
            pad_token_id=next(iter(self._ends), 0),
            max_new_tokens=config.max_new_tokens,
        )
        self.identity = [weights_fingerprint(self._model), tokenizer_fingerprint(self._tokenizer)]
        if config.layout_version > 1:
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
        """Yield answers in batches of similar length. A resumed job forms the same batches, so rounding matches."""
        rows = self._encode(prompts)
        order, size = sorted(rows, key=lambda key: -len(rows[key])), self._config.batch_size
        for keys in (order[start : start + size] for start in range(0, len(order), size)):
            while not done.issuperset(keys):
                width = len(rows[keys[0]]) + self._config.max_new_tokens
                some = keys[: max(self._size.tokens // width, 1)]
                work = partial(self._continue, some, [rows[key] for key in some])
                if replies := self._size.once(work, width * len(some), len(some)):
                    yield {key: reply for key, reply in zip(some, replies, strict=True) if key not in done}
                    keys = keys[len(some) :]

    def _encode(self, prompts: Mapping[int, Prompt]) -> dict[int, list[int]]:
        rows = {}
        for key, prompt in prompts.items():
            try:
                rows[key] = self._layout.prompt_ids(prompt.asked)
            except MalformedError as error:
                raise error.at(prompt.place, "Fix the row, or give another --chat-template") from None
        return rows

    def _continue(self, keys: list[int], rows: list[list[int]]) -> list[Reply]:
        device, width = self._model.device, max(map(len, rows))
        ids = torch.tensor([[0] * (width - len(row)) + row for row in rows], device=device)
        mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows], device=device)
        sampler = _NextToken(np.array(keys, np.uint64), width, self._config)
        with fast_kernels(device):
            output = self._model.generate(ids, attention_mask=mask, logits_processor=LogitsProcessorList([sampler]))
        return [self._reply(row, new) for row, new in zip(rows, output[:, width:].tolist(), strict=True)]

    def _reply(self, prompt: list[int], new: list[int]) -> Reply:
        tokenizer, end = self._tokenizer, next((i for i, token in enumerate(new) if token in self._ends), None)
        ending = "length" if end is None else "stop"
        if self._config.layout_version == 1:
            return Reply(tokenizer.decode(new[:end], skip_special_tokens=True), "", ending)
        reasoning, text = split_reasoning(tokenizer.decode(new[:end]), tokenizer.decode(prompt[-8:]))
        # Special tokens are dropped only now, since they may be what marks the reasoning.
        for token in set(new[:end]):
            if not tokenizer.decode([token], skip_special_tokens=True) and "tool_call" not in (
                x := tokenizer.decode([token])
            ):
                reasoning, text = reasoning.replace(x, ""), text.replace(x, "")
        return Reply(text, reasoning, ending)


class _NextToken:
    """Samples a token per row and masks the rest, for greedy search. The draw is keyed on the prompt, not the batch."""

    def __init__(self, keys: np.ndarray, width: int, config: GenerateConfig) -> None:
        self._keys, self._width, self._config = keys, width, config

    def __call__(self, ids: Tensor, logits: Tensor) -> Tensor:
        config = self._config
        if logits.isnan().any():
            raise TeacherCacheError(
                "The model's output is NaN. If it is so with --precision fp32 too, check its weights."
            )
        if config.temperature == 0:
            return logits
        logits = logits / config.temperature
        if config.top_p < 1:
            logits = TopPLogitsWarper(config.top_p)(ids, logits)
        mass = logits.softmax(-1).cumsum(-1)
        draws = uniform(Use.GENERATION, config.seed, self._keys, ids.shape[1] - self._width)
        chosen = torch.searchsorted(mass, torch.from_numpy(draws).to(mass.device)[:, None] * mass[:, -1:])
        return logits.fill_(-torch.inf).scatter_(1, chosen, 0)
