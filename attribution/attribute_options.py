"""The options of attribution."""

from collections.abc import Collection, Iterable
from typing import Literal

from teachercache.errors import TeacherCacheError
from teachercache.model.model_options import DeviceOptions, MarkOptions
from teachercache.options import Location, Options, Role, Seed, option
from teachercache.text.text_options import EncodingOptions

Method = Literal["combined", "templates", "bow", "ngrams", "bert", "cosine", "bertscore", "perplexity"]


class _Answers(Options):
    """The answers"""

    output_column: str = option("output", "The column of answers.", Role.READING)
    prompt_column: str | None = option(None, "The column of prompts. Default: instruction or prompt.", Role.READING)
    limit: int | None = option(None, "Use a sample of this many answers of each file.", Role.READING, ge=1)
    max_words: int | None = option(None, "Cut every answer to N words.", Role.READING, ge=1)
    tagger: Location | None = option(
        None,
        "The spaCy package or folder that finds templates, which the report then shows. "
        "Default: en_core_web_sm for --method templates, and else none.",
        Role.READING,
    )
    name: str | None = option(None, "Store the results under this name. Default: made from the inputs.", Role.RUNTIME)


class _Models(Options):
    """For the methods that run a model"""

    teacher_model: list[str] | None = option(None, "NAME=MODEL is a candidate's weights. Repeatable.")
    bert_model: Location = option("google-bert/bert-base-uncased", "The encoder of bert and bertscore.")
    bert_tokens: int = option(256, "The encoder reads at most N tokens of each answer.", ge=3)
    seed: Seed = option(0, "The seed for training the BERT classifier.")


class MethodOptions(DeviceOptions, _Models, EncodingOptions, _Answers):
    """What an attribution and a study share."""


class AttributeConfig(MarkOptions, MethodOptions):
    """The verdict"""

    method: Method = option("combined", "How to rank. All but combined are those of Wadhwa et al.")
    base: Location | None = option(None, "The answers of the model that the student started as.", Role.DATA)
    group: list[str] | None = option(None, "GROUP=NAME,NAME joins candidates of one maker or family. Repeatable.")
    control: list[str] | None = option(
        None,
        "NAME=FILE is the answers of a model like the suspect that learnt from no candidate; with --student-model, "
        "NAME=MODEL. Repeatable. Naming a teacher takes 19 or more.",
        Role.DATA,
    )
    student_model: Location | None = option(None, "Judge this model's weights, in place of --student.", Role.MODEL)
    base_model: Location | None = option(None, "The model that --student-model was tuned from.", Role.MODEL)
    report: Location | None = option(None, "Where the HTML report goes. Default: in the results folder.", Role.RUNTIME)


class StudyConfig(MethodOptions):
    """The study"""

    method: list[str] | None = option(None, "A method of `tc attribute`. Repeatable. Default: all that can run.")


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
            raise TeacherCacheError(f"{flag} names {name!r} twice. Give each model a name of its own.")
        named[name] = location
    return named


def groups_of(values: Iterable[str], candidates: Collection[str]) -> dict[str, str]:
    """The group of each candidate that --group lists."""
    groups: dict[str, str] = {}
    for group, members in split_names("--group", values, "GROUP=NAME,NAME"):
        for name in [members] if members in candidates else map(str.strip, members.split(",")):
            if name not in candidates:
                raise TeacherCacheError(f"--group {group}: {name!r} is no candidate. Use: {', '.join(candidates)}.")
            if groups.setdefault(name, group) != group:
                raise TeacherCacheError(f"--group: {name!r} is in {groups[name]} and in {group}. Keep it in one.")
    if len(groups) == len(candidates) and len(set(groups.values())) == 1:
        raise TeacherCacheError("All candidates are in one --group. Add a candidate from outside it.")
    return groups
