"""The options of reaching a server."""

from teachercache.options import Options, Role, option


class EndpointOptions(Options):
    """A model on a server"""

    endpoint: str | None = option(None, "The server's base URL, as in http://localhost:8000/v1.", Role.RUNTIME)
    api_key_env: str | None = option(
        None, "The environment variable with its key. Only api.openai.com has a default, OPENAI_API_KEY.", Role.RUNTIME
    )
    concurrency: int = option(4, "The most requests in flight.", Role.RUNTIME, ge=1, le=1000)
    requests_per_minute: float | None = option(None, "Space the requests to stay under this rate.", Role.RUNTIME, gt=0)
    retries: int = option(8, "Retry up to N times after a rate limit, timeout or server error.", Role.RUNTIME, ge=0)


class ServedTeacherOptions(EndpointOptions):
    """A model on a server"""

    served_model: str | None = option(
        None, "The teacher's name on a vLLM or SGLang server, where that differs from --teacher.", Role.RUNTIME
    )
