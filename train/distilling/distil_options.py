"""The options of `tc distil`."""

from typing import Literal

from teachercache.generation.generate_options import RequestOptions
from teachercache.model.model_options import ModelOptions, TeacherMemoryOptions
from teachercache.options import Location, Options, Role, Seed, option
from teachercache.text.text_options import TaskOptions, TextOptions

DEFAULT_SIZE = 0.5


class _Dials(Options):
    """The student and the time"""

    size: float | None = option(
        None,
        f"Cut the --student, or else the teacher ({DEFAULT_SIZE} by default), to this share of its parameters.",
        gt=0,
        le=1,
    )
    student: Location | None = option(None, "Train this model instead of cutting one from the teacher.", Role.MODEL)
    retokenize: bool = option(False, "Give a --student that has another tokenizer the teacher's.")
    minutes: float = option(30.0, "About how long the whole job may take.", gt=0, le=10**6)
    test: Location | None = option(None, "A table of a task's inputs and labels, for the reported scores.", Role.DATA)
    rounds: int = option(0, "On-policy rounds, in which the teacher corrects the student's own answers.", ge=0, le=1000)
    gguf: str | None = option(None, "Make a quantised student of this type of llama.cpp's, such as IQ4_NL or Q4_0.")
    seed: Seed = option(0, "Fixes the order of training. The held-out rows stay the same.")
    save_dtype: Literal["fp32", "bf16", "fp16"] = option("fp32", "The precision of the student's weights.")
    name: str | None = option(None, "The run's name. Default: made from its options and inputs.", Role.RUNTIME)


class DistilConfig(RequestOptions, TeacherMemoryOptions, ModelOptions, TextOptions, TaskOptions, _Dials):
    """Everything that `tc distil` takes but the teacher, the corpus and the two folders."""
