"""A corpus as shuffled token sequences. The tokens wait in a temporary file; memory holds 32 bytes a sequence."""

import tempfile
import threading
import weakref
from array import array
from collections.abc import Collection, Iterator, Sequence
from itertools import islice, pairwise
from pathlib import Path
from typing import NamedTuple, NoReturn

import numpy as np
import xxhash

from teachercache.batches.order import choose_block_size
from teachercache.batches.ragged import TokenSequence, counting
from teachercache.errors import TeacherCacheError
from teachercache.runtime.draws import Use, draw, permutation
from teachercache.runtime.terminal import count, progress, say
from teachercache.text.chat.messages import Conversation, MalformedError
from teachercache.text.forms import MESSAGES, Content, FormReader, Unwanted, as_json, words_to_predict
from teachercache.text.readers.lines import read_lines
from teachercache.text.readers.tables import Row, Source, find_sources, is_lines
from teachercache.text.tallies import RowCounts, SourceSummary
from teachercache.text.text_layout import TextLayout
from teachercache.text.tokens import Piece

WARN_LOST = 0.03  # the share of the targets
_NO_TARGET = 1 << 31  # in the temporary file, marks a token between two answers


class _Line(NamedTuple):
    source_row: int
    row: Row
    content: Content
    size: int  # roughly, in characters


class Sequences:
    """Reads its sources twice: to count and fingerprint the rows, then to tokenise those that the shuffle chose.

    A `limit` keeps the rows at the start of the shuffled order, so a smaller sample is contained in a larger one.
    `skip` leaves out that many rows first.
    """

    teacher = None

    def __init__(
        self,
        locations: Sequence[str | Path],
        layout: TextLayout,
        limit: int | None = None,
        seed: int = 0,
        skip: int = 0,
    ) -> None:
        self._options = options = layout.options
        self._name, self._forms = ", ".join(map(str, locations)), FormReader(options)
        how = {"whole_files": options.whole_files}
        self._sources = [source for location in locations for source in find_sources(location, **how)]
        _warn_of_mixed_splits(self._sources)
        _warn_of_carriage_returns([] if options.whole_files else self._sources, options.encoding)
        self._first_skipped: str | None = None
        self._hidden_tools = 0  # conversations whose tools the template does not show
        self.usable = usable = sum(1 for _ in self._lines())
        if not usable:
            self._refuse(f"has {options.min_words} words. Lower --min-words")
        if skip >= usable:
            raise TeacherCacheError(f"--skip {skip} leaves none of the {usable:,} rows of {self._name}. Lower it.")
        self.layout = layout.resolved()
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (lives as long as the corpus)
        self._reading = threading.Lock()  # for a seek and its read, since Windows has no `os.pread`
        weakref.finalize(self, self._file.close)
        self.drawn = len(order := permutation(usable, Use.CORPUS_ORDER, seed)[skip:][:limit])  # rows
        self._spool(order, seed)
        if not len(self):
            self._refuse(f"has a token to predict within {self.layout.options.max_length} tokens. Raise --max-length")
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
            with self._reading:
                self._file.seek(offset)
                ids = np.frombuffer(self._file.read(4 * (length + 1)), np.uint32)
            found = {"input_ids": ids}
            if self.has_mask:
                mask = (ids[1:] < _NO_TARGET) & (np.arange(length) >= target_start)
                found = {"input_ids": ids % _NO_TARGET, "target_mask": mask}
            sequences.append(TokenSequence(index, source_row, target_start, found))
        return sequences

    def describe(
        self, sampled: bool = False, cut_fix: str = "Keep them with --long-rows split, or raise --max-length"
    ) -> str:
        """What was read, and a line for each thing that the user may not expect. A mere sample gives no totals."""
        counts, options, tokens = self.counts, self.layout.options, int(self.lengths.sum())
        lost = counts.targets_lost / (counts.targets + counts.targets_lost)
        share = "under 1%" if lost < 0.01 else f"{lost:.0%}"
        notes = {
            "empty": counts.empty,
            f"under {options.min_words} words": counts.short,
            "malformed": counts.malformed,
            f"cut to {options.max_length:,} tokens, which loses {share} of the targets": counts.cut,
            "left with no token to predict": counts.no_target,
        }
        shown = ", ".join(f"{number:,} {note}" for note, number in notes.items() if number)
        targets = f", {counts.targets:,} of them targets," if counts.targets < tokens else ""
        lines = [
            f"{self._name}: {count(len(self), 'sequence')} and {count(tokens, 'token')}{targets} "
            f"from {count(counts.read, 'row')}{f' ({shown})' if shown else ''}."
        ]
        if sampled:
            lines = [f"{self._name}: {count(self.usable, 'row')} of about {tokens / self.drawn:,.0f} tokens."]
        if lost > WARN_LOST:
            lines.append(f"Warning: about {lost:.0%} of the tokens to predict are lost to the cut. {cut_fix}.")
        if self._first_skipped:
            lines.append(f"The first malformed row is {self._first_skipped}.")
        if self._hidden_tools:
            lines.append(
                f"Warning: the chat template has no place for tools, so the prompts of "
                f"{count(self._hidden_tools, 'conversation')} list none. Give another with --chat-template."
            )
        if unread := self._forms.unread:
            lines.append(f"Columns that were not read: {', '.join(repr(name[:40]) for name in unread[:12])}.")
            if column := next((name for name in unread if name in MESSAGES), None):
                lines.append(f"To read the conversations instead, pass --messages-column {column}.")
        return "\n".join(lines)

    def _lines(self) -> Iterator[_Line]:
        """Yield the usable rows. By its end, `counts` and `sources` describe all of them."""
        self.counts = counts = RowCounts()
        self.sources: list[SourceSummary] = []
        read = empty = short = 0
        min_words = self._options.min_words
        for source in self._sources:
            content_hash, read_before, empty_before = xxhash.xxh3_64(), read, empty
            for read, (row, content) in enumerate(self._forms.read(source), read_before + 1):
                if isinstance(content, MalformedError):
                    self._skip(row, content)
                    continue
                if isinstance(content, Unwanted):
                    counts.unwanted[content.reason] = counts.unwanted.get(content.reason, 0) + 1
                    continue
                whole, words = self._hashed(content), words_to_predict(content, min_words)
                content_hash.update(whole.encode())
                if words >= min_words:
                    yield _Line(read - 1, row, content, len(whole))
                empty, short = empty + (words == 0), short + (0 < words < min_words)
            if read - read_before == empty - empty_before and not self._options.whole_files:
                raise TeacherCacheError(f"{source} is empty: no row holds text. Fill it, or leave it out.")
            self.sources.append(SourceSummary(name=str(source), rows=read - read_before, hash=content_hash.hexdigest()))
        counts.read, counts.empty, counts.short = read, empty, short

    def _hashed(self, content: Content) -> str:
        """What stands for a row in the hash of its file."""
        return f"None\0{content}\0" if isinstance(content, str) else as_json(content)

    def _spool(self, order: np.ndarray, seed: int) -> None:
        """Tokenise the usable rows that `order` names, and index their sequences in that order."""
        places, first_reading = np.argsort(order), self.sources
        index, pieces, content_hash = array("q"), array("q"), xxhash.xxh3_64()
        self.largest_id, self.has_mask = 0, False
        lines = self._chosen(order[places])
        with progress("Tokenising", len(order), "rows") as advance:
            while group := _take(lines):
                for line, kept in zip(group, self._encode(group), strict=True):
                    pieces.append(len(kept))
                    for piece in kept:
                        index.extend(
                            (self._file.tell(), len(piece.ids) - 1, piece.targets[0].start - 1, line.source_row)
                        )
                        content_hash.update(self._write(piece) + index[-3:-1].tobytes())
                advance(len(group))
        if self.sources != first_reading:
            raise TeacherCacheError(f"{self._name} changed while it was being read. Run again once it is written.")
        self._file.flush()
        self.fingerprint, sizes = content_hash.hexdigest(), np.frombuffer(pieces, np.int64)
        rows = np.frombuffer(index, np.int64).reshape(-1, 4)
        # The windows of one document would otherwise lie side by side, and so be trained on together.
        keys = draw(Use.CORPUS_ORDER, seed, rows[:, 3], counting(sizes)) if sizes.max() > 1 else places[sizes > 0]
        rows = rows[np.argsort(keys)]
        self._index = rows[rows[:, 2] < rows[:, 1]]

    def _chosen(self, numbers: np.ndarray) -> Iterator[_Line]:
        wanted = iter(numbers)
        number = next(wanted)
        for ordinal, line in enumerate(self._lines()):
            if ordinal == number:
                yield line
                number = next(wanted, -1)

    def _encode(self, group: list[_Line]) -> Iterator[list[Piece]]:
        """Yield the sequences of each row, and count what became of it."""
        counts = self.counts
        for line, encoded in zip(group, self.layout.encode([line.content for line in group]), strict=True):
            if isinstance(encoded, MalformedError):
                self._skip(line.row, encoded)
                yield []
                continue
            if isinstance(line.content, Conversation):
                counts.conversations += 1
                self._hidden_tools += bool(line.content.tools) and not self.layout.template.shows_tools
            if encoded.cut:
                counts.cut, counts.targets_lost = counts.cut + 1, counts.targets_lost + encoded.lost
            if targets := sum(piece.target_count for piece in encoded.pieces):
                counts.targets += targets
            else:
                counts.no_target += 1
            yield [piece for piece in encoded.pieces if piece.targets]

    def _write(self, piece: Piece) -> bytes:
        self.largest_id = max([self.largest_id, *piece.ids])
        ids = array("I", piece.ids)
        for answer, following in pairwise(piece.targets):
            self.has_mask = True
            for place in range(answer.stop, following.start):
                ids[place] |= _NO_TARGET
        self._file.write(data := ids.tobytes())
        return data

    def _skip(self, row: Row, error: MalformedError) -> None:
        if not self._options.skip_malformed:
            raise error.at(row.place, "Fix the row, or skip such rows with --skip-malformed")
        self.counts.malformed += 1
        self._first_skipped = self._first_skipped or f"{row.place}: {error}"

    def _refuse(self, fault: str) -> NoReturn:
        if self._first_skipped:
            fault = f"can be used. The first that is malformed is {self._first_skipped}"
        raise TeacherCacheError(f"No row of {self._name} {fault}.")


def read_sequences(
    locations: Sequence[str | Path], layout: TextLayout, limit: int | None = None, seed: int = 0, skip: int = 0
) -> Sequences:
    return Sequences(locations, layout, limit, seed, skip)


def _take(lines: Iterator[_Line]) -> list[_Line]:
    """Enough rows to keep the tokenizer's threads busy, and fewer where they are long."""
    group, size = [], 0
    for line in islice(lines, 512):
        group.append(line)
        if (size := size + line.size) > 2**20:
            break
    return group


def _warn_of_mixed_splits(sources: Sequence[Source]) -> None:
    endings = {ending for source in sources if isinstance(source, Path) for ending in source.suffixes}
    if ".train" in endings and (held_out := sorted(endings & {".dev", ".test", ".valid"})):
        say(f"Warning: this mixes .train with {' and '.join(held_out)} files. To hold those out, pass only *.train.")


def _warn_of_carriage_returns(sources: Sequence[Source], encoding: str) -> None:
    for path in (source for source in sources if isinstance(source, Path) and is_lines(source)):
        first = next(read_lines(path, encoding), "")
        if "\r" in first and not first.endswith("\n"):
            say(f"Warning: {path} is one line, since a carriage return alone ends none. Save it with LF or CRLF.")
