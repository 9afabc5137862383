"""A corpus as shuffled, tokenised sequences. The tokens wait in a temporary file; memory holds 32 bytes a sequence."""

from __future__ import annotations

import os
import tempfile
import weakref
from array import array
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import xxhash

from teachercache.batches.order import choose_block_size
from teachercache.batches.ragged import TokenSequence
from teachercache.errors import TeacherCacheError
from teachercache.runtime.draws import Use, permutation
from teachercache.runtime.terminal import count, progress, say
from teachercache.text.readers.lines import read_lines
from teachercache.text.readers.tables import Row, Source, find_sources, is_lines, read_rows
from teachercache.text.tallies import RowCounts, SourceSummary
from teachercache.text.text_options import TextOptions
from teachercache.text.tokens import Text, tokenize

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_COLUMN_FIX = (
    "Name the column with --text-column, or two with --prompt-column and --completion-column, "
    "and delete any title above the header."
)


class _Line(NamedTuple):
    source_row: int
    text: Text


class Corpus:
    """Reads its sources twice: to count and fingerprint the rows, then to tokenise those that the shuffle chose.

    A `limit` keeps the start of the shuffled order, so a smaller sample is contained in a larger one.
    """

    teacher = None

    def __init__(
        self,
        locations: Sequence[str | Path],
        tokenizer: PreTrainedTokenizerBase,
        options: TextOptions,
        limit: int | None = None,
        seed: int = 0,
    ) -> None:
        self._options = options
        self._name = ", ".join(map(str, locations))
        self._sources = [source for location in locations for source in find_sources(location)]
        _warn_of_mixed_splits(self._sources)
        _warn_of_carriage_returns(self._sources, options.encoding)
        usable = sum(1 for _ in self._lines())
        if not usable:
            raise TeacherCacheError(f"No row of {self._name} has {options.min_words} words. Lower --min-words.")
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (lives as long as the corpus)
        weakref.finalize(self, self._file.close)
        self._spool(tokenizer, permutation(usable, Use.CORPUS_ORDER, seed)[:limit])
        if not len(self):
            raise TeacherCacheError(
                f"No row of {self._name} has a token to predict within {options.max_length} tokens. Raise --max-length."
            )
        self.block_size = choose_block_size(self.lengths)
        self.longest = int(self.lengths.max())

    def __len__(self) -> int:
        return len(self._index)

    @property
    def lengths(self) -> np.ndarray:
        """The number of positions in each sequence, which is one less than its tokens."""
        return self._index[:, 1]

    def read(self, start: int, stop: int, arrays: Collection[str] = ()) -> list[TokenSequence]:
        sequences = []
        for index, (offset, length, target_start, source_row) in enumerate(self._index[start:stop].tolist(), start):
            ids = np.frombuffer(os.pread(self._file.fileno(), 4 * (length + 1), offset), np.uint32)
            sequences.append(TokenSequence(index, source_row, target_start, {"input_ids": ids}))
        return sequences

    def describe(self) -> str:
        counts, options = self.counts, self._options
        notes = [f"{counts.empty:,} empty", f"{counts.cut:,} cut to {options.max_length} tokens"]
        if counts.short:
            notes.append(f"{counts.short:,} under {options.min_words} words")
        if counts.no_target:
            notes.append(f"{counts.no_target:,} skipped with no token to predict")
        return (
            f"{self._name}: {count(len(self), 'sequence')} and {count(int(self.lengths.sum()), 'token')} "
            f"from {count(counts.read, 'row')} ({', '.join(notes)})."
        )

    def _lines(self) -> Iterator[_Line]:
        """The usable rows. By its end, `counts` and `sources` describe all of them."""
        self.counts = counts = RowCounts()
        self.sources: list[SourceSummary] = []
        read = empty = short = 0
        min_words = self._options.min_words
        for source in self._sources:
            content, read_before, empty_before = xxhash.xxh3_64(), read, empty
            for text in _texts(source, self._options):
                content.update(f"{text.prompt}\0{text.body}\0".encode())
                words = len(text.body.split(maxsplit=min_words))
                if words >= min_words:
                    yield _Line(read, text)
                read, empty, short = read + 1, empty + (words == 0), short + (0 < words < min_words)
            if read - read_before == empty - empty_before:
                raise TeacherCacheError(f"{source} is empty: no row holds text. Fill it, or leave it out.")
            self.sources.append(SourceSummary(name=str(source), rows=read - read_before, hash=content.hexdigest()))
        counts.read, counts.empty, counts.short = read, empty, short

    def _spool(self, tokenizer: PreTrainedTokenizerBase, order: np.ndarray) -> None:
        """Tokenise the usable rows that `order` names, and index them in that order."""
        places, first_reading = np.argsort(order), self.sources
        wanted = iter(order[places])
        index, content, cut = array("q"), xxhash.xxh3_64(), 0
        self.largest_id = 0

        def chosen() -> Iterator[_Line]:
            number = next(wanted)
            for ordinal, line in enumerate(self._lines()):
                if ordinal == number:
                    yield line
                    number = next(wanted, -1)

        lines = chosen()
        with progress("Tokenising", len(order), "rows") as advance:
            while group := _take(lines):
                encoded = tokenize(tokenizer, [line.text for line in group], self._options)
                for line, tokens in zip(group, encoded, strict=True):
                    index.extend((self._file.tell(), len(tokens.ids) - 1, tokens.target_start, line.source_row))
                    self._file.write(ids := array("I", tokens.ids).tobytes())
                    content.update(ids + index[-3:-1].tobytes())
                    cut += tokens.cut
                    self.largest_id = max([self.largest_id, *tokens.ids])
                advance(len(group))
        if self.sources != first_reading:
            raise TeacherCacheError(f"{self._name} changed while it was being read. Run again once it is written.")
        self._file.flush()
        self._index = np.empty((len(order), 4), np.int64)
        self._index[places] = np.frombuffer(index, np.int64).reshape(-1, 4)
        self._index = self._index[self._index[:, 2] < self.lengths]
        self.counts.cut, self.counts.no_target = cut, len(order) - len(self)
        self.fingerprint = content.hexdigest()


def _take(lines: Iterator[_Line]) -> list[_Line]:
    """Enough rows to keep the tokenizer's threads busy, and fewer where they are long."""
    group, size = [], 0
    for line in islice(lines, 512):
        group.append(line)
        if (size := size + len(line.text.body) + len(line.text.prompt or "")) > 2**20:
            break
    return group


def _texts(source: Source, options: TextOptions) -> Iterator[Text]:
    text = options.text_column or "text"
    prompt, completion = options.prompt_column or "prompt", options.completion_column or "completion"
    paired = bool(options.prompt_column or options.completion_column)
    if paired and options.text_column:
        raise TeacherCacheError("Give --text-column, or --prompt-column and --completion-column, but not both.")
    if is_lines(source):
        text, paired = "text", False

    def is_pair(row: Row) -> bool:
        return paired or not (options.text_column or row.find(text) or not row.find(completion))

    for row in read_rows(source, [text, prompt, completion], options.encoding):
        if is_pair(row):
            yield Text(row.text(prompt, _COLUMN_FIX), row.text(completion, _COLUMN_FIX))
        else:
            yield Text(None, row.text(text, _COLUMN_FIX))


def _warn_of_mixed_splits(sources: Sequence[Source]) -> None:
    endings = {ending for source in sources if isinstance(source, Path) for ending in source.suffixes}
    if ".train" in endings and (held_out := sorted(endings & {".dev", ".test", ".valid"})):
        say(f"Warning: this mixes .train with {' and '.join(held_out)} files. To hold those out, pass only *.train.")


def _warn_of_carriage_returns(sources: Sequence[Source], encoding: str) -> None:
    for path in (source for source in sources if isinstance(source, Path) and is_lines(source)):
        first = next(read_lines(path, encoding), "")
        if "\r" in first and not first.endswith("\n"):
            say(f"Warning: {path} is one line, since a carriage return alone ends none. Save it with LF or CRLF.")
