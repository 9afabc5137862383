"""The options of loading a model."""

from teachercache.options import Options, Role, option

DEFAULT_TEACHER = "openai-community/gpt2"


class DeviceOptions(Options):
    """Loading and running models"""

    allow_pickle: bool = option(False, "Also load weights that are stored only as pytorch_model.bin.", Role.READING)
    device: str = option("auto", "cpu, cuda, cuda:N or mps. auto takes the best one.", Role.RUNTIME | Role.STEP_TIME)


class ModelOptions(DeviceOptions):
    """Loading and running models"""

    revision: str | None = option(None, "The teacher's branch, tag or commit on the Hub.", Role.READING)


class TeacherMemoryOptions(Options):
    """Loading and running models"""

    max_memory: str | None = option(
        None, "The most of the teacher's weights to hold on a device, as in 20GB.", Role.RUNTIME
    )
