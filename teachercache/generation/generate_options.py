"""The options of generation."""

from typing import Literal

from teachercache.model.model_options import DeviceOptions, MarkOptions, TeacherMemoryOptions
from teachercache.model.served.endpoint_options import EndpointOptions
from teachercache.options import Options, Role, Seed, option
from teachercache.text.text_options import TaskOptions, TemplateOptions

Preset = Literal["cnn-dailymail", "sumpubmed", "rotten-tomatoes", "commonsenseqa", "openbookqa", "quarel", "alpaca"]


class _Prompts(Options):
    """The prompts"""

    prompt_column: str | None = option(None, "The column of prompts. Default: that of a known layout.", Role.READING)
    preset: Preset | None = option(None, "Make prompts from one of the data sets of Wadhwa et al.", Role.READING)
    explain: bool = option(
        True, "Have a teacher explain a preset question's right answer. Switch it off to test a student.", Role.READING
    )
    document_words: int = option(450, "Cut the documents that a preset summarises to N words.", Role.READING, ge=1)
    limit: int | None = option(None, "Answer a sample of N prompts, the same for every model.", Role.READING, ge=1)


class _Sampling(Options):
    """Sampling"""

    max_new_tokens: int | None = option(  # it is no part of a job's identity, since each answer records its own
        None, "Cut answers at N tokens. Default: only the model's context bounds them.", Role.RUNTIME, ge=1
    )
    temperature: float = option(0.7, "0 always takes the most likely token, and is the default for a task.", ge=0)
    top_p: float = option(1.0, "Sample from the most likely tokens that hold this mass.", gt=0, le=1)
    seed: Seed = option(0, "The seed for sampling.")
    name: str | None = option(None, "Store the answers under this name. Default: made from the inputs.", Role.RUNTIME)


class _Local(TeacherMemoryOptions, DeviceOptions):
    """Loading and running models"""

    revision: str | None = option(None, "The model's branch, tag or commit on the Hub.", Role.READING)
    batch_size: int | None = option(
        None, "Prompts that are answered together. Default: 64; 256 on CUDA.", Role.RUNTIME, ge=1
    )
    precision: Literal["auto", "fp32", "bf16", "fp16"] = option(
        "auto", "The model's precision. auto is the checkpoint's, or fp32 on a CPU that is slow at that.", Role.READING
    )


class RequestOptions(EndpointOptions):
    """A model on a server"""

    omit_field: list[str] | None = option(None, "Leave a field out of each request, such as seed or top_p. Repeatable.")
    add_field: list[str] | None = option(
        None, "Add a field to each request, as NAME=VALUE with a value in JSON or text. Repeatable."
    )


class GenerateConfig(RequestOptions, MarkOptions, _Local, _Sampling, TemplateOptions, TaskOptions, _Prompts):
    """Everything that `tc generate` takes but the model, the prompts, the destination and the results folder."""
