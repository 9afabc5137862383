"""Layout version 1: how caches of format 1 turned rows into tokens. Work that began with it goes on with it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from teachercache.text.chat.messages import Conversation
from teachercache.text.text_options import TextOptions
from teachercache.text.tokens import Encoded, Piece, leading_ids, start_token, token_ids

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def first_pair(tokenizer: PreTrainedTokenizerBase, pair: Conversation, options: TextOptions) -> Encoded:
    """A prompt and its completion, tokenised as one text. A token that spans the two belongs to the completion."""
    prompt, completion = (message.content for message in pair.messages)
    whole = opening = _opening(tokenizer, prompt, options.separator)
    if tokenizer.chat_template:
        whole = tokenizer.apply_chat_template([each.as_dict() for each in pair.messages], tokenize=False).rstrip()
    else:
        whole += completion
    [asked] = token_ids(tokenizer, [opening])
    [(ids, _)] = leading_ids(tokenizer, [whole], len(asked) + options.max_length)
    given = next((i for i, (a, b) in enumerate(zip(asked, ids, strict=False)) if a != b), len(asked))
    if tokenizer.eos_token_id is not None and ids[-1:] != [tokenizer.eos_token_id]:
        ids = [*ids, tokenizer.eos_token_id]
    if options.bos and ids[:1] != [start := start_token(tokenizer)]:
        ids, given = [start, *ids], given + 1
    kept = ids[: options.max_length]
    return Encoded([Piece(kept, [range(max(given, 1), len(kept))])], len(ids) > len(kept))


def first_prompt(tokenizer: PreTrainedTokenizerBase, prompt: str, options: TextOptions) -> list[int]:
    start = [start_token(tokenizer)] if options.bos else []
    [ids] = token_ids(tokenizer, [_opening(tokenizer, prompt, options.separator)])
    return ids if ids[:1] == start else start + ids


def _opening(tokenizer: PreTrainedTokenizerBase, prompt: str, separator: str) -> str:
    if not tokenizer.chat_template:
        return prompt + separator
    turns = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
