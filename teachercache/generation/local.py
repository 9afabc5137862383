"""Answers from a model on this machine."""

from collections.abc import Generator, Iterator, Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList

from teachercache.errors import TeacherCacheError
from teachercache.generation.batching import LOOP_CHECK, Draft, continue_in_slots, with_slots
from teachercache.generation.generate_options import GenerateConfig
from teachercache.generation.prompts import REFUSED, Prompt, Reply
from teachercache.model.finding import find_model
from teachercache.model.fingerprints import config_fingerprint, tokenizer_fingerprint, weights_fingerprint
from teachercache.model.loading import check_fit, short_context
from teachercache.model.prefixes import SAMPLE_ROWS, Prefix
from teachercache.model.teacher import load_to_generate
from teachercache.model.text_settings import layout_of, trained_options
from teachercache.model.weights.placement import Placement
from teachercache.runtime.draws import Use, uniform
from teachercache.runtime.memory import PassSize, out_of_memory_as
from teachercache.text.chat.messages import MalformedError, split_reasoning

SAVE_MEMORY = "Lower --max-new-tokens, shorten the prompt, or hold less of the model there with --max-memory."
SLOTS = 64  # answers at a time. Each step reads all of the weights, however few there are
GPU_SLOTS = 256
GROUP = 8  # batches of prompts that refill one another's slots. All slots are as wide as the longest answer
NO_CONTEXT_TOKENS = 4096  # the most in an answer of a model that states no context, such as Mamba
CANDIDATES = 1024  # which nearly always hold the top p, so that the vocabulary need not be sorted


class LocalModel:
    """Generates with a local model. Prompts are formatted as in `tc train`, using a run's own options for a run."""

    def __init__(self, model: str, config: GenerateConfig, results: str | Path) -> None:
        source = find_model(model, results, config.revision, config.allow_pickle)
        given = config.model_dump(include={"chat_template", "template_var"})
        self._config = config
        self._layout = layout_of(source, trained_options(source, **given))
        self._model = load_to_generate(source, Placement(config.device, config.max_memory, config.precision))
        stops = self._layout.stop_ids
        # A checkpoint's own sampling settings would differ from model to model.
        self._model.generation_config = GenerationConfig(
            eos_token_id=stops or None, pad_token_id=next(iter(stops), 0), use_cache=True
        )
        tokenizer = self._layout.tokenizer
        self.max_new_tokens = config.max_new_tokens
        self.settings = [weights_fingerprint(self._model), config_fingerprint(source.name, source.revision)]
        self.settings += [tokenizer_fingerprint(tokenizer), tokenizer.chat_template, self._layout.options.separator]
        self.settings += [str([stops, config.temperature, config.top_p, config.seed])]

    def answer(self, prompts: Mapping[int, Prompt]) -> Generator[tuple[int, Reply], None, None]:
        # Laying every prompt out first finds a bad row before the work. The longest go first, so memory runs out early.
        order = sorted(prompts, key=lambda key: -len(self._draft(key, prompts[key]).prompt))
        device = self._model.device
        with out_of_memory_as(f"{device} ran out of memory on a single row. {SAVE_MEMORY}"):
            packed = with_slots(self._model)
            sample = [self._draft(key, prompts[key]).prompt[:-1] for key in order[:: len(order) // SAMPLE_ROWS + 1]]
            prefix = Prefix.of(packed, sample, sum(map(len, sample))) if packed else None
        slots = self._config.batch_size or (GPU_SLOTS if device.type == "cuda" else SLOTS)
        size = PassSize(slots, device, SAVE_MEMORY)  # a pass has one token of each answer
        group = slots * (GROUP if packed else 1)
        for start in range(0, len(order), group):
            left = {}
            for key in order[start : start + group]:
                draft = self._draft(key, prompts[key])
                if draft.room > 0:
                    left[key] = draft
                    continue
                cause = f"its {len(draft.prompt):,} tokens fill the model's context of {self._layout.context:,}"
                fix = "Shorten the prompt, or a preset's with --document-words."
                yield key, Reply("", "", REFUSED, refusal=f"{prompts[key].place}: {cause}. {fix}")
            while left:  # after running out of memory, the drafts go on from where they are
                drafts = list(left.values())
                count = min(size.tokens, len(drafts))
                ended = (
                    continue_in_slots(packed, prefix, drafts, count, self._sample)
                    if packed
                    else self._padded(drafts, count)
                )
                while left and (finished := size.once(ended.__next__, count, count)):
                    for draft in finished:
                        yield draft.key, self._reply(left.pop(draft.key))

    def _draft(self, key: int, prompt: Prompt) -> Draft:
        try:
            ids = self._layout.prompt_ids(prompt.asked)
        except MalformedError as error:
            raise error.at(prompt.place, "Fix the row, or give another --chat-template") from None
        check_fit(self._model.config, "model", 0, max(ids))
        limit = self.max_new_tokens
        room = self._layout.context - len(ids) if self._layout.context else limit or NO_CONTEXT_TOKENS
        return Draft(key, ids, min(room, limit or room), self._layout.stop_ids, ends_loops=limit is None)

    def _sample(self, logits: Tensor, drafts: list[Draft], ahead: int = 0) -> Tensor:
        keys = np.array([draft.key for draft in drafts], np.uint64)
        places = np.array([len(draft.tokens) + ahead for draft in drafts], np.uint64)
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
            steps = min(steps, short - width + 1) if width <= short else steps

            def force(so_far: Tensor, logits: Tensor, batch: list[Draft] = batch, width: int = width) -> Tensor:
                """Leave greedy search only the token that is drawn."""
                chosen = self._sample(logits, batch, so_far.shape[1] - width)
                return logits.fill_(-torch.inf).scatter_(1, chosen[:, None], 0)

            forced = LogitsProcessorList([force])
            output = self._model.generate(ids, attention_mask=mask, max_new_tokens=steps, logits_processor=forced)
            for draft, tokens in zip(batch, output[:, width:].tolist(), strict=True):
                for token in tokens:
                    draft.add(token)
            if finished := [draft for draft in batch if draft.finish_reason]:
                yield finished

    def _reply(self, draft: Draft) -> Reply:
        tokenizer = self._layout.tokenizer
        said = draft.tokens[:-1] if draft.finish_reason == "stop" else draft.tokens
        reasoning, text = split_reasoning(tokenizer.decode(said), tokenizer.decode(draft.prompt[-8:]))
        # Special tokens are dropped only now, since they may be what marks the reasoning.
        for token in set(said):
            spelt = tokenizer.decode([token])
            if not tokenizer.decode([token], skip_special_tokens=True) and "tool_call" not in spelt:
                reasoning = reasoning.replace(spelt, "")
                text = text.replace(spelt, "")
        return Reply(text, reasoning, draft.finish_reason, len(draft.tokens))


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
    """Keep the fewest tokens of each row that hold `top_p` of its mass, and give the others 0."""
    top, ids = probs.topk(min(CANDIDATES, probs.shape[1]))
    if top.sum(-1).min() < top_p:
        top, ids = probs.sort(descending=True)
    return torch.zeros_like(probs).scatter_(1, ids, top.masked_fill(top.cumsum(-1) - top >= top_p, 0))
