"""The options of attribution."""

from collections.abc import Collection, Iterable
from typing import Literal

from teachercache.errors import TeacherCacheError
from teachercache.model.model_options import DeviceOptions
from teachercache.options import Location, Options, Role, Seed, option
from teachercache.text.text_options import EncodingOptions

Method = Literal["combined", "templates", "bow", "ngrams", "bert", "cosine", "bertscore", "perplexity"]


class _Answers(Options):
    """The answers"""

    output_column: str = option("output", "The column of answers.", Role.READING)
    prompt_column: str | None = option(
        None, "The column of prompts. Default: instruction, if it is there.", Role.READING
    )
    limit: int | None = option(None, "Use a sample of this many answers of each file.", Role.READING, ge=1)
    max_words: int | None = option(None, "Cut every answer to N words, to match a cut-off student.", Role.READING, ge=1)
    tagger: Location = option(
        "en_core_web_sm", "The spaCy pipeline that tags them: a package or a folder.", Role.READING
    )
    name: str | None = option(None, "Store the results under this name. Default: made from the inputs.", Role.RUNTIME)


class _Models(Options):
    """For the methods that run a model"""

    teacher_model: list[str] | None = option(
        None,
        "NAME=MODEL gives a candidate's weights, for perplexity or the test of logits, or its cache. Repeatable.",
    )
    bert_model: Location = option("google-bert/bert-base-uncased", "The encoder of bert and bertscore.")
    bert_tokens: int = option(256, "The encoder reads at most N tokens of each answer.", ge=3)
    seed: Seed = option(0, "The seed for training the BERT classifier.")


class MethodOptions(DeviceOptions, _Models, EncodingOptions, _Answers):
    """What an attribution and a study share."""


class _Verdict(Options):
    """The verdict"""

    method: Method = option("combined", "How to score. All but combined assume the teacher is a candidate.")
    base: Location | None = option(None, "The answers of the model that the student started as.", Role.DATA)
    group: list[str] | None = option(
        None, "GROUP=NAME,NAME puts candidates of one maker or family together. Repeatable."
    )
    control: list[str] | None = option(
        None, "NAME=FILE gives the answers of a model that is known not to be the teacher. Repeatable.", Role.DATA
    )
    student_model: Location | None = option(None, "Judge this model's weights, in place of --student.", Role.MODEL)
    base_model: Location | None = option(None, "The model that --student-model was tuned from.", Role.MODEL)
    report: Location | None = option(None, "Where the HTML report goes. Default: in the results folder.", Role.RUNTIME)


class AttributeConfig(MethodOptions, _Verdict):
    """Everything that `tc attribute` takes but the student, the candidates and the results folder."""


class _Study(Options):
    """The study"""

    method: list[str] | None = option(
        None, "A method of `tc attribute`. Repeatable. Default: all that the inputs allow."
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


def groups_of(values: Iterable[str], candidates: Collection[str]) -> dict[str, str]:
    """The group of each candidate that --group lists."""
    groups: dict[str, str] = {}
    for group, members in split_names("--group", values, "GROUP=NAME,NAME"):
        for name in [members] if members in candidates else map(str.strip, members.split(",")):
            if name not in candidates:
                raise TeacherCacheError(f"--group {group}: {name!r} is no candidate. Use: {', '.join(candidates)}.")
            if groups.setdefault(name, group) != group:
                raise TeacherCacheError(f"--group: {name!r} is in {groups[name]} and in {group}. Keep it in one.")
    return groups
