"""What the commands share: common flags, and flags made from the fields of an Options class."""

import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

from teachercache.options import Options, flag

Json = Annotated[bool, typer.Option("--json", metavar="", help="Print the result as JSON.")]
Results = Annotated[Path, typer.Option(metavar="DIR", help="The folder of results.")]
Command = Callable[..., None]
_PLACEHOLDERS = {bool: "", int: "N", float: "X"}


def flags_from(options: type[Options]) -> Callable[[Command], Command]:
    """Give a command a flag for each field. It receives them together, as its `config` argument."""

    def decorate(command: Command) -> Command:
        @wraps(command)
        def run(**given: Any) -> None:
            values = {name: given.pop(name) for name in options.model_fields}
            changed = {name: value for name, value in values.items() if value != options.model_fields[name].default}
            command(config=options(**changed), **given)

        parameters = [p for p in inspect.signature(command).parameters.values() if p.name != "config"]
        for name, field in options.model_fields.items():
            group = next(base for base in reversed(options.__mro__) if name in inspect.get_annotations(base))
            option = _option(name, field, group.__doc__)
            annotation = Annotated[field.annotation, option]  # type: ignore[name-defined]
            parameters.append(
                inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=annotation)
            )
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


def _option(name: str, field: FieldInfo, heading: str | None) -> Any:
    """The flag for a field. Choices go in its text, because a column of their own would squeeze that."""
    kinds = (field.annotation, *get_args(field.annotation))
    choices = [choice for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]
    placeholder = next((text for kind, text in _PLACEHOLDERS.items() if kind in kinds), "TEXT")
    return typer.Option(
        *([flag(name)] if field.default is False else []),  # no --no-x for what is off anyway
        metavar="NAME" if choices else placeholder,
        help=f"{field.description} One of: {', '.join(choices)}." if choices else field.description,
        rich_help_panel=heading,
        show_default="a line break" if field.default == "\n" else True,
    )
