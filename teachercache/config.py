"""The options of a cache build."""

from typing import Annotated, Literal

from pydantic import Field

from teachercache.options import Location, Locations, Options

DEFAULT_TEACHER = "openai-community/gpt2"
LOCAL_COPY_GB = 50.0

Seed = Annotated[int, Field(ge=0, lt=2**63)]


class TextOptions(Options):
    """From rows to tokens"""

    text_column: str | None = Field(None, description="The column of a table that holds plain text. Default: text.")
    prompt_column: str | None = Field(None, description="The column of prompts. Default: prompt.")
    completion_column: str | None = Field(None, description="The column of completions. Default: completion.")
    separator: str = Field("\n", description="Joins prompt and completion where the tokenizer has no chat template.")
    encoding: str = Field("utf-8", description="The encoding of text files.")
    max_length: int = Field(128, ge=2, description="Cut each row to this many tokens, BOS included.")
    min_words: int = Field(1, ge=1, description="Skip rows with fewer words. The paper uses 2.")
    bos: bool = Field(True, description="Start each row with BOS. Without it the first token is never predicted.")


class DeviceOptions(Options):
    """Loading and running models"""

    allow_pickle: bool = Field(False, description="Also load weights that are stored only as pytorch_model.bin.")
    device: str = Field("auto", description="cpu, cuda, cuda:N or mps. auto takes the best one present.")


class ModelOptions(DeviceOptions):
    """Loading and running models"""

    revision: str | None = Field(None, description="The teacher's branch, tag or commit on the Hub.")


class _Targets(Options):
    """The teacher, and what to keep of it"""

    teacher: Location = Field(DEFAULT_TEACHER, description="A Hub id or a folder.")
    top_k: int = Field(32, ge=1, description="How many of the most likely tokens to keep at each position.")
    samples: int = Field(32, ge=0, description="How many of the other tokens to sample. 0 keeps only their total mass.")
    exact: bool = Field(False, description="Also keep the last hidden state and the head: the whole distribution.")
    attention: bool = Field(True, description="Keep attention maps. They grow with the square of a row's length.")
    layers: str | None = Field(None, description="Keep the maps of these layers only, from 0, as in 0,5,11.")
    limit: int | None = Field(None, ge=1, description="Cache a seeded sample of this many rows.")
    seed: Seed = Field(0, description="Fixes the shuffle, the sample and the tail's draws.")
    precision: Literal["auto", "fp32", "bf16", "fp16"] = Field(
        "auto", description="Of the teacher's body; the head is always fp32. auto is that of the checkpoint."
    )


class CacheConfig(ModelOptions, TextOptions, _Targets):
    """Everything that `tc cache build` takes but the corpus, the destination and the shard."""


class RepairConfig(DeviceOptions):
    """With --repair"""

    corpus: Locations | None = Field(
        None, description="Where the corpus is now. Default: where it was. May be repeated."
    )
    teacher: Location | None = Field(None, description="Where the teacher is now. Default: where it was.")
    encoding: str = Field("utf-8", description="The encoding of text files.")
