"""How vLLM and SGLang are asked for the log-probabilities of a prompt, and how they reply."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from teachercache.model.served.rankings import DRIFT, LOWEST

# For one token of a prompt: the likeliest ids in its place with their log-probabilities, and its own.
Entry = tuple[dict[int, float], float]


class MisalignedError(Exception):
    """A reply's entries are not those of the tokens that were sent."""


class Dialect(NamedTuple):
    name: str
    path: str  # below the server's root
    spare: int  # tokens of its context that a prompt may not use
    context_flag: str
    no_prefix_cache_flag: str
    request: Callable[[dict[str, Any], list[list[int]], int], dict[str, Any]]  # of a model's card, rows and k
    entries: Callable[[Any, list[list[int]]], Iterator[list[Entry]]]  # of a reply and its rows, from their second token


def _vllm_request(card: dict[str, Any], rows: list[list[int]], k: int) -> dict[str, Any]:
    return {"model": card["id"], "prompt": rows, "max_tokens": 1, "temperature": 1.0, "prompt_logprobs": k}


def _vllm_entries(reply: Any, rows: list[list[int]]) -> Iterator[list[Entry]]:
    """Each entry maps the top k, and the prompt's own token if it is not among them, to their values."""
    for choice, row in zip(sorted(reply["choices"], key=lambda choice: choice["index"]), rows, strict=True):
        entries = []
        for token, entry in zip(row[1:], _after_first(choice["prompt_logprobs"], row), strict=True):
            if (own := entry.get(str(token))) is None:
                raise MisalignedError("an entry lacks the token that it is for")
            values = {int(each): value["logprob"] for each, value in entry.items()}
            if (own.get("rank") or 0) > len(entry):
                del values[token]
            entries.append((values, own["logprob"]))
        yield entries


def _sglang_request(card: dict[str, Any], rows: list[list[int]], k: int) -> dict[str, Any]:
    scoring = {"return_logprob": True, "top_logprobs_num": k, "logprob_start_len": 0}
    adapter = {"lora_path": card["id"]} if card.get("parent") else {}
    return {"input_ids": rows, "sampling_params": {"max_new_tokens": 0, "temperature": 1.0}} | scoring | adapter


def _sglang_entries(reply: Any, rows: list[list[int]]) -> Iterator[list[Entry]]:
    """The prompt's own tokens are listed apart from the top k, each as [log-probability, id, text]."""
    for result, row in zip(reply, rows, strict=True):
        tops, own = (_after_first(result["meta_info"][f"input_{x}_logprobs"], row) for x in ("top", "token"))
        entries = []
        for token, top, (value, echoed, _) in zip(row[1:], tops, own, strict=True):
            values, value = {each[1]: _number(each[0]) for each in top}, _number(value)
            if echoed not in (token, 0):  # it echoes the vocabulary's last id as 0
                raise MisalignedError("an entry is for another token")
            if not math.isclose(values.get(token, min(value, *values.values())), value, abs_tol=DRIFT):
                raise MisalignedError("a token's own value disagrees with the top k in its place")
            entries.append((values, value))
        yield entries


def _after_first(entries: list[Any], row: list[int]) -> list[Any]:
    """Drop the entry of the first token, which nothing predicts."""
    if len(entries) != len(row):
        raise MisalignedError(f"a prompt of {len(row):,} tokens got {len(entries):,} entries")
    if not all(entries[1:]):
        raise MisalignedError("a token after the first has no entry")
    return entries[1:]


def _number(value: float | None) -> float:
    return LOWEST if value is None else value  # JSON has no minus infinity


VLLM = Dialect(
    "vLLM", "/v1/completions", 1, "--max-model-len", "--no-enable-prefix-caching", _vllm_request, _vllm_entries
)
SGLANG = Dialect(
    "SGLang", "/generate", 6, "--context-length", "--disable-radix-cache", _sglang_request, _sglang_entries
)
