"""Typed, frozen options, and the identity that they give to a cache, a run or a set of answers.

A field's description is its text in `--help`, and its class's docstring is its heading there.
"""

import os
from collections.abc import Mapping
from enum import Flag, auto
from typing import Annotated, Any, NamedTuple, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from teachercache.errors import TeacherCacheError

# A path, a URL or a Hub id. Python callers may pass a Path.
Location = Annotated[str, BeforeValidator(lambda value: os.fspath(value) if isinstance(value, os.PathLike) else value)]
Locations = Annotated[list[Location], BeforeValidator(lambda x: x if isinstance(x, list | tuple) else [x])]
Seed = Annotated[int, Field(ge=0, lt=2**63)]

# The options that are in every stored identity. Nothing is ever added here: see `option` for all the others.
_FIRST_RELEASE = """
allow_pickle alpha_attention alpha_logits attention attention_scale batch_size bert_model bert_tokens bos
completion_column convention dropout encoding eval_every eval_limit exact head_map kd kl_average layer_map layers limit
lr max_grad_norm max_length max_new_tokens method min_words patience precision pretrained prompt_column revision samples
seed sentences separator steps tail teacher teacher_model temperature text_column top_k top_p validate_every
validation_sentences warmup weight_decay
"""


class Role(Flag):
    """What an option affects. One with no role changes the result, and so is part of its identity."""

    RUNTIME = auto()  # only where or how fast the work is done
    READING = auto()  # how an input is read; its fingerprint stands in for the option
    DATA = auto()  # where data is; likewise
    MODEL = auto()  # where a model is; likewise
    LAYOUT = auto()  # how text becomes tokens, which a cache fixes when it is built
    COLUMN = auto()  # which columns are read; a cache gives its runs the default
    MONITORING = auto()  # what is measured while a run trains
    LOGITS = auto()  # matters only where logits are distilled
    ATTENTION = auto()  # matters only where attention is distilled
    STEP_TIME = auto()  # changes how long a training step takes
    NONE = 0
    NOT_IDENTITY = RUNTIME | READING | DATA | MODEL


def option(default: Any, description: str, role: Role = Role.NONE, *, absent: Any = ..., **limits: Any) -> Any:
    """Declare an option. `limits` are pydantic's, such as `ge`.

    `absent` is for one that was added after the first release: the value that older work had in effect, whatever the
    default becomes. Identities leave the option out at that value, and stored work that lacks it has that value.
    """
    declared = {"role": role} | ({} if absent is ... else {"absent": absent})
    return Field(default, description=description, json_schema_extra=declared, **limits)  # type: ignore[arg-type]


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def __init__(self, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            faults = [
                f"{flag(str(fault['loc'][0]))} {fault['input']!r}: "
                + ("no such option" if fault["type"] == "extra_forbidden" else fault["msg"])
                for fault in error.errors()
            ]
            raise TeacherCacheError("; ".join(faults) + ".") from None

    @classmethod
    def names(cls, role: Role) -> set[str]:
        """The options that have any of these roles."""
        return {name for name, declared in cls._declared().items() if declared.get("role", Role.NONE) & role}

    @classmethod
    def absent(cls) -> dict[str, Any]:
        """The options that were added after the first release, with the values that their absence stands for."""
        first = _FIRST_RELEASE.split()
        return {
            name: declared.get("absent", cls.model_fields[name].default)
            for name, declared in cls._declared().items()
            if "absent" in declared or name not in first
        }

    def given(self, name: str) -> bool:
        """Whether an option was given, even at its default. A copy through `model_dump()` gives only its changes."""
        fields = type(self).model_fields
        copied = self.model_fields_set == fields.keys()
        return getattr(self, name) != fields[name].default if copied else name in self.model_fields_set

    def identity(self, without: Role = Role.NOT_IDENTITY) -> dict[str, Any]:
        """The options that determine the result. Adding an option to the class does not change it."""
        unused = {name for name, value in self.absent().items() if getattr(self, name) == value}
        return self.model_dump(exclude=self.names(without) | unused)

    def continuing(self, stored: Mapping[str, Any]) -> Self:
        """These options for going on with stored work: each that it predates and that was not given is as it was."""
        kept = self.model_fields_set | stored.keys() | self.names(Role.RUNTIME | Role.DATA | Role.MODEL)
        then = {name: value for name, value in self.absent().items() if name not in kept}
        return self.model_copy(update={name: value for name, value in then.items() if getattr(self, name) != value})

    @classmethod
    def _declared(cls) -> dict[str, Any]:
        """What `option` was told of each field, also where a subclass narrows the field's type."""
        fields = [each for base in reversed(cls.__mro__) for each in getattr(base, "model_fields", {}).items()]
        declared = {name: field.json_schema_extra for name, field in fields if field.json_schema_extra}
        return {name: declared.get(name, {}) for name in cls.model_fields}


class Inputs(NamedTuple):
    """What some work was made from."""

    options: Mapping[str, Any]  # an identity
    fingerprints: Mapping[str, Any]  # by what they are of, as in "the corpus"


def check_same_inputs(work: str, kind: type[Options], then: Inputs, now: Inputs, fix: str) -> None:
    """Refuse to go on with stored work under other inputs, and name each difference."""
    absent = {name: value for name, value in kind.absent().items() if name not in kind.names(Role.NOT_IDENTITY)}
    old, new = absent | dict(then.options), absent | dict(now.options)
    changes = [
        f"{flag(key)} was {old.get(key)!r:.80} and is now {new[key]!r:.80}" for key in new if old.get(key) != new[key]
    ]
    changes += [f"{what} changed" for what, x in now.fingerprints.items() if then.fingerprints.get(what) != x]
    if changes:
        raise TeacherCacheError(f"{work} was made from other inputs: {'; '.join(changes)}. {fix}")


def flag(field: str) -> str:
    return "--" + field.replace("_", "-")
