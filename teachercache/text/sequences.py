"""Text as shuffled token sequences. The tokens wait in a temporary file, and memory holds 32 bytes a sequence."""

import tempfile
import threading
import weakref
from array import array
from collections.abc import Collection, Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
import xxhash

from teachercache.batches.order import choose_block_size
from teachercache.batches.ragged import TokenSequence, position_ids
from teachercache.errors import TeacherCacheError
from teachercache.runtime.draws import Use, draw
from teachercache.runtime.terminal import count, progress
from teachercache.text.chat.messages import Conversation, MalformedError
from teachercache.text.corpus import Corpus, Passage, take
from teachercache.text.forms import MESSAGES
from teachercache.text.readers.sources import Split
from teachercache.text.text_layout import CHARACTERS, TextLayout
from teachercache.text.tokens import Piece

# Enough at a time to keep the tokenizer's threads busy.
GROUP_ROWS = 512
GROUP_CHARACTERS = 2**20
_NO_TARGET = 1 << 31  # in the temporary file, marks a token between two answers


class Sequences:
    """A sample of a corpus, as a source for a cache or a loader. `tokenise` makes it."""

    teacher = None

    def __init__(self, corpus: Corpus, layout: TextLayout) -> None:
        self.layout = layout.resolved()
        self.sources = corpus.sources
        self.counts = corpus.counts.model_copy(deep=True)
        self.drawn = 0  # passages
        self.largest_id = 0
        self.has_mask = False  # whether any sequence has context between two of its targets
        self._name = corpus.name
        self._unread = corpus.unread_columns
        self._first_malformed = corpus.first_malformed
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as this object)
        weakref.finalize(self, self._file.close)
        self._seeking = threading.Lock()  # Windows has no `os.pread`
        self._hash = xxhash.xxh3_64()
        self._waiting: list[tuple[Passage, int]] = []
        self._waiting_characters = 0
        self._entries = array("q")  # offset, length, target start, source row and place in the sample

    def add(self, passage: Passage, place: int) -> None:
        """Take the next passage in the order of the files. `place` is its position in the shuffled sample."""
        self.drawn += 1
        self._waiting.append((passage, place))
        self._waiting_characters += len(passage.content) if isinstance(passage.content, str) else 2**12
        if len(self._waiting) == GROUP_ROWS or self._waiting_characters > GROUP_CHARACTERS:
            self._tokenise_waiting()

    def finish(self, seed: int) -> "Sequences":
        """Put the sequences in the sample's order."""
        self._tokenise_waiting()
        self._file.flush()
        entries = np.frombuffer(self._entries, np.int64).reshape(-1, 5)
        if not len(entries):
            fault = f"has a token to predict within {self.layout.options.max_length} tokens. Raise --max-length"
            if self._first_malformed:
                fault = f"can be used. The first that is malformed is {self._first_malformed}"
            raise TeacherCacheError(f"No row of {self._name} {fault}.")
        keys = entries[:, 4]
        _, windows = np.unique(entries[:, 3], return_counts=True)
        if windows.max() > 1:  # the windows of one document would lie side by side, and be trained on together
            keys = draw(Use.CORPUS_ORDER, seed, entries[:, 3], position_ids(windows))
        self._index = entries[np.argsort(keys), :4]
        self._entries = array("q")
        self.fingerprint = self._hash.hexdigest()
        self.block_size = choose_block_size(self.lengths)
        self.longest = int(self.lengths.max())
        return self

    def __len__(self) -> int:
        return len(self._index)

    @property
    def lengths(self) -> np.ndarray:
        """The number of positions in each sequence, which is one less than its tokens."""
        return self._index[:, 1]

    def read(self, start: int, stop: int, arrays: Collection[str] = ()) -> list[TokenSequence]:
        sequences = []
        for index, (offset, length, target_start, source_row) in enumerate(self._index[start:stop].tolist(), start):
            with self._seeking:
                self._file.seek(offset)
                ids = np.frombuffer(self._file.read(4 * (length + 1)), np.uint32)
            found = {"input_ids": ids}
            if self.has_mask:
                mask = (ids[1:] < _NO_TARGET) & (np.arange(length) >= target_start)
                found = {"input_ids": ids % _NO_TARGET, "target_mask": mask}
            sequences.append(TokenSequence(index, source_row, target_start, found))
        return sequences

    def describe(self) -> str:
        """What was read, and a line for each thing that the user may not expect."""
        counts = self.counts
        options = self.layout.options
        tokens = int(self.lengths.sum())
        lost = counts.targets_lost / (counts.targets + counts.targets_lost)
        share = "under 1%" if lost < 0.01 else f"{lost:.0%}"
        notes = {
            "empty": counts.empty,
            f"under {options.min_words} words": counts.short,
            "malformed": counts.malformed,
            **counts.unwanted,
            f"cut to {options.max_length:,} tokens, which loses {share} of the targets": counts.cut,
            "left with no token to predict": counts.no_target,
        }
        shown = ", ".join(f"{number:,} {note}" for note, number in notes.items() if number)
        targets = f", {counts.targets:,} of them targets," if counts.targets < tokens else ""
        lines = [
            f"{self._name}: {count(len(self), 'sequence')} and {count(tokens, 'token')}{targets} "
            f"from {count(counts.read, 'row')}{f' ({shown})' if shown else ''}."
        ]
        if self._first_malformed:
            lines.append(f"The first malformed row is {self._first_malformed}.")
        if self._unread:
            lines.append(f"Columns that were not read: {', '.join(repr(name[:40]) for name in self._unread[:12])}.")
        for column in (name for name in self._unread if name in MESSAGES):
            lines.append(f"To read the conversations instead, pass --messages-column {column}.")
        return "\n".join(lines)

    def _tokenise_waiting(self) -> None:
        """Write the waiting passages' sequences, and count what became of each passage."""
        counts = self.counts
        results = self.layout.encode([passage.content for passage, _ in self._waiting])
        for (passage, place), encoded in zip(self._waiting, results, strict=True):
            if isinstance(encoded, MalformedError):
                if not self.layout.options.skip_malformed:
                    raise encoded.at(passage.place, "Fix the row, or skip such rows with --skip-malformed")
                counts.malformed += 1
                self._first_malformed = self._first_malformed or f"{passage.place}: {encoded}"
                continue
            targets = sum(piece.target_count for piece in encoded.pieces)
            counts.conversations += isinstance(passage.content, Conversation)
            counts.cut += encoded.cut
            counts.targets_lost += encoded.lost
            counts.targets += targets
            counts.no_target += not targets
            for piece in encoded.pieces:
                if piece.targets:
                    self._write(piece, passage.source_row, place)
        self._waiting = []
        self._waiting_characters = 0

    def _write(self, piece: Piece, source_row: int, place: int) -> None:
        self.largest_id = max([self.largest_id, *piece.ids])
        ids = array("I", piece.ids)
        for answer, following in pairwise(piece.targets):
            self.has_mask = True
            for position in range(answer.stop, following.start):
                ids[position] |= _NO_TARGET
        length = len(ids) - 1
        target_start = piece.targets[0].start - 1
        self._hash.update(ids.tobytes() + array("q", (length, target_start)).tobytes())
        if target_start < length:
            self._entries.extend((self._file.tell(), length, target_start, source_row, place))
            self._file.write(ids.tobytes())


def tokenise(corpus: Corpus, layout: TextLayout, samples: Sequence[np.ndarray], seed: int = 0) -> list[Sequences]:
    """Turn several samples of a corpus into sequences, in one reading."""
    results = [Sequences(corpus, layout) for _ in samples]
    sizes = np.array([len(sample) for sample in samples])
    owners = np.repeat(np.arange(len(samples)), sizes)
    places = position_ids(sizes)
    with progress("Tokenising", len(places), "rows") as advance:
        for index, passage in corpus.read(np.concatenate(samples)):
            results[owners[index]].add(passage, places[index])
            if index % GROUP_ROWS == 0:
                advance(GROUP_ROWS)
    return [sequences.finish(seed) for sequences in results]


def read_sequences(
    locations: Sequence[str | Path],
    layout: TextLayout,
    limit: int | None = None,
    seed: int = 0,
    skip: int = 0,
    *,
    tokens: int | None = None,
    split: Split = "train",
) -> Sequences:
    """Tokenise a seeded sample of `limit` rows, or else of passages that hold at least so many `tokens`."""
    corpus = Corpus(locations, layout.options, split)
    sample = corpus.rows(limit, seed, skip)
    if tokens is not None:  # twice the usual characters, since some text has long tokens
        sample, _ = take(corpus.passages(seed, skip), 2 * CHARACTERS * tokens, least=2)
    return tokenise(corpus, layout, [sample], seed)[0]
