"""The test for distillation from logits: whose next-token probabilities does the suspect share, on average?

Models are matched on text and not on ids, so their tokenizers may differ. A place counts if every tokenizer ends a
token there, and a next token counts if every tokenizer uses it somewhere in the texts.
"""

from collections.abc import Iterable, Sequence
from itertools import accumulate, chain, compress, repeat

import numpy as np
from transformers import PreTrainedTokenizerBase

from teachercache.attribution.methods.phrases import Phrases, Usage
from teachercache.attribution.methods.verdict import Signals
from teachercache.cache.reader import TeacherCache
from teachercache.errors import TeacherCacheError
from teachercache.evaluate.scorer import Scorer, Span
from teachercache.model.finding import ModelSource
from teachercache.model.loading import context_length
from teachercache.text.tokens import start_token, token_ids

TEXTS, TOKENS = 300, 128
FEWEST_TEXTS = 20
FLOOR = 1e-3  # added to a misfit before its logarithm


class Rows:
    """Texts in one model's tokens. A place is named by the text before it."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, ids: list[list[int]], targets: Iterable[Iterable[bool]] | None = None
    ) -> None:
        spelt = _spell(tokenizer, sorted(set(chain(*ids))))
        self.ids, self.pieces = ids, [[spelt[token] for token in row] for row in ids]
        self.vocabulary = {piece: token for token, piece in spelt.items() if piece and "\ufffd" not in piece}
        self.texts = ["".join(row).lstrip() for row in self.pieces]
        self.places = [[text.lstrip() for text in accumulate(row[:-1])] for row in self.pieces]
        self.predicted = set(chain(*map(compress, self.places, targets or repeat(repeat(True)))))

    @classmethod
    def cached(cls, cache: TeacherCache) -> "Rows":
        ids, targets = [], []
        for record in map(cache.__getitem__, range(min(len(cache), TEXTS))):
            ids.append(record.input_ids[:TOKENS].tolist())
            targets.append(record.target_mask.tolist())
        return cls(cache.tokenizer, ids, targets)

    @classmethod
    def tokenised(cls, source: ModelSource, texts: Sequence[str]) -> "Rows":
        start, length = start_token(source.tokenizer), min(context_length(source.config) or TOKENS, TOKENS)
        return cls(source.tokenizer, [[start, *ids][:length] for ids in token_ids(source.tokenizer, texts) if ids])


class Matching:
    """The places and the phrases that some models have in common. The first model's tokens make the pairs."""

    def __init__(self, models: Sequence[Rows]) -> None:
        left = set.intersection(*(rows.predicted for rows in models))
        known = set.intersection(*(set(rows.vocabulary) for rows in models))
        self._texts: list[tuple[tuple[str, ...], ...]] = []  # each one's places, and the tokens before and after them
        for places, pieces in zip(models[0].places, models[0].pieces, strict=True):
            if steps := [step for step in zip(places, pieces, pieces[1:], strict=False) if step[0] in left]:
                self._texts.append(tuple(zip(*steps, strict=True)))
                left -= set(places)
        if len(self._texts) < FEWEST_TEXTS:
            raise TeacherCacheError(
                f"The --teacher-model values can be compared on only {len(self._texts)} texts, and {FEWEST_TEXTS} "
                "are needed. Give caches of one corpus, or the candidates' weights."
            )
        pairs = (pair for _, before, after in self._texts for pair in zip(before, after, strict=True))
        self._phrases = Phrases(pair for pair in pairs if pair[1] in known)

    def of_model(self, rows: Rows, scorer: Scorer) -> np.ndarray:
        """The (texts, phrases) counts that a model expects."""
        places = {Span(tuple(ids)): each for ids, each in zip(rows.ids, rows.places, strict=True)}
        found = scorer.predictions([*places], self._columns(rows))
        return self._counts((places[span], np.exp(logprobs[:, 1:], dtype="f4")) for span, logprobs in found)

    def of_cache(self, rows: Rows, cache: TeacherCache) -> np.ndarray:
        columns = self._columns(rows)
        return self._counts((places, cache[i].probs()[:, columns].numpy()) for i, places in enumerate(rows.places))

    def misfits(self, suspect: np.ndarray, base: np.ndarray, candidates: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The suspect's and the base's (resamples, candidates + 1) misfits.

        The last is to the text itself. That is a control, since a model that had no teacher expects its counts.
        """
        own = np.stack([self._phrases.observed(before, after) for _, before, after in self._texts])
        lengths, keys = np.array([len(text[0]) for text in self._texts]), np.arange(len(own), dtype=np.uint64)
        return [
            np.stack([Usage(each, model, lengths).misfit(keys) for each in [*candidates, own]], 1)
            for model in (suspect, base)
        ]

    def _columns(self, rows: Rows) -> list[int]:
        return [rows.vocabulary[piece] for piece in self._phrases.tokens]

    def _counts(self, predictions: Iterable[tuple[list[str], np.ndarray]]) -> np.ndarray:
        at = {place: row for places, rows in predictions for place, row in zip(places, rows, strict=False)}
        return np.stack([self._phrases.expected(b, np.stack([at[x] for x in places])) for places, b, _ in self._texts])


def logit_signals(suspect: np.ndarray, base: np.ndarray) -> Signals:
    scores = -np.log(suspect + FLOOR)
    return Signals("logits", scores, {"logits": scores}, base=-np.log(base + FLOOR))


def _spell(tokenizer: PreTrainedTokenizerBase, ids: Sequence[int]) -> dict[int, str]:
    """Each token's text. It is decoded after another token, since some tokenizers drop a text's first space."""
    [first] = token_ids(tokenizer, ["a"])
    rows = [first, *([*first, token] for token in ids)]
    alone, *texts = tokenizer.decode(rows, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    return {token: text[len(alone) :] for token, text in zip(ids, texts, strict=True)}
