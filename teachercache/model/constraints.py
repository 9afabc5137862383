"""Which tokens may come next, by llguidance, in an answer that must be one of some choices or fit a JSON Schema."""

from collections.abc import Sequence
from typing import Any

import torch
from llguidance import LLMatcher
from llguidance.hf import from_tokenizer
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from teachercache.errors import TeacherCacheError, gist
from teachercache.text.task import Task
from teachercache.text.text_layout import TextLayout

_ONE_LINE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
REMEMBERED = 1024  # answers in progress, each of which then costs one step a token


class Constraint:
    def __init__(self, task: Task, layout: TextLayout) -> None:
        [stop] = layout.answer_ids("a")[-1:]
        if task.schema:
            grammar = LLMatcher.grammar_from_json_schema(task.schema, defaults=_ONE_LINE)
        else:
            # Only each choice's usual tokens. A student never learns what follows any other start of it.
            spellings = (" ".join(f"<[{token}]>" for token in layout.answer_ids(x)[:-1]) for x in task.choices)
            grammar = LLMatcher.grammar_from_lark(f"start: {' | '.join(spellings)}")
        self._start = LLMatcher(_guidance_tokenizer(layout.tokenizer, stop), grammar, log_level=0)
        if self._start.is_error():
            raise TeacherCacheError(
                f"Answers cannot be held to --schema ({self._start.get_error()[:200]}). Simplify it."
            )
        self._matchers: dict[tuple[int, ...], LLMatcher] = {}

    @classmethod
    def of(cls, task: Task | None, layout: TextLayout) -> "Constraint | None":
        return cls(task, layout) if task and (task.choices or task.schema) else None

    def apply(self, logits: Tensor, answers: Sequence[Sequence[int]]) -> Tensor:
        """Rule out, in place, the tokens of (B, V) logits that may not follow each of the answers so far.

        After an answer that has already left the form, any token may.
        """
        allowed = torch.ones(logits.shape, dtype=torch.bool)
        for row, answer in zip(allowed, map(tuple, answers), strict=True):
            matcher = self._matchers.pop(answer[:-1], None) if answer else None
            new = answer[-1:] if matcher else answer
            matcher = matcher or self._start.deep_copy()
            matcher.consume_tokens(list(new))
            if not matcher.is_error():
                mask = torch.frombuffer(bytearray(matcher.compute_logit_bias()), dtype=torch.uint8)[: len(row)]
                row[: len(mask)] = mask > 0
                row[len(mask) :] = False
            if len(self._matchers) == REMEMBERED:
                del self._matchers[next(iter(self._matchers))]
            self._matchers[answer] = matcher
        return logits.masked_fill_(~allowed.to(logits.device), -torch.inf)


def token_bytes(tokenizer: PreTrainedTokenizerBase) -> list[bytes]:
    """What each id spells, which means the same under any tokenizer. A special token spells nothing."""
    guided = _guidance_tokenizer(tokenizer, tokenizer.eos_token_id or 0)
    return [b"" if guided.is_special_token(i) else guided.decode_bytes([i]) for i in range(len(tokenizer))]


def _guidance_tokenizer(tokenizer: PreTrainedTokenizerBase, stop: int) -> Any:
    try:
        return from_tokenizer(tokenizer, eos_token=stop)
    except ValueError as error:
        raise TeacherCacheError(
            f"The bytes of this model's tokens cannot be told ({gist(error)}). Choose one with a byte-level or "
            "SentencePiece tokenizer."
        ) from None
