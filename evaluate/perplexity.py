"""Perplexity and bits per byte of held-out text. Each row is a text of its own, with BOS and without EOS."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import xxhash

from teachercache.errors import TeacherCacheError
from teachercache.evaluate.eval_options import EvalConfig
from teachercache.evaluate.overlap import TrainingSentences
from teachercache.evaluate.scorer import Span
from teachercache.evaluate.subject import Subject
from teachercache.model.loading import context_length
from teachercache.runtime.draws import Use, permutation
from teachercache.runtime.hashes import fingerprint
from teachercache.runtime.terminal import count, progress, say
from teachercache.text.readers.tables import is_lines, read_location
from teachercache.text.tokens import start_token, token_ids

DEFAULT_WINDOW = 1024
BLOCK_BYTES = 2**18  # of text that is tokenised and scored together
_COLUMN_FIX = "Name the column with --text-column."


class PerplexityJob:
    """Measures perplexity on one text. It is read in full on construction, so bad input fails before any work."""

    def __init__(self, location: str, config: EvalConfig, subject: Subject) -> None:
        self._location, self._config, self._subject = location, config, subject
        self._sample: set[int] | None = None
        if config.perplexity_texts:
            order = permutation(sum(1 for _ in self._read()), Use.CORPUS_ORDER, 0)
            self._sample = set(order[: config.perplexity_texts].tolist())
        content, self._texts, self._bytes = xxhash.xxh3_64(), 0, 0
        for text in self._read():
            content.update(encoded := text.encode() + b"\0")
            self._texts, self._bytes = self._texts + 1, self._bytes + len(encoded) - 1
        if not self._texts:
            raise TeacherCacheError(f"{location} is empty: no row holds text. Fill it, or leave out --perplexity.")
        self._hash, context = content.hexdigest(), context_length(subject.source.config)
        self._window = config.window or min(context or DEFAULT_WINDOW, DEFAULT_WINDOW)
        if context and self._window > context:
            raise TeacherCacheError(f"--window {self._window} is more than the model takes. Use {context} or less.")

    def run(self) -> dict[str, Any]:
        """The row of `perplexities`, measured and stored unless it is stored already."""
        return self._subject.stored("perplexities", fingerprint([self._hash, self._window]), self._measure)

    def _measure(self) -> dict[str, Any]:
        subject, scorer = self._subject, self._subject.scorer
        start, training = start_token(scorer.tokenizer), TrainingSentences.of(subject)
        logprob, tokens, seen, longest = 0.0, 0, 0, 0
        with progress("Perplexity", self._bytes, "bytes") as advance:
            for texts, size in self._blocks():
                rows = token_ids(scorer.tokenizer, texts)
                spans = [span for ids in rows for span in windows((start, *ids), self._window)]
                logprob += math.fsum(scorer.logprobs(spans, lambda share: advance(share * size)))  # noqa: B023
                tokens, longest = tokens + sum(map(len, rows)), max(longest, *map(len, rows))
                seen += training.count_among(rows) if training else 0
        if (trained := subject.source.options.get("max_length")) and min(longest, self._window) > trained:
            say(
                f"Warning: the run trained on rows of up to {count(trained, 'token')}, and some of these texts are "
                f"longer. Pass --window {trained - 1} to stay within the positions that it has learnt."
            )
        return {
            "step": subject.step,
            "data": self._location,
            "data_hash": self._hash,
            "window_size": self._window,
            "texts": self._texts,
            "texts_in_training": seen if training else None,
            "tokens": tokens,
            "bytes": self._bytes,
            "perplexity": float(np.exp(-logprob / max(tokens, 1))),
            "bits_per_byte": -logprob / math.log(2) / self._bytes,
        }

    def _read(self) -> Iterator[str]:
        return (text for i, text in enumerate(self._all()) if self._sample is None or i in self._sample)

    def _all(self) -> Iterator[str]:
        column = self._config.text_column
        for row in read_location(self._location, [column], self._config.encoding):
            if (text := row.text("text" if is_lines(row.source) else column, _COLUMN_FIX)).strip():
                yield text

    def _blocks(self) -> Iterator[tuple[list[str], int]]:
        texts, size = [], 0
        for text in self._read():
            texts.append(text)
            size += len(text.encode())
            if size >= BLOCK_BYTES:
                yield texts, size
                texts, size = [], 0
        if texts:
            yield texts, size


def windows(ids: Sequence[int], window: int) -> Iterator[Span]:
    """Spans that score each token once. After the first window, a token has at least half a window of context."""
    scored = 1
    while scored < len(ids):
        stop = min(scored + (window if scored == 1 else window // 2), len(ids))
        first = max(stop - window - 1, 0)
        yield Span(tuple(ids[first:stop]), scored - first)
        scored = stop
