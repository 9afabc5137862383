"""The values of a JSON Lines file or of one JSON array, one at a time."""

import json
import re
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from typing import Any

import ijson

from teachercache.errors import TeacherCacheError, gist
from teachercache.text.readers import lines

MAX_DEPTH = 256
_STEPS = {"[": 1, "{": 1, "]": -1, "}": -1, "start_array": 1, "start_map": 1, "end_array": -1, "end_map": -1}
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[][{}]')


def read_values(path: Path, encoding: str) -> tuple[str, Iterator[tuple[int, Any]]]:
    """Return the unit of numbering ("row" or "line") and an iterator of (number, value)."""
    start = next((piece.lstrip() for _, piece in lines.read_pieces(path, encoding, 4096) if piece.strip()), "")
    return ("row", _array(path, encoding)) if start[:1] == "[" else ("line", _lines(path, encoding))


def _lines(path: Path, encoding: str) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(lines.read_lines(path, encoding), 1):
        if line.count("[") + line.count("{") > MAX_DEPTH:
            depths = accumulate(_STEPS.get(match[0], 0) for match in _STRING_OR_BRACKET.finditer(line))
            if any(depth > MAX_DEPTH for depth in depths):
                raise _too_deep(path, number)
        if line.strip():
            try:
                yield number, json.loads(line)
            except (ValueError, RecursionError) as error:
                if re.search(r"}\r+{", line):
                    raise TeacherCacheError(
                        f"{path}, line {number}: its lines end in a carriage return alone. Save it with LF or CRLF."
                    ) from None
                raise TeacherCacheError(
                    f"{path}, line {number}: not JSON ({getattr(error, 'msg', gist(error))}). "
                    "Write one object a line, or one array of objects, with no title above it."
                ) from None


def _array(path: Path, encoding: str) -> Iterator[tuple[int, Any]]:
    events = ijson.sendable_list()
    parser, element = ijson.basic_parse_coro(events), ijson.ObjectBuilder()
    line = depth = number = size = 0
    try:
        for line, piece in lines.read_pieces(path, encoding, 2**18):
            parser.send(piece.encode())
            size += len(piece)
            for event, value in events:
                inside, depth = depth > 0, depth + _STEPS.get(event, 0)
                if depth > MAX_DEPTH + 1:
                    raise _too_deep(path, line)
                if inside and depth:
                    element.event(event, value)
                    if depth == 1:
                        yield (number := number + 1), element.value
                        element, size = ijson.ObjectBuilder(), 0
            events.clear()
            if size > lines.MAX_LINE:
                raise TeacherCacheError(f"{path}, row {number + 1}: over {lines.MAX_LINE:,} characters. Split it up.")
        parser.close()
    except (ijson.JSONError, ValueError, ArithmeticError, SystemError) as error:
        raise TeacherCacheError(f"{path}, line {line}: not JSON ({gist(error)}). Fix the array there.") from None


def _too_deep(path: Path, line: int) -> TeacherCacheError:
    return TeacherCacheError(f"{path}, line {line}: nested over {MAX_DEPTH} deep. Flatten it, or leave that value out.")
