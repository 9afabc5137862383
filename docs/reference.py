"""Prints docs/reference.md from the commands and the views themselves: `make reference`."""

import inspect
import tempfile
from collections.abc import Iterator
from typing import Any, Literal, get_args, get_origin

import typer

from teachercache import sql
from teachercache.app import app


def commands(name: str, command: Any) -> Iterator[str]:
    if hasattr(command, "commands"):
        for word, child in command.commands.items():
            if not child.hidden:
                yield from commands(f"{name} {word}", child)
        return
    summary, _, example = " ".join(command.help.split()).partition(" Example: ")
    yield f"### `{name}`\n\n{summary}\n\n```sh\n{example}\n```\n\n| Option | Default | Meaning |\n|---|---|---|"
    for option in command.params:
        is_flag = option.opts[0].startswith("-")
        names = ", ".join(f"`{x}`" for x in option.opts + option.secondary_opts) if is_flag else option.name.upper()
        unset = option.default in (None, "") or option.default is False
        default = "required" if option.required else "" if unset else f"`{repr(str(option.default))[1:-1]}`"
        kind = get_args(inspect.signature(command.callback).parameters[option.name].annotation)[0]
        unlisted = get_origin(kind) is Literal and not option.metavar
        choices = f" One of: {', '.join(get_args(kind))}." if unlisted else ""
        yield f"| {names} | {default} | {option.help or ''}{choices} |"
    yield ""


def views() -> Iterator[str]:
    yield "| View | Columns |\n|---|---|"
    with tempfile.TemporaryDirectory() as empty:
        for view in sql("SHOW TABLES", empty)["name"].to_pylist():
            columns = sql(f"DESCRIBE {view}", empty).to_pylist()
            yield f"| `{view}` | {', '.join(f'''`{x['column_name']}` {x['column_type']}''' for x in columns)} |"


print("# Reference\n\nMade by `make reference`. [Results](results.md) says what the columns mean.\n\n## Commands\n")
print(*commands("tc", typer.main.get_command(app)), "## Views\n", *views(), sep="\n")
