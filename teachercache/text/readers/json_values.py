"""The values of a JSON Lines file or of one JSON array, numbered from 1. Memory holds one at a time."""

import json
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

import ijson
from pydantic_core import from_json

from teachercache.errors import TeacherCacheError, gist
from teachercache.text.readers.lines import MAX_LINE, read_blocks, read_lines

MAX_DEPTH = 200  # as in `from_json`. Deeper values would overflow the stack of whatever walks them
_TOO_DEEP = f"nested over {MAX_DEPTH} deep. Flatten it, or leave that value out."
_DEPTH_CHANGE = {"start_array": 1, "start_map": 1, "end_array": -1, "end_map": -1}


def read_json_lines(path: Path, encoding: str) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(read_lines(path, encoding), 1):
        if not line or line.isspace():
            continue
        try:
            value = from_json(line)  # over twice as fast as `json`
        except ValueError as error:
            if "recursion" in str(error):
                raise TeacherCacheError(f"{path}, line {number}: {_TOO_DEEP}") from None
            try:
                value = json.loads(line)  # takes half of a surrogate pair, which may lie in a column that is not read
            except (ValueError, RecursionError) as fault:
                raise TeacherCacheError(
                    f"{path}, line {number}: not JSON ({getattr(fault, 'msg', gist(fault))}). "
                    "Write one object a line, or one array of objects, with no title above it."
                ) from None
        yield number, value


def read_json_array(path: Path, encoding: str) -> Iterator[tuple[int, Any]]:
    """ijson does the parsing. It has no limits of its own, so its input and its events pass through ours."""
    number = 1
    size = 0  # of the element that is being read

    def blocks() -> Iterator[bytes]:
        nonlocal size
        for block in read_blocks(path, encoding):
            if size > MAX_LINE:
                raise TeacherCacheError(f"{path}, row {number}: over {MAX_LINE:,} characters. Split it up.")
            size += len(block)
            yield block.encode()

    def events() -> Iterator[tuple[str, Any]]:
        depth = -1  # the array itself does not count
        for event, value in ijson.basic_parse(ijson.from_iter(blocks())):
            depth += _DEPTH_CHANGE.get(event, 0)
            if depth > MAX_DEPTH:
                raise TeacherCacheError(f"{path}, row {number}: {_TOO_DEEP}")
            yield event, float(value) if isinstance(value, Decimal) else value  # `use_float` refuses large integers

    try:
        for value in ijson.items(ijson.parse(events()), "item"):
            yield number, value
            number += 1
            size = 0
    except (ijson.JSONError, ValueError, ArithmeticError, SystemError) as error:
        raise TeacherCacheError(f"{path}, row {number}: not JSON ({gist(error)}). Fix the array there.") from None
