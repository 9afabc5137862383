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
_TIMEOUT = openai.Timeout(3600, connect=10)  # a long answer that timed out would be paid for at each retry


class RefusedError(ServerError):
    def __init__(self, error: ServerError, status: int) -> None:
        super().__init__(str(error))
        self.status = status


class Connection:
    def __init__(self, options: EndpointOptions, again: str) -> None:
        """`again` ends each error, and says what the same command would do."""
        url = options.endpoint or ""
        if not url.startswith(("http://", "https://")) or "@" in url or "?" in url:
            raise TeacherCacheError(
                "--endpoint must be a base URL such as http://localhost:8000/v1. Give a key through --api-key-env."
            )
        self.url = url.rstrip("/").removesuffix("/completions").removesuffix("/chat")
        self.root = self.url.removesuffix("/v1")
        self._options = options
        self._again = again
        self._lock = threading.Lock()
        self._next_start = 0.0
        hooks: Any = {"request": [self._restrict_headers, self._pace], "response": [_do_not_retry_unknown_methods]}
        self._client = openai.OpenAI(
            base_url=self.url,
            api_key="none",  # or the client would read OPENAI_API_KEY
            max_retries=options.retries,
            timeout=_TIMEOUT,
            http_client=openai.DefaultHttpxClient(event_hooks=hooks),
        )
        self._origin = _origin(self._client.base_url)
        self.is_openai = self._origin == ("https", "api.openai.com", None)
        self._variable = options.api_key_env or ("OPENAI_API_KEY" if self.is_openai else "")
        self._key = os.environ.get(self._variable, "").strip()
        if options.api_key_env and not self._key:  # its value is not quoted, in case it is the key itself
            raise TeacherCacheError("--api-key-env names no variable that is set. Export the key, and give its name.")
        if not (self._key.isascii() and self._key.isprintable()):
            raise TeacherCacheError(f"${self._variable} holds characters that no key has. Set it again.")

    def ask(self, url: str, body: dict[str, Any] | None, what: str, advice: Advice = lambda *_: None) -> Any:
        """POST a body, or GET without one. Gives the reply's JSON, or its text if it is none."""
        try:
            if body is None:
                return self._client.get(url, cast_to=object)
            return self._client.post(url, body=body, cast_to=object)
        except openai.APIStatusError as error:
            status = error.status_code
            usual = {
                401: f"Set ${self._variable} to its key." if self._variable else "Give its key through --api-key-env.",
                429: "Check your quota, or lower --concurrency or --requests-per-minute.",
            }
            fix = usual.get(status) or advice(status, error.response.text) or "Fix that."
            said = error.body.get("message") if isinstance(error.body, dict) else None
            said = " ".join(str(said or error.response.text).split()).rstrip(".")
            raise RefusedError(self.fault(f"refused {what} (status {status}: {said})", fix), status) from None
        except openai.APIConnectionError as error:
            raise self.fault(f"cannot be reached ({gist(error)})", "Check the URL, and that the server runs.") from None
        except ValueError as error:  # a URL that is none, or JSON that is cut short
            raise self.fault(f"gave no reply to {what} ({gist(error)})", "Check the URL.") from None

    def fault(self, cause: str, fix: str) -> ServerError:
        if self._key:  # a server may quote it
            cause = cause.replace(self._key, "[key]")
            fix = fix.replace(self._key, "[key]")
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

    def _restrict_headers(self, request: Any) -> None:
        """Decide what a request reveals. It runs for each redirect too, which may lead to another server.

        The client adds headers from the environment, of any name, and each release may add more. So all of them go.
        """
        to_endpoint = _origin(request.url) == self._origin
        if not (to_endpoint and self.is_openai):
            request.headers.clear()
            request.headers["Host"] = request.url.netloc.decode()
            request.headers["User-Agent"] = "teachercache"
            if request.method == "POST":
                request.headers["Content-Type"] = "application/json"
                request.headers["Content-Length"] = str(len(request.read()))
        if to_endpoint and self._key:
            request.headers["Authorization"] = f"Bearer {self._key}"

    def _pace(self, _: object) -> None:
        """Wait until the rate limit allows a request. It runs before every HTTP request, so retries count too."""
        if self._options.requests_per_minute:
            with self._lock:
                time.sleep(max(self._next_start - time.monotonic(), 0))
                self._next_start = time.monotonic() + 60 / self._options.requests_per_minute


def _origin(url: Any) -> tuple[str, str, int | None]:
    return url.scheme, url.host, url.port  # the scheme's own port is None


def _do_not_retry_unknown_methods(response: Any) -> None:
    if response.status_code == 501:
        response.headers["x-should-retry"] = "false"
