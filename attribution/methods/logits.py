"""The test for distillation from logits: whose next-token probabilities explain the suspect's, beyond its base's?

Models are matched on text and not on ids, so their tokenizers may differ. A place counts if every tokenizer ends a
token there, and a next token counts if every model has it and every candidate has it in its top k.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from teachercache.attribution.methods.verdict import Signals, resampling
from teachercache.batches.batch import collate
from teachercache.batches.ragged import TokenSequence
from teachercache.cache.reader import TeacherCache
from teachercache.errors import TeacherCacheError
from teachercache.evaluate.scorer import Scorer
from teachercache.runtime.devices import autocast
from teachercache.text.tokens import start_token, token_ids

TEXTS, TOKENS, TOP_K = 200, 128, 32
FEWEST_TEXTS = 20

# By the text so far: each next token's text, and its log-probability.
Guesses = dict[str, dict[str, float]]


def cached_guesses(cache: TeacherCache) -> tuple[list[str], Guesses]:
    """The texts of a cache's first records, and its teacher's guesses along them."""
    pieces, texts = _pieces(cache.tokenizer), []
    guesses: Guesses = {}
    for record in map(cache.__getitem__, range(min(len(cache), TEXTS))):
        places = _places(record.input_ids[:TOKENS].tolist(), pieces)
        rows = zip(places, record.target_mask, record.top_ids.tolist(), record.top_logprobs.tolist(), strict=False)
        guesses |= {place: _spelt(ids, values, pieces) for place, target, ids, values in rows if target}
        texts.append(places[-1])
    return texts, guesses


def top_guesses(scorer: Scorer, texts: Sequence[str]) -> Guesses:
    pieces, guesses = _pieces(scorer.tokenizer), {}
    for place, logprobs in _predictions(scorer, texts, pieces):
        values, ids = logprobs.topk(min(TOP_K, len(logprobs)))
        guesses[place] = _spelt(ids.tolist(), values.tolist(), pieces)
    return guesses


def guesses_at(scorer: Scorer, texts: Sequence[str], asked: Guesses) -> Guesses:
    """A model's log-probabilities of the tokens that another has guessed."""
    pieces, guesses = _pieces(scorer.tokenizer), {}
    known = {piece: i for i, piece in reversed(list(enumerate(pieces[: len(scorer.head.weight)])))}
    for place, logprobs in _predictions(scorer, texts, pieces):
        ids = [known[piece] for piece in asked.get(place, ()) if piece in known]
        guesses[place] = _spelt(ids, logprobs[ids].tolist(), pieces)
    return guesses


def logit_signals(suspect: Guesses, base: Guesses, candidates: Sequence[Guesses], texts: Sequence[str]) -> Signals:
    """Each candidate's partial correlation with the suspect, given the base and the other candidates.

    What the candidates agree on, as all good models do on most things, is then credited to none of them.
    """
    models, products = [suspect, base, *candidates], []
    left = set.intersection(*map(set, models))
    for text in texts:
        rows = []
        for place in (text[:i] for i in range(1, len(text) + 1) if text[:i] in left):
            left.remove(place)
            if len(tokens := sorted(set.intersection(*(set(each[place]) for each in models)))) > 1:
                values = np.array([[each[place][token] for each in models] for token in tokens])
                rows.append(values - values.mean(0))
        if rows:
            products.append((whole := np.concatenate(rows)).T @ whole)
    if len(products) < FEWEST_TEXTS:
        raise TeacherCacheError(
            f"The --teacher-model values can be compared on only {len(products)} texts, and {FEWEST_TEXTS} are needed. "
            "Give caches of one corpus, or the candidates' weights."
        )
    covariance = np.tensordot(resampling(np.arange(len(products), dtype=np.uint64)), np.stack(products), 1)
    # A candidate may be the base, or another's copy.
    ridge = 1e-4 * covariance[0].diagonal().mean() * np.eye(len(models))
    inverse = np.linalg.inv(covariance + ridge)
    scale = np.sqrt(inverse.diagonal(0, 1, 2))
    scores = -inverse[:, 0, 2:] / scale[:, :1] / scale[:, 2:]
    return Signals("logits", scores, {"logits": scores}, len(products))


@torch.no_grad()
def _predictions(scorer: Scorer, texts: Sequence[str], pieces: list[str]) -> Iterator[tuple[str, torch.Tensor]]:
    start, length = start_token(scorer.tokenizer), min(scorer.context or TOKENS, TOKENS)
    rows = [[start, *ids][:length] for ids in token_ids(scorer.tokenizer, texts) if ids]
    places = iter([place for ids in rows for place in _places(ids[:-1], pieces)])
    batch = collate([TokenSequence(i, i, 0, {"input_ids": np.array(ids)}) for i, ids in enumerate(rows)])
    for piece in batch.split(scorer.size.tokens):
        with autocast(scorer.device, scorer.precision):
            hidden = scorer.model(piece.to(scorer.device)).hidden[0]
        for chunk in scorer.head.chunks(len(hidden)):
            for logprobs in scorer.head.logits(hidden[chunk]).log_softmax(-1).cpu():
                yield next(places), logprobs


def _pieces(tokenizer: PreTrainedTokenizerBase) -> list[str]:
    """Each token's text. It is decoded after another token, since some tokenizers drop a text's first space."""
    [first] = token_ids(tokenizer, ["a"])
    skip = len(tokenizer.decode(first, clean_up_tokenization_spaces=False))
    rows = [[*first, token] for token in range(len(tokenizer))]
    return [
        text[skip:] for text in tokenizer.decode(rows, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    ]


def _places(ids: list[int], pieces: list[str]) -> list[str]:
    return [text.lstrip() for text in accumulate(pieces[i] if i < len(pieces) else "" for i in ids)]


def _spelt(ids: list[int], logprobs: list[float], pieces: list[str]) -> dict[str, float]:
    """Leaves out special tokens, parts of a character and impossible tokens."""
    pairs = ((pieces[i], x) for i, x in zip(ids, logprobs, strict=True) if i < len(pieces) and x > -1e3)
    return {piece: x for piece, x in pairs if piece and "\ufffd" not in piece}
