"""Answers from an OpenAI-compatible endpoint. OpenAI's client retries with backoff, and obeys Retry-After."""

import os
import threading
import time
from collections import deque
from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any
from urllib.parse import urlsplit

import openai

from teachercache.errors import TeacherCacheError, gist
from teachercache.generation.generate_options import GenerateConfig
from teachercache.generation.prompts import Prompt, Reply
from teachercache.runtime.draws import Use, draw
from teachercache.text.chat.messages import Message, call_markup, stringified
from teachercache.text.chat.reasoning import split_reasoning
from teachercache.text.text_options import parse_variable

_AGAIN = "The answers so far are kept, and the same command goes on from them."


class Endpoint:
    def __init__(self, model: str, url: str, config: GenerateConfig) -> None:
        if not url.startswith(("http://", "https://")) or "@" in url or "?" in url:
            raise TeacherCacheError(
                f"--endpoint must be a base URL such as http://localhost:8000/v1. Put a key in ${config.api_key_env}."
            )
        if config.chat_template:
            raise TeacherCacheError("A server applies its own chat template. Leave out --chat-template.")
        self._model, self._url, self._config = model, url.rstrip("/").removesuffix("/chat/completions"), config
        self._key = os.environ.get(config.api_key_env, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise TeacherCacheError(f"${config.api_key_env} holds characters that no key has. Set it again.")
        self._client = openai.OpenAI(
            base_url=self._url,
            api_key=self._key or "none",  # local servers want no key, and the client wants one
            max_retries=config.retries,
            http_client=openai.DefaultHttpxClient(event_hooks={"request": [self._pace]}),
        )
        # OpenAI's newer models refuse max_tokens, and Ollama knows nothing else.
        self._length = "max_completion_tokens" if urlsplit(url).hostname == "api.openai.com" else "max_tokens"
        self._turn, self._next_start = threading.Lock(), 0.0
        self.identity = [model]  # a server may move between two calls

    def check(self, prompts: Mapping[int, Prompt]) -> None:
        """Do nothing: only the server knows which prompts fit its model."""

    def answer(self, prompts: Mapping[int, Prompt], done: set[int]) -> Generator[dict[int, Reply], None, None]:
        """Yield answers as they arrive. After an error no request starts, but those in flight (paid for) finish."""
        faults: list[BaseException] = []

        def ask(key: int) -> dict[int, Reply]:
            try:
                return {} if faults else {key: self._ask(key, prompts[key])}
            except TeacherCacheError as error:
                faults.append(error)
                return {}

        pool = ThreadPoolExecutor(self._config.concurrency)
        try:
            for future in as_completed([pool.submit(ask, key) for key in prompts if key not in done]):
                yield future.result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        if faults:
            raise faults[0]

    def _ask(self, key: int, prompt: Prompt) -> Reply:
        config = self._config
        options: dict[str, Any] = {"temperature": config.temperature, "top_p": config.top_p}
        options |= {self._length: config.max_new_tokens, "seed": int(draw(Use.GENERATION, config.seed, key)[0] >> 33)}
        if prompt.asked.tools:
            options["tools"] = list(prompt.asked.tools)
        if config.template_var:  # as vLLM, SGLang and llama.cpp take them
            options["extra_body"] = {"chat_template_kwargs": dict(map(parse_variable, config.template_var))}
        try:
            messages = _in_openai_form(prompt.asked.messages)
            return _reply(
                self._client.chat.completions.create(model=self._model, messages=messages, **options).choices[0]
            )
        except openai.APIStatusError as error:
            fix = {
                401: f"Set ${config.api_key_env} to its key.",
                404: "Check the model's name, and that the URL ends in /v1.",
                429: "Check your quota, or lower --concurrency or --requests-per-minute.",
            }.get(error.status_code, "Fix that.")
            cause = f"refused {prompt.place} ({gist(error)})"
        except openai.APIConnectionError as error:
            cause, fix = f"cannot be reached ({gist(error)})", "Check the URL, and that the server runs."
        except (openai.APIError, AttributeError, LookupError, TypeError, ValueError):
            cause, fix = f"gave no chat completion for {prompt.place}", "Check that the URL ends in /v1."
        cause = cause.replace(self._key, "[key]") if self._key else cause  # a server may quote it back
        raise TeacherCacheError(f"{self._url} {cause[:600]}. {fix} {_AGAIN}")

    def _pace(self, _: object) -> None:
        """Wait until the rate limit allows a request. It runs before every HTTP request, so retries count too."""
        if rate := self._config.requests_per_minute:
            with self._turn:
                time.sleep(max(self._next_start - time.monotonic(), 0))
                self._next_start = time.monotonic() + 60 / rate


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


def _reply(choice: Any) -> Reply:
    message = choice.message
    reasoning, text = split_reasoning(message.content or "")
    reasoning = getattr(message, "reasoning_content", None) or getattr(message, "reasoning", None) or reasoning
    calls = [call_markup(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
    text, reasoning = (
        x.encode(errors="replace").decode() for x in ("\n".join(filter(None, [text, *calls])), reasoning)
    )
    return Reply(text, reasoning, "refusal" if message.refusal else choice.finish_reason)
