"""The `tc` command, joined from the commands of each part."""

import shutil
import sys
import tempfile
from typing import Annotated, Any

import typer

from teachercache import __version__
from teachercache.attribution import attribute_commands
from teachercache.cli import cache_commands, generate_command, result_commands
from teachercache.cli.flags import check_repeats
from teachercache.errors import TeacherCacheError
from teachercache.evaluate import eval_commands
from teachercache.model.cpu.allocator import tune_torch
from teachercache.runtime.files import is_full_disk
from teachercache.runtime.terminal import say, warning_once
from teachercache.train import distil_command, train_commands

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.add_typer(distil_command.app)
app.add_typer(train_commands.app)
app.add_typer(eval_commands.app)
app.add_typer(generate_command.app)
app.add_typer(attribute_commands.app)
app.add_typer(result_commands.app)
app.add_typer(cache_commands.app, name="cache")
app.add_typer(eval_commands.data_app, name="data")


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
    """Run a teacher language model once, then distil any number of students from its cache. Start with `tc distil`."""


def run() -> None:
    tune_torch()
    try:
        with warning_once():
            command = typer.main.get_command(app)
            _tidy_help(command)
            check_repeats(command, sys.argv[1:])
            command()
    except Exception as error:
        again = "and run the same command again; it goes on from what was saved."
        if is_full_disk(error):
            # A copy names its source first. A write to an open file names nothing.
            place = getattr(error, "filename2", None) or getattr(error, "filename", None)
            place = place or f"the output or the temporary folder ({tempfile.tempdir or 'TMPDIR'})"
            say(f"Error: the disk is full at {place}. Free some space {again}")
        elif isinstance(error, TeacherCacheError):
            say(f"Error: {error}")
        elif isinstance(error, shutil.Error) and isinstance(error.args[0], list):  # a fault for each file of a folder
            say(f"Error: {error.args[0][0][2]}. Fix that {again}")
        elif isinstance(error, OSError):
            say(f"Error: {error}. Fix that {again}")
        else:
            raise
        sys.exit(1)


def _tidy_help(command: Any) -> None:
    """typer would show <bool> beside --help, as if it took a value."""
    command.get_help_option(typer.Context(command)).metavar = ""
    for child in getattr(command, "commands", {}).values():
        _tidy_help(child)
