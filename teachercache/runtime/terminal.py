"""What reaches the terminal: status and progress on stderr, results on stdout. Users' text is never markup."""

import csv
import io
import json
import math
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from decimal import Decimal
from itertools import chain
from typing import Any, TextIO, cast

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Table

from teachercache.runtime.launch import launched, on_main_rank

LOG_SECONDS = 15  # between progress lines where stderr is a file
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class _Stderr:
    """Status is dropped once it cannot be written, as after a terminal is closed, so that the work goes on."""

    def write(self, text: str) -> None:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError:
            discard(2)
        except (AttributeError, ValueError):  # there is no stream, or it is closed
            pass

    def flush(self) -> None:
        pass

    def isatty(self) -> bool:
        return self._stream is not None and self._stream.isatty()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @property
    def _stream(self) -> Any:
        return getattr(sys.stderr, "rich_proxied_file", sys.stderr)  # Rich stands in for it while a bar is shown


_stderr = Console(file=cast(TextIO, _Stderr()), markup=False, emoji=False, highlight=False, soft_wrap=True)


def discard(descriptor: int) -> None:
    """Point a standard stream at nothing."""
    null = os.open(os.devnull, os.O_RDWR)
    if null != descriptor:
        os.dup2(null, descriptor)
        os.close(null)


def fill_closed_streams() -> None:
    """Otherwise the next file to be opened would get a closed stream's number, and with it libraries' messages."""
    for descriptor, name in enumerate(["stdin", "stdout", "stderr"]):
        if getattr(sys, name) is None:
            discard(descriptor)
            setattr(sys, name, os.fdopen(descriptor, "w" if descriptor else "r", errors="replace", closefd=False))


def printable(text: str) -> str:
    """Spell out control characters, which a terminal would obey, and those that reorder a line."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


def say(message: str) -> None:
    _stderr.print(printable(message))


announce = on_main_rank(say)  # for what every rank would say alike
_warned: ContextVar[set[str]] = ContextVar("warned")


def warn(message: str) -> None:
    """Give a warning. Within `warning_once`, one that has been given is not repeated."""
    given = _warned.get(set())
    if message not in given:
        given.add(message)
        announce(f"Warning: {message}")


@contextmanager
def warning_once() -> Iterator[None]:
    token = _warned.set(set())
    try:
        yield
    finally:
        _warned.reset(token)


@contextmanager
def silenced() -> Iterator[None]:
    """Say nothing, as during a trial run."""
    before = _stderr.quiet
    _stderr.quiet = True
    try:
        yield
    finally:
        _stderr.quiet = before


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def print_json(value: Any) -> None:
    print(json.dumps(_plain(value), indent=2, default=str))


def _plain(value: Any) -> Any:
    """Replace what JSON lacks: NaN, infinity, and decimals, which DuckDB gives even for a sum of integers."""
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Decimal):
        return int(value) if value.as_tuple().exponent == 0 else float(value)
    return None if isinstance(value, float) and not math.isfinite(value) else value


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Print a table, with numbers on the right. No cell is cut, and none is wrapped when stdout is a file."""
    rows = list(rows)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, show_header=any(header))
    for column, name in enumerate(header):
        numeric = all(isinstance(row[column], int | float | Decimal | None) for row in rows)
        table.add_column(printable(name), justify="right" if numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(_cell, row))
    console = Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 100_000)
    with console.capture() as captured:
        console.print(table)
    print(re.sub(" +\n", "\n", captured.get()), end="", flush=True)


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if 1e4 <= abs(value) < 1e15 else f"{value:.4g}"
    return "" if value is None else printable(str(value))


def write_csv(file: TextIO, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Write CSV in which text that starts like a formula, which a spreadsheet would run, follows an apostrophe."""
    for row in chain([header], rows):
        cells = [f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell for cell in row]
        line = io.StringIO()
        csv.writer(line).writerow(cells)  # told to end lines with LF, it leaves a cell's CR unquoted
        text = line.getvalue().removesuffix("\r\n")
        print(printable(text) if file.isatty() else text, file=file)


@contextmanager
def progress(label: str, total: int, unit: str, done: float = 0) -> Iterator[Callable[..., None]]:
    """Yields `advance(amount, note="")`, which shows the rate and the time left as a bar or as lines in a log."""
    started = logged = time.monotonic()
    done_before = done  # resumed work does not count toward the rate
    show = launched().rank == 0
    columns = TextColumn(label, markup=False), BarColumn(20), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=_stderr, transient=True, disable=not (show and _stderr.is_terminal)) as bar:
        task = bar.add_task("", total=total, completed=int(done))

        def advance(amount: float, note: str = "") -> None:
            nonlocal done, logged
            now = time.monotonic()
            if done == done_before:  # the first item has paid for the start of many, and says little of the rate
                logged = now
            done += amount
            rate = max(done - done_before, 1) / max(now - started, 1e-9)
            left = duration(max(total - done, 0) / rate)
            text = f"{done:,.0f}/{total:,} {unit}, {rate:,.{2 if rate < 100 else 0}f}/s, {left} left  {note}".rstrip()
            bar.update(task, completed=done, description=text)
            if show and bar.disable and now - logged >= LOG_SECONDS:
                say(f"{label} {text}")
                logged = now

        yield advance
