"""The options of scoring."""

from typing import Literal

from teachercache.model.model_options import DEFAULT_TEACHER, DeviceOptions, TeacherMemoryOptions
from teachercache.options import Location, Locations, Options, Role, option
from teachercache.text.text_options import EncodingOptions, TaskOptions

Convention = Literal["minicons", "harness", "paper"]


class BenchmarkOptions(Options):
    """Minimal pairs"""

    blimp: Location | None = option(
        None, "The folder of BLiMP's files. `tc data fetch blimp` gets it.", Role.DATA | Role.MONITORING
    )
    zorro: Location | None = option(None, "The folder of Zorro's files.", Role.DATA | Role.MONITORING)
    linzen: Location | None = option(
        None, "The folder of subj_agr_filtered.text and .gold.", Role.DATA | Role.MONITORING
    )
    pairs: Locations | None = option(
        None,
        "A table with sentence_good, sentence_bad and optionally task and phenomenon. Repeatable.",
        Role.DATA | Role.MONITORING,
    )
    convention: Convention = option(
        "minicons",
        "minicons: BOS first. harness: also a leading space, and ties count as right. paper: no BOS.",
        Role.MONITORING,
    )


class _Scoring(Options):
    """Scoring"""

    limit: int | None = option(None, "Score a fixed sample of N pairs of each task.", ge=1)
    rescore: bool = option(False, "Replace the stored scores of a benchmark whose files have changed.", Role.RUNTIME)
    precision: Literal["fp32", "bf16", "fp16"] = option(
        "fp32", "The precision of the model's layers; its head is always fp32."
    )


class CompareConfig(TeacherMemoryOptions, DeviceOptions, EncodingOptions, _Scoring, BenchmarkOptions):
    """Everything that `tc compare` takes but the two models and the results folder."""


class _Measures(Options):
    """Perplexity and likeness to the teacher"""

    perplexity: Location | None = option(
        None, "Held-out text or conversations: a file, a folder or a Hub data set.", Role.DATA
    )
    perplexity_texts: int | None = option(None, "Use a fixed sample of at most this many of its rows.", ge=1)
    text_column: str = option("text", "The column of a table that holds that text.", Role.READING)
    prompt_column: str | None = option(None, "The column of prompts. Default: prompt.", Role.READING)
    completion_column: str | None = option(None, "The column of completions. Default: completion.", Role.READING)
    messages_column: str | None = option(None, "The column of conversations. Default: messages.", Role.READING)
    chat_template: Location | None = option(None, "Use this chat template: a .jinja file or a model.", Role.READING)
    template_var: list[str] | None = option(None, "Set a variable of the chat template. Repeatable.", Role.READING)
    from_cache: Location | None = option(
        None, "A held-out cache, for the KL to its teacher and the top-1 agreement.", Role.DATA
    )
    window: int | None = option(
        None, "Positions in the window that slides over a long text. Default: up to 1024.", ge=2
    )
    alignment: bool = option(False, "Measure similarity to the teacher on three pairs a task of one benchmark.")
    teacher: Location | None = option(
        None, f"Measure alignment with this model. Default: the run's teacher, or {DEFAULT_TEACHER}.", Role.MODEL
    )


class _Test(Options):
    """A task"""

    test: Location | None = option(None, "A table of inputs and labels, for scoring generated answers.", Role.DATA)
    max_new_tokens: int | None = option(None, "Cut answers at N tokens. Default: well past the longest label.", ge=1)


class _Naming(Options):
    """The model"""

    name: str | None = option(
        None, "Store the scores under this name. Default: the run's or the model's.", Role.RUNTIME
    )
    revision: str | None = option(None, "The model's branch, tag or commit on the Hub.", Role.READING)


class EvalConfig(_Naming, TaskOptions, _Test, _Measures, CompareConfig):
    """Everything that `tc eval` takes but the model and the results folder."""
