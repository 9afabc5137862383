"""The options of building and repairing a cache."""

from typing import Literal

from teachercache.model.model_options import (
    DEFAULT_TEACHER,
    DeviceOptions,
    MarkOptions,
    ModelOptions,
    TeacherMemoryOptions,
)
from teachercache.model.served.endpoint_options import ServedTeacherOptions
from teachercache.options import Location, Locations, Options, Role, Seed, option
from teachercache.text.text_options import EncodingOptions, TaskOptions, TextOptions

LOCAL_COPY_GB = 50.0
DEFAULT_BITS = 8  # of a hidden state's dimension
SAMPLED_EPOCHS = 3  # past these, a student begins to learn a cache's one sample of the tail by heart
# For a teacher that gives no hidden states, or whose states would say nothing of a task's constraint.
TOP_K_ONLY: dict[str, object] = {"samples": 0, "hidden_bits": 0, "exact": False, "attention": False, "layers": None}


class _Targets(Options):
    """The teacher, and what to keep of it"""

    teacher: Location = option(DEFAULT_TEACHER, "A Hub id, a folder or a run's name.", Role.MODEL)
    top_k: int = option(32, "How many of the most likely tokens to keep at each position.", ge=1)
    samples: int = option(32, "How many of the other tokens to sample, for a sampled tail.", ge=0)
    exact: bool = option(False, "Also keep the last hidden state and the head, which give the whole distribution.")
    hidden_bits: int | None = option(
        None,
        "Keep the last hidden state in 2, 4 or 8 bits. It gives a smooth tail, which stays faithful over many epochs. "
        f"Default: {DEFAULT_BITS}, or 0 for a huge corpus.",
        ge=0,
        le=8,
    )
    attention: bool | None = option(
        None, "Keep attention maps, which grow with the square of a row's length. Default: for short rows only."
    )
    layers: str | None = option(None, "Keep the attention maps of these layers only, from 0, as in 0,5,11.")
    limit: int | None = option(None, "Cache a seeded sample of this many rows.", ge=1)
    skip: int = option(0, "Leave out the rows that --limit N would take: to hold them out, or to add more.", ge=0)
    seed: Seed = option(0, "Fixes the shuffle, the sample of rows and the sample of tail tokens.")
    precision: Literal["auto", "fp32", "bf16", "fp16"] = option(
        "auto", "The precision of the teacher's layers; its head is always fp32. auto follows the checkpoint."
    )


class CacheConfig(
    ServedTeacherOptions, MarkOptions, TeacherMemoryOptions, ModelOptions, TextOptions, TaskOptions, _Targets
):
    """Everything that `tc cache build` takes but the corpus, the destination and the shard."""


class RepairConfig(ServedTeacherOptions, MarkOptions, TeacherMemoryOptions, DeviceOptions, EncodingOptions):
    """With --repair"""

    corpus: Locations | None = option(None, "Where the corpus is now. Default: where it was. Repeatable.", Role.DATA)
    teacher: Location | None = option(None, "Where the teacher is now. Default: where it was.", Role.MODEL)
