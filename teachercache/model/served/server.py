"""The log-probabilities of a prompt, from vLLM or SGLang. Every reply is checked before it is believed."""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from teachercache.errors import TeacherCacheError
from teachercache.model.served.connection import MISSHAPEN, Connection
from teachercache.model.served.endpoint_options import ServedTeacherOptions
from teachercache.model.served.rankings import DRIFT, LOWEST, Ranking

# For one token of a prompt: the likeliest ids in its place with their log-probabilities, and its own.
Entry = tuple[dict[int, float], float]
_DIRECT = "Give the URL of a vLLM or SGLang server itself, with no gateway before it."


class Dialect(NamedTuple):
    name: str
    spare: int  # tokens of its context that a prompt may not use
    context_flag: str
    no_prefix_cache_flag: str


VLLM = Dialect("vLLM", 1, "--max-model-len", "--no-enable-prefix-caching")
SGLANG = Dialect("SGLang", 6, "--context-length", "--disable-radix-cache")


class Server:
    def __init__(self, teacher: str, vocab_size: int, top_k: int, options: ServedTeacherOptions) -> None:
        self.connection = Connection(options, "Any finished parts are kept.")
        self.fault = self.connection.fault
        self.vocab_size = vocab_size
        self.top_k = top_k
        listing = self._ask("/v1/models", None, "to list its models")
        try:
            cards = {card["id"]: card for card in listing["data"]}
            card = self._choose(cards, teacher, options.served_model)
            context = cards.get(card.get("parent"), card).get("max_model_len")  # an adapter has its base's
            self.context = int(context) if context else None
        except MISSHAPEN:
            raise self.fault("gave no list of models", _DIRECT) from None
        self.model = str(card["id"])
        self.dialect = SGLANG if card.get("owned_by") == "sglang" else VLLM
        self._is_adapter = bool(card.get("parent"))

    def decode(self, ids: list[int]) -> str:
        """The text of these ids by the server's own tokenizer, special tokens included."""
        special = {"skip_special_tokens": False} if self.dialect is SGLANG else {}
        reply = self._ask("/detokenize", {"model": self.model, "tokens": ids} | special, "to show its tokenizer")
        text = reply.get("prompt", reply.get("text")) if isinstance(reply, dict) else None
        if not isinstance(text, str):
            raise self.fault("does not show its tokenizer as vLLM and SGLang do", _DIRECT)
        return text

    def rank(self, rows: list[list[int]]) -> list[Ranking]:
        """The top k after each token but the last of each row, in one request."""
        score = self._score_on_sglang if self.dialect is SGLANG else self._score_on_vllm
        try:
            return [self._ranking(entries) for entries in score(rows)]
        except MISSHAPEN:
            fix = f"llama.cpp and `transformers serve` have none. {_DIRECT}"
            raise self.fault("gives no log-probabilities of a prompt", fix) from None

    def misaligned(self, how: str) -> TeacherCacheError:
        return self.fault(
            f"gives targets that do not line up with the tokens: {how}",
            f"It must not add, cut or skip any. Restart it with {self.dialect.no_prefix_cache_flag}, or upgrade it.",
        )

    def unnormalised(self, how: str) -> TeacherCacheError:
        flag = "Restart it with --logprobs-mode raw_logprobs." if self.dialect is VLLM else "Check how it was started."
        return self.fault(f"gives values that are not the model's log-probabilities: {how}", flag)

    def _score_on_vllm(self, rows: list[list[int]]) -> Iterator[list[Entry]]:
        """vLLM maps the top k, and the prompt's own token if it is not among them, to their values."""
        body = {"model": self.model, "prompt": rows, "max_tokens": 1, "temperature": 1.0, "prompt_logprobs": self.top_k}
        reply = self._ask("/v1/completions", body, "to score a prompt")
        for choice, row in zip(sorted(reply["choices"], key=lambda choice: choice["index"]), rows, strict=True):
            entries = []
            for token, entry in zip(row[1:], self._after_first(choice["prompt_logprobs"], row), strict=True):
                own = entry.get(str(token))
                if own is None:
                    raise self.misaligned("an entry lacks the token that it is for")
                values = {int(each): value["logprob"] for each, value in entry.items()}
                if (own.get("rank") or 0) > len(entry):
                    del values[token]
                entries.append((values, own["logprob"]))
            yield entries

    def _score_on_sglang(self, rows: list[list[int]]) -> Iterator[list[Entry]]:
        """SGLang lists the prompt's own tokens apart from the top k, each as [log-probability, id, text]."""
        body = {"input_ids": rows, "sampling_params": {"max_new_tokens": 0, "temperature": 1.0}}
        scoring = {"return_logprob": True, "top_logprobs_num": self.top_k, "logprob_start_len": 0}
        adapter = {"lora_path": self.model} if self._is_adapter else {}
        reply = self._ask("/generate", body | scoring | adapter, "to score a prompt")
        for result, row in zip(reply, rows, strict=True):
            tops = self._after_first(result["meta_info"]["input_top_logprobs"], row)
            echoes = self._after_first(result["meta_info"]["input_token_logprobs"], row)
            entries = []
            for token, top, (value, echoed, _) in zip(row[1:], tops, echoes, strict=True):
                values = {each[1]: LOWEST if each[0] is None else each[0] for each in top}  # JSON has no infinity
                own = LOWEST if value is None else value
                if echoed not in (token, 0):  # it echoes the vocabulary's last id as 0
                    raise self.misaligned("an entry is for another token")
                if not math.isclose(values.get(token, min(own, *values.values())), own, abs_tol=DRIFT):
                    raise self.misaligned("a token's own value disagrees with the top k in its place")
                entries.append((values, own))
            yield entries

    def _after_first(self, entries: list[Any], row: list[int]) -> list[Any]:
        """Drop the entry of the first token, which nothing predicts."""
        if len(entries) != len(row):
            raise self.misaligned(f"a prompt of {len(row):,} tokens got {len(entries):,} entries")
        if not all(entries[1:]):
            raise self.misaligned("a token after the first has no entry")
        return entries[1:]

    def _ranking(self, entries: list[Entry]) -> Ranking:
        k = self.top_k
        tops = [values for values, _ in entries]
        fewest = min(map(len, tops))
        if fewest < k:
            raise self.fault(f"gives only {fewest} tokens at a position, not {k}", f"Pass --top-k {fewest}.")
        ids = np.array([sorted(top, key=top.__getitem__, reverse=True)[:k] for top in tops], np.int64)
        if ids.min() < 0 or ids.max() >= self.vocab_size:
            raise self.fault(f"predicts ids outside the teacher's {self.vocab_size:,}", "Give its model as --teacher.")
        logprobs = np.array([[top[i] for i in best] for top, best in zip(tops, ids.tolist(), strict=True)], float)
        logprobs[logprobs <= LOWEST] = -np.inf
        ranking = Ranking(ids, logprobs, np.array([own for _, own in entries], float))
        if not ranking.is_normalised(self.vocab_size):
            raise self.unnormalised("they cannot be part of a distribution that sums to 1, so they may be logits")
        return ranking

    def _ask(self, path: str, body: dict[str, Any] | None, what: str) -> Any:
        def advice(status: int, text: str) -> str | None:
            if most := re.search(r"greater than max allowed: (\d+)", text):
                return f"Restart it with --max-logprobs {self.top_k}, or pass --top-k {most[1]}."
            if status == 400 and re.search(r"(maximum (context|model|allowed)|context) length", text):
                return f"Restart it with a larger {self.dialect.context_flag}, or lower --max-length."
            return _DIRECT if status in (404, 405) else "See the server's log."

        return self.connection.ask(self.connection.root + path, body, what, advice)

    def _choose(self, cards: dict[str, Any], teacher: str, named: str | None) -> dict[str, Any]:
        """The teacher's card. Models of a family share a tokenizer, so only its name tells it from the others."""
        if card := cards.get(named or teacher):
            return card
        for card in cards.values():
            if not named and _bare_name(teacher) in (_bare_name(card["id"]), _bare_name(card.get("root") or "")):
                return card
        fix = f"pass --served-model {next(iter(cards), 'NAME')} if that is {teacher}."
        raise self.fault(
            f"serves {', '.join(cards) or 'nothing'}, and not {named or teacher}",
            f"Give the model's Hub id or a folder with its config and tokenizer as --teacher, or {fix}",
        )


def _bare_name(name: str) -> str:
    """A model's name without its owner or folder. An offline server goes by the model's path in the Hub's cache."""
    cached = re.search(r"/models--(?:[^/]+--)?([^/]+)/snapshots/", name)
    return (cached[1] if cached else name.rstrip("/").rpartition("/")[2]).casefold()
