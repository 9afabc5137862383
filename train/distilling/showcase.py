"""A model as its users will meet it: its size, its speed, its scores and some of its text."""

import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from teachercache.cache.reader import TeacherCache
from teachercache.evaluate.agreement import Agreement
from teachercache.model.loading import context_length, quietly
from teachercache.text.text_layout import TextLayout

PROMPTS = 6
NEW_TOKENS = 40
TIMED_TOKENS = 8
OPENING_TOKENS = 8  # of plain text
PROMPT_TOKENS = 96  # the most of a conversation, if there are enough that short
LOOP_SHARE = 0.5  # of an answer's runs of three tokens that it has had before
MOST_KL = 2.0  # past this a student babbles, though a short answer may not yet repeat itself


@dataclass(frozen=True)
class Showcase(Agreement):
    """Its scores are over the targets of the test rows."""

    parameters: int
    tokens_per_second: float  # generating one answer at a time with plain transformers
    samples: list[str]  # greedy
    loops: list[bool]  # for each sample

    def described(self) -> dict[str, str]:
        return {
            "parameters": f"{self.parameters:,}",
            "tokens a second, generating": f"{self.tokens_per_second:.1f}",
            "targets scored": f"{self.tokens:,}",
            "perplexity": f"{self.perplexity:.2f} ({self.perplexity_low:.2f} to {self.perplexity_high:.2f})",
            "KL to the teacher": f"{self.kl:z.3f} ({self.kl_low:z.3f} to {self.kl_high:z.3f})",
            "top-1 agreement": f"{self.top1_agreement:.1%} ({self.top1_low:.1%} to {self.top1_high:.1%})",
            "sample answers that loop": f"{sum(self.loops)} of {len(self.loops)}",
        }


class Questions(NamedTuple):
    prompts: list[list[int]]
    stops: list[int]  # the tokens that end an answer
    tokenizer: PreTrainedTokenizerBase


def sample_questions(test: TeacherCache, layout: TextLayout) -> Questions:
    """The starts of a few test rows: a conversation's first prompt, or the first words of a text."""
    prompts = []
    seen: set[int] = set()
    for index in range(min(len(test), 10 * PROMPTS)):
        [row] = test.read(index, index + 1, ())
        ids = row.arrays["input_ids"].tolist()
        prompts.append(ids[: row.target_start + 1 if row.target_start else min(OPENING_TOKENS, len(ids) // 2 + 1)])
        seen.update(ids)
    prompts.sort(key=lambda ids: max(OPENING_TOKENS - len(ids), len(ids) - PROMPT_TOKENS, 0))
    # A student of single lines has learnt nothing of what follows one.
    breaks = {ids[-1] for ids in layout.tokenizer(["\n", "\n\n"], add_special_tokens=False)["input_ids"] if ids}
    return Questions(prompts[:PROMPTS], layout.stop_ids + ([] if breaks & seen else sorted(breaks)), layout.tokenizer)


def showcase(model: PreTrainedModel, scores: Agreement, questions: Questions) -> Showcase:
    prompts, stops, tokenizer = questions
    answers = _continue(model.eval(), prompts, NEW_TOKENS, stops)
    started = time.monotonic()
    [timed] = _continue(model, [prompts[0][:1]], TIMED_TOKENS, [])
    speed = len(timed) / (time.monotonic() - started)
    return Showcase(
        **asdict(scores),
        parameters=model.num_parameters(),
        tokens_per_second=speed,
        samples=tokenizer.batch_decode(answers, skip_special_tokens=True),
        loops=list(map(is_loop, answers)),
    )


def is_loop(answer: Sequence[int]) -> bool:
    triples = list(zip(answer, answer[1:], answer[2:], strict=False))
    return len(set(triples)) < (1 - LOOP_SHARE) * len(triples)


def why_unfit(student: Showcase, teacher: Showcase) -> str | None:
    """Say so if most of the student's answers loop where the teacher's do not, or if it is far from the teacher."""
    loops = [ours for ours, theirs in zip(student.loops, teacher.loops, strict=True) if not theirs]
    if len(loops) >= PROMPTS // 2 and 2 * sum(loops) > len(loops):
        return f"loops in {sum(loops)} of the {len(loops)} sample answers in which its teacher does not"
    if student.kl > MOST_KL:
        return f"is too far from its teacher to be of use: its KL is {student.kl:.2f}, and the limit is {MOST_KL:g}"
    return None


def _continue(model: PreTrainedModel, prompts: list[list[int]], tokens: int, stops: list[int]) -> list[list[int]]:
    """Greedy answers, in one batch and without their stop tokens. The model's own penalties would hide a loop."""
    context = context_length(model.config) or 2**31
    tokens = min(tokens, context // 2)
    prompts = [prompt[-(context - tokens) :] for prompt in prompts]
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(x)) + x for x in prompts], device=model.device)
    mask = torch.tensor([[0] * (width - len(x)) + [1] * len(x) for x in prompts], device=model.device)
    settings: dict[str, Any] = {
        "do_sample": False,
        "repetition_penalty": 1.0,
        "no_repeat_ngram_size": 0,
        "use_cache": True,
    }
    settings |= {"max_new_tokens": tokens, "pad_token_id": 0}
    settings |= {"eos_token_id": stops} if stops else {"min_new_tokens": tokens}
    with quietly():
        answers = model.generate(ids, attention_mask=mask, **settings)[:, width:].tolist()
    return [answer[: next((i for i, token in enumerate(answer) if token in stops), None)] for answer in answers]
