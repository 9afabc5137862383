"""A conversation in one form, whichever trainer's or API's it was written in."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from teachercache.errors import TeacherCacheError

# Keys that keep a row, a message or a part from being learnt: the first where they are off, the second where true.
WEIGHTS = ["weight", "sample_weight", "train", "training", "trainable", "learn", "kto_tag"]
WEIGHTS += ["loss", "loss_scale", "loss_weight", "loss_mask", "step_loss_mask"]
MASKS = ("mask", "masked")
ENDINGS = ("finish_reason", "finishReason", "stop_reason", "stopReason", "done_reason")
_WHOLE = {"", "stop", "stop_sequence", "eos", "eos_token", "end_turn", "complete", "completed", "unknown"}
_WHOLE |= {"tool_calls", "tool_call", "tool_use", "function_call"}
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "chatbot", "ai"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "tool_response", "ipython"), "tool"),
}
_CALL_MARKUP = re.compile(r"<tool_call>\s*(\{.*?\})\s*</tool_call>", re.DOTALL)
_ENCODER = json.JSONEncoder(ensure_ascii=False)  # `json.dumps` would make one at each call
_Part = tuple[str, Any, bool]  # its kind (text, reasoning, call or result), its value, and whether it is learnt


# gpt-oss writes messages into channels: analysis is its reasoning, and one "to=" a function is a tool call.
_CHANNEL = re.compile(r"(.*?)<\|channel\|>(.*?)<\|message\|>(.*?)(?:<\|end\|>|\Z)", re.DOTALL)


class MalformedError(TeacherCacheError):
    """A row that cannot be used. It gives only the cause, and whoever read the row adds the rest."""

    def at(self, place: str, fix: str = "Fix or remove the row") -> TeacherCacheError:
        return TeacherCacheError(f"{place}: {self}. {fix}.")


@dataclass(slots=True)  # a frozen one would take several times as long to make
class Message:
    role: str  # system, user, assistant or tool
    content: str
    reasoning: str = ""  # given in a field of its own
    calls: tuple[dict[str, Any], ...] = ()  # in OpenAI's form, with the arguments as an object
    extra: Mapping[str, Any] = field(default_factory=dict)  # a name or a tool call's id, for the template
    trained: bool = True  # for an assistant turn: whether it is a target
    parts: tuple[tuple[str, bool], ...] = ()  # if only some of its text is a target: each part, and whether that is

    @property
    def is_target(self) -> bool:
        return self.role == "assistant" and self.trained and bool(self.calls or self.reasoning_and_answer()[1].strip())

    def reasoning_and_answer(self) -> tuple[str, str]:
        """The two apart, also where the content starts with a <think> block."""
        if self.role != "assistant" or self.reasoning:
            return self.reasoning, self.content
        return split_think(self.content)

    def as_dict(self) -> dict[str, Any]:
        fields = {"role": self.role, "content": self.content, **self.extra}
        if self.reasoning:
            fields["reasoning_content"] = self.reasoning
        if self.calls:
            fields["tool_calls"] = list(self.calls)
        return fields


@dataclass(slots=True)
class Conversation:
    messages: tuple[Message, ...]
    tools: tuple[dict[str, Any], ...] = ()

    @classmethod
    def asking(cls, question: str) -> "Conversation":
        return cls((Message("user", question),))


def split_think(text: str, opened: bool = False) -> tuple[str, str]:
    """Split a leading <think> block from a text. A prompt may have `opened` it, and the text may end inside it."""
    if not (opened or ("<" in text and (text.lstrip().startswith("<think>") or "\n</think>\n" in text))):
        return "", text
    reasoning, _, answer = text.lstrip().removeprefix("<think>").partition("</think>")
    return reasoning.strip(), answer.lstrip()


def is_whole(finish_reason: object) -> bool:
    """Whether an answer ended of itself, in any server's words. One with no reason is taken to have."""
    return str(finish_reason or "").lower().removeprefix("finishreason.") in _WHOLE


def is_learnt(fields: Mapping[str, Any], prompt_mask: object = 0) -> bool:
    """Whether no key marks this row, message or part as not to be learnt. A CSV file has the marks as text.

    Trainers differ on whether a `mask` of 0 or of 1 hides a message, so that is told from the one that a prompt has.
    """
    for key, value in fields.items():
        if key in WEIGHTS and re.fullmatch(r"false|0|0\.0+|-[\d.]+", str(value).strip().lower()):
            return False
        if key in MASKS and str(value).lower() in ("true", "1" if key == "masked" or prompt_mask == 1 else "0"):
            return False
    return True


def parse_messages(value: Any, column: str) -> list[Message]:
    """Read a list of messages, or the JSON text of one."""
    if isinstance(value, str):
        value = parse_json(value, repr(column))
    if not isinstance(value, list):
        raise MalformedError(f"{column!r} holds {_kind(value)}, not a list of messages")
    if value and isinstance(value[0], list):  # questions with their answers, as in Alpaca's history
        value = [{"user": x[0], "assistant": x[1]} if isinstance(x, list) and len(x) == 2 else x for x in value]
    elif value and isinstance(value[0], str):  # they take turns, as in LIMA
        value = [{"role": "assistant" if i % 2 else "user", "content": text} for i, text in enumerate(value)]
    messages: list[Message] = []
    for number, fields in enumerate(value, 1):
        try:
            found = _read_message(fields, value[0])
        except MalformedError as error:
            raise MalformedError(f"message {number} of {column!r} {error}") from None
        for message in found:
            # ShareGPT and OpenAI's Responses write one turn's reasoning, text and calls as messages of their own.
            if messages and (last := messages[-1]).role == message.role == "assistant":
                if message.calls and not message.content and last.trained == message.trained:
                    message = replace(messages.pop(), calls=last.calls + message.calls)
                elif last.reasoning and last.trained and not (last.content or last.calls or message.reasoning):
                    message.reasoning = messages.pop().reasoning
            messages.append(message)
    return messages


def _read_message(fields: Any, opening: Any) -> list[Message]:
    """The messages in one entry of a list that starts with `opening`. A user's entry may hold tools' results too."""
    if not isinstance(fields, dict):
        raise MalformedError(f"is {_kind(fields)}, not an object with a role and content")
    given = fields.get("role") or fields.get("from")
    role = _ROLES.get(str(given).lower())
    content = fields.get("content") or fields.get("value")
    if role and len(fields) == 2 and isinstance(content, str):  # nearly every message, so this path is kept short
        if role == "call":
            return [Message("assistant", "", "", tuple(_read_calls(content)))]
        return [Message(role, as_text(content))]
    content = first(fields, "content", "value", "parts", "text")
    if given is None:
        exchange = [first(fields, "human", "user", "input"), first(fields, "assistant", "output")]
        if fields.get("type") in ("reasoning", "function_call", "function_call_output"):  # OpenAI's Responses
            role = "assistant"
            content = [fields]
        elif "parts" in fields:  # Gemini's may have no role
            role = "user"
        elif None not in exchange:  # ms-swift's and XTuner's
            system = [Message("system", text_of(fields["system"]))] if fields.get("system") else []
            answer = Message("assistant", text_of(exchange[1]), trained=is_learnt(fields))
            return [*system, Message("user", text_of(exchange[0])), answer]
    if role is None:
        fault = "has no role" if given is None else f"has the role {str(given)[:40]!r}"
        raise MalformedError(f"{fault}; the roles are system, user, assistant, tool")

    calls = first(fields, "tool_calls", "function_call")
    if role == "call":
        role = "assistant"
        calls = content
        content = None
    reasoning = first(fields, "reasoning_content", "reasoning", "thinking")
    if content is None and not (calls or reasoning or fields.get("refusal")):
        raise MalformedError("has no content")
    parts: list[_Part] = [("reasoning", as_text(text), learnt) for _, text, learnt in _read_parts(reasoning or None)]
    parts += _read_content(content, role, first(fields, "train_detail", "training_detail"))
    parts += [("call", call, True) for call in _read_calls(calls)]
    if role != "assistant" and any(kind in ("call", "reasoning") for kind, _, _ in parts):
        raise MalformedError("has tool calls or reasoning, which only an assistant turn can have")
    results = [value for kind, value, _ in parts if kind == "result"]
    if results and len(results) == len(parts):
        return results

    texts = tuple((value, learnt) for kind, value, learnt in parts if kind in ("reasoning", "text"))
    masked = [kind for kind, _, learnt in parts if not learnt]
    broken = fields.get("refusal") or fields.get("status") == "incomplete" or not is_whole(first(fields, *ENDINGS))
    trained = is_learnt(fields, opening.get("mask")) and fields.get("label") is not False and not broken
    message = Message(
        role,
        "".join(value for kind, value, _ in parts if kind == "text"),
        "".join(value for kind, value, _ in parts if kind == "reasoning"),
        tuple(value for kind, value, _ in parts if kind == "call"),
        {key: fields[key] for key in ("name", "tool_call_id") if fields.get(key) is not None},
        trained and not (masked and ("call" in masked or len(masked) == len(parts))),
        texts if masked else (),
    )
    return [*results, message]


def _read_content(content: Any, role: str, detail: Any) -> list[_Part]:
    """A message's parts. Axolotl's `detail` gives the ranges of its text that are learnt, with their last character."""
    if detail and isinstance(content, str):
        learnt = bytearray(len(content))
        try:
            for span in filter(is_learnt, detail):
                place = slice(span["begin_offset"], span["end_offset"] + 1)
                learnt[place] = b"\1" * len(learnt[place])
        except (AttributeError, KeyError, TypeError):
            raise MalformedError("has a train_detail that is no list of begin_offset, end_offset and train") from None
        runs = re.finditer(b"(\1+)|\0+", learnt)
        return [("text", as_text(content[run.start() : run.end()]), bool(run[1])) for run in runs]
    try:
        return _read_parts(content)
    except MalformedError:
        if role != "tool":
            raise
        return [("text", as_text(json.dumps(content, ensure_ascii=False, default=str)), True)]  # any value is a result


def _read_parts(content: Any) -> list[_Part]:
    if content is None or isinstance(content, str):
        return [("text", as_text(content), True)] if content else []
    parts: list[_Part] = []
    for part in content if isinstance(content, list) else [None]:
        if not isinstance(part, dict):
            part = {"text": part}
        kind = part.get("type")
        learnt = is_learnt(part) and kind != "refusal"
        text = first(part, "text", "value", "content", "thinking", "reasoning", "refusal")
        call = first(part, "functionCall", "function_call", "tool_call")
        result = first(part, "functionResponse", "function_response")
        if call or kind in ("tool_use", "tool_call", "function_call"):
            parts += [("call", each, learnt) for each in _read_calls(call or text or part)]
        elif isinstance(result, dict) or kind in ("tool_result", "function_call_output"):
            result = result if isinstance(result, dict) else part
            output = first(result, "content", "output", "response", "value") or ""
            names = {"name": result.get("name"), "tool_call_id": first(result, "tool_use_id", "call_id", "id")}
            parts += [("result", each, True) for each in _read_message({"role": "tool", "content": output} | names, {})]
        elif kind in ("reasoning", "thinking", "redacted_thinking") or part.get("thought"):
            parts.append(("reasoning", text_of(text or part.get("summary")), learnt))
        elif isinstance(part.get("text"), str) or (isinstance(text, str) and kind in ("text", "refusal")):
            parts.append(("text", as_text(text), learnt))
        else:
            raise MalformedError("has content that is not text, such as an image")
    return parts


def _read_calls(value: Any) -> list[dict[str, Any]]:
    if isinstance(value, str):
        value = parse_json(value, "has a tool call that") if value.strip() else None
    calls = []
    for call in value if isinstance(value, list) else [value] if value else []:
        function = (call.get("function") or call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise MalformedError("has a tool call with no name")
        arguments = first(function, "arguments", "parameters", "input", "args") or {}
        if isinstance(arguments, str):
            arguments = parse_json(arguments, "has a tool call whose 'arguments'")
        if not isinstance(arguments, dict):
            raise MalformedError(f"has a tool call whose 'arguments' is {_kind(arguments)}, not an object")
        identifier = first(call, "call_id", "id")
        body = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
        calls.append({"id": identifier} | body if identifier else body)
    return calls


def parse_tools(value: Any) -> tuple[dict[str, Any], ...]:
    """Read a list of tools or of bare functions, or the JSON text of one, into OpenAI's form."""
    if isinstance(value, str):
        value = parse_json(value, "'tools'") if value.strip() else None
    tools: list[dict[str, Any]] = []
    for tool in value if isinstance(value, list) else [value] if value else []:
        tool = parse_json(tool, "a tool") if isinstance(tool, str) else tool
        if not isinstance(tool, dict):
            raise MalformedError("'tools' is not a list of objects")
        if declared := first(tool, "functionDeclarations", "function_declarations"):  # Gemini's
            tools += parse_tools(declared)
        elif "name" in tool:
            if "input_schema" in tool:  # Anthropic's
                tool = {"parameters" if key == "input_schema" else key: each for key, each in tool.items()}
            tools.append({"type": "function", "function": tool})
        else:
            tools.append(tool)
    return tuple(tools)


def parse_json(text: str, what: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise MalformedError(f"{what} is not JSON: {text[:60]!r}") from None


def text_of(content: Any) -> str:
    """The text of a string, of a list of parts, or of an object that has such a list."""
    if isinstance(content, dict):
        content = first(content, "parts", "content") or [content]
    return "".join(value for kind, value, _ in _read_parts(content) if kind == "text")


def as_text(value: Any) -> str:
    """A string as it is, and any other value as JSON. It refuses what no tokenizer could take."""
    try:
        text = value if isinstance(value, str) else _ENCODER.encode(value)
        if not text.isascii():
            text.encode()
    except (UnicodeError, TypeError):
        raise MalformedError("has half of a surrogate pair, or a value that JSON cannot") from None
    return text


def stringified(call: dict[str, Any]) -> dict[str, Any]:
    """A tool call with its arguments as JSON text."""
    function = call["function"]
    return call | {"function": function | {"arguments": as_text(function["arguments"])}}


def call_markup(name: str, arguments: str) -> str:
    """A tool call in the text form of Hermes and Qwen, for a template or a file that has no place for one."""
    return f'<tool_call>\n{{"name": {_ENCODER.encode(name)}, "arguments": {arguments}}}\n</tool_call>'


def with_calls_parsed(message: Message) -> Message:
    """Turn the <tool_call> markup in an answer into tool calls, if all of it is well formed."""
    try:
        calls = tuple(call for text in _CALL_MARKUP.findall(message.content) for call in _read_calls(text))
    except MalformedError:
        return message
    return replace(message, content=_CALL_MARKUP.sub("", message.content).strip(), calls=calls)


def first(fields: Mapping[str, Any], *keys: str) -> Any:
    """The first of these keys' values that is not null."""
    for key in keys:
        if (value := fields.get(key)) is not None:
            return value
    return None


def _kind(value: Any) -> str:
    return {dict: "an object", list: "a list", str: "text", type(None): "null"}.get(type(value), "a number")


def split_reasoning(text: str, prompt: str = "") -> tuple[str, str]:
    """The reasoning and the answer of a text with its special tokens. The prompt may have opened a <think> block."""
    if "<|message|>" in text and (messages := _CHANNEL.findall(text)):
        reasoning = list[str]()
        answer = list[str]()
        for before, channel, content in messages:
            if function := re.search(r"to=(?:functions\.)?([\w.-]+)", before + " " + channel):
                answer.append(call_markup(function[1], content))
            else:
                (reasoning if channel.startswith("analysis") else answer).append(content)
        return "\n".join(reasoning), "\n".join(answer)
    return split_think(text, opened=prompt.rstrip().endswith("<think>"))
