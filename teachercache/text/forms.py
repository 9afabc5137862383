"""What a row holds, told from its columns: plain text, a conversation, or token ids."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from teachercache.errors import TeacherCacheError
from teachercache.text.chat.messages import (
    Conversation,
    MalformedError,
    Message,
    is_whole,
    parse_json,
    parse_messages,
    parse_tools,
)
from teachercache.text.readers.formats import format_of
from teachercache.text.readers.tables import Row, Source, is_lines, read_rows, read_whole
from teachercache.text.text_options import TextOptions

MESSAGES = ("messages", "conversations", "conversation")
CONTEXT = ("system", "system_prompt", "input", "history", "tools", "functions")  # these add to a prompt
_MASKS = ("labels", "completion_mask", "assistant_masks", "attention_mask")
_COLUMNS = (
    *MESSAGES,
    *CONTEXT,
    "instruction",
    "question",
    "output",
    "reasoning",
    "finish_reason",
    "input_ids",
    *_MASKS,
)
_COLUMN_FIX = (
    "Name the column with --text-column or --messages-column, or two with --prompt-column and --completion-column, "
    "and delete any title above the header."
)


class TokenIds(NamedTuple):
    ids: list[int]
    targets: list[bool]  # for each id, whether it is predicted


class Unwanted(NamedTuple):
    """A row that its file marks as not to be learnt. It is skipped and counted."""

    reason: str  # to follow a count, as in "12 marked as bad"


Content = str | Conversation | TokenIds


def as_json(content: Conversation | TokenIds) -> str:
    """All of a row's content, to hash."""
    if isinstance(content, TokenIds):
        return json.dumps(content)
    return json.dumps([[[x.as_dict(), x.trained] for x in content.messages], content.tools, content.finished])


def words_to_predict(content: Content, enough: int) -> int:
    """Count the words of a row's targets, up to `enough` in each."""
    if isinstance(content, str):
        return len(content.split(maxsplit=enough))
    if isinstance(content, TokenIds):
        return len(content.ids)
    return sum(len(x.content.split(maxsplit=enough)) + enough * len(x.calls) for x in content.messages if x.is_target)


class FormReader:
    """Reads the content of each row. It also notes what it met, for the defaults and for the user."""

    def __init__(self, options: TextOptions) -> None:
        named = [options.text_column, options.messages_column, options.prompt_column or options.completion_column]
        if sum(map(bool, named)) > 1:
            raise TeacherCacheError(
                "Give --text-column, or --messages-column, or --prompt-column and --completion-column, but only one."
            )
        self._options = options
        self._named = any(named)
        self._text, self._prompt = options.text_column or "text", options.prompt_column or "prompt"
        self._completion = options.completion_column or "completion"
        self._seen: dict[str, None] = {}
        self._used: set[str | None] = set()

    @property
    def unread(self) -> list[str]:
        """The columns that had no part in any content."""
        return [name for name in self._seen if name not in self._used and name.strip()]

    def read(self, source: Source) -> Iterator[tuple[Row, Content | Unwanted | MalformedError]]:
        return ((row, self.content(row)) for row in self.rows(source))

    def rows(self, source: Source) -> Iterator[Row]:
        """A source's rows. This is cheap beside `content`, so a second reading parses only the rows that it wants."""
        options = self._options
        if options.whole_files and is_lines(source) and isinstance(source, Path):
            return iter([Row(source, "line", 1, {"text": read_whole(source, options.encoding)})])
        columns = [self._text, self._prompt, self._completion]
        if not options.text_column:
            columns += [options.messages_column, *CONTEXT] if options.messages_column else _COLUMNS
        return read_rows(source, columns, options.encoding)

    def content(self, row: Row) -> Content | Unwanted | MalformedError:
        if is_lines(row.source):
            return row.cells["text"]
        if len(self._seen) < 100:
            self._seen.update(dict.fromkeys(row.cells))
        try:
            return self._content(row)
        except MalformedError as error:
            return error

    def prompt(self, row: Row) -> Conversation | MalformedError:
        """The conversation up to its last answer, and without it. An empty row gives no messages."""
        options = self._options
        named = options.prompt_column or options.messages_column or options.text_column
        columns = [named] if named else [*MESSAGES, "instruction", "prompt", "question", "text"]
        if is_lines(row.source):
            columns = ["text"]
        if not any(map(row.find, columns)):
            row.text(named or "instruction", "Name the column with --prompt-column.")  # raises, and lists the columns
        cells = Cells(row, self._used)
        column = next(filter(cells.has, columns), None)
        if column is None:
            return Conversation(())
        try:
            is_chat = column in (*MESSAGES, options.messages_column)
            messages = cells.messages(column) if is_chat else cells.prompt(column)
            while messages and messages[-1].role == "assistant":
                messages.pop()
            if not any(message.content.strip() for message in messages):
                return Conversation(())
            return cells.conversation(messages)
        except MalformedError as error:
            return error

    def _content(self, row: Row) -> Content:
        options, cells = self._options, Cells(row, self._used)
        if options.prompt_column or options.completion_column:
            return self._pair(cells, self._prompt, self._completion)
        if options.messages_column:
            if not row.find(options.messages_column):
                row.text(options.messages_column, _COLUMN_FIX)  # raises, and lists the columns
            return self._conversation(cells, cells.messages(options.messages_column))
        if not self._named and not cells.has(self._text):
            if cells.has(self._completion) and row.find(self._prompt):
                return self._pair(cells, self._prompt, self._completion)
            if column := next(filter(cells.has, MESSAGES), None):
                return self._conversation(cells, cells.messages(column))
            if cells.has("input_ids"):
                return _token_ids(cells)
            if row.find("instruction") and row.find("output"):
                return self._pair(cells, "instruction", "output")
            if any(map(row.find, (*MESSAGES, "input_ids"))):
                return ""
        if not self._named and not row.find(self._text) and row.find(self._completion):
            return self._pair(cells, self._prompt, self._completion)
        return cells.text(self._text)

    def _pair(self, cells: "Cells", prompt: str, completion: str) -> Conversation:
        asked, answers = cells.prompt(prompt), cells.messages(completion, "assistant")
        if asked and answers and asked[-1].role == answers[0].role == "assistant":
            raise MalformedError("its prompt ends inside the answer that its completion goes on with, so join the two")
        if len(answers) == 1 and isinstance(reasoning := cells.get("reasoning"), str) and reasoning:
            answers = [replace(answers[0], reasoning=reasoning)]
        return self._checked(cells, [*(replace(message, trained=False) for message in asked), *answers])

    def _conversation(self, cells: "Cells", messages: list[Message]) -> Conversation:
        return self._checked(cells, messages)

    @staticmethod
    def _checked(cells: "Cells", messages: list[Message]) -> Conversation:
        conversation = replace(cells.conversation(messages), finished=is_whole(cells.get("finish_reason")))
        if messages and not any(message.role == "assistant" for message in conversation.messages[1:]):
            raise MalformedError("the conversation has no assistant turn that answers a message")
        return conversation


class Cells:
    """One row's cells as parts of a conversation. The name of each column that is read is added to `used`."""

    def __init__(self, row: Row, used: set[str | None]) -> None:
        self._row, self._used = row, used

    def has(self, column: str) -> bool:
        return (name := self._row.find(column)) is not None and self._row.cells[name] not in (None, "", [])

    def get(self, column: str) -> Any:
        self._used.add(name := self._row.find(column))
        value, source = None if name is None else self._row.cells[name], self._row.source
        return value if isinstance(source, Path) and "json" in format_of(source) else _without_nulls(value)

    def text(self, column: str) -> str:
        self._used.add(self._row.find(column))
        return self._row.text(column, _COLUMN_FIX)

    def messages(self, column: str, role: str | None = None) -> list[Message]:
        """A column's messages. With a `role`, it may also hold the text of one."""
        value = self.get(column)
        if role and not isinstance(value, list):
            value = self.text(column)
        return parse_messages(value, column, role) if role or value else []

    def prompt(self, column: str) -> list[Message]:
        """A prompt's messages. Alpaca's `instruction` has its `history` before it and its `input` after it."""
        if column.casefold() != "instruction" or isinstance(self.get(column), list):
            return self.messages(column, "user")
        more, history = self.text("input") if self.has("input") else "", self.get("history") or []
        history = parse_json(history, "'history'") if isinstance(history, str) else history
        if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            raise MalformedError("'history' is not a list of pairs of a question and its answer")
        turns = [
            {"role": role, "content": x}
            for pair in history
            for role, x in zip(("user", "assistant"), pair, strict=True)
        ]
        question = "\n\n".join(filter(str.strip, [self.text(column), more]))
        return [*parse_messages(turns, "history"), Message("user", question)]

    def conversation(self, messages: list[Message]) -> Conversation:
        """These messages with the row's system prompt and its tools."""
        system = next((self.text(column) for column in ("system", "system_prompt") if self.has(column)), "")
        if system.strip() and messages and not (messages[0].role == "system" and messages[0].content == system):
            if messages[0].role == "system":
                raise MalformedError("it has one system prompt in a column and another as its first message")
            messages = [Message("system", system), *messages]
        conversation = Conversation(tuple(messages), parse_tools(self.get("tools") or self.get("functions")))
        try:
            json.dumps([conversation.tools, *map(Message.as_dict, messages)], ensure_ascii=False).encode()
        except (UnicodeError, TypeError):
            raise MalformedError("it holds half of a surrogate pair, or a value that JSON cannot") from None
        return conversation


def _token_ids(cells: Cells) -> TokenIds:
    """Read ids as Hugging Face's trainers do: labels are not shifted, -100 is no target, and padding is dropped."""
    lists = {name: cells.get(name) for name in ("input_ids", *_MASKS) if cells.has(name)}
    lists = {name: parse_json(x, repr(name)) if isinstance(x, str) else x for name, x in lists.items()}
    ids = lists["input_ids"]
    for name, values in lists.items():
        if not isinstance(values, list) or not all(isinstance(x, int) for x in values) or len(values) != len(ids):
            raise MalformedError(f"{name!r} is not a list of integers, one for each token")
    labels, real = lists.pop("labels", ids), lists.get("attention_mask", [1] * len(ids))
    if not all(0 <= token < 2**31 for token in ids):
        raise MalformedError("'input_ids' holds a number that is no token's id")
    if any(label not in (token, -100) for token, label in zip(ids, labels, strict=True)):
        raise MalformedError("each of its 'labels' must be the input id at the same place, not shifted, or -100")
    masks = [values for name, values in lists.items() if name != "input_ids"]
    kept = [i for i in range(len(ids)) if real[i]]
    return TokenIds([ids[i] for i in kept], [labels[i] != -100 and all(mask[i] for mask in masks) for i in kept])


def _without_nulls(value: Any) -> Any:
    """Drop the nulls with which Parquet and Arrow fill each key that only other rows have."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
