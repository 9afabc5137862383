"""The options of scoring."""

from typing import Literal

from pydantic import Field

from teachercache.config import DEFAULT_TEACHER, DeviceOptions
from teachercache.options import Location, Locations, Options

Convention = Literal["minicons", "harness", "paper"]


class BenchmarkOptions(Options):
    """Minimal pairs"""

    blimp: Location | None = Field(None, description="The folder of BLiMP's files. `tc data fetch blimp` gets it.")
    zorro: Location | None = Field(None, description="The folder of Zorro's files.")
    linzen: Location | None = Field(None, description="The folder of subj_agr_filtered.text and .gold.")
    pairs: Locations | None = Field(
        None, description="A table with sentence_good, sentence_bad and optionally task and phenomenon. Repeatable."
    )
    convention: Convention = Field(
        "minicons",
        description="minicons: BOS first. harness: also a leading space, and ties count as right. paper: no BOS.",
    )


class _Scoring(Options):
    """Scoring"""

    limit: int | None = Field(None, ge=1, description="Score only the first N pairs of each task.")
    rescore: bool = Field(False, description="Replace the stored scores of a benchmark whose files have changed.")
    encoding: str = Field("utf-8", description="The encoding of text files.")
    precision: Literal["fp32", "bf16", "fp16"] = Field("fp32", description="Of the model's body; the head is fp32.")


class CompareConfig(DeviceOptions, _Scoring, BenchmarkOptions):
    """Everything that `tc compare` takes but the two models and the results folder."""


class _Measures(Options):
    """Perplexity and alignment"""

    perplexity: Location | None = Field(None, description="Held-out text: a file, a folder or a Hub data set.")
    perplexity_texts: int | None = Field(None, ge=1, description="Use a fixed sample of at most this many of its rows.")
    text_column: str = Field("text", description="The column of a table that holds that text.")
    window: int | None = Field(
        None, ge=2, description="Positions in the window that slides over a long text. Default: up to 1024."
    )
    alignment: bool = Field(False, description="Measure likeness to the teacher on three items of each BLiMP task.")
    teacher: Location | None = Field(
        None, description=f"Measure alignment with this model. Default: the run's teacher, or {DEFAULT_TEACHER}."
    )


class _Naming(Options):
    """The model"""

    name: str | None = Field(None, description="Store the scores under this name. Default: the run's or the model's.")
    revision: str | None = Field(None, description="The model's branch, tag or commit on the Hub.")


class EvalConfig(_Naming, _Measures, CompareConfig):
    """Everything that `tc eval` takes but the model and the results folder."""
