"""JSON requests to a server, through OpenAI's client, which retries with backoff and obeys Retry-After."""

import os
import threading
import time
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any, TypeVar

import openai

from teachercache.errors import ServerError, TeacherCacheError, gist
from teachercache.model.served.endpoint_options import EndpointOptions

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
Advice = Callable[[int, str], str | None]  # the fix for a refusal, given its status and its text
MISSHAPEN = (AttributeError, LookupError, TypeError, ValueError, OverflowError)  # what reading other JSON raises


class Connection:
    def __init__(self, options: EndpointOptions, again: str) -> None:
        """`again` ends each error, and says what the same command would do."""
        url, self._options, self._again = options.endpoint or "", options, again
        if not url.startswith(("http://", "https://")) or "@" in url or "?" in url:
            raise TeacherCacheError(
                f"--endpoint must be a base URL such as http://localhost:8000/v1. Put a key in ${options.api_key_env}."
            )
        self.url = url.rstrip("/").removesuffix("/completions").removesuffix("/chat")
        self._key = os.environ.get(options.api_key_env, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise TeacherCacheError(f"${options.api_key_env} holds characters that no key has. Set it again.")
        self._client = openai.OpenAI(
            base_url=self.url,
            api_key=self._key or "none",  # local servers want no key, and the client wants one
            max_retries=options.retries,
            http_client=openai.DefaultHttpxClient(event_hooks={"request": [self._pace]}),
        )
        self._turn, self._next_start = threading.Lock(), 0.0

    def ask(self, url: str, body: dict[str, Any] | None, what: str, advice: Advice) -> Any:
        """POST a body, or GET without one. Gives the reply's JSON, or its text if it is none."""
        try:
            if body is None:
                return self._client.get(url, cast_to=object)
            return self._client.post(url, body=body, cast_to=object)
        except openai.APIStatusError as error:
            usual = {
                401: f"Set ${self._options.api_key_env} to its key.",
                429: "Check your quota, or lower --concurrency or --requests-per-minute.",
            }
            fix = usual.get(error.status_code) or advice(error.status_code, error.response.text) or "Fix that."
            raise self.fault(f"refused {what} ({gist(error)})", fix) from None
        except openai.APIConnectionError as error:
            raise self.fault(f"cannot be reached ({gist(error)})", "Check the URL, and that the server runs.") from None
        except ValueError as error:  # a URL that is none, or JSON that is cut short
            raise self.fault(f"gave no reply to {what} ({gist(error)})", "Check the URL.") from None

    def fault(self, cause: str, fix: str) -> ServerError:
        cause, fix = (x.replace(self._key, "[key]") if self._key else x for x in (cause, fix))  # a server may quote it
        return ServerError(f"{self.url} {cause[:600]}. {fix} {self._again}")

    def each(
        self, work: Callable[[_Item], _Result], items: Iterable[_Item]
    ) -> Generator[tuple[_Item, _Result], None, None]:
        """Yield each item with its result as that arrives. After an error none starts, but those in flight finish."""
        faults: list[TeacherCacheError] = []

        def attempt(item: _Item) -> list[tuple[_Item, _Result]]:
            try:
                return [] if faults else [(item, work(item))]
            except TeacherCacheError as error:
                faults.append(error)
                return []

        pool = ThreadPoolExecutor(self._options.concurrency)
        try:
            for future in as_completed([pool.submit(attempt, item) for item in items]):
                yield from future.result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        if faults:
            raise faults[0]

    def _pace(self, _: object) -> None:
        """Wait until the rate limit allows a request. It runs before every HTTP request, so retries count too."""
        if rate := self._options.requests_per_minute:
            with self._turn:
                time.sleep(max(self._next_start - time.monotonic(), 0))
                self._next_start = time.monotonic() + 60 / rate
