"""The text that a cut is measured on."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from teachercache.batches.batch import NO_TARGET, Batch, collate
from teachercache.errors import TeacherCacheError
from teachercache.model.finding import ModelSource
from teachercache.model.loading import check_fit
from teachercache.model.text_settings import layout_of
from teachercache.runtime.devices import token_budget
from teachercache.runtime.hashes import fingerprint
from teachercache.text.sequences import read_sequences
from teachercache.train.shrinking.shrink_options import ShrinkConfig


class CalibrationText(NamedTuple):
    fitting: list[Batch]
    ranking: list[Batch]  # the start of `fitting`, which runs once for each layer that might be dropped
    held_out: list[Batch]
    tokens: int  # in `fitting`
    fingerprint: str


def read_calibration(
    locations: Sequence[str | Path], source: ModelSource, config: ShrinkConfig, device: torch.device
) -> CalibrationText:
    """Sample rows for `calibration_tokens`, and a sixteenth as many to hold out. A small corpus is used whole."""
    wanted, layout = config.calibration_tokens * 17 // 16, layout_of(source, config)
    for limit in (max(wanted // 32, 2), wanted):  # most text needs only the first, which tokenises far less
        corpus = read_sequences(locations, layout, limit, config.seed, config.skip)
        if corpus.lengths.sum() >= wanted and len(corpus) > 1:
            break
    if len(corpus) < 2:
        raise TeacherCacheError("The corpus has one usable row, and a cut needs another to hold out. Give more text.")
    ends = np.cumsum(corpus.lengths)
    rows = max(min(int(np.searchsorted(ends, wanted)) + 1, len(corpus)), 2)
    fitted = rows - max(rows // 17, 1)
    ranked = min(int(np.searchsorted(ends, max(config.calibration_tokens // 32, 256))) + 1, fitted)
    parts = [collate(corpus.read(*span)) for span in ((0, fitted), (0, ranked), (fitted, rows))]
    check_fit(source.config, "model", int(corpus.lengths[:rows].max()), corpus.largest_id)
    content = fingerprint([(part.input_ids.tolist(), (part.labels != NO_TARGET).tolist()) for part in parts])
    fitting, ranking, held_out = (list(part.to(device).split(token_budget(device))) for part in parts)
    return CalibrationText(fitting, ranking, held_out, int(ends[fitted - 1]), content)
