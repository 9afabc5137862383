"""Typed, frozen options, and the identity that they give to a cache, a run or a set of answers.

A field's description is its text in `--help`, and its class's docstring is its heading there.
"""

import os
from enum import Flag, auto
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from teachercache.errors import TeacherCacheError

# A path, a URL or a Hub id. Python callers may pass a Path.
Location = Annotated[str, BeforeValidator(lambda value: os.fspath(value) if isinstance(value, os.PathLike) else value)]
Locations = Annotated[list[Location], BeforeValidator(lambda x: x if isinstance(x, list | tuple) else [x])]
Seed = Annotated[int, Field(ge=0, lt=2**63)]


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


def option(default: Any, description: str, role: Role = Role.NONE, **limits: Any) -> Any:
    """Declare an option. `limits` are pydantic's, such as `ge`."""
    return Field(default, description=description, json_schema_extra={"role": role}, **limits)  # type: ignore[dict-item]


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

    def given(self, name: str) -> bool:
        """Whether an option was given, even at its default. A copy through `model_dump()` gives only its changes."""
        fields = type(self).model_fields
        copied = self.model_fields_set == fields.keys()
        return getattr(self, name) != fields[name].default if copied else name in self.model_fields_set

    def identity(self, without: Role = Role.NOT_IDENTITY) -> dict[str, Any]:
        """The options that determine the result."""
        return self.model_dump(exclude=self.names(without))

    @classmethod
    def _declared(cls) -> dict[str, Any]:
        """What `option` was told of each field, also where a subclass narrows the field's type."""
        fields = [each for base in reversed(cls.__mro__) for each in getattr(base, "model_fields", {}).items()]
        declared = {name: field.json_schema_extra for name, field in fields if field.json_schema_extra}
        return {name: declared.get(name, {}) for name in cls.model_fields}


def flag(field: str) -> str:
    return "--" + field.replace("_", "-")
