"""The options of loading a model."""

import re
from contextlib import suppress

from pydantic import ByteSize, TypeAdapter, field_validator

from teachercache.options import Location, Options, Role, option

DEFAULT_TEACHER = "openai-community/gpt2"


class DeviceOptions(Options):
    """Loading and running models"""

    allow_pickle: bool = option(False, "Also load weights that are stored only as pytorch_model.bin.", Role.READING)
    device: str = option("auto", "cpu, cuda, cuda:N or mps. auto takes the best one.", Role.RUNTIME | Role.STEP_TIME)


class ModelOptions(DeviceOptions):
    """Loading and running models"""

    revision: str | None = option(None, "The teacher's branch, tag or commit on the Hub.", Role.READING)


class MarkOptions(Options):
    """A mark"""

    mark: Location | None = option(
        None, "A file of 16 or more secret bytes, the key of a mark. It is never stored.", Role.DATA
    )


class TeacherMemoryOptions(Options):
    """Loading and running models"""

    max_memory: str | None = option(
        None,
        "Hold at most this much of a teacher's weights on a device, as in 20GB, and stream the rest.",
        Role.RUNTIME,
    )

    @field_validator("max_memory")
    @classmethod
    def _is_size(cls, value: str | None) -> str | None:
        if value is not None:
            size_in_bytes(value)
        return value


def size_in_bytes(size: str) -> int:
    with suppress(ValueError):
        if re.fullmatch(r"[\d.]+ ?[a-z]*", size, re.IGNORECASE):  # pydantic reads only the start, and takes 1,5GB as 1
            return TypeAdapter(ByteSize).validate_python(size)
    raise ValueError("give a size such as 20GB, 1.5GiB or 500MB")
