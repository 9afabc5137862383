"""What a row holds, told from its columns: plain text, a conversation, or token ids."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from teachercache.errors import TeacherCacheError
from teachercache.text.chat import messages as chat
from teachercache.text.chat.messages import Conversation, MalformedError, Message, as_text, first, parse_messages
from teachercache.text.readers.formats import fold, format_of
from teachercache.text.readers.tables import Row, Source, is_lines, read_rows, read_whole
from teachercache.text.text_options import TextOptions

MESSAGES = ("messages", "conversations", "conversation", "contents")
_CHOSEN = ("chosen", "chosen_response", "chosen_messages", "preferred_output")
_TURNS = ("completion", *_CHOSEN, "output", "response", "response_body", "modeloutput", "generated_solution")
_MASKS = ("labels", "completion_mask", "assistant_masks", "loss_mask", "attention_mask")
# The names of each kind of column. Of several in one row, the first that is filled counts.
_KINDS = {
    "text": ("text",),
    "messages": MESSAGES,
    "prompt": ("instruction", "prompt", "question", "query", "problem", "request", "input", "inputs"),
    "answer": (*_TURNS, "solution", "answer", "answers", "answerKey", "target", "targets", "assistant", "result"),
    "request": ("request", "request_body", "body", "params", "modelInput", "input"),
    "rejected": ("rejected", "rejected_response"),
    "system": ("system", "system_prompt", "system_message", "system_instruction", "systemInstruction"),
    "addition": ("input", "context", "passage", "question", "query"),
    "choices": ("choices", "options"),
    "tools": ("tools", "functions"),
    "reasoning": ("reasoning", "reasoning_content"),
    "mark": (*chat.WEIGHTS, *chat.MASKS),
    "ending": chat.ENDINGS,
    **{name: (name,) for name in ("history", "label", "error", "segments", "input_ids", *_MASKS)},
}
# Names that come first in their kind beside another column. Alone, most of them mean other things.
_BESIDE = {
    "completion": ("prompt", ["prompt"]),
    "assistant": ("prompt", ["user", "human"]),
    "input": ("system", ["instructions"]),
}
_EMPTY: tuple[object, ...] = (None, "", [])
_ENCODER = json.JSONEncoder(check_circular=False, default=str)
_COLUMN_FIX = (
    "Name the column with --text-column or --messages-column, or two with --prompt-column and --completion-column, "
    "and delete any title above the header."
)
_TASK_FIX = (
    "Name a column of answers with --completion-column. Or have the teacher answer, with its prompt in a file:\n"
    "  tc distil TEACHER inputs.csv --system prompt.txt --student MODEL --out student"
)


class TokenIds(NamedTuple):
    ids: list[int]
    targets: list[bool]  # for each id, whether it is predicted


class Unwanted(NamedTuple):
    """A row that its file marks as not to be learnt. It is skipped and counted."""

    reason: str  # to follow a count, as in "12 marked as bad"


Content = str | Conversation | TokenIds
_MARKED = Unwanted("marked as not to be learnt")


def as_json(content: Conversation | TokenIds) -> str:
    """All of a row's content, to hash. Caches store the hash, so this text must not change."""
    if isinstance(content, TokenIds):
        return json.dumps(content)
    turns = [
        _ENCODER.encode([x.as_dict(), x.trained, *x.parts])
        if x.calls or x.reasoning or x.extra or x.parts  # the others are most, and are written faster by hand
        else f'[{{"role": "{x.role}", "content": {_ENCODER.encode(x.content)}}}, {"true" if x.trained else "false"}]'
        for x in content.messages
    ]
    return f"[[{', '.join(turns)}], {_ENCODER.encode(content.tools) if content.tools else '[]'}, true]"


def words_to_predict(content: Content, enough: int) -> int:
    """Count the words of a row's targets, up to `enough` in each."""
    if isinstance(content, str):
        return len(content.split(maxsplit=enough))
    if isinstance(content, TokenIds):
        return len(content.ids)
    words = 0
    for message in content.messages:
        if message.role == "assistant" and message.is_target:
            words += len(message.content.split(None, enough)) + enough * len(message.calls)
    return words


class FormReader:
    """Reads the content or the prompt of each row, and notes which columns had a part in them."""

    def __init__(self, options: TextOptions) -> None:
        pair = options.prompt_column or options.completion_column
        if sum(map(bool, [options.text_column, options.messages_column, pair])) > 1:
            raise TeacherCacheError(
                "Give --text-column, or --messages-column, or --prompt-column and --completion-column, but only one."
            )
        self._options = options
        self._kinds = dict(_KINDS)
        named = {
            "text": options.text_column,
            "messages": options.messages_column,
            "prompt": options.prompt_column,
            "answer": options.completion_column,
        }
        self._named = {kind: name for kind, name in named.items() if name}
        if options.text_column:
            self._kinds = {"mark": _KINDS["mark"]}
        elif options.messages_column or pair:
            self._kinds |= dict.fromkeys(["text", "messages", "request", "segments", "input_ids"], ())
        if options.messages_column not in (None, *MESSAGES):  # it may be the rejected one, which `chosen` must not end
            self._kinds["answer"] = ()
        self._kinds |= {kind: (name,) for kind, name in self._named.items()}
        self._columns = lru_cache(256)(self._find_columns)
        self._seen: dict[str, None] = {}
        self._used: set[str] = set()

    @property
    def unread(self) -> list[str]:
        """The columns that had no part in any content."""
        return [name for name in self._seen if name not in self._used and name.strip()]

    def read(self, source: Source) -> Iterator[tuple[Row, Content | Unwanted | MalformedError]]:
        return ((row, self.content(row)) for row in self.rows(source))

    def other_cells(self, row: Row) -> dict[str, Any]:
        """The cells that no reader would take for a part of a conversation, such as an id."""
        columns = self._columns(tuple(row.cells))
        judges = "answer" in columns or "messages" in columns  # a label is then of that answer, and not of the prompt
        known = {name for kind, names in columns.items() for name in names if judges or kind != "label"}
        return {name: value for name, value in row.cells.items() if name not in known and name.strip()}

    def rows(self, source: Source, *others: str) -> Iterator[Row]:
        """A source's rows. This is cheap beside `content`, so a second reading parses only the rows that it wants."""
        options = self._options
        if options.whole_files and is_lines(source) and isinstance(source, Path):
            return iter([Row(source, "line", 1, {"text": read_whole(source, options.encoding)})])
        columns = [name for names in (*self._kinds.values(), *(x for _, x in _BESIDE.values())) for name in names]
        return read_rows(source, [*columns, *others], options.encoding)

    def content(self, row: Row) -> Content | Unwanted | MalformedError:
        if is_lines(row.source):
            return row.cells["text"]
        try:
            cells = self._cells(row)
            if cells.find("mark"):
                marks = {fold(name): cells.value(name) for name in cells.columns["mark"]}
                if not chat.is_learnt(marks):
                    return _MARKED
            return _content(cells)
        except MalformedError as error:
            return error

    def prompt(self, row: Row) -> Conversation | MalformedError:
        """The conversation up to its last answer, and without it. An empty row gives no messages."""
        if is_lines(row.source):
            return Conversation.asking(row.cells["text"]) if row.cells["text"].strip() else Conversation(())
        try:
            cells = self._cells(row)
            if not any(kind in cells.columns for kind in ("messages", "prompt", "text")):
                fix = "Call the inputs' column prompt, instruction or text, or name it with --prompt-column."
                row.text("prompt", fix)  # raises, and lists the columns
            column = cells.find("prompt")
            if cells.find("text") and not cells.find("answer") and fold(column or "input") == "input":
                column = cells.find("text")  # the input then adds to it
            column = cells.conversation_column() or column
            messages = cells.messages(column) if column else []
            while messages and messages[-1].role == "assistant":
                messages.pop()
            if not any(message.content.strip() for message in messages):
                return Conversation(())
            conversation = cells.conversation(messages)
            as_text([conversation.tools, *map(Message.as_dict, messages)])  # raises where it could not be sent
            return conversation
        except MalformedError as error:
            return error

    def _find_columns(self, names: tuple[str, ...]) -> dict[str, list[str]]:
        """The columns of each kind that a row has. It runs once for each set of columns."""
        if len(self._seen) < 100:
            self._seen.update(dict.fromkeys(names))
        spelt = {fold(name): name for name in reversed(names)}
        kinds = dict(self._kinds)
        for other, (kind, more) in _BESIDE.items():
            if other in spelt and kind in kinds and kind not in self._named:
                kinds[kind] = (*more, *kinds[kind])
        found = {kind: [spelt[key] for key in map(fold, known) if key in spelt] for kind, known in kinds.items()}
        return {kind: columns for kind, columns in found.items() if columns}

    def _cells(self, row: Row) -> "_Cells":
        """A row's cells, with a logged request or a whole preferred conversation unpacked into the usual columns."""
        cells = _Cells(row, self._columns(tuple(row.cells)), self._used)
        for kind, name in self._named.items():
            if kind not in cells.columns:
                row.text(name, _COLUMN_FIX)  # raises, and lists the columns
        unpacked = cells.logged_request() or cells.whole_answer()
        if not unpacked:
            return cells
        columns = self._columns(tuple(unpacked)) | ({"messages": ["messages"]} if "messages" in unpacked else {})
        self._used.update(unpacked.keys() - row.cells.keys())
        return _Cells(Row(row.source, row.unit, row.number, unpacked), columns, self._used)


def _content(cells: "_Cells") -> Content | Unwanted:
    """A row's first form. Plain text comes last, since it is often the structured columns run together."""
    prompt = cells.find("prompt")
    answer = cells.find("answer")
    text = cells.find("text")
    if column := cells.conversation_column():
        return _answered(cells, column, answer)
    if prompt and answer:
        return _answered(cells, prompt, answer)
    segments = cells.get("segments", decode=True)
    if isinstance(segments, list) and all(isinstance(each, dict) and "label" in each for each in segments):
        parts = tuple((chat.text_of(each.get("text")), bool(each["label"])) for each in segments)
        message = Message("assistant", "".join(part for part, _ in parts), parts=parts)
        return Conversation((message,)) if any(learnt for _, learnt in parts) else _MARKED
    # Ids may be another tokenizer's, so their text is preferred unless they have a mask.
    if cells.find("input_ids") and (not text or any(isinstance(cells.get(name), list) for name in _MASKS[:-1])):
        return _token_ids(cells)
    if text and cells.find("system"):  # so the text is an input
        prompt = text
        if answer:
            return _answered(cells, text, answer)
    elif text:
        return cells.text(text)
    if prompt and "answer" not in cells.columns and not cells.find("rejected"):
        raise TeacherCacheError(f"{cells.place}: its {prompt!r} has no answer beside it. {_TASK_FIX}")
    if cells.find("rejected") and not answer:
        return _MARKED
    if "prompt" in cells.columns and "answer" in cells.columns:
        return _answered(cells, prompt or cells.columns["prompt"][0], answer or cells.columns["answer"][0])
    if any(kind in cells.columns for kind in ("text", "messages", "input_ids", "segments")):
        return ""
    missing = "completion" if "prompt" in cells.columns else "prompt" if "answer" in cells.columns else "text"
    return cells.text(missing)  # raises, and lists the columns


def _answered(cells: "_Cells", column: str, answer: str | None) -> Content | Unwanted:
    """The conversation in a `column`, with the `answer` column as its last turn unless it has that already."""
    messages = cells.messages(column)
    is_prompt = column not in cells.columns.get("messages", ())
    mask = [0] * len(messages) if is_prompt else cells.get("loss_mask", decode=True)
    if isinstance(mask, list) and len(mask) == len(messages):  # one of another length is for token ids
        for message, learnt in zip(messages, mask, strict=True):
            message.trained &= bool(learnt)
    if answer and fold(answer) in _CHOSEN and messages and messages[-1].role == "assistant" and not is_prompt:
        messages.pop()
    answers: list[Message] = []
    ending = cells.get("ending")
    # An agent's transcript may end with a tool's output, and have a `result` or a `solution` that is no turn of it.
    roles = [message.role for message in messages]
    is_open = "assistant" not in roles or (roles[-1] != "assistant" and fold(answer or "") in _TURNS)
    if answer and (is_prompt or is_open):
        answers, own_ending = cells.answer(answer)
        ending = ending or own_ending
        if messages and answers and messages[-1].role == answers[0].role == "assistant":
            raise MalformedError("its prompt ends inside the answer that its completion goes on with, so join the two")
        reasoning = cells.get("reasoning")
        if len(answers) == 1 and isinstance(reasoning, str):
            answers[0].reasoning = as_text(reasoning)
    messages += answers
    last = messages[-1] if messages else Message("assistant", "")
    # Beside an answer, an `error` that is text may be mere data, as in a set for repairing code.
    if cells.find("error") and (isinstance(cells.get("error"), dict | bool) or not last.is_target):
        ending = "error" if cells.get("error") else ending
    if ending and not chat.is_whole(ending):
        return Unwanted(f"ended by {as_text(ending).lower()[:30]}")
    # KTO's label is a boolean. A name is a class, and so is a boolean that the answer repeats.
    label = str(cells.get("label")).strip().lower() if cells.find("label") else ""
    if label == "false" and last.content.strip(" .\n").lower() not in ("false", "no"):
        return Unwanted("marked as bad")
    if label == "0" and len(last.content.split(maxsplit=8)) > 8:  # a short answer names its class
        raise MalformedError("its 'label' is 0, which may be a class or mark a bad answer. Write false, or rename it")
    if len(messages) == 1 and last.is_target and not (last.calls or last.reasoning or last.parts):
        return last.content  # ms-swift writes plain text so
    conversation = cells.conversation(messages)
    trained = [message.trained for message in conversation.messages[1:] if message.role == "assistant"]
    if messages and not trained:
        raise MalformedError("the conversation has no assistant turn that answers a message")
    return conversation if any(trained) or not messages else _MARKED


class _Cells:
    """One row's cells, by the kind of their column. The name of each column that is read is added to `used`."""

    def __init__(self, row: Row, columns: dict[str, list[str]], used: set[str]) -> None:
        self.columns = columns
        self._row = row
        self._used = used
        cells = row.cells
        self._filled = {kind: x for kind, names in columns.items() for x in names[::-1] if cells[x] not in _EMPTY}
        self.find = self._filled.get  # gives the first column of a kind that is filled

    @property
    def place(self) -> str:
        return self._row.place

    def get(self, kind: str, decode: bool = False) -> Any:
        return self.value(self._filled[kind], decode) if kind in self._filled else None

    def value(self, name: str, decode: bool = False) -> Any:
        """A cell's value. To `decode` is to read JSON text, in which a CSV file or a log holds an object."""
        self._used.add(name)
        value = self._row.cells[name]
        if isinstance(value, str):
            return _decoded(value) if decode else value
        source = self._row.source
        return value if isinstance(source, Path) and "json" in format_of(source) else _without_nulls(value)

    def text(self, name: str) -> str:
        self._used.add(name)
        return self._row.text(name, _COLUMN_FIX)

    def logged_request(self) -> dict[str, Any] | None:
        """The cells of a row in which a gateway or a batch API has logged a request, and perhaps its response."""
        name = self.find("request")
        if not name or self.find("messages") or self.find("prompt") not in (None, name):
            return None
        body = self._row.cells[name] if fold(name) == "input" else _decoded(self._row.cells[name])
        if not isinstance(body, dict):
            return None
        body = _without_nulls(body)
        body = _decoded(body.get("body", body))
        asked = first(body, "messages", "contents", "input", "prompt") if isinstance(body, dict) else None
        if asked is None:
            return None
        self._used.add(name)
        cells = {key: self.value(key, decode=True) for key in self.columns.get("answer", ())} or {"response": None}
        cells |= {key: self.value(key) for kind in ("ending", "error", "label", "mark") if (key := self.find(kind))}
        system = first(body, *_KINDS["system"], "instructions")
        return cells | {"prompt": asked, "system": system, "tools": first(body, *_KINDS["tools"])}

    def whole_answer(self) -> dict[str, Any] | None:
        """The cells of a row whose preferred answer repeats the conversation."""
        name = self.find("answer")
        if not name or fold(name) not in _CHOSEN:
            return None
        chosen = self.value(name, decode=True)
        if isinstance(chosen, str) and chosen.startswith("\n\nHuman:"):  # as in Anthropic's HH-RLHF
            turns = re.split(r"\n\n(Human|Assistant): ?", chosen)
            chosen = [{"role": role, "content": text} for role, text in zip(turns[1::2], turns[2::2], strict=True)]
        if not isinstance(chosen, list) or not any(x.role == "user" for x in parse_messages(chosen, name)):
            return None
        dropped = [key for kind in ("prompt", "answer", "messages") for key in self.columns.get(kind, ())]
        return {key: value for key, value in self._row.cells.items() if key not in dropped} | {"messages": chosen}

    def conversation_column(self) -> str | None:
        name = self.find("messages")
        if not name or (self.find("prompt") and fold(self.find("answer") or "") == "completion"):
            return None
        is_list = isinstance(self._row.cells[name], list) or str(self._row.cells[name]).lstrip().startswith("[")
        return name if is_list or not self.find("text") else None  # beside text, it may be a conversation's id

    def messages(self, name: str) -> list[Message]:
        """A conversation's messages, or a prompt's: its history, then the question with the columns that add to it."""
        value = self.value(name)
        if isinstance(value, list) or name in self.columns.get("messages", ()):
            if fold(name) == "instruction" and (beside := self.find("addition") or self.find("history")):
                raise MalformedError(f"its {name!r} is a list, which {beside!r} cannot be added to. Write it as text")
            return parse_messages(value, name)
        question = self.text(name)
        for other in self.columns.get("addition", ()):
            more = self._row.cells[other]
            if more in _EMPTY or other in (name, self.find("answer")):
                continue
            if fold(other) == "context" and isinstance(more, list) and isinstance(more[0], int):  # Ollama's token ids
                continue
            more = as_text(self.value(other))
            # A prompt is often made from the other columns. An instruction never is.
            if fold(name) == "instruction" or (more not in question and fold(other) not in ("question", "query")):
                question = "\n\n".join(filter(str.strip, [question, more]))
        choices = self._choices() if self.find("choices") else {}
        if choices and not all(text in question for text in choices.values()):
            question += "".join(f"\n{label}. {text}" for label, text in choices.items())
        history = parse_messages(self.get("history"), "history") if self.find("history") else []
        return [*history, Message("user", question)]

    def _choices(self) -> dict[str, str]:
        """A multiple-choice question's options, by their labels."""
        choices = self.get("choices", decode=True)
        labels: Any = "ABCDEFGHIJKLMNOPQRSTUVWXYZ"
        if isinstance(choices, dict):
            labels = choices.get("label") or list(choices)
            choices = choices.get("text") or list(choices.values())
        if not isinstance(choices, list) or not isinstance(labels, str | list):
            return {}
        return {as_text(label): as_text(text) for label, text in zip(labels, choices, strict=False)}

    def answer(self, name: str) -> tuple[list[Message], Any]:
        """An answer's messages, and why it ended if its cell says so."""
        value = self.value(name, decode=fold(name) in _CHOSEN)
        if isinstance(value, str):
            return [Message("assistant", as_text(value))], None
        if isinstance(value, dict) and isinstance(value.get("text"), list):  # SQuAD's
            value = value["text"]
        if isinstance(value, list) and all(isinstance(each, str) for each in value):  # alternatives, the best first
            value = value[0] if value else None
        if isinstance(value, list):
            return parse_messages(value, name), None
        if isinstance(value, dict) and (reply := _read_response(value, name)):
            return reply
        if type(value) is int and 0 <= value < len(self._choices()):
            value = list(self._choices())[value]
        return [Message("assistant", "" if value is None else as_text(value))], None

    def conversation(self, messages: list[Message]) -> Conversation:
        """These messages with the row's system prompt and its tools."""
        system = chat.text_of(self.get("system")) if self.find("system") else ""
        if system.strip() and messages and not (messages[0].role == "system" and messages[0].content == system):
            if messages[0].role == "system":
                raise MalformedError("it has one system prompt in a column and another as its first message")
            messages = [Message("system", system), *messages]
        return Conversation(tuple(messages), chat.parse_tools(self.get("tools")) if self.find("tools") else ())


def _read_response(body: dict[str, Any], column: str) -> tuple[list[Message], Any] | None:
    """The messages and the ending in a response of OpenAI, Anthropic, Gemini or Ollama. None for any other object."""
    is_failed = body.get("type") in ("errored", "canceled", "expired") or body.get("status_code", 200) != 200
    if is_failed or body.get("error"):
        return [], "error"
    inner = _decoded(body.get("message" if body.get("type") == "succeeded" else "body"))  # a batch wraps it
    if isinstance(inner, dict):
        return _read_response(inner, column)
    if "promptFeedback" in body and not body.get("candidates"):
        return [], "content_filter"
    choices = first(body, "choices", "candidates")
    choice = choices[0] if choices and isinstance(choices, list) and isinstance(choices[0], dict) else body
    ending = first(choice, *chat.ENDINGS) or ("abort" if body.get("done") is False else None)
    if isinstance(body.get("output"), list):
        return parse_messages(body["output"], column), body.get("status")
    message = choice if first(choice, "role", "from") else choice.get("message")
    if choice is not body or "done" in body:
        message = message or first(choice, "content", "text", "response") or ""
    if message is None:
        return None
    message = message if isinstance(message, dict) else {"content": message}
    ending = "refusal" if message.get("refusal") else ending
    role = {} if "from" in message else {"role": "assistant"}
    return parse_messages([role | message], column) if chat.is_whole(ending) else [], ending


def _token_ids(cells: _Cells) -> TokenIds:
    """Read ids as Hugging Face's trainers do: labels are not shifted, -100 is no target, and padding is dropped."""
    masks = {name: cells.get(name, decode=True) for name in ("input_ids", *_MASKS) if cells.find(name)}
    ids = masks["input_ids"]
    for name, values in masks.items():
        if not isinstance(values, list) or not all(isinstance(x, int) for x in values) or len(values) != len(ids):
            raise MalformedError(f"{name!r} is not a list of integers, one for each token")
    del masks["input_ids"]
    labels = masks.pop("labels", ids)
    if not all(0 <= token < 2**31 for token in ids):
        raise MalformedError("'input_ids' holds a number that is no token's id")
    if any(label not in (token, -100) for token, label in zip(ids, labels, strict=True)):
        raise MalformedError("each of its 'labels' must be the input id at the same place, not shifted, or -100")
    kept = [i for i, real in enumerate(masks.get("attention_mask", [1] * len(ids))) if real]
    return TokenIds([ids[i] for i in kept], [labels[i] != -100 and all(x[i] for x in masks.values()) for i in kept])


def _decoded(value: Any) -> Any:
    """The object or the list that a cell holds as JSON text, or else the cell as it is."""
    if isinstance(value, str) and value.startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _without_nulls(value: Any) -> Any:
    """Drop the nulls with which Parquet and Arrow fill each key that only other rows have."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
