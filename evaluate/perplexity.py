"""Perplexity and bits per byte of held-out text.

Each row is scored on its own. Plain text gets BOS and no EOS, and of a conversation only the targets are scored.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import compress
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
from teachercache.runtime.terminal import count, progress, say, warn
from teachercache.text.chat.messages import MalformedError
from teachercache.text.forms import Content, FormReader, Unwanted, as_json, words_to_predict
from teachercache.text.readers.sources import find_sources
from teachercache.text.readers.tables import Row
from teachercache.text.text_layout import TextLayout
from teachercache.text.text_options import TextOptions
from teachercache.text.tokens import Encoded, start_token, token_ids

DEFAULT_WINDOW = 1024
BLOCK_BYTES = 2**18  # of text that is tokenised and scored together


class PerplexityJob:
    """Measures perplexity on one text. It is read in full on construction, so bad input fails before any work.

    Rows that the run trained on are left out, and so are those whose `text_hashes` are in `seen`.
    """

    def __init__(self, location: str, config: EvalConfig, subject: Subject, seen: np.ndarray | None) -> None:
        self._location = location
        self._subject = subject
        context = context_length(subject.source.config)
        self._window = config.window or min(context or DEFAULT_WINDOW, DEFAULT_WINDOW)
        if context and self._window > context:
            raise TeacherCacheError(f"--window {self._window} is more than the model takes. Use {context} or less.")
        reading = config.model_dump(include=TextOptions.model_fields.keys() - {"text_column"})
        reading["text_column"] = config.text_column if config.given("text_column") else None
        sliding = {"long_rows": "split", "max_length": self._window + 1, "overlap": self._window // 2}
        self._options = trained_options(subject.source, targets="assistant", **reading, **sliding)

        unwanted: Counter[str] = Counter()
        rows = sum(1 for _ in self._rows(unwanted))
        if unwanted:
            say(f"Skipped rows of {location}: {', '.join(f'{n:,} {reason}' for reason, n in unwanted.items())}.")
        if not rows:
            raise TeacherCacheError(f"{location} is empty: no row holds text. Fill it, or leave out --perplexity.")
        self._chosen = np.zeros(rows, bool)
        self._chosen[permutation(rows, Use.CORPUS_ORDER, 0)[: config.perplexity_texts]] = True

        training = TrainingSentences.of(subject)
        # The run knows its rows by their tokens, so the text is split into sequences here as it was in training.
        as_trained = layout_of(replace(subject.source), trained_options(subject.source)) if training else None
        content_hash = xxhash.xxh3_64()
        hashes: list[int] = []
        trained_on: list[int] = []  # places among the chosen rows
        for block in self._blocks():
            contents = [content for _, content in block]
            if training and as_trained:
                pieces = [
                    (place, piece.ids)
                    for place, row in enumerate(as_trained.encode(contents), len(hashes))
                    if isinstance(row, Encoded)
                    for piece in row.pieces
                    if piece is row.pieces[0] or len(piece.ids) >= 8  # a text's last few tokens could be any text's
                ]
                trained_on += compress([place for place, _ in pieces], training.contains([ids for _, ids in pieces]))
            for data in map(_as_bytes, contents):
                content_hash.update(data + b"\0")
                hashes.append(xxhash.xxh3_64_intdigest(data))
        self._hash = content_hash.hexdigest()
        self._looked = training is not None or seen is not None
        self._left_out = np.isin(np.array(hashes, np.uint64), [] if seen is None else seen)
        self._left_out[trained_on] = True
        self._chosen[np.flatnonzero(self._chosen)[self._left_out]] = False

    def run(self) -> dict[str, Any]:
        """The row of `perplexities`, measured and stored unless it is stored already."""
        inputs: list[object] = [self._hash, self._window]
        if self._options.chat_template or self._options.template_var:
            inputs.append(self._layout.tokenizer.chat_template)
        if self._left_out.all():
            warn(f"Every text of {self._location} is in the training data, so it gives no perplexity. Give other text.")
        if self._left_out.any():
            inputs.append(np.flatnonzero(self._left_out).tolist())
        return self._subject.stored("perplexities", fingerprint(inputs), self._measure)

    def _measure(self) -> dict[str, Any]:
        scorer = self._subject.scorer
        start = start_token(scorer.tokenizer)
        logprob = 0.0
        tokens = 0
        size = 0
        longest = 0
        with progress("Perplexity", int(self._chosen.sum()), "texts") as advance:
            for block in self._blocks():
                texts = [content for _, content in block if isinstance(content, str)]
                spans = [x for ids in token_ids(scorer.tokenizer, texts) for x in windows((start, *ids), self._window)]
                for answer in self._answers(block):
                    spans.append(answer)
                    texts.append(scorer.tokenizer.decode(answer.ids[answer.start :], skip_special_tokens=True))
                logprob += math.fsum(scorer.logprobs(spans, lambda done: advance(done * len(block))))  # noqa: B023
                tokens += sum(len(span.ids) - span.start for span in spans)
                size += sum(len(text.encode()) for text in texts)
                longest = max([longest, *(len(span.ids) - 1 for span in spans)])
        if not tokens and not self._left_out.all():
            raise TeacherCacheError(f"{self._location} has no token to predict. Give other text.")
        trained = self._subject.source.options.get("max_length") or longest
        if longest > trained:
            warn(
                f"the run trained on rows of up to {count(trained, 'token')}, and some of these texts are longer. "
                f"Pass --window {trained - 1} to stay within the positions that it has learnt."
            )
        return {
            "step": self._subject.step,
            "data": self._location,
            "data_hash": self._hash,
            "window_size": self._window,
            "texts": len(self._left_out),
            "texts_in_training": int(self._left_out.sum()) if self._looked else None,
            "tokens": tokens,
            "bytes": size,
            "perplexity": float(np.exp(-logprob / tokens)) if tokens else None,
            "bits_per_byte": -logprob / math.log(2) / max(size, 1) if tokens else None,
        }

    @cached_property
    def _layout(self) -> TextLayout:
        return layout_of(replace(self._subject.source), self._options)  # a copy, with a tokenizer of its own

    def _answers(self, block: list[tuple[Row, Content]]) -> Iterator[Span]:
        """Each run of targets in the rows that are not plain text."""
        for row, content in block:
            if not isinstance(content, str):
                [encoded] = self._layout.encode([content])
                if isinstance(encoded, MalformedError):
                    raise encoded.at(row.place)
                for piece in encoded.pieces:
                    yield from (Span(tuple(piece.ids[: each.stop]), each.start) for each in piece.targets)

    def _rows(self, unwanted: Counter[str]) -> Iterator[tuple[Row, Content]]:
        """Each row that has something to predict. Those that their file marks as unwanted are only counted."""
        reader = FormReader(self._options)
        for source in find_sources(self._location, split="test"):
            for row, content in reader.read(source):
                if isinstance(content, MalformedError):
                    raise content.at(row.place)
                if isinstance(content, Unwanted):
                    unwanted[content.reason] += 1
                elif words_to_predict(content, 1):
                    yield row, content

    def _blocks(self) -> Iterator[list[tuple[Row, Content]]]:
        """The chosen rows, about BLOCK_BYTES at a time."""
        block = []
        size = 0
        for row, content in compress(self._rows(Counter()), self._chosen):
            block.append((row, content))
            size += len(_as_bytes(content))
            if size >= BLOCK_BYTES:
                yield block
                block = []
                size = 0
        if block:
            yield block


def text_hashes(locations: Sequence[str], options: TextOptions) -> Iterator[int]:
    """A hash of each row of a corpus, so that several models can leave the same held-out rows out."""
    reader = FormReader(options)
    for source in (each for location in locations for each in find_sources(location, whole_files=options.whole_files)):
        for _, content in reader.read(source):
            if not isinstance(content, MalformedError | Unwanted):
                yield xxhash.xxh3_64_intdigest(_as_bytes(content))


def _as_bytes(content: Content) -> bytes:
    return (content if isinstance(content, str) else as_json(content)).encode()


def windows(ids: Sequence[int], window: int) -> Iterator[Span]:
    """Spans that score each token once. After the first window, a token has at least half a window of context."""
    scored = 1
    while scored < len(ids):
        stop = min(scored + (window if scored == 1 else window // 2), len(ids))
        first = max(stop - window - 1, 0)
        yield Span(tuple(ids[first:stop]), scored - first)
        scored = stop
