"""The `tc` command, joined from the commands of each part."""

import errno
import os
import sys
from typing import Annotated

import typer

from teachercache import __version__, cache_commands, result_commands
from teachercache.attribution import commands as attribution_commands
from teachercache.environment import tune_torch
from teachercache.errors import TeacherCacheError
from teachercache.evaluate import commands as evaluate_commands
from teachercache.signals import stop_politely
from teachercache.terminal import say
from teachercache.train import commands as train_commands

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.add_typer(train_commands.app)
app.add_typer(evaluate_commands.app)
app.add_typer(attribution_commands.app)
app.add_typer(result_commands.app)
app.add_typer(cache_commands.app, name="cache")
app.add_typer(evaluate_commands.data_app, name="data")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"teachercache {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", metavar="", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Run a teacher language model once, then distil any number of students from its cache. Start with `tc demo`."""


def main() -> None:
    tune_torch()
    try:
        with stop_politely():
            app()
    except TeacherCacheError as error:
        say(f"Error: {error}")
        sys.exit(1)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            place = error.filename or "the output or the temporary folder"
            fault = f"the disk is full ({os.strerror(error.errno)}) at {place}. Free some space"
        else:
            fault = f"{error}. Mend that"
        say(f"Error: {fault} and run the same command again; it goes on from what was saved.")
        sys.exit(1)


if __name__ == "__main__":
    main()
