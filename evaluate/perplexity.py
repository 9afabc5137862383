"""Perplexity and bits per byte of held-out text.

Each row is scored on its own. Plain text gets BOS and no EOS, and of a conversation only the targets are scored.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import xxhash

from teachercache.errors import TeacherCacheError
from teachercache.evaluate.eval_options import EvalConfig
from teachercache.evaluate.overlap import TrainingSentences
from teachercache.evaluate.scorer import Span
from teachercache.evaluate.subject import Subject
from teachercache.model.loading import context_length
from teachercache.model.text_settings import layout_of, trained_options
from teachercache.runtime.draws import Use, permutation
from teachercache.runtime.hashes import fingerprint
from teachercache.runtime.terminal import count, progress, say
from teachercache.text.chat.messages import MalformedError
from teachercache.text.forms import Content, FormReader, as_json, words_to_predict
from teachercache.text.readers.tables import Row, find_sources
from teachercache.text.text_layout import TextLayout
from teachercache.text.text_options import TextOptions
from teachercache.text.tokens import Piece, start_token, token_ids

DEFAULT_WINDOW = 1024
BLOCK_BYTES = 2**18  # of text that is tokenised and scored together


class PerplexityJob:
    """Measures perplexity on one text. It is read in full on construction, so bad input fails before any work."""

    def __init__(self, location: str, config: EvalConfig, subject: Subject) -> None:
        self._location, self._subject, context = location, subject, context_length(subject.source.config)
        self._window = config.window or min(context or DEFAULT_WINDOW, DEFAULT_WINDOW)
        if context and self._window > context:
            raise TeacherCacheError(f"--window {self._window} is more than the model takes. Use {context} or less.")
        reading = config.model_dump(include=TextOptions.model_fields.keys() - {"text_column"})
        reading["text_column"] = config.text_column if config.given("text_column") else None
        sliding = {"long_rows": "split", "max_length": self._window + 1, "overlap": self._window // 2}
        scored = {"targets": "assistant"}
        self._options = trained_options(subject.source, **reading | sliding | scored)
        self._sample: set[int] | None = None
        if config.perplexity_texts:
            order = permutation(sum(1 for _ in self._read()), Use.CORPUS_ORDER, 0)
            self._sample = set(order[: config.perplexity_texts].tolist())
        content_hash, self._texts, self._size = xxhash.xxh3_64(), 0, 0
        for _, _, whole in self._read():
            content_hash.update(whole + b"\0")
            self._texts, self._size = self._texts + 1, self._size + len(whole)
        if not self._texts:
            raise TeacherCacheError(f"{location} is empty: no row holds text. Fill it, or leave out --perplexity.")
        self._hash = content_hash.hexdigest()

    def run(self) -> dict[str, Any]:
        """The row of `perplexities`, measured and stored unless it is stored already."""
        template = (
            self._layout.tokenizer.chat_template if self._options.chat_template or self._options.template_var else None
        )
        inputs = [self._hash, self._window, template] if template else [self._hash, self._window]
        return self._subject.stored("perplexities", fingerprint(inputs), self._measure)

    def _measure(self) -> dict[str, Any]:
        subject, scorer = self._subject, self._subject.scorer
        start, training = start_token(scorer.tokenizer), TrainingSentences.of(subject)
        logprob, tokens, size, seen, longest = 0.0, 0, 0, 0, 0
        with progress("Perplexity", self._size, "bytes") as advance:
            for block, share in self._blocks():
                texts = [content for _, content in block if isinstance(content, str)]
                rows, chats = token_ids(scorer.tokenizer, texts), self._laid_out(block)
                spans = [span for ids in rows for span in windows((start, *ids), self._window)]
                answers = [
                    Span(tuple(x.ids[: each.stop]), each.start) for chat in chats for x in chat for each in x.targets
                ]
                logprob += math.fsum(scorer.logprobs(spans + answers, lambda done: advance(done * share)))  # noqa: B023
                tokens += sum(len(span.ids) - span.start for span in spans + answers)
                texts += (scorer.tokenizer.decode(span.ids[span.start :], skip_special_tokens=True) for span in answers)
                size += sum(len(text.encode()) for text in texts)
                longest = max([longest, *map(len, rows), *(len(span.ids) - 1 for span in answers)])
                if training:
                    seen += training.count_among(
                        [training.start + ids for ids in rows] + [x[0].ids for x in chats if x]
                    )
        if not tokens:
            raise TeacherCacheError(f"{self._location} has no token to predict. Give other text.")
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
            "bytes": size,
            "perplexity": float(np.exp(-logprob / tokens)),
            "bits_per_byte": -logprob / math.log(2) / max(size, 1),
        }

    @cached_property
    def _layout(self) -> TextLayout:
        return layout_of(replace(self._subject.source), self._options)  # a copy, with a tokenizer of its own

    def _laid_out(self, block: list[tuple[Row, Content]]) -> list[list[Piece]]:
        """The sequences of each row that is not plain text."""
        pieces = []
        for row, content in block:
            if not isinstance(content, str):
                [encoded] = self._layout.encode([content])
                if isinstance(encoded, MalformedError):
                    raise encoded.at(row.place)
                pieces.append(encoded.pieces)
        return pieces

    def _read(self) -> Iterator[tuple[Row, Content, bytes]]:
        return (each for i, each in enumerate(self._all()) if self._sample is None or i in self._sample)

    def _all(self) -> Iterator[tuple[Row, Content, bytes]]:
        """Yield each row that has something to predict, with its content and the bytes that stand for it."""
        reader = FormReader(self._options)
        for row, content in (each for source in find_sources(self._location) for each in reader.read(source)):
            if isinstance(content, MalformedError):
                raise content.at(row.place)
            if words_to_predict(content, 1):
                yield row, content, (content if isinstance(content, str) else as_json(content)).encode()

    def _blocks(self) -> Iterator[tuple[list[tuple[Row, Content]], int]]:
        block, size = [], 0
        for row, content, whole in self._read():
            block.append((row, content))
            size += len(whole)
            if size >= BLOCK_BYTES:
                yield block, size
                block, size = [], 0
        if block:
            yield block, size


def windows(ids: Sequence[int], window: int) -> Iterator[Span]:
    """Spans that score each token once. After the first window, a token has at least half a window of context."""
    scored = 1
    while scored < len(ids):
        stop = min(scored + (window if scored == 1 else window // 2), len(ids))
        first = max(stop - window - 1, 0)
        yield Span(tuple(ids[first:stop]), scored - first)
        scored = stop
