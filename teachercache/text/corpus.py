"""A corpus is files, read once into an index of their rows. A second reading fetches the samples that a job chose.

The index takes 32 bytes a row. No text is kept, so a small sample of a huge corpus needs no room for the rest.
"""

import heapq
import time
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn

import numpy as np
import xxhash

from teachercache.batches.ragged import position_ids
from teachercache.errors import TeacherCacheError
from teachercache.runtime.draws import Use, draw, permutation
from teachercache.text.chat.messages import Conversation, MalformedError
from teachercache.text.forms import Content, FormReader, Unwanted, as_json, words_to_predict
from teachercache.text.readers.sources import Split, find_sources
from teachercache.text.readers.tables import Row
from teachercache.text.tallies import RowCounts, SourceSummary
from teachercache.text.text_layout import CHARACTERS
from teachercache.text.text_options import TextOptions

PASSAGE_TOKENS = 512  # so that even a few thousand tokens come from many places in the corpus
PREVIEW_ROWS = 64

# A sample is an array of these. Each is a whole row, or one of the equal `parts` of a long text.
PASSAGE = np.dtype(
    [
        ("source_row", np.int64),
        ("characters", np.int64),
        ("target_characters", np.int64),
        ("key", np.uint64),  # a hash of its content
        ("part", np.int32),
        ("parts", np.int32),
    ]
)


class Passage(NamedTuple):
    """A row, or a part of a long text."""

    source_row: int
    place: str  # its file and line, for errors
    content: Content


class Corpus:
    def __init__(self, locations: Sequence[str | Path], options: TextOptions, split: Split = "train") -> None:
        self.name = ", ".join(map(str, locations))
        self.counts = RowCounts()
        self.sources: list[SourceSummary] = []
        self._options = options
        self._forms = FormReader(options)
        self._files = [
            source
            for location in locations
            for source in find_sources(location, whole_files=options.whole_files, split=split)
        ]
        self.first_malformed: str | None = None
        self._preview: list[tuple[int, int, Passage]] = []  # a heap of the rows with the largest keys
        started = time.monotonic()
        self._rows = self._index()
        self.seconds = time.monotonic() - started  # that this reading took
        self.unread_columns = self._forms.unread
        if not len(self._rows):
            self._refuse()

    def __len__(self) -> int:
        return len(self._rows)

    def rows(self, limit: int | None = None, seed: int = 0, skip: int = 0) -> np.ndarray:
        """Whole rows in a seeded order, after the first `skip`. A smaller `limit` gives the start of a larger one."""
        if skip >= len(self):
            raise TeacherCacheError(f"--skip {skip} leaves none of the {len(self):,} rows of {self.name}. Lower it.")
        return _passages(self._rows[permutation(len(self), Use.CORPUS_ORDER, seed)[skip:][:limit]], None)

    def passages(self, seed: int = 0, skip: int = 0) -> np.ndarray:
        """The corpus as shuffled passages, so that any stretch of them draws on each text in proportion to its size.

        The order follows from the content. Equal passages therefore lie side by side, where `take` finds them.
        """
        options = self._options
        # Tokens are often shorter than CHARACTERS, and a passage that overran --max-length would leave a stub.
        size = (CHARACTERS - 1) * options.max_length if options.given("max_length") else CHARACTERS * PASSAGE_TOKENS
        rows = self._rows[permutation(len(self), Use.CORPUS_ORDER, seed)[skip:]] if skip else self._rows
        passages = _passages(rows, size if options.long_rows == "split" else None)
        return passages[np.argsort(draw(Use.CORPUS_ORDER, seed, passages["key"]), kind="stable")]

    def preview(self) -> list[Passage]:
        """A few rows that were kept from the first reading, by which a job can judge its cost before it chooses."""
        return sorted(passage for _, _, passage in self._preview)

    @staticmethod
    def characters(passages: Sequence[Passage]) -> int:
        return sum(_measure(passage.content)[0] for passage in passages)

    def read(self, sample: np.ndarray) -> Iterator[tuple[int, Passage]]:
        """Yield a sample's passages in the order of the files, each with its index. Only their rows are parsed."""
        rows = enumerate(row for source in self._files for row in self._forms.rows(source))
        current = -1
        for index in np.lexsort((sample["part"], sample["source_row"])):
            source_row, _, _, key, part, parts = sample[index].item()
            if source_row != current:
                row = next((row for number, row in rows if number == source_row), None)
                content = self._same_content(row, key ^ part)
                current = source_row
            assert row is not None
            text = _part_of(content, part, parts) if isinstance(content, str) else content
            yield index, Passage(source_row, row.place, text)

    def _index(self) -> np.ndarray:
        """Count and fingerprint every row. Gives (rows, 4) for the usable ones: the first four fields of PASSAGE."""
        counts = self.counts
        min_words = self._options.min_words
        index = array("Q")
        for source in self._files:
            file_hash = xxhash.xxh3_64()
            before = counts.model_copy()
            source_row = counts.read - 1
            for source_row, (row, content) in enumerate(self._forms.read(source), counts.read):
                if isinstance(content, MalformedError):
                    self._skip_malformed(row, content)
                    continue
                if isinstance(content, Unwanted):
                    counts.unwanted[content.reason] = counts.unwanted.get(content.reason, 0) + 1
                    continue
                # Caches store this hash, so the text that stands for a row must not change.
                file_hash.update((f"None\0{content}\0" if isinstance(content, str) else as_json(content)).encode())
                words = words_to_predict(content, min_words)
                if not words:
                    counts.empty += 1
                elif words < min_words:
                    counts.short += 1
                else:
                    characters, target_characters, key = _measure(content)
                    index.extend((source_row, characters, target_characters, key))
                    self._offer_to_preview(key, source_row, row, content)
            counts.read = source_row + 1
            rows = counts.read - before.read
            if rows == counts.empty - before.empty and not self._options.whole_files:
                raise TeacherCacheError(f"{source} is empty: no row holds text. Fill it, or leave it out.")
            self.sources.append(SourceSummary(name=str(source), rows=rows, hash=file_hash.hexdigest()))
        return np.frombuffer(index, np.uint64).reshape(-1, 4)

    def _offer_to_preview(self, key: int, source_row: int, row: Row, content: Content) -> None:
        if len(self._preview) == PREVIEW_ROWS:
            if key <= self._preview[0][0]:
                return
            heapq.heappop(self._preview)
        opening = content[: CHARACTERS * PASSAGE_TOKENS] if isinstance(content, str) else content
        heapq.heappush(self._preview, (key, source_row, Passage(source_row, row.place, opening)))

    def _same_content(self, row: Row | None, key: int) -> Content:
        content = None if row is None else self._forms.content(row)
        if content is None or isinstance(content, MalformedError | Unwanted) or _measure(content)[2] != key:
            raise TeacherCacheError(f"{self.name} changed while it was being read. Run again once it is written.")
        return content

    def _skip_malformed(self, row: Row, error: MalformedError) -> None:
        if not self._options.skip_malformed:
            raise error.at(row.place, "Fix the row, or skip such rows with --skip-malformed")
        self.counts.malformed += 1
        self.first_malformed = self.first_malformed or f"{row.place}: {error}"

    def _refuse(self) -> NoReturn:
        fault = f"has {self._options.min_words} words. Lower --min-words"
        if self.first_malformed:
            fault = f"can be used. The first that is malformed is {self.first_malformed}"
        elif self.counts.unwanted:
            fault = f"is to be learnt: each is {' or '.join(self.counts.unwanted)}. Give other data"
        raise TeacherCacheError(f"No row of {self.name} {fault}.")


def take(passages: np.ndarray, characters: float, least: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """The first distinct passages that hold so many characters, and the rest, which has no copy of any of them."""
    keys = passages["key"]
    distinct = np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))
    number = max(int(np.searchsorted(np.cumsum(passages["characters"][distinct]), characters)) + 1, least)
    rest = passages[distinct[number] :] if number < len(distinct) else passages[:0]
    return passages[distinct[:number]], rest


def spread_copies(passages: np.ndarray) -> np.ndarray:
    """Shuffle by place instead of content, so that a stretch holds its share of a text that is often repeated."""
    return passages[np.argsort(draw(Use.CORPUS_ORDER, 0, passages["source_row"], passages["part"]))]


def _measure(content: Content) -> tuple[int, int, int]:
    """A row's size and that of its targets, in characters, and a hash that is the same for its duplicates.

    The two sizes are equal for plain text alone, which is how `_passages` knows what it may divide.
    """
    if isinstance(content, str):
        return len(content), len(content), xxhash.xxh3_64_intdigest(content.strip().encode())
    if not isinstance(content, Conversation):
        key = xxhash.xxh3_64_intdigest(array("q", content.ids))
        return CHARACTERS * len(content.ids) + 1, CHARACTERS * sum(content.targets), key
    # A log often holds one conversation at each of its lengths, so only the first exchange is hashed.
    opening = xxhash.xxh3_64()
    characters = 0
    targets = 0
    for message in content.messages:
        text = f"{message.reasoning}{message.content}{message.calls or ''}"
        if not targets:
            opening.update(text.encode())
        characters += len(text)
        targets += len(text) if message.is_target else 0
    return max(characters + len(str(content.tools or "")), targets + 1), targets, opening.intdigest()


def _passages(rows: np.ndarray, size: int | None) -> np.ndarray:
    """A sample of these rows of the index, with each plain text divided into parts of at most `size` characters."""
    source_rows, characters, targets = rows[:, :3].astype(np.int64).T
    parts = np.ones(len(rows), np.int64)
    if size:
        parts = np.where(characters == targets, -(-characters // size), 1)
    passages = np.empty(parts.sum(), PASSAGE)
    passages["source_row"] = np.repeat(source_rows, parts)
    passages["characters"] = np.repeat(characters // parts, parts)
    passages["target_characters"] = np.repeat(targets // parts, parts)
    passages["part"] = position_ids(parts)
    passages["parts"] = np.repeat(parts, parts)
    passages["key"] = np.repeat(rows[:, 3], parts) ^ passages["part"].astype(np.uint64)
    return passages


def _part_of(text: str, part: int, parts: int) -> str:
    """One of a text's equal parts. Each starts at a space if one is near, so that no word is torn."""

    def boundary(number: int) -> int:
        place = len(text) * number // parts
        space = text.find(" ", place, place + min(100, len(text) // parts // 2))
        return space if space >= 0 and number > 0 else place

    return text[boundary(part) : boundary(part + 1)]
