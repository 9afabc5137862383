"""A model on a vLLM or SGLang server. Every reply is checked before it is believed."""

import re
from typing import Any

import numpy as np

from teachercache.errors import TeacherCacheError
from teachercache.model.served.connection import MISSHAPEN, Connection
from teachercache.model.served.dialects import SGLANG, VLLM, Entry, MisalignedError
from teachercache.model.served.endpoint_options import ServedTeacherOptions
from teachercache.model.served.rankings import LOWEST, Ranking

_DIRECT = "Give the URL of a vLLM or SGLang server itself, with no gateway before it."


class Server:
    def __init__(self, teacher: str, vocab_size: int, top_k: int, options: ServedTeacherOptions) -> None:
        self.connection = Connection(options, "Any finished parts are kept.")
        self.vocab_size, self.top_k, self.fault = vocab_size, top_k, self.connection.fault
        self._root = self.connection.url.removesuffix("/v1")
        listing = self._ask("/v1/models", None, "to list its models")
        try:
            cards = {card["id"]: card for card in listing["data"]}
            self._card = self._choose(cards, teacher, options.served_model)
            context = cards.get(self._card.get("parent"), self._card).get("max_model_len")  # an adapter has its base's
            self.model, self.context = str(self._card["id"]), int(context) if context else None
        except MISSHAPEN:
            raise self.fault("gave no list of models", _DIRECT) from None
        self.dialect = SGLANG if self._card.get("owned_by") == "sglang" else VLLM

    def decode(self, ids: list[int]) -> str:
        """The text of these ids by the server's own tokenizer, special tokens included."""
        special = {"skip_special_tokens": False} if self.dialect is SGLANG else {}
        reply = self._ask("/detokenize", {"model": self.model, "tokens": ids} | special, "to show its tokenizer")
        if not isinstance(reply, dict) or not isinstance(text := reply.get("prompt", reply.get("text")), str):
            raise self.fault("does not show its tokenizer as vLLM and SGLang do", _DIRECT)
        return text

    def rank(self, rows: list[list[int]]) -> list[Ranking]:
        """The top k after each token but the last of each row, in one request."""
        reply = self._ask(self.dialect.path, self.dialect.request(self._card, rows, self.top_k), "to score a prompt")
        try:
            return [self._ranking(entries) for entries in self.dialect.entries(reply, rows)]
        except MisalignedError as error:
            raise self.misaligned(str(error)) from None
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

    def _ranking(self, entries: list[Entry]) -> Ranking:
        k = self.top_k
        if (fewest := min(len(values) for values, _ in entries)) < k:
            raise self.fault(f"gives only {fewest} tokens at a position, not {k}", f"Pass --top-k {fewest}.")
        ids = np.array([sorted(values, key=values.__getitem__, reverse=True)[:k] for values, _ in entries], np.int64)
        if ids.min() < 0 or ids.max() >= self.vocab_size:
            raise self.fault(f"predicts ids outside the teacher's {self.vocab_size:,}", "Give its model as --teacher.")
        logprobs = np.array(
            [[values[i] for i in top] for (values, _), top in zip(entries, ids.tolist(), strict=True)], float
        )
        logprobs[logprobs <= LOWEST] = -np.inf
        ranking = Ranking(ids, logprobs, np.array([value for _, value in entries], float))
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

        return self.connection.ask(self._root + path, body, what, advice)

    def _choose(self, cards: dict[str, Any], teacher: str, named: str | None) -> dict[str, Any]:
        """The teacher's card. Models of a family share a tokenizer, so only its name tells it from the others."""
        if card := cards.get(named or teacher):
            return card
        for card in cards.values():
            if not named and _last_step(teacher) in (_last_step(card["id"]), _last_step(card.get("root") or "")):
                return card
        first = list(cards.values())[0]  # noqa: RUF015 (an empty list must raise an IndexError)
        fix = f"pass --served-model {first['id']} if that is {teacher}."
        raise self.fault(
            f"serves {', '.join(cards)}, and not {named or teacher}",
            f"Give the model's Hub id or a folder with its config and tokenizer as --teacher, or {fix}",
        )


def _last_step(name: str) -> str:
    """A model's name without its owner or folder. An offline server goes by the model's path in the Hub's cache."""
    cached = re.search(r"/models--(?:[^/]+--)?([^/]+)/snapshots/", name)
    return (cached[1] if cached else name.rstrip("/").rpartition("/")[2]).casefold()
