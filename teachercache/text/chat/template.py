"""The text of a turn: the prompt that a server would send for it, and what the model would then have to write.

Few templates mark their assistant turns, and they differ in what they keep. So each is probed with made-up messages,
and every rendered turn is checked for what it lost.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any

from teachercache.errors import gist
from teachercache.text.chat.messages import Conversation, MalformedError, Message, as_text, call_markup, stringified

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

TODAY = datetime(2024, 7, 26)  # for templates that print the date, so that a corpus has the same tokens on any day
_MARK = "Zq7probe"
_OTHER_MARK = "Zq8probe"
_ASKED = {"role": "user", "content": "Hello"}
_ANSWERED = {"role": "assistant", "content": "A"}
_TOOL = {"type": "function", "function": {"name": _MARK, "description": "A", "parameters": {"properties": {}}}}


class ChatTemplate:
    """A tokenizer's template. Without one, turns are joined by `separator` and each answer ends with EOS."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, stop_ids: Sequence[int], separator: str) -> None:
        self._tokenizer = tokenizer
        self._separator = separator
        self._added = tokenizer.get_added_vocab()
        self._known_stops = [token for token, index in self._added.items() if index in stop_ids]

        system = {"role": "system", "content": _MARK}
        self._shows_tools = self._keeps([_ASKED], [_TOOL])
        self._takes_system = self._keeps([system, _ASKED])
        self._takes_later_system = self._keeps([_ASKED, _ANSWERED, system, _ASKED])
        self._takes_reasoning = self._keeps([_ASKED, _ANSWERED | {"reasoning_content": _MARK, "thinking": _MARK}])
        # It may refuse two messages of the user in a row, as the results of parallel calls may be.
        self._alternates = not self._keeps([_ASKED, {"role": "user", "content": _MARK}])
        # It takes a tool call with its arguments as objects, as JSON strings, or only as text.
        forms = (form for form in ("objects", "strings") if self._keeps([_ASKED, self._calling(_MARK, form)]))
        self._call_form = next(forms, "text")
        result = {"role": "tool", "content": _MARK, "tool_call_id": "call12345"}
        self._takes_results = self._keeps([_ASKED, self._calling("a", self._call_form), result])

    @cached_property
    def stops(self) -> list[str]:
        """The tokens that end a turn: the model's own, and the template's if it uses none of those."""
        with suppress(MalformedError):
            ending = self._render([_ASKED, {"role": "assistant", "content": _MARK}]).partition(_MARK)[2]
            if not _find(self._known_stops, ending) and (own := _find(self._added, ending)):
                return [own[0], *self._known_stops]
        return self._known_stops

    def prompt(self, conversation: Conversation) -> str:
        """What a server would send to have this conversation answered."""
        text = self._render(self._messages(conversation), conversation.tools, generation=True)
        for message in conversation.messages:
            if message.role not in ("system", "user") or message.content.strip() in text:
                continue
            # A template may trim a message, or take a command such as /think out of it.
            words = [word for word in message.content.split() if word not in ("/think", "/no_think")]
            if not any(_contains(text, " ".join(end)) for end in (words[:8], words[-8:])):
                raise MalformedError(
                    f"the chat template leaves out the {message.role} message {message.content[:40]!r}"
                )
        # A tokenizer joins a space to the word after it, so a space that we added goes with the answer.
        return text if self._tokenizer.chat_template else text.rstrip(" ")

    def answer(self, before: Conversation, prompt: str, turn: Message) -> str:
        """What the model must write after `prompt` to give this turn, up to its stop token."""
        reasoning, content = turn.reasoning_and_answer()
        answer = self._written(before, prompt, turn)
        if answer is None:  # the template rewrites earlier turns once this one is there, so take it from a short talk
            short = Conversation((Message("user", _ASKED["content"]),), before.tools)
            own = self.prompt(short)
            if prompt.endswith(own.removeprefix(self._render(self._messages(short), short.tools))):
                answer = self._written(short, own, turn)
        if answer is None and reasoning:
            raise MalformedError("the answer has reasoning, which the chat template's generation prompt switches off")
        if answer is None:
            raise MalformedError("the answer, as the chat template writes it, does not follow the generation prompt")
        stop = _find(self.stops, answer)
        answer = answer[: stop.end()] if stop else answer.rstrip() + self._next_marker("tool" if turn.calls else "user")
        written = _find(self.stops, content)
        if written and content[written.end() :].strip():
            raise MalformedError(f"the answer has the stop token {written[0]} inside it, which would end it early")
        names = Counter(call["function"]["name"] for call in turn.calls)
        kept = {
            "reasoning": _contains(answer, reasoning),
            "text": _contains(answer, content),
            "tool calls": all(answer.count(name) >= uses for name, uses in names.items()),
        }
        if lost := [part for part, present in kept.items() if not present]:
            raise MalformedError(f"the chat template would lose the {' and '.join(lost)} of the answer")
        return answer

    def _written(self, before: Conversation, prompt: str, turn: Message) -> str | None:
        """What the template writes for a turn after its prompt, with its reasoning. None if it has another prompt."""
        reasoning, _ = turn.reasoning_and_answer()
        whole = self._render([*self._messages(before), self._fields(turn, last=True)], before.tools)
        if whole.startswith(prompt):
            answer = whole[len(prompt) :]
            dropped = not _contains(answer, reasoning) and "</think>" not in prompt[-20:] + answer
            return f"<think>\n{reasoning}\n</think>\n\n{answer.lstrip()}" if dropped else answer
        start = prompt.rstrip().removesuffix("<think>")
        if start != prompt.rstrip() and whole.startswith(start):  # DeepSeek's prompt opens a block that its turns lack
            return f"{reasoning}\n</think>\n\n{whole[len(start) :].rpartition('</think>')[2].lstrip()}"
        return None

    def _messages(self, conversation: Conversation) -> list[dict[str, Any]]:
        """A conversation as this template takes it.

        Tools that it has no place for go into the system message. A system message that it has no place for joins the
        one before it, or else the next question.
        """
        messages = list(map(self._fields, conversation.messages))
        if conversation.tools and not self._shows_tools:
            system = messages.pop(0)["content"] if messages[0]["role"] == "system" else ""
            listed = "\n".join(map(as_text, conversation.tools))
            names = re.findall(r'"name": "(.*?)"', listed)
            if not all(word in system for word in (*names, "parameters")):  # Hermes's data sets list them there too
                system = f"{system}\n\nYou may call these tools:\n<tools>\n{listed}\n</tools>".lstrip()
            messages.insert(0, {"role": "system", "content": system})
        result: list[dict[str, Any]] = []
        joins = False  # whether the message before asks to be joined to this one
        for fields in messages:
            last = result[-1] if result else {"role": ""}
            moved = fields["role"] == "system" and not (self._takes_later_system if result else self._takes_system)
            if moved and last["role"] != "system":
                fields["role"] = "user"
            if last["role"] == fields["role"] and (moved or joins or (last["role"] == "user" and self._alternates)):
                last["content"] += f"\n\n{fields['content']}"
            else:
                result.append(fields)
            joins = moved and fields["role"] == "user"
        return result

    def _fields(self, message: Message, last: bool = False) -> dict[str, Any]:
        """A message as this template takes it. What it has no place for goes into the content."""
        if message.role == "tool" and not self._takes_results:
            return {"role": "user", "content": f"<tool_response>\n{message.content}\n</tool_response>"}
        fields: dict[str, Any] = {"role": message.role, "content": message.content, **message.extra}
        reasoning, answer = message.reasoning_and_answer()
        if reasoning and self._takes_reasoning:
            fields |= {"content": answer, "reasoning_content": reasoning, "thinking": reasoning}
        elif message.reasoning and last:
            fields["content"] = f"<think>\n{reasoning}\n</think>\n\n{answer}"
        return self._with_calls(fields, message.calls, self._call_form) if message.calls else fields

    @staticmethod
    def _with_calls(fields: dict[str, Any], calls: Sequence[dict[str, Any]], form: str) -> dict[str, Any]:
        if form == "text":
            markup = [call_markup(**stringified(call)["function"]) for call in calls]
            return fields | {"content": "\n".join(filter(None, [fields["content"], *markup]))}
        return fields | {"tool_calls": [stringified(call) if form == "strings" else call for call in calls]}

    def _calling(self, value: str, form: str) -> dict[str, Any]:
        call = {"id": "call12345", "type": "function", "function": {"name": "f", "arguments": {"x": value}}}
        return self._with_calls({"role": "assistant", "content": ""}, [call], form)

    def _next_marker(self, role: str) -> str:
        """The stop token of a template that ends no turn: the next role's marker if the model stops on it, or EOS."""
        with suppress(MalformedError):
            turns = [_ASKED, {"role": "assistant", "content": _MARK}, {"role": role, "content": _OTHER_MARK}]
            if stop := _find(self.stops, self._render(turns).partition(_MARK)[2].partition(_OTHER_MARK)[0]):
                return stop[0]
        return self._tokenizer.eos_token or ""

    def _keeps(self, messages: list[dict[str, Any]], tools: Sequence[dict[str, Any]] = ()) -> bool:
        with suppress(MalformedError):
            return _MARK in self._render(messages, tools)
        return False

    def _render(
        self, messages: list[dict[str, Any]], tools: Sequence[dict[str, Any]] = (), generation: bool = False
    ) -> str:
        tokenizer = self._tokenizer
        if not tokenizer.chat_template:
            ends = {"assistant": tokenizer.eos_token or self._separator}
            return "".join(message["content"] + ends.get(message["role"], self._separator) for message in messages)
        try:
            options = {"tools": list(tools) or None, "tokenize": False, "add_generation_prompt": generation}
            template = _with_fixed_date(tokenizer.get_chat_template(None, options["tools"]))
            return as_text(tokenizer.apply_chat_template(messages, chat_template=template, **options))
        except Exception as error:  # a template is a program, and can fail in any way
            raise MalformedError(f"the chat template refuses it ({gist(error)[:200]})") from None


@cache
def _with_fixed_date(template: str) -> str:
    """Replace the clock in a template. transformers lets no function of ours stand in for its `strftime_now`."""
    if "strftime_now" not in template:
        return template
    dates = {
        text: TODAY.strftime(text) for text in re.findall(r"""['"]([^'"{}\n]*%[a-zA-Z][^'"{}\n]*)['"]""", template)
    }
    clock = f"{{{{ {dates!r}.get(format, '{TODAY:%Y-%m-%d}') }}}}"
    return f"{{% macro strftime_now(format) %}}{clock}{{% endmacro -%}}\n{template}"


def _contains(text: str, part: str) -> bool:
    return part.strip() in text or " ".join(part.split()) in " ".join(text.split())


def _find(tokens: Sequence[str] | dict[str, int], text: str) -> re.Match[str] | None:
    """The first of these tokens in a text."""
    present = sorted((token for token in tokens if token.strip() and token in text), key=len, reverse=True)
    return re.search("|".join(map(re.escape, present)), text) if present else None
