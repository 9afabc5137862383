"""The options of `tc distil`."""

from typing import Literal

from teachercache.model.model_options import ModelOptions, TeacherMemoryOptions
from teachercache.options import Location, Options, Role, Seed, option
from teachercache.text.text_options import TextOptions

DEFAULT_SIZE = 0.5


class _Dials(Options):
    """The student and the time"""

    size: float | None = option(
        None, f"The student's share of the teacher's parameters. Default: {DEFAULT_SIZE}.", gt=0, le=1
    )
    student: Location | None = option(None, "Train this model instead of cutting one from the teacher.", Role.MODEL)
    retokenize: bool = option(False, "Give a --student that has another tokenizer the teacher's.")
    minutes: float = option(30.0, "About how long the whole job may take.", gt=0, le=10**6)
    seed: Seed = option(0, "Fixes the order of training. The held-out rows stay the same.")
    save_dtype: Literal["fp32", "bf16", "fp16"] = option("fp32", "The precision of the student's weights.")
    name: str | None = option(None, "The run's name. Default: made from its options and inputs.", Role.RUNTIME)


class DistilConfig(TeacherMemoryOptions, ModelOptions, TextOptions, _Dials):
    """Everything that `tc distil` takes but the teacher, the corpus and the two folders."""
