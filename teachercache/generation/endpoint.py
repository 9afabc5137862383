"""Answers from an OpenAI-compatible endpoint."""

import re
from collections import deque
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from typing import Any
from urllib.parse import urlsplit

from teachercache.errors import TeacherCacheError
from teachercache.generation.generate_options import GenerateConfig
from teachercache.generation.prompts import Prompt, Reply
from teachercache.model.served.connection import MISSHAPEN, Connection
from teachercache.runtime.draws import Use, draw
from teachercache.text.chat.messages import Message, call_markup, stringified
from teachercache.text.chat.reasoning import split_reasoning
from teachercache.text.text_options import parse_variable

_LENGTHS = ("max_tokens", "max_completion_tokens")


class Endpoint:
    def __init__(self, model: str, config: GenerateConfig) -> None:
        self._connection = Connection(config, "The answers so far are kept, and the same command goes on from them.")
        if config.chat_template:
            raise TeacherCacheError("A server applies its own chat template. Leave out --chat-template.")
        self._model, self._config = model, config
        self._omitted = set(config.omit_field or ())
        self._added = dict(parse_variable(each, "--add-field") for each in config.add_field or ())
        # OpenAI's newer models refuse max_tokens, and Ollama knows nothing else.
        length = _LENGTHS[urlsplit(self._connection.url).hostname == "api.openai.com"]
        self._fields: dict[str, Any] = {"top_p": config.top_p, "temperature": config.temperature}
        self._fields[length] = config.max_new_tokens
        if config.template_var:  # as vLLM, SGLang and llama.cpp take them
            self._fields["chat_template_kwargs"] = dict(map(parse_variable, config.template_var))
        if unknown := sorted(self._omitted - {*(optional := ["seed", *self._fields, "tools"])}):
            raise TeacherCacheError(f"--omit-field {unknown[0]}: choose one of {', '.join(optional)}.")
        if fixed := sorted(self._added.keys() & {"model", "messages", "stream", "n"}):
            raise TeacherCacheError(
                f"--add-field {fixed[0]}: each prompt gets one whole answer of --model. Leave it out."
            )
        self.identity = [model]  # a server may move between two calls

    def check(self, prompts: Mapping[int, Prompt]) -> None:
        """Do nothing: only the server knows which prompts fit its model."""

    def answer(self, prompts: Mapping[int, Prompt], done: set[int]) -> Generator[dict[int, Reply], None, None]:
        keys = [key for key in prompts if key not in done]
        with closing(self._connection.each(lambda key: self._ask(key, prompts[key]), keys)) as replies:
            yield from ({key: reply} for key, reply in replies)

    def _ask(self, key: int, prompt: Prompt) -> Reply:
        fields = {"seed": int(draw(Use.GENERATION, self._config.seed, key)[0] >> 33)} | self._fields
        fields |= {"tools": list(prompt.asked.tools)} if prompt.asked.tools else {}
        fields = {name: value for name, value in fields.items() if name not in self._omitted} | self._added
        body = {"model": self._model, "messages": _in_openai_form(prompt.asked.messages)} | fields
        reply = self._connection.ask(
            "/chat/completions", body, prompt.place, lambda status, text: self._advice(status, text, fields)
        )
        try:
            return _reply(reply["choices"][0])
        except MISSHAPEN:
            said = reply.get("error") if isinstance(reply, dict) else None  # gateways send some with the status 200
            cause = f"gave no chat completion for {prompt.place}" + (f" ({said})" if said else "")
            raise self._connection.fault(cause, "Fix that." if said else "Check that the URL ends in /v1.") from None

    def _advice(self, status: int, text: str, fields: Mapping[str, Any]) -> str | None:
        """The fix for a refusal. Servers word theirs in many ways, but all name the field that they refuse."""
        if status == 404:
            return "Check the model's name, and that the URL ends in /v1."
        blamed = re.search(r'"param":\s*"(\w+)"', text)
        text = blamed[1] if blamed and blamed[1] in fields else text
        named = [name for name in fields if re.search(rf"\b{name}\b", text)] if status in (400, 422) else []
        if not named:
            return None
        name = min(named, key=self._config.model_fields_set.__contains__)  # rather one that the user did not set
        if name in self._added:
            return f"Change or leave out --add-field {name}."
        if name not in _LENGTHS:
            return f"If it does not take {name}, pass --omit-field {name}."
        other = f"{_LENGTHS[name == _LENGTHS[0]]}={fields[name]}"
        return f"If it does not take {name}, pass --omit-field {name} --add-field {other}. Or lower --max-new-tokens."


def _in_openai_form(messages: Sequence[Message]) -> list[Any]:
    """Messages as the API takes them: arguments as JSON text, and each tool's result with the id of its call."""
    result, unanswered = [], deque[str]()
    for number, message in enumerate(messages):
        fields = {"role": message.role, "content": message.content, **message.extra}
        if message.calls:
            fields["tool_calls"] = [
                {"id": f"call{number:03d}{i:02d}"} | stringified(x) for i, x in enumerate(message.calls)
            ]
            unanswered = deque(call["id"] for call in fields["tool_calls"])
        elif message.role == "tool" and unanswered:
            fields.setdefault("tool_call_id", unanswered.popleft())
        result.append(fields)
    return result


def _reply(choice: dict[str, Any]) -> Reply:
    message = choice["message"]
    if isinstance(content := message.get("content") or "", list):
        content = "".join(part["text"] for part in content if part["type"] == "text")
    reasoning, text = split_reasoning(content)
    reasoning = message.get("reasoning_content") or message.get("reasoning") or reasoning
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    text = "\n".join(filter(None, [text, *(call_markup(each["name"], each["arguments"]) for each in functions)]))
    ending = "refusal" if message.get("refusal") else choice.get("finish_reason") or ""
    text, reasoning, ending = (x.encode(errors="replace").decode() for x in (text, reasoning, ending))
    return Reply(text, reasoning, ending or None)
