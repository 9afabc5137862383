"""The options of `tc shrink`."""

from teachercache.model.model_options import DeviceOptions, TeacherMemoryOptions
from teachercache.options import Role, Seed, option
from teachercache.text.text_options import TextOptions


class ShrinkConfig(TextOptions, TeacherMemoryOptions, DeviceOptions):
    """The cut"""

    size: float | None = option(None, "The most parameters to keep, as a share of the model's.", gt=0, le=1)
    layers: int | None = option(None, "Keep this many layers.", ge=1)
    mlp: int | None = option(None, "Keep this many neurons in each MLP.", ge=1)
    heads: int | None = option(None, "Keep this many attention heads in each layer.", ge=1)
    calibration_tokens: int = option(32768, "Measure and refit on this many tokens. More is slower and better.", ge=64)
    skip: int = option(0, "Leave out the rows that `tc cache build --limit N` takes.", ge=0)
    seed: Seed = option(0, "Chooses the rows that are used.")
    revision: str | None = option(None, "The model's branch, tag or commit on the Hub.", Role.READING)
