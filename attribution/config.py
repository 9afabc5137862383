"""The options of generation and attribution."""

from collections.abc import Iterable
from typing import Literal

from pydantic import Field

from teachercache.config import DeviceOptions, Seed
from teachercache.errors import TeacherCacheError
from teachercache.options import Location, Options

Method = Literal["combined", "templates", "bow", "ngrams", "bert", "cosine", "bertscore", "perplexity"]
Preset = Literal["cnn-dailymail", "sumpubmed", "rotten-tomatoes", "commonsenseqa", "openbookqa", "quarel", "alpaca"]


class _Prompts(Options):
    """The prompts"""

    prompt_column: str | None = Field(None, description="Default: instruction, prompt or text, whichever is there.")
    preset: Preset | None = Field(None, description="Make prompts from one of the data sets of Wadhwa et al.")
    explain: bool = Field(
        True, description="Have a teacher explain a preset question's right answer. Switch it off to test a student."
    )
    document_words: int = Field(450, ge=1, description="Cut what a preset summarises to this many words.")
    limit: int | None = Field(None, ge=1, description="Answer a sample of this many, the same for every model.")
    encoding: str = Field("utf-8", description="The encoding of text files.")


class _Sampling(Options):
    """Sampling"""

    max_new_tokens: int = Field(256, ge=1, description="The most tokens in an answer.")
    temperature: float = Field(0.7, ge=0, description="0 always takes the most likely token.")
    top_p: float = Field(1.0, gt=0, le=1, description="Sample from the most likely tokens that hold this mass.")
    seed: Seed = Field(0, description="Fixes the samples.")
    name: str | None = Field(None, description="Store the answers under this name. Default: made from the inputs.")


class _Local(DeviceOptions):
    """Loading and running models"""

    revision: str | None = Field(None, description="The model's branch, tag or commit on the Hub.")
    batch_size: int = Field(32, ge=1, description="Prompts that are answered together. Lower it to save memory.")
    precision: Literal["auto", "fp32", "bf16", "fp16"] = Field(
        "auto", description="auto is fp32 on a CPU, and elsewhere that of the checkpoint."
    )


class _Endpoint(Options):
    """An OpenAI-compatible endpoint"""

    endpoint: str | None = Field(None, description="Its base URL, as in http://localhost:8000/v1.")
    api_key_env: str = Field("OPENAI_API_KEY", description="The environment variable that holds its key, if any.")
    concurrency: int = Field(4, ge=1, le=1000, description="The most requests in flight.")
    requests_per_minute: float | None = Field(None, gt=0, description="Space the requests to stay under this rate.")
    retries: int = Field(8, ge=0, description="Of a request that meets a rate limit, a timeout or a server's fault.")


class GenerateConfig(_Endpoint, _Local, _Sampling, _Prompts):
    """Everything that `tc generate` takes but the model, the prompts, the destination and the results folder."""


class _Answers(Options):
    """The answers"""

    output_column: str = Field("output", description="The column of answers.")
    prompt_column: str | None = Field(None, description="The column of prompts. Default: instruction, if it is there.")
    encoding: str = Field("utf-8", description="The encoding of text files.")
    limit: int | None = Field(None, ge=1, description="Use a sample of this many answers of each file.")
    max_words: int | None = Field(None, ge=1, description="Cut every answer, as where the student's were cut short.")
    tagger: Location = Field("en_core_web_sm", description="The spaCy pipeline that tags them: a package or a folder.")
    name: str | None = Field(None, description="Store the results under this name. Default: made from the inputs.")


class _Models(Options):
    """For the methods that run a model"""

    teacher_model: list[str] | None = Field(
        None, description="NAME=MODEL gives a candidate's weights, for perplexity. Repeatable."
    )
    bert_model: Location = Field("google-bert/bert-base-uncased", description="The encoder of bert and bertscore.")
    bert_tokens: int = Field(256, ge=3, description="It reads this many tokens of an answer.")
    seed: Seed = Field(0, description="Fixes the training of the BERT classifier.")


class MethodOptions(DeviceOptions, _Models, _Answers):
    """What an attribution and a study share."""


class _Verdict(Options):
    """The verdict"""

    method: Method = Field("combined", description="The others are the paper's, and assume that a candidate taught.")
    base: Location | None = Field(None, description="A control: the answers of the model that the student started as.")
    report: Location | None = Field(None, description="Where the HTML report goes. Default: in the results folder.")


class AttributeConfig(MethodOptions, _Verdict):
    """Everything that `tc attribute` takes but the student, the candidates and the results folder."""


class _Study(Options):
    """The study"""

    method: list[str] | None = Field(
        None, description="A method of `tc attribute`. Repeatable. Default: all that the inputs allow."
    )


class StudyConfig(MethodOptions, _Study):
    """Everything that `tc attribute-study` takes but the students, the candidates and the two folders."""


def split_names(flag: str, values: Iterable[str], form: str = "NAME=FILE") -> list[tuple[str, str]]:
    pairs = []
    for value in values:
        name, _, location = value.partition("=")
        if not (name and location):
            raise TeacherCacheError(f"{flag} {value!r}: expected {form}, with a name of your choice before the =.")
        pairs.append((name, location))
    return pairs


def by_name(flag: str, values: Iterable[str], form: str = "NAME=FILE") -> dict[str, str]:
    named: dict[str, str] = {}
    for name, location in split_names(flag, values, form):
        if name in named:
            raise TeacherCacheError(f"{flag} names {name!r} twice. Give each candidate a name of its own.")
        named[name] = location
    return named
