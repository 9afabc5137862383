"""Detect held-out texts that a run trained on. The run keeps an 8-byte hash of each row, so its data is not needed."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import safetensors.numpy
import xxhash
from safetensors import SafetensorError

from teachercache.errors import TeacherCacheError, gist
from teachercache.evaluate.subject import Subject
from teachercache.results.run_folder import RunFolder
from teachercache.runtime.files import write_whole
from teachercache.runtime.ranks import Ranks
from teachercache.storage.seals import BLANK, check_seal, seal

_FILE = "sentences.safetensors"


def record_sentences(run: RunFolder, rows: Iterable[np.ndarray], ranks: Ranks) -> None:
    """Every rank calls this, with its share of the rows."""
    hashes = np.unique(np.concatenate(ranks.gather(row_hashes(rows))))
    if ranks.is_main:
        write_whole(run.path / _FILE, seal(safetensors.numpy.save({"hashes": hashes}, {"seal": BLANK}), _FILE))


@dataclass(frozen=True)
class TrainingSentences:
    hashes: np.ndarray  # sorted
    max_length: int

    @classmethod
    def of(cls, subject: Subject) -> "TrainingSentences | None":
        file = subject.source.run and subject.source.run.path / _FILE
        if not (file and file.exists()):
            return None
        data = file.read_bytes()
        try:
            check_seal(data, _FILE)
            hashes = safetensors.numpy.load(data)["hashes"]
        except (ValueError, KeyError, SafetensorError) as error:
            raise TeacherCacheError(
                f"{file} is damaged ({gist(error)}). Restore it, or move it away: held-out texts are then not "
                "looked for in the training data."
            ) from None
        return cls(hashes, subject.source.options["max_length"])

    def contains(self, rows: Sequence[list[int]]) -> np.ndarray:
        """For each text, whether its token ids, as far as one training sequence goes, were trained on."""
        hashes = row_hashes(ids[: self.max_length] for ids in rows)
        return np.searchsorted(self.hashes, hashes, "right") > np.searchsorted(self.hashes, hashes)


def row_hashes(rows: Iterable[np.ndarray | list[int]]) -> np.ndarray:
    return np.fromiter((xxhash.xxh3_64_intdigest(np.asarray(ids, "<u4").tobytes()) for ids in rows), np.uint64)
