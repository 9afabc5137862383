"""What the commands share: common flags, and flags made from the fields of an Options class."""

import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from teachercache.options import Options, flag

Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Results = Annotated[Path, typer.Option(metavar="DIR", help="The folder of results.")]
Command = Callable[..., None]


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
            names = [flag(name)] if field.default is False else []  # no --no-x for what is off anyway
            group = next(base for base in reversed(options.__mro__) if name in inspect.get_annotations(base))
            shown = repr(field.default) if field.default == "\n" else True
            option = typer.Option(*names, help=field.description, rich_help_panel=group.__doc__, show_default=shown)
            annotation = Annotated[field.annotation, option]  # type: ignore[name-defined]
            parameters.append(
                inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=annotation)
            )
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate
