"""A model as its users will meet it: its size, its speed, its scores and some of its text."""

import time
from dataclasses import dataclass
from pathlib import Path

import torch

from teachercache.cache.reader import TeacherCache
from teachercache.evaluate.eval_options import EvalConfig
from teachercache.evaluate.evaluation import evaluate
from teachercache.model.finding import ModelSource
from teachercache.model.loading import context_length, quietly
from teachercache.model.teacher import load_to_generate
from teachercache.model.weights.placement import Placement
from teachercache.train.distilling.distil_options import DistilConfig

SAMPLES, NEW_TOKENS = 3, 24
OPENING_TOKENS, PROMPT_TOKENS = 8, 256  # of plain text; and the most of a conversation


@dataclass(frozen=True)
class Showcase:
    parameters: int
    tokens_per_second: float  # generating one answer at a time with plain transformers
    perplexity: float
    kl: float  # to the teacher. These three are over the held-out targets
    top1_agreement: float
    samples: list[str]


def sample_prompts(cache: TeacherCache) -> list[list[int]]:
    """The starts of a few held-out rows: a conversation's first prompt, or the first words of a text."""
    records = [cache[i] for i in range(min(len(cache), 20 * SAMPLES))]
    prompts = [x.input_ids[: x.target_start + 1 if x.target_start else OPENING_TOKENS].tolist() for x in records]
    return sorted(prompts, key=lambda ids: not OPENING_TOKENS <= len(ids) <= PROMPT_TOKENS)[:SAMPLES]


def showcase(
    name: str, source: ModelSource, held_out: Path, prompts: list[list[int]], config: DistilConfig, results: str | Path
) -> Showcase:
    """Score the model of this `name` on the held-out cache, and continue the prompts greedily."""
    options = config.model_dump(include={"device", "allow_pickle", "max_memory"})
    scores = (
        evaluate(name, EvalConfig(from_cache=held_out, revision=source.revision, **options), results).agreement or {}
    )
    model = load_to_generate(source, Placement(config.device, config.max_memory))
    samples, tokens, started = [], 0, time.monotonic()
    for prompt in prompts:
        ids = torch.tensor([prompt], device=model.device)
        room = min(NEW_TOKENS, (context_length(source.config) or 2**31) - len(prompt))
        settings = {"max_new_tokens": max(room, 1), "do_sample": False, "pad_token_id": 0}
        with quietly():
            new = model.generate(ids, attention_mask=torch.ones_like(ids), **settings)[0, len(prompt) :]
        samples.append(source.tokenizer.decode(new, skip_special_tokens=True))
        tokens += len(new)
    speed = tokens / (time.monotonic() - started)
    return Showcase(
        model.num_parameters(), speed, scores["perplexity"], scores["kl"], scores["top1_agreement"], samples
    )
