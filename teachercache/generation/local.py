"""Answers from a model on this machine."""

from collections.abc import Generator, Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, TopPLogitsWarper

from teachercache.errors import TeacherCacheError
from teachercache.generation.generate_options import GenerateConfig
from teachercache.generation.prompts import Prompt
from teachercache.model.cpu.kernels import fast_kernels
from teachercache.model.finding import find_model
from teachercache.model.fingerprints import tokenizer_fingerprint, weights_fingerprint
from teachercache.model.loading import check_fit, context_length
from teachercache.options import Role
from teachercache.runtime.devices import DTYPES, choose_device
from teachercache.runtime.draws import Use, uniform
from teachercache.text.text_options import TextOptions
from teachercache.text.tokens import prompt_ids


class LocalModel:
    """Generates with a local model. Prompts are formatted as in `tc train`, using a run's own options for a run."""

    def __init__(self, model: str, config: GenerateConfig, results: str | Path) -> None:
        source = find_model(model, results, config.revision, config.allow_pickle)
        self.config, self._context, self._tokenizer = config, context_length(source.config), source.tokenizer
        layout = source.options.keys() & TextOptions.names(Role.LAYOUT)
        self._layout = TextOptions(**{name: source.options[name] for name in layout})
        device = choose_device(config.device)
        dtype = DTYPES.get(config.precision, torch.float32 if device.type == "cpu" else "auto")
        self._model = source.load(dtype=dtype).to(device).eval()
        ends = np.append(self._model.generation_config.eos_token_id, self._tokenizer.eos_token_id).tolist()
        self._ends = [token for token in ends if token is not None]
        # A checkpoint's own sampling settings would differ from model to model.
        self._model.generation_config = GenerationConfig(
            eos_token_id=self._ends or None,
            pad_token_id=next(iter(self._ends), 0),
            max_new_tokens=config.max_new_tokens,
        )
        self.identity = [weights_fingerprint(self._model), tokenizer_fingerprint(self._tokenizer)]

    def check(self, prompts: Mapping[int, Prompt]) -> None:
        for key, ids in self._encode(prompts).items():
            check_fit(self._model.config, "model", 0, max(ids))
            if self._context and len(ids) + self.config.max_new_tokens > self._context:
                raise TeacherCacheError(
                    f"{prompts[key].place}: the prompt's {len(ids):,} tokens and {self.config.max_new_tokens:,} new "
                    f"ones exceed the model's context of {self._context:,}. Lower --max-new-tokens, or shorten the "
                    "prompt (a preset's with --document-words)."
                )

    def answer(self, prompts: Mapping[int, Prompt], done: set[int]) -> Generator[dict[int, str], None, None]:
        """Yield answers in batches of similar length. A resumed job forms the same batches, so rounding matches."""
        rows = self._encode(prompts)
        order, size = sorted(rows, key=lambda key: -len(rows[key])), self.config.batch_size
        for keys in (order[start : start + size] for start in range(0, len(order), size)):
            if not done.issuperset(keys):
                answers = zip(keys, self._continue(keys, [rows[key] for key in keys]), strict=True)
                yield {key: answer for key, answer in answers if key not in done}

    def _encode(self, prompts: Mapping[int, Prompt]) -> dict[int, list[int]]:
        requests = [prompt.request for prompt in prompts.values()]
        return dict(zip(prompts, prompt_ids(self._tokenizer, requests, self._layout), strict=True))

    def _continue(self, keys: list[int], rows: list[list[int]]) -> list[str]:
        device, width = self._model.device, max(map(len, rows))
        ids = torch.tensor([[0] * (width - len(row)) + row for row in rows], device=device)
        mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows], device=device)
        sampler = _NextToken(np.array(keys, np.uint64), width, self.config)
        with fast_kernels(device):
            output = self._model.generate(ids, attention_mask=mask, logits_processor=LogitsProcessorList([sampler]))
        ended = (
            row[: next((i for i, t in enumerate(row) if t in self._ends), None)] for row in output[:, width:].tolist()
        )
        return [self._tokenizer.decode(row, skip_special_tokens=True) for row in ended]


class _NextToken:
    """Samples a token per row and masks the rest, for greedy search. The draw is keyed on the prompt, not the batch."""

    def __init__(self, keys: np.ndarray, width: int, config: GenerateConfig) -> None:
        self._keys, self._width, self._config = keys, width, config

    def __call__(self, ids: Tensor, logits: Tensor) -> Tensor:
        config = self._config
        if logits.isnan().any():
            raise TeacherCacheError("The model's output is NaN. Check its weights, and run it with --precision fp32.")
        if config.temperature == 0:
            return logits
        logits = logits / config.temperature
        if config.top_p < 1:
            logits = TopPLogitsWarper(config.top_p)(ids, logits)
        mass = logits.softmax(-1).cumsum(-1)
        draws = uniform(Use.GENERATION, config.seed, self._keys, ids.shape[1] - self._width)
        chosen = torch.searchsorted(mass, torch.from_numpy(draws).to(mass.device)[:, None] * mass[:, -1:])
        return logits.fill_(-torch.inf).scatter_(1, chosen, 0)
