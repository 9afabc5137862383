"""Typed, frozen options. A field's description and its class's docstring are its text and its heading in `--help`."""

import os
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from teachercache.errors import TeacherCacheError

# A path, a URL or a Hub id. Python callers may pass a Path.
Location = Annotated[str, BeforeValidator(lambda value: os.fspath(value) if isinstance(value, os.PathLike) else value)]
Locations = Annotated[list[Location], BeforeValidator(lambda x: x if isinstance(x, list | tuple) else [x])]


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


def flag(field: str) -> str:
    return "--" + field.replace("_", "-")


def differences(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """What changed between two sets of options, as in `--top-k was 32 and is now 8`."""
    return [
        f"{flag(key)} was {then[key]!r} and is now {now[key]!r}" for key in now if then.get(key, now[key]) != now[key]
    ]
