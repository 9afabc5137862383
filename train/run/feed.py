"""A run's batches, from caches or from text."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

import numpy as np
import torch

from teachercache.batches.batch import Batch, TeacherHead, TeacherShape
from teachercache.batches.loader import Loader, Weights, apportion, orders, steps
from teachercache.batches.ragged import TokenSequence
from teachercache.cache.build_options import DEFAULT_BITS, SAMPLED_EPOCHS
from teachercache.cache.reader import TeacherCache
from teachercache.errors import TeacherCacheError
from teachercache.runtime.hashes import fingerprint
from teachercache.runtime.ranks import Ranks
from teachercache.text.sequences import Sequences
from teachercache.train.train_options import ResolvedConfig

LONG_ROWS_BLOCK = 2  # rows in a cache's block, at or below which a step's attention maps are too large to hold at once


@dataclass
class Feed:
    """Some rows of each source, as this rank's share of each batch."""

    sources: Sequence[TeacherCache | Sequences]
    rows: Sequence[range | np.ndarray]  # ascending. A range starts at 0, and is read fastest
    ranks: Ranks
    teacher: TeacherShape | None  # whose targets the batches have, or will be given
    weights: Weights | None = None

    @property
    def size(self) -> int:
        return sum(map(len, self.rows))

    @property
    def longest(self) -> int:
        return max(x.manifest.longest if isinstance(x, TeacherCache) else x.longest for x in self.sources)

    @property
    def fingerprint(self) -> str:
        identities = [x.manifest.identity if isinstance(x, TeacherCache) else x.fingerprint for x in self.sources]
        return fingerprint(identities) if len(identities) > 1 else identities[0]

    @property
    def best_tails(self) -> list[str]:
        """The most exact form in which each source gives the tokens outside the top k."""
        return [x.manifest.best_tail if isinstance(x, TeacherCache) else "exact" for x in self.sources]

    def only(self, rows: Sequence[range | np.ndarray]) -> "Feed":
        """The same with other rows, and without the sources that then have none."""
        kept = [number for number, chosen in enumerate(rows) if len(chosen)]
        return Feed([self.sources[i] for i in kept], [rows[i] for i in kept], self.ranks, self.teacher)

    def loaders(self, batch_size: int, seed: int = 0, logits: bool = False, attention: bool = False) -> list[Loader]:
        """One epoch of each source, with only the targets that are asked for."""
        loaders = []
        for number, (source, rows) in enumerate(zip(self.sources, self.rows, strict=True)):
            if isinstance(source, TeacherCache):
                loader = source.loader(batch_size, seed, logits=logits, attention=attention)
                loader.head = self._heads[number] if logits else None
                if attention and source.block_size <= LONG_ROWS_BLOCK:
                    loader.arrays = set(loader.arrays) - {"attention"}
                    loader.late_attention = True
            else:
                loader = Loader(source, len(source), batch_size, seed)
            if not isinstance(rows, range):
                loader.source = _Selection(source, rows)
            loaders.append(replace(loader, size=len(rows), rank=self.ranks.index, ranks=self.ranks.count))
        return loaders

    def epoch(self, batch_size: int, logits: bool = False, attention: bool = False) -> Iterator[Batch]:
        """Yield every row once, a source after another."""
        for loader in self.loaders(batch_size, 0, logits, attention):
            yield from loader

    def from_step(self, done: int, config: ResolvedConfig) -> Iterator[tuple[Batch, ...]]:
        """Yield each step's batch from each source, without end, leaving out the first `done` steps."""
        logits = config.uses_logits or config.alpha_hidden > 0  # the hidden states come with them
        loaders = self.loaders(config.batch_size, config.seed, logits, config.uses_attention)
        for loader, tail in zip(loaders, self.tails(config), strict=True):
            # A loss takes the most exact tail that its batch has, so a tail is chosen by what is read.
            if tail not in ("exact", "smooth") and not config.alpha_hidden:
                loader.arrays = set(loader.arrays) - {"hidden", "hidden_codes"}
                loader.head = None
            elif loader.head and tail == "smooth" and config.precision == "bf16":
                loader.head = loader.head.to(torch.bfloat16)
        return steps(loaders, self.weights, done)

    def tails(self, config: ResolvedConfig) -> list[str]:
        """For each source, the fastest tail that stays faithful over the run. An exact one was built to be used."""
        if config.tail != "auto" or not config.uses_logits:
            return [config.tail] * len(self.sources) if config.tail != "auto" else self.best_tails
        seen = config.steps * self.size // -(-self.size // config.batch_size)
        shares = apportion(seen, self.weights or [len(rows) for rows in self.rows])
        tails = []
        for source, rows, share, best in zip(self.sources, self.rows, shares, self.best_tails, strict=True):
            epochs = share / len(rows)
            if best == "sampled" and epochs > SAMPLED_EPOCHS and config.alpha_logits:
                raise TeacherCacheError(
                    f"This run takes {round(epochs, 1):,g} epochs of a cache that has only a sampled tail, which a "
                    f"student learns by heart after about {SAMPLED_EPOCHS}. Build the cache with --hidden-bits "
                    f"{DEFAULT_BITS}, or pass --tail sampled to go on all the same."
                )
            has_sample = isinstance(source, TeacherCache) and "sampled" in source.manifest.tails
            tails.append("sampled" if best == "smooth" and has_sample and epochs <= SAMPLED_EPOCHS else best)
        return tails

    def trained_rows(self, done: int, config: ResolvedConfig) -> Iterator[np.ndarray]:
        """Yield the token ids of this rank's share of the rows in the first `done` steps, each row once."""
        loaders = [replace(loader, rank=0, ranks=1) for loader in self.loaders(config.batch_size, config.seed)]
        done = done if self.weights else min(done, -(-self.size // config.batch_size))
        for source, loader, order in zip(self.sources, loaders, orders(loaders, self.weights, 0), strict=True):
            seen = np.zeros(loader.size, bool)
            for indices in islice(order, done):
                seen[indices] = True
            share = np.array_split(np.flatnonzero(seen), self.ranks.count)[self.ranks.index]
            yield from token_rows(source, share)

    @cached_property
    def _heads(self) -> list[TeacherHead | None]:
        """Each cache's teacher's head, moved to the device once and not with each batch."""
        heads = (source.head if isinstance(source, TeacherCache) else None for source in self.sources)
        return [head and head.to(self.ranks.device) for head in heads]


def token_rows(source: TeacherCache | Sequences, rows: range | np.ndarray) -> Iterator[np.ndarray]:
    """Yield the token ids of these rows of a source."""
    selection = _Selection(source, np.asarray(rows))
    for start in range(0, len(rows), source.block_size):
        yield from (sequence.arrays["input_ids"] for sequence in selection.read(start, start + source.block_size, ()))


class _Selection:
    """Some rows of a source, as a source of their own."""

    def __init__(self, source: TeacherCache | Sequences, rows: np.ndarray) -> None:
        self.block_size = source.block_size
        self.teacher = source.teacher
        self._source = source
        self._rows = rows

    def __len__(self) -> int:
        return len(self._rows)

    def read(self, start: int, stop: int, arrays: Collection[str]) -> list[TokenSequence]:
        rows = self._rows[start:stop]
        found = []
        for block in np.unique(rows // self.block_size):  # a read may not cross the end of a cache's part
            wanted = rows[rows // self.block_size == block].tolist()
            sequences = self._source.read(wanted[0], wanted[-1] + 1, arrays)
            found += [sequences[row - wanted[0]] for row in wanted]
        return [sequence._replace(record=record) for record, sequence in enumerate(found, start)]
