"""From text to token ids: BOS, chat templates, EOS and the cut."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from teachercache.errors import TeacherCacheError
from teachercache.text.text_options import TextOptions

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

CUT_MARGIN = 256  # tokens before a cut in the text that it might change


class Text(NamedTuple):
    prompt: str | None  # None for a plain row
    body: str  # the plain text, or the completion


class Tokens(NamedTuple):
    ids: list[int]  # position i predicts ids[i + 1]
    target_start: int  # the first position that has a target
    cut: bool


def start_token(tokenizer: PreTrainedTokenizerBase) -> int:
    """The BOS token. If the tokenizer has none, its EOS token is used."""
    for token in (tokenizer.bos_token_id, tokenizer.eos_token_id):
        if token is not None:
            return token
    raise TeacherCacheError("The tokenizer has neither a BOS nor an EOS token to start a row with. Pass --no-bos.")


def token_ids(tokenizer: PreTrainedTokenizerBase, texts: Sequence[str]) -> list[list[int]]:
    """The ids of the texts alone, with nothing added."""
    if not texts:
        return []
    return tokenizer(list(texts), add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"]


def tokenize(tokenizer: PreTrainedTokenizerBase, texts: Sequence[Text], options: TextOptions) -> list[Tokens]:
    start = [start_token(tokenizer)] if options.bos else []
    rendered = [_render(tokenizer, text, options.separator) for text in texts]
    wholes = _leading_ids(tokenizer, rendered, options.max_length)
    prompts = iter(token_ids(tokenizer, [prompt for prompt, _ in rendered if prompt is not None]))
    result = []
    for text, ids in zip(texts, wholes, strict=True):
        given = 0
        if text.prompt is not None:
            # A token that spans the end of the prompt belongs to the completion.
            prompt = next(prompts)
            given = next((i for i, (a, b) in enumerate(zip(prompt, ids, strict=False)) if a != b), len(prompt))
            if tokenizer.eos_token_id is not None and ids[-1:] != [tokenizer.eos_token_id]:
                ids = [*ids, tokenizer.eos_token_id]
        if text.prompt is None or ids[:1] != start:  # a chat template may have put BOS there
            ids, given = start + ids, given + len(start)
        result.append(Tokens(ids[: options.max_length], max(given - 1, 0), len(ids) > options.max_length))
    return result


def prompt_ids(tokenizer: PreTrainedTokenizerBase, prompts: Sequence[str], options: TextOptions) -> list[list[int]]:
    """What `tokenize` puts before a completion."""
    start = [start_token(tokenizer)] if options.bos else []
    rendered = [_opening(tokenizer, prompt, options.separator) for prompt in prompts]
    return [ids if ids[:1] == start else start + ids for ids in token_ids(tokenizer, rendered)]


def _leading_ids(
    tokenizer: PreTrainedTokenizerBase, rendered: Sequence[tuple[str | None, str]], tokens: int
) -> list[list[int]]:
    """The ids of each whole text, or of enough of it. A book on one line would cost gigabytes for ids that are cut."""
    enough = tokens + CUT_MARGIN
    sizes = [len(prompt or "") + 16 * enough for prompt, _ in rendered]
    result = token_ids(tokenizer, [whole[:size] for (_, whole), size in zip(rendered, sizes, strict=True)])
    for i, ((_, whole), size) in enumerate(zip(rendered, sizes, strict=True)):
        while size < len(whole) and len(result[i]) < enough:
            [result[i]] = token_ids(tokenizer, [whole[: (size := 4 * size)]])
    return result


def _opening(tokenizer: PreTrainedTokenizerBase, prompt: str, separator: str) -> str:
    if not tokenizer.chat_template:
        return prompt + separator
    turns = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)


def _render(tokenizer: PreTrainedTokenizerBase, text: Text, separator: str) -> tuple[str | None, str]:
    """What the model is given, and that with what it should write."""
    if text.prompt is None:
        return None, text.body
    prompt = _opening(tokenizer, text.prompt, separator)
    if not tokenizer.chat_template:
        return prompt, prompt + text.body
    turns = [{"role": "user", "content": text.prompt}, {"role": "assistant", "content": text.body}]
    return prompt, tokenizer.apply_chat_template(turns, tokenize=False).rstrip()
