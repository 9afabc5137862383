"""The files that a quantised student starts from: the teacher's, llama-quantize's, and that one rounded again."""

import gc
import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from transformers import PreTrainedModel

from teachercache.batches.batch import collate
from teachercache.batches.ragged import TokenSequence
from teachercache.model.cpu.allocator import release_freed_blocks
from teachercache.model.finding import ModelSource
from teachercache.runtime.devices import choose_device, token_budget
from teachercache.runtime.files import remove, staged, write_whole
from teachercache.text.text_layout import TextLayout
from teachercache.train.exporting.exporter import Reference, convert
from teachercache.train.exporting.llama_cpp import run_program
from teachercache.train.quantising.gguf_student import GgufStudent, find_counterparts
from teachercache.train.quantising.measuring import CONTEXT, text_options
from teachercache.train.quantising.rounding import Rounder, sensitivities

CHECKPOINTED = 2 * 10**9  # bytes of an unquantised file, past which a pass's activations are worth computing twice


class GgufFiles:
    """Converts the teacher at once. Each stage loads its own model, so that only one is ever in memory."""

    def __init__(self, source: ModelSource, layout: TextLayout, folder: Path) -> None:
        self._source = source
        self._layout = layout
        self._folder = folder
        self.whole, self.theirs, self.rounded = (folder / f"{name}.gguf" for name in ("whole", "theirs", "rounded"))
        remove(self.whole)
        convert(source.load(), layout, self.whole)
        self._counterparts = find_counterparts(source.load(), self.whole)
        self.checkpointed = self.whole.stat().st_size > CHECKPOINTED

    def model_of(self, file: Path) -> PreTrainedModel:
        return GgufStudent(self._source.load(), file, self._counterparts).model

    def quantise(self, kind: str, rows: Sequence[TokenSequence], device_name: str) -> None:
        """Write `theirs` and `rounded`, both calibrated on the rows."""
        reference = Reference(self._source, self._layout, device_name)
        free_models()
        reference.compare(self.whole, "the unquantised file")
        self._make_theirs(kind, rows)
        device = choose_device(device_name)
        batches = list(collate(rows).to(device).split(token_budget(device)))
        weights = sensitivities(self.model_of(self.theirs), batches, self.checkpointed)
        free_models()
        with staged(self.rounded) as draft:
            shutil.copyfile(self.theirs, draft)
            Rounder(self._source.load(), draft, self._counterparts, batches, weights).round_all()

    def _make_theirs(self, kind: str, rows: Sequence[TokenSequence]) -> None:
        """The programs get names alone, since llama.cpp stores them in the model, which will be shared."""
        run = partial(run_program, folder=self._folder)
        whole, importance = self.whole.name, "importance.gguf"
        text = as_text(rows, self._layout, self._folder / "calibration.txt", special=True)
        options = [*text_options(Path(text.name), pieces=4), "--parse-special", "--no-ppl", "--output-frequency", 10**6]
        run("weigh the inputs", "llama-imatrix", "-m", whole, *options, "-o", importance)
        with staged(self.theirs) as draft:
            run(f"quantise to {kind}", "llama-quantize", "--imatrix", importance, whole, draft.name, kind)


def free_models() -> None:
    """Make room for the next stage's model, which may be llama.cpp's. Hooks tie each of ours into a cycle."""
    gc.collect()
    torch.cuda.empty_cache()
    release_freed_blocks()


def as_text(rows: Sequence[TokenSequence], layout: TextLayout, file: Path, special: bool) -> Path:
    """Write rows for llama.cpp's programs. A short text is repeated, since they need a few whole contexts."""
    decoded = layout.tokenizer.batch_decode([row.arrays["input_ids"].tolist() for row in rows], not special)
    repeats = -(-8 * CONTEXT // sum(row.length for row in rows))
    write_whole(file, "\n".join(decoded * repeats).encode())
    return file
