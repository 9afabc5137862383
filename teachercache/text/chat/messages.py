"""A conversation in one form, whichever of OpenAI's, TRL's and ShareGPT's it was written in."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from teachercache.errors import TeacherCacheError

_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "function_call", "tool_call"),
    "tool": ("tool", "observation", "function", "function_response", "tool_response", "ipython"),
}
_CALL_MARKUP = re.compile(r"<tool_call>\s*(\{.*?\})\s*</tool_call>", re.DOTALL)


class MalformedError(TeacherCacheError):
    """A row that cannot be used. It gives only the cause, and whoever read the row adds the rest."""

    def at(self, place: str, fix: str = "Fix or remove the row") -> TeacherCacheError:
        return TeacherCacheError(f"{place}: {self}. {fix}.")


@dataclass(frozen=True)
class Message:
    role: str  # system, user, assistant or tool
    content: str
    reasoning: str = ""  # given in a field of its own
    calls: tuple[dict[str, Any], ...] = ()  # in OpenAI's form, with the arguments as an object
    extra: Mapping[str, Any] = field(default_factory=dict)  # a name or a tool call's id, for the template
    trained: bool = True  # for an assistant turn: whether it is a target

    @property
    def is_target(self) -> bool:
        return self.role == "assistant" and self.trained and bool(self.calls or self.reasoning_and_answer()[1].strip())

    def reasoning_and_answer(self) -> tuple[str, str]:
        """The two apart, also where the content starts with a <think> block."""
        if self.role != "assistant" or self.reasoning:
            return self.reasoning, self.content
        return split_think(self.content)

    def as_dict(self) -> dict[str, Any]:
        optional = {"reasoning_content": self.reasoning, "tool_calls": list(self.calls)}
        return {"role": self.role, "content": self.content, **self.extra} | {k: x for k, x in optional.items() if x}


@dataclass(frozen=True)
class Conversation:
    messages: tuple[Message, ...]
    tools: tuple[dict[str, Any], ...] = ()
    finished: bool = True  # False if the last answer was cut off, so that no stop token follows it

    @classmethod
    def asking(cls, question: str) -> "Conversation":
        return cls((Message("user", question),))


def split_think(text: str, opened: bool = False) -> tuple[str, str]:
    """Split a leading <think> block from a text. A prompt may have `opened` it, and the text may end inside it."""
    if not (opened or text.lstrip().startswith("<think>") or "\n</think>\n" in text):
        return "", text
    reasoning, _, answer = text.lstrip().removeprefix("<think>").partition("</think>")
    return reasoning.strip(), answer.lstrip()


def parse_messages(value: Any, column: str, role: str | None = None) -> list[Message]:
    """Read a list of messages, or the JSON text of one. With a `role`, any text is one message of that role."""
    if isinstance(value, str):
        if role:
            return [Message(role, value)]
        value = parse_json(value, repr(column))
    if not isinstance(value, list):
        raise MalformedError(f"{column!r} holds {_kind(value)}, not a list of messages")
    messages: list[Message] = []
    for number, fields in enumerate(value, 1):
        try:
            message = _message(fields)
        except MalformedError as error:
            raise MalformedError(f"message {number} of {column!r} {error}") from None
        joins = messages and (messages[-1].role, messages[-1].trained) == ("assistant", message.trained)
        if message.calls and not message.content and joins:
            last = messages.pop()  # ShareGPT writes one turn's text and each of its calls as messages
            message = replace(last, calls=last.calls + message.calls)
        messages.append(message)
    return messages


def parse_tools(value: Any) -> tuple[dict[str, Any], ...]:
    """Read a list of tools or of bare functions, or the JSON text of one, into OpenAI's form."""
    if isinstance(value, str):
        value = parse_json(value, "'tools'") if value.strip() else None
    tools = [value] if isinstance(value, dict) else value or []
    if isinstance(tools, list):
        tools = [parse_json(tool, "a tool") if isinstance(tool, str) else tool for tool in tools]
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise MalformedError("'tools' is not a list of objects")
    return tuple({"type": "function", "function": tool} if "name" in tool else tool for tool in tools)


def parse_json(text: str, what: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise MalformedError(f"{what} is not JSON: {text[:60]!r}") from None


def stringified(call: dict[str, Any]) -> dict[str, Any]:
    """A tool call with its arguments as JSON text."""
    function = call["function"]
    return call | {"function": function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}}


def call_markup(name: str, arguments: str) -> str:
    """A tool call in the text form of Hermes and Qwen, for a template or a file that has no place for one."""
    return f'<tool_call>\n{{"name": {json.dumps(name, ensure_ascii=False)}, "arguments": {arguments}}}\n</tool_call>'


def with_calls_parsed(message: Message) -> Message:
    """Turn the <tool_call> markup in an answer into tool calls, if all of it is well formed."""
    try:
        calls = tuple(_call(parse_json(text, "")) for text in _CALL_MARKUP.findall(message.content))
    except MalformedError:
        return message
    return replace(message, content=_CALL_MARKUP.sub("", message.content).strip(), calls=calls)


def call_as_text(call: dict[str, Any]) -> str:
    return call_markup(**stringified(call)["function"])


def _message(fields: Any) -> Message:
    if not isinstance(fields, dict):
        raise MalformedError(f"is {_kind(fields)}, not an object with a role and content")
    given, content = _first(fields, "role", "from"), _first(fields, "content", "value")
    role = next((role for role, names in _ROLES.items() if str(given).lower() in names), None)
    if role is None:
        fault = "has no role" if given is None else f"has the role {str(given)[:40]!r}"
        raise MalformedError(f"{fault}; the roles are {', '.join(_ROLES)}")
    calls = _first(fields, "tool_calls", "function_call")
    if str(given).lower() in ("function_call", "tool_call"):
        calls, content = content, None
    if isinstance(calls, str):
        calls = parse_json(calls, "has a tool call that") if calls.strip() else None
    calls = tuple(map(_call, calls if isinstance(calls, list) else [calls] if calls else []))
    reasoning = _first(fields, "reasoning_content", "reasoning", "thinking") or ""
    if (calls or reasoning) and role != "assistant":
        raise MalformedError("has tool calls or reasoning, which only an assistant turn can have")
    if content is None and not (calls or reasoning):
        raise MalformedError("has no content")
    extra = {key: fields[key] for key in ("name", "tool_call_id") if fields.get(key) is not None}
    trained = _first(fields, "weight", "train") not in (0, False)
    return Message(role, _text(content, role), _text(reasoning, role), calls, extra, trained)


def _text(content: Any, role: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    parts = [{"text": part} if isinstance(part, str) else part for part in content] if isinstance(content, list) else 0
    if isinstance(parts, list) and all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
        return "".join(part["text"] for part in parts)
    if role == "tool":
        return json.dumps(content, ensure_ascii=False, default=str)
    raise MalformedError("has content that is not text, such as an image")


def _call(call: Any) -> dict[str, Any]:
    function = call.get("function") or call if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise MalformedError("has a tool call with no name")
    arguments = _first(function, "arguments", "parameters") or {}
    if isinstance(arguments, str):
        arguments = parse_json(arguments, "has a tool call whose 'arguments'")
    if not isinstance(arguments, dict):
        raise MalformedError(f"has a tool call whose 'arguments' is {_kind(arguments)}, not an object")
    identifier = {"id": call["id"]} if call.get("id") else {}
    return identifier | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _first(fields: Mapping[str, Any], *keys: str) -> Any:
    return next((fields[key] for key in keys if fields.get(key) is not None), None)


def _kind(value: Any) -> str:
    return {dict: "an object", list: "a list", str: "text", type(None): "null"}.get(type(value), "a number")


def is_whole(finish_reason: object) -> bool:
    """Whether an answer ended of itself, in any server's words. One with no reason is taken to have."""
    whole = (
        "",
        "stop",
        "stop_sequence",
        "eos",
        "eos_token",
        "end_turn",
        "complete",
        "tool_calls",
        "tool_use",
        "function_call",
    )
    return str(finish_reason or "").lower() in whole
