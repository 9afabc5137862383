"""Answers from an OpenAI-compatible endpoint."""

import json
import re
from collections import deque
from collections.abc import Generator, Mapping, Sequence
from functools import partial
from typing import Any

from teachercache.errors import TeacherCacheError
from teachercache.generation.generate_options import GenerateConfig
from teachercache.generation.prompts import REFUSED, RIVALS, Prompt, Reply
from teachercache.model.served.connection import MISSHAPEN, Connection, RefusedError
from teachercache.runtime.draws import Use, draw
from teachercache.text.chat.messages import Message, call_markup, split_reasoning, stringified
from teachercache.text.task import Task
from teachercache.text.text_options import parse_variable

_LENGTHS = ("max_tokens", "max_completion_tokens")
_PROMPT_FAULTS = (200, 400, 403, 413, 422, 451, 500)  # the statuses that one prompt can bring about

# What switches off a server's own truncation and penalties, by the owner that its list of models gives. Other servers
# get none of it, since OpenAI's API and its imitations refuse a field that they do not know.
_NO_PENALTIES = {"presence_penalty": 0, "frequency_penalty": 0}
_VLLM = {"top_k": -1, "min_p": 0, "repetition_penalty": 1}
_GGUF = {"top_k": 0, "min_p": 0, "repeat_penalty": 1} | _NO_PENALTIES
_LLAMA_CPP: dict[str, Any] = _GGUF | {"typical_p": 1, "top_n_sigma": -1, "xtc_probability": 0, "dry_multiplier": 0}
_LLAMA_CPP |= {"mirostat": 0, "dynatemp_range": 0}
# Its own order takes the top p before the temperature.
_LLAMA_CPP["samplers"] = ["penalties", "dry", "temperature", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc"]
_PLAIN_SAMPLING: dict[str, Mapping[str, Any]] = {
    "vllm": _VLLM,
    "sglang": _VLLM,
    "llamacpp": _LLAMA_CPP,
    "llama-swap": _GGUF | _VLLM,  # a proxy for either
    "organization_owner": _GGUF,  # LM Studio
    "me": _GGUF,  # llama-cpp-python
    "ollama": _GGUF,
}


class Endpoint:
    def __init__(self, model: str, config: GenerateConfig, task: Task | None = None) -> None:
        self._connection = Connection(config, "The answers so far are kept, and the same command goes on from them.")
        if config.mark:
            raise TeacherCacheError("Only a local model's answers can be marked. Leave out --mark, or --endpoint.")
        if config.chat_template:
            raise TeacherCacheError("A server applies its own chat template. Leave out --chat-template.")
        self._model = model
        self._config = config
        self._task = task or Task()
        self._omitted = set(config.omit_field or ())
        self._added = dict(parse_variable(each, "--add-field") for each in config.add_field or ())
        if fixed := sorted(self._added.keys() & {"model", "messages", "stream", "n"}):
            raise TeacherCacheError(f"--add-field {fixed[0]}: each prompt gets one answer of --model. Leave it out.")
        self._fields: dict[str, Any] = {"top_p": config.top_p, "temperature": config.temperature}
        if config.template_var:  # as vLLM, SGLang and llama.cpp take them
            self._fields["chat_template_kwargs"] = dict(map(parse_variable, config.template_var))
        chosen = {name: value for name, value in self._with_changes(self._fields).items() if name not in _LENGTHS}
        self._kind, weights = self._identify()
        self.settings = [self._connection.url, model, weights, chosen, config.seed, sorted(self._omitted - {*_LENGTHS})]
        self._fields |= _PLAIN_SAMPLING.get(self._kind, {})
        if self._kind == "tgi" and config.top_p == 1:  # it refuses 1, which is its default
            del self._fields["top_p"]
        if self._kind == "ollama" and config.template_var:
            raise TeacherCacheError("Ollama takes no --template-var. To stop its reasoning: --add-field think=false")
        optional = ["seed", *self._fields, "tools", *_LENGTHS]
        if unknown := sorted(self._omitted - {*optional}):
            raise TeacherCacheError(f"--omit-field {unknown[0]}: choose one of {', '.join(optional)}.")
        if config.max_new_tokens:  # OpenAI's newer models refuse max_tokens, and some servers know nothing else
            self._fields["max_completion_tokens" if self._connection.is_openai else "max_tokens"] = (
                config.max_new_tokens
            )
        limits = [value for name, value in self._with_changes(self._fields).items() if name in _LENGTHS]
        self.max_new_tokens = next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)
        self._wishes = _task_fields(task, self._kind) if task else {}  # each is dropped if the server refuses it
        self._refusals = 0  # since the last answer
        self._patience = 3

    def answer(self, prompts: Mapping[int, Prompt]) -> Generator[tuple[int, Reply], None, None]:
        return self._connection.each(lambda key: self._reply_or_refusal(key, prompts[key]), prompts)

    def _identify(self) -> tuple[str, list[Any]]:
        """The kind of server, and what it reveals of its weights. llama.cpp answers to any model's name."""
        try:
            cards = self._connection.ask("/models", None, "to list its models")["data"]
            named = [card for card in cards if card["id"] in (self._model, f"{self._model}:latest")]
            card = (named or cards)[0]
            kind = "tgi" if card["owned_by"] == card["id"] else card["owned_by"]
            # Ollama's names have a tag, and their owner is their namespace.
            if re.fullmatch(r"[^/]+:[^/]+" if kind == "library" else rf"(.+/)?{re.escape(kind)}/.+:.+", card["id"]):
                version = self._connection.ask(f"{self._connection.root}/api/version", None, "to give its version")
                kind = "ollama" if "version" in version else kind
            if kind not in ("tgi", *_PLAIN_SAMPLING) or not (named or len(cards) == 1):
                return kind, []
            modified = card.get("created") if kind == "ollama" else None  # the others give the time of the request
            return kind, [card["id"], card.get("root"), (card.get("meta") or {}).get("size"), modified]
        except RefusedError as error:
            if error.status == 429 or (error.status >= 500 and error.status != 501):  # it may have a list after all
                raise
        except MISSHAPEN:
            pass
        return "", []

    def _reply_or_refusal(self, key: int, prompt: Prompt) -> Reply:
        try:
            reply = self._ask(key, prompt)
            self._refusals = 0
            return reply
        except RefusedError as error:
            if error.status not in _PROMPT_FAULTS:
                raise
            self._refusals += 1
            # Servers give 400 for a wrong key, model or field too. Then a harmless prompt fails, and that ends the job.
            if self._refusals >= self._patience:
                self._patience *= 2
                self._ask(0, Prompt("Say OK.", "a test prompt"))
            return Reply("", "", REFUSED, refusal=str(error))

    def _ask(self, key: int, prompt: Prompt, limited: bool = True) -> Reply:
        fields = {"seed": int(draw(Use.GENERATION, self._config.seed, key)[0] >> 33)} | self._fields
        wishes = dict(self._wishes)
        if prompt.asked.tools:
            fields["tools"] = list(prompt.asked.tools)
        fields = {name: x for name, x in self._with_changes(fields).items() if limited or name not in _LENGTHS}
        url = "/chat/completions"
        messages = self._task.prompted(prompt.asked).messages
        body = {"model": self._model, "messages": _api_messages(messages, self._kind)} | wishes | fields
        if self._kind == "ollama":  # its OpenAI route ignores these options, and drops the turns that do not fit
            url = f"{self._connection.root}/api/chat"
            options = {name: value for name, value in fields.items() if name not in ("tools", "think", *_LENGTHS)}
            options = {"num_predict": self.max_new_tokens or -1} | options
            body = {"truncate": False, "shift": False, "stream": False, "options": options} | body
        try:
            reply = self._connection.ask(url, body, prompt.place, partial(self._advice, fields))
        except RefusedError as error:
            if unwanted := [name for name in wishes if name.removeprefix("top_") in str(error) and error.status < 500]:
                self._wishes = {name: value for name, value in self._wishes.items() if name not in unwanted}
                return self._ask(key, prompt, limited)
            # vLLM, SGLang and TGI refuse a limit that is past their context. The context is then the tighter bound.
            overflow = re.search(rf"(?=.*\b{self.max_new_tokens}\b).*(context length|`inputs` tokens)", str(error))
            if limited and overflow:
                return self._ask(key, prompt, limited=False)
            raise
        try:
            if self._kind == "ollama":
                return _parse_reply(reply["message"], reply.get("done_reason", "error"), reply.get("eval_count"))
            choice = reply["choices"][0]
            tokens = (reply.get("usage") or {}).get("completion_tokens")
            parsed = _parse_reply(choice["message"], choice.get("finish_reason"), tokens)
            steps = (choice.get("logprobs") or {}).get("content") if "logprobs" in wishes else None
            return parsed._replace(logprobs=[_rivals(step) for step in steps or ()])
        except MISSHAPEN:
            said = reply.get("error") if isinstance(reply, dict) else None  # gateways send some with the status 200
            cause = f"gave no chat completion for {prompt.place}" + (f" ({said})" if said else "")
            fix = "Fix that." if said else "Check that the URL ends in /v1."
            raise RefusedError(self._connection.fault(cause, fix), 200) from None

    def _with_changes(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in fields.items() if name not in self._omitted} | self._added

    def _advice(self, fields: Mapping[str, Any], status: int, text: str) -> str | None:
        """The fix for a refusal. Servers word theirs in many ways, but all name the field that they refuse."""
        if status == 404:
            return "Check the model's name, and that the URL ends in /v1."
        if re.search("context (length|size|window)", text):
            return "Shorten the prompt, or give the server a larger context."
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


def _task_fields(task: Task, kind: str) -> dict[str, Any]:
    """The fields that ask for log-probabilities and hold an answer to its form. Invalid answers are dropped anyway."""
    if kind == "ollama":
        return {"format": task.schema} if task.schema else {}
    fields: dict[str, Any] = {"logprobs": True, "top_logprobs": RIVALS}
    if task.schema:
        fields["response_format"] = {"type": "json_schema", "json_schema": {"name": "answer", "schema": task.schema}}
    elif task.choices and kind == "llamacpp":
        fields["grammar"] = "root ::= " + " | ".join(json.dumps(choice, ensure_ascii=False) for choice in task.choices)
    elif task.choices and kind == "vllm":
        fields["structured_outputs"] = {"choice": task.choices}
    elif task.choices and kind == "sglang":
        fields["regex"] = "|".join(map(re.escape, task.choices))
    return fields


def _rivals(step: dict[str, Any]) -> dict[str, float]:
    tokens = [step, *(step.get("top_logprobs") or ())]
    return {bytes(x.get("bytes") or x["token"].encode()).decode("latin-1"): float(x["logprob"]) for x in tokens}


def _api_messages(messages: Sequence[Message], kind: str) -> list[Any]:
    """Messages as the API takes them: each tool's result with the id of its call, and arguments as JSON text."""
    result = []
    unanswered: deque[str] = deque()
    for number, message in enumerate(messages):
        fields = {"role": message.role, "content": message.content, **message.extra}
        if message.calls:
            calls = message.calls if kind == "ollama" else map(stringified, message.calls)
            fields["tool_calls"] = [{"id": f"call{number:03d}{i:02d}"} | call for i, call in enumerate(calls)]
            unanswered = deque(call["id"] for call in fields["tool_calls"])
        elif message.role == "tool" and unanswered:
            fields.setdefault("tool_call_id", unanswered.popleft())
        result.append(fields)
    return result


def _parse_reply(message: dict[str, Any], finish_reason: str | None, tokens: int | None) -> Reply:
    content = message.get("content") or ""
    if isinstance(content, list):
        content = "".join(part["text"] for part in content if part["type"] == "text")
    reasoning, text = split_reasoning(content)
    reasoning = message.get("reasoning_content") or message.get("reasoning") or message.get("thinking") or reasoning
    for call in message.get("tool_calls") or ():
        arguments = call["function"]["arguments"]
        arguments = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        text += "\n" + call_markup(call["function"]["name"], arguments)
    ending = "refusal" if message.get("refusal") else finish_reason or ""
    # JSON can spell half of a surrogate pair, which no file can hold.
    text, reasoning, ending = (each.encode(errors="replace").decode() for each in (text, reasoning, ending))
    return Reply(text, reasoning, ending or None, int(tokens or 0) or None)
