"""Whether a teacher can be run in bf16. Most can, but some, such as Pythia, then predict quite otherwise."""

import torch
from torch import Tensor
from torch.nn import functional as F

from teachercache.batches.batch import Batch, collate
from teachercache.batches.ragged import TokenSequence
from teachercache.model.finding import ModelSource
from teachercache.model.teacher import LocalTeacher
from teachercache.runtime.devices import choose_device, has_fast_bf16
from teachercache.text.sequences import Sequences
from teachercache.train.distilling.distil_options import DistilConfig

ROWS, TOKENS = 8, 96  # that are tried
MOST_KL = 0.01  # from the teacher in fp32 to the teacher in bf16


def choose_precision(teacher: ModelSource, sample: Sequences, config: DistilConfig) -> str:
    """bf16 where the device is fast at it and the teacher's predictions stay the same, else fp32."""
    if not has_fast_bf16(choose_device(config.device)):
        return "fp32"
    if teacher.config.dtype == torch.bfloat16:
        return "bf16"
    rows = (row.arrays["input_ids"][: TOKENS + 1] for row in sample.read(0, min(ROWS, len(sample))))
    batch = collate([TokenSequence(i, i, 0, {"input_ids": ids}) for i, ids in enumerate(rows)])
    rounded, full = (_logprobs(teacher, batch, precision, config) for precision in ("bf16", "fp32"))
    return "bf16" if F.kl_div(rounded, full, reduction="batchmean", log_target=True) < MOST_KL else "fp32"


def _logprobs(source: ModelSource, batch: Batch, precision: str, config: DistilConfig) -> Tensor:
    teacher = LocalTeacher(source, config.device, precision, max_memory=config.max_memory)
    hidden = teacher.targets(batch).hidden
    assert hidden is not None
    return teacher.head.logits(hidden[0]).log_softmax(-1).cpu()
