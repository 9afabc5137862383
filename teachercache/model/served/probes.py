"""What a server must show before its targets are stored. None of it needs the teacher's weights."""

import re

import numpy as np
from transformers import PreTrainedTokenizerBase

from teachercache.model.served.rankings import alike, gap
from teachercache.model.served.server import Server

# A cache knows its served teacher by the values for the start of this text, so that must never change.
TEXT = (
    "The ferry left at six, and by noon the fog had lifted enough for Mara to count nineteen boats in the harbour. "
    "Question: why does ice float? Answer: because it is less dense than water. def mean(xs): return sum(xs) / len(xs) "
    "Sorry, I can't help with that, but here are three things to try instead. Le marché ouvre à huit heures."
)
PROBE_TOKENS = 160  # more than one block of a prefix cache
DECODED_TOGETHER = 8192
_TIDIED = re.compile(r" *([.?!,']|n't) *")  # some releases of transformers drop these spaces as they decode


def probe_row(tokenizer: PreTrainedTokenizerBase, tokens: int) -> list[int]:
    start = [] if tokenizer.bos_token_id is None else [tokenizer.bos_token_id]
    return [*start, *np.resize(tokenizer.encode(TEXT, add_special_tokens=False), tokens - len(start)).tolist()]


def check_tokenizer(server: Server, tokenizer: PreTrainedTokenizerBase, teacher: str) -> None:
    """Every id must mean the same to the server. It is sent ids, so how it would split text does not matter."""

    def differs(ids: list[int]) -> bool:
        ours = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        return _TIDIED.sub(r"\1", server.decode(ids)) != _TIDIED.sub(r"\1", ours)

    vocabulary = sorted(set(tokenizer.get_vocab().values()))
    chunks = [vocabulary[start : start + DECODED_TOGETHER] for start in range(0, len(vocabulary), DECODED_TOGETHER)]
    if ids := next(filter(differs, chunks), None):
        while half := next(filter(differs, [ids[: len(ids) // 2], ids[len(ids) // 2 :]] if ids[1:] else []), None):
            ids = half
        raise server.fault(
            f"has another tokenizer than {teacher}: from id {ids[0]:,} it reads {server.decode(ids)!r:.60} "
            f"where the teacher has {tokenizer.decode(ids)!r:.60}",
            "Give the model that it serves as --teacher, or restart it with the teacher's tokenizer.",
        )


def check_values(server: Server, row: list[int]) -> np.ndarray:
    """Probe what no single reply shows. Gives the row's own log-probabilities."""
    [first] = server.rank([row])
    unlisted = np.where((first.ids == np.array(row[1:])[:, None]).any(1), 0, np.exp(first.actual))
    if 2 * server.top_k < server.vocab_size and (first.tail_bounds(server.vocab_size)[0] - unlisted < 1e-5).all():
        raise server.unnormalised("the tokens that it lists always hold all of the mass")

    # Position p has seen the tokens up to p. So a change to token p moves it, and leaves the one before alone.
    places = np.linspace(3, min(len(row), 40) - 3, 8, dtype=int).tolist()
    changed = [[*row[:p], next(x for x in row[p + 1 :] + row[1:] if x != row[p]), *row[p + 1 : p + 3]] for p in places]
    again, *others = server.rank([row, *changed])
    if not alike(first.actual, again.actual):
        raise server.fault(
            "gives other values for a text the second time, as a stale prefix cache does",
            f"Restart it with {server.dialect.no_prefix_cache_flag}, or in a wider --dtype.",
        )
    before, at = (
        sum(gap(first, other, p + shift) for p, other in zip(places, others, strict=True)) for shift in (-1, 0)
    )
    if at <= 3 * before + 1e-3:
        raise server.misaligned("a change to one token does not show first in the prediction that follows it")
    return first.actual
