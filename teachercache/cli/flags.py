"""What the commands share: flags made from options, and checks of paths before torch takes its seconds to load."""

import inspect
import os
from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

from teachercache.errors import TeacherCacheError
from teachercache.options import Options, flag
from teachercache.runtime.terminal import announce

Json = Annotated[bool, typer.Option("--json", metavar="", help="Print the result as JSON.")]
Results = Annotated[Path, typer.Option(metavar="DIR", help="The folder of results.")]
Command = Callable[..., None]
_PLACEHOLDERS = {bool: "", int: "N", float: "X"}


def flags_from(options: type[Options]) -> Callable[[Command], Command]:
    """Give a command a flag for each field. It receives them together, as its `config` argument."""

    def decorate(command: Command) -> Command:
        @wraps(command)
        def run(context: typer.Context, **given: Any) -> None:
            values = {name: given.pop(name) for name in options.model_fields}
            # Only what was typed is passed on, so that the config can tell it from a default.
            typed = [name for name in values if getattr(context.get_parameter_source(name), "name", "") != "DEFAULT"]
            command(config=options(**{name: values[name] for name in typed}), **given)

        # typer makes a command's flags from its signature, so the wrapper gets one with a parameter for each field.
        parameters = [each for each in inspect.signature(command).parameters.values() if each.name != "config"]
        parameters.append(inspect.Parameter("context", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context))
        for name, field in options.model_fields.items():
            group = next(base for base in reversed(options.__mro__) if name in inspect.get_annotations(base))
            kind = list[str] | None if any(get_origin(each) is list for each in _members(field)) else field.annotation
            option = _option(name, field, group.__doc__)
            annotation = Annotated[kind, option]  # type: ignore[valid-type]
            parameters.append(
                inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=annotation)
            )
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


def check_repeats(command: Any, words: Sequence[str]) -> None:
    """Refuse two files, names or choices for a flag that takes one: both may be meant, and the parser keeps the last.

    Two numbers or switches cannot both be meant. The last holds, as scripts that append `"$@"` to defaults expect.
    """
    while words and words[0] in getattr(command, "commands", ()):
        command = command.commands[words[0]]
        words = words[1:]
    options = {name: option for option in command.params for name in option.opts + option.secondary_opts}
    first: dict[str, str] = {}
    remaining = iter(words)
    for word in remaining:
        name, equals, value = word.partition("=")
        if word == "--":
            break
        if not name.startswith("-") or name not in options:
            continue
        option = options[name]
        given = name if option.is_flag else f"{name} {value if equals else next(remaining, '')}"
        if option.multiple or first.setdefault(option.name, given) == given:
            continue
        if not option.is_flag and option.metavar not in _PLACEHOLDERS.values():
            raise TeacherCacheError(f"{name} takes one value. Give {first[option.name]} or {given}, not both.")
        announce(f"{given} replaces {first[option.name]}.")


def _members(field: FieldInfo) -> list[Any]:
    """The types of a field's union, without their annotations."""
    members = (field.annotation, *get_args(field.annotation))
    return [get_args(each)[0] if get_origin(each) is Annotated else each for each in members]


def _option(name: str, field: FieldInfo, heading: str | None) -> Any:
    """The flag for a field. Choices go in its text, because a column of their own would squeeze that."""
    kinds = _members(field)
    choices = [choice for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]
    placeholder = next((text for kind, text in _PLACEHOLDERS.items() if kind in kinds), "TEXT")
    return typer.Option(
        *([flag(name)] if field.default is False else []),  # no --no-x for what is off anyway
        metavar="NAME" if choices else placeholder,
        help=f"{field.description} One of: {', '.join(choices)}." if choices else field.description,
        rich_help_panel=heading,
        show_default="a line break" if field.default == "\n" else True,
    )


def is_missing(location: str | None) -> bool:
    """Whether this is neither a path that exists, a URL nor a pattern. It may still be a Hub id."""
    if location is None or "://" in location or set(location) & set("*?"):
        return False
    return not os.path.lexists(os.path.expanduser(location))  # noqa: PTH111 (pathlib raises for an unknown ~user)


def check_corpus(locations: Iterable[str | None]) -> None:
    from teachercache.text.readers.sources import find_sources

    for location in locations:
        if location and is_missing(location):
            find_sources(location)


def check_caches(locations: str | list[str] | None) -> None:
    from teachercache.cache.stored import StoredCache

    for location in filter(is_missing, [locations] if isinstance(locations, str) else locations or []):
        StoredCache.open(location)
