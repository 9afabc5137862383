import json
import re
import threading
from contextlib import ExitStack
from pathlib import Path

import openai
import pytest

import chats
import servers
import tiny
import writers
from teachercache import CacheConfig, build_cache, sql
from teachercache.generation import GenerateConfig, generate

KEY = "dummy-key-123"
OPENAI_ENVIRONMENT = {
    "OPENAI_API_KEY": "private-key",
    "OPENAI_ADMIN_KEY": "private-admin",
    "OPENAI_ORG_ID": "private-org",
    "OPENAI_PROJECT_ID": "private-project",
    "OPENAI_CUSTOM_HEADERS": "X-Team: private-team\nUser-Agent: private-agent",
}
PROMPTS = [f"p{i}" for i in range(6)]
ANSWERS = [prompt.upper() for prompt in PROMPTS]


class Chat:
    """Answers with the prompt in capitals. `special` may give another reply to a request, or raise a Refusal."""

    def __init__(self):
        self.seen = []
        self.headers = []
        self.card = None
        self.special = lambda body: None

    @property
    def prompts(self):
        return sorted(map(prompt_of, self.seen))

    def answer(self, path, body):
        if path == "/v1/models" and self.card:
            return {"data": [self.card]}
        if path == "/api/version" and self.card["owned_by"] == "library":
            return {"version": "0.24.0"}
        if path not in ("/v1/chat/completions", "/api/chat"):
            raise servers.Refusal(501, "Unsupported method")
        self.seen.append(body | {"path": path})
        return self.special(body) or completion(prompt_of(body).upper())

    def refuse(self, prompt, status, message="No"):
        def special(body):
            if prompt in (None, prompt_of(body)):
                raise servers.Refusal(status, message)

        self.special = special


def prompt_of(body):
    return body["messages"][0]["content"]


def completion(content, finish_reason="stop", tokens=None, **message):
    choice = {"message": {"content": content, **message}, "finish_reason": finish_reason}
    return {"choices": [choice], "usage": {"completion_tokens": tokens}}


def column(name, file="out.jsonl"):
    return [json.loads(line).get(name) for line in Path(file).read_text().splitlines()]


@pytest.fixture
def start(tc, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for name, value in (OPENAI_ENVIRONMENT | {"MY_KEY": KEY}).items():
        monkeypatch.setenv(name, value)
    tiny.write_lines(Path("prompts.txt"), PROMPTS)

    def start():
        server = Chat()
        server.url = stack.enter_context(servers.serving(server))
        usual = ["--model=m", "--endpoint", server.url]
        server.ask = lambda *flags, file="prompts.txt", out="out.jsonl": tc(
            "generate", file, "--out", out, *usual, *flags
        )
        return server

    with ExitStack() as stack:
        yield start


@pytest.fixture
def server(start):
    return start()


def test_answers_come_in_order_from_requests_that_overlap(server):
    together = threading.Barrier(3, timeout=20)
    server.special = lambda body: together.wait() and None
    server.ask("--concurrency=3")
    assert column("output") == ANSWERS
    assert len({body["seed"] for body in server.seen}) == len(PROMPTS)


def test_an_unknown_server_gets_only_openais_fields_and_no_limit(server):
    server.ask()
    assert server.seen[0].keys() - {"path"} == {"model", "messages", "seed", "temperature", "top_p"}


def test_another_server_gets_nothing_of_openais_environment(server):
    assert server.ask().code == 0
    assert "private" not in str(server.headers)
    assert not any("Authorization" in headers for headers in server.headers)


def test_a_named_key_goes_to_the_endpoint_and_not_where_it_redirects(start):
    first = start()
    second = start()
    first.refuse(None, 307, f"{second.url}/chat/completions")
    first.ask("--api-key-env=MY_KEY")
    assert column("output") == ANSWERS
    assert {headers["Authorization"] for headers in first.headers} == {f"Bearer {KEY}"}
    assert KEY not in str(second.headers)
    assert "private" not in str(first.headers + second.headers)
    assert not any(KEY.encode() in content for content in tiny.contents(Path()).values())


@pytest.mark.parametrize(
    ("base", "is_openai"),
    [
        ("https://api.openai.com", True),
        ("http://api.openai.com", False),
        ("https://api.openai.com:8443", False),
        ("https://api.openai.com.example", False),
    ],
)
def test_openais_credentials_go_to_its_api_alone(start, monkeypatch, base, is_openai):
    """The transport is replaced, so nothing is sent."""
    client = openai.DefaultHttpxClient
    http = __import__(client.__mro__[1].__module__.partition(".")[0])
    requests = []

    def reply(request):
        requests.append(request)
        if request.url.host == "elsewhere.example":
            return http.Response(200, json=completion("A"))
        return http.Response(307, headers={"Location": "https://elsewhere.example/"})

    monkeypatch.setattr(openai, "DefaultHttpxClient", lambda **x: client(transport=http.MockTransport(reply), **x))
    generate("m", "prompts.txt", "out.jsonl", GenerateConfig(endpoint=f"{base}/v1", limit=1, max_new_tokens=5))
    first, redirected = requests[-2:]
    assert (first.headers.get("Authorization") == "Bearer private-key") == is_openai
    assert ("private-org" in str(first.headers.raw)) == is_openai
    assert (b"max_completion_tokens" in first.content) == is_openai
    assert "private" not in str(redirected.headers.raw)


def test_a_key_that_is_given_in_place_of_its_variable_is_not_repeated(server):
    outcome = server.ask(f"--api-key-env={KEY}")
    assert "names no variable that is set" in outcome.err
    assert KEY not in outcome.err


def test_it_retries_at_the_rate_that_is_allowed(server, monkeypatch):
    waits = []
    monkeypatch.setattr("time.sleep", waits.append)
    statuses = [429, 503]

    def special(_):
        if statuses:
            raise servers.Refusal(statuses.pop(), "Busy")

    server.special = special
    server.ask("--requests-per-minute=1", "--concurrency=1")
    assert column("output") == ANSWERS
    assert sum(wait > 30 for wait in waits) == len(server.headers) - 1


@pytest.mark.parametrize(("status", "fix"), [(401, "Set $MY_KEY"), (429, "Check your quota"), (503, "Fix that")])
def test_a_fault_stops_it_and_no_answer_is_asked_for_twice(server, status, fix):
    server.refuse("p3", status, f"No, {KEY}")
    outcome = server.ask("--retries=0", "--api-key-env=MY_KEY")
    assert fix in outcome.err
    assert KEY not in outcome.err
    assert not Path("out.jsonl").exists()
    server.special = lambda _: None
    server.ask()
    assert column("output") == ANSWERS
    assert server.prompts == sorted([*PROMPTS, "p3"])


@pytest.mark.parametrize("status", [400, 401, 404])
def test_a_wrong_key_or_model_stops_it_at_once(server, status):
    server.refuse(None, status, "Unknown model")
    outcome = server.ask("--concurrency=1", file=tiny.write_lines(Path("many.txt"), range(40)))
    assert "Unknown model" in outcome.err
    assert len(server.seen) <= 4
    assert not Path("out.jsonl").exists()
    assert sql("FROM generations").num_rows == 0


@pytest.mark.parametrize("status", [400, 403, 500, "no choices", "an error with the status 200"])
def test_one_refused_prompt_stops_no_other(server, status):
    replies = {"no choices": {"choices": []}, "an error with the status 200": {"error": {"message": "Flagged"}}}
    server.refuse("p0", status)
    if status in replies:
        server.special = lambda body: prompt_of(body) == "p0" and replies[status]
    assert "prompts.txt, line 1" in server.ask("--retries=0").err
    assert column("output") == ["", *ANSWERS[1:]]
    assert column("finish_reason")[0] == "request_refused"
    assert server.prompts == PROMPTS


def test_a_refusal_is_recorded_once_and_is_asked_again(server):
    server.refuse("p0", 400)
    server.ask()
    assert server.ask().code == 0
    assert sql("FROM generations WHERE finish_reason = 'request_refused'").num_rows == 1
    server.special = lambda _: None
    server.ask()
    assert column("output") == ANSWERS
    assert server.prompts == ["p0", "p0", *PROMPTS]


def test_a_run_of_refused_prompts_stops_no_other(server):
    server.refuse("long", 400)
    server.ask("--concurrency=1", file=tiny.write_lines(Path("sorted.txt"), [*["long"] * 7, "short"]))
    assert column("output") == [*[""] * 7, "SHORT"]


def test_a_server_that_is_down_is_named(tc, server):
    with servers.serving(Chat()) as url:
        pass
    outcome = tc("generate", "prompts.txt", "--model=m", "--endpoint", url, "--out=out.jsonl", "--retries=0")
    assert "cannot be reached" in outcome.err


def test_another_server_gives_its_own_answers(start):
    first = start()
    second = start()
    second.special = lambda _: completion("Mine")
    first.ask()
    second.ask()
    assert column("output") == ["Mine"] * len(PROMPTS)
    first.ask()
    assert column("output") == ANSWERS
    assert first.prompts == PROMPTS


def test_other_weights_at_the_same_url_give_their_own_answers(server):
    for file in "a.gguf", "a.gguf", "b.gguf":
        server.card = {"id": file, "owned_by": "llamacpp", "created": len(server.seen)}
        server.ask("--limit=1")
    assert len(server.seen) == 2


@pytest.mark.parametrize("flags", [[], ["--name=job"]])
def test_edited_prompts_ask_only_for_what_is_new(server, flags):
    server.ask(*flags)
    server.ask(*flags, file=tiny.write_lines(Path("prompts.txt"), ["new", "p4", "p1", "p1"]))
    assert column("output") == ["NEW", "P4", "P1", "P1"]
    assert server.prompts == sorted([*PROMPTS, "new", "p1"])


def test_another_limit_asks_only_for_the_answers_that_it_would_change(server):
    def special(body):
        needed = int(prompt_of(body)[1]) + 1
        given = min(needed, body.get("max_tokens", needed))
        return completion("x" * given, "stop" if given == needed else "length", given)

    server.special = special
    for flags, asked in [(["--max-new-tokens=4"], PROMPTS), (["--max-new-tokens=5"], ["p4", "p5"]), ([], ["p5"])]:
        server.seen.clear()
        server.ask(*flags)
        assert server.prompts == asked
    assert column("output") == ["x" * n for n in range(1, 7)]
    server.ask("--max-new-tokens=3")
    assert column("output") == ["x", "xx", *["xxx"] * 4]


def test_a_limit_that_is_past_the_context_is_left_to_the_context(server):
    def special(body):
        if "max_tokens" in body:
            raise servers.Refusal(400, "This model's maximum context length is 64 tokens. You requested 900 more.")

    server.special = special
    server.ask("--max-new-tokens=900")
    assert column("output") == ANSWERS


@pytest.mark.parametrize(
    ("owner", "expected"),
    [
        ("vllm", {"top_k": -1, "min_p": 0, "repetition_penalty": 1, "top_p": 1}),
        ("sglang", {"top_k": -1, "min_p": 0, "repetition_penalty": 1}),
        ("llamacpp", {"top_k": 0, "min_p": 0, "repeat_penalty": 1, "mirostat": 0}),
        ("organization_owner", {"top_k": 0, "min_p": 0, "repeat_penalty": 1}),
        ("m", {"top_p": None, "presence_penalty": None}),  # TGI
        ("system", {"top_k": None, "min_p": None}),  # OpenAI
    ],
)
def test_a_servers_own_sampling_is_switched_off(server, owner, expected):
    server.card = {"id": "m", "owned_by": owner}
    server.ask("--limit=1")
    assert {name: server.seen[0].get(name) for name in expected} == expected


def test_ollama_is_asked_on_its_own_route_to_drop_nothing(server):
    server.card = {"id": "m:latest", "owned_by": "library"}
    message = {"content": "", "thinking": "Hm.", "tool_calls": [{"function": {"name": "f", "arguments": {"x": 1}}}]}
    server.special = lambda _: {"message": message, "done_reason": "stop"}
    server.ask("--limit=1", "--add-field=top_k=5", "--max-new-tokens=9")
    [body] = server.seen
    assert body.items() >= {"path": "/api/chat", "truncate": False, "shift": False, "stream": False}.items()
    assert body["options"].items() >= {"top_k": 5, "repeat_penalty": 1, "temperature": 0.7, "num_predict": 9}.items()
    assert column("output") == ['<tool_call>\n{"name": "f", "arguments": {"x": 1}}\n</tool_call>']
    assert column("reasoning") == ["Hm."]


def test_a_conversation_is_sent_whole_and_its_reasoning_and_tool_calls_come_back_apart(server):
    said = [("human", "calls"), ("function_call", '{"name": "f", "arguments": {"x": 1}}'), ("observation", "R")]
    rows = [{"conversations": [{"from": who, "value": text} for who, text in said], "tools": [{"name": "f"}]}]
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": '{"x": 2}'}}
    replies = {
        "calls": completion(None, "tool_calls", reasoning_content="Hm.", tool_calls=[call]),
        "thinks": completion("Hm.\n</think>\n\nA pe", "length"),
    }
    server.special = lambda body: replies[prompt_of(body)]
    server.ask("--template-var=effort=low", "--concurrency=1", file=chats.write([*rows, {"prompt": "thinks"}]))
    sent = server.seen[0]
    _, calling, result = sent["messages"]
    assert calling["tool_calls"][0]["function"] == {"name": "f", "arguments": '{"x": 1}'}
    assert result["tool_call_id"] == calling["tool_calls"][0]["id"]
    assert sent["tools"][0]["function"] == {"name": "f"}
    assert sent["chat_template_kwargs"] == {"effort": "low"}
    calls, thinks = map(json.loads, Path("out.jsonl").read_text().splitlines())
    assert calls["messages"][-1]["tool_calls"][0]["function"] == {"name": "f", "arguments": {"x": 2}}
    assert thinks == {"instruction": "thinks", "output": "A pe", "reasoning": "Hm.", "finish_reason": "length"}


def test_no_broken_answer_passes_for_a_whole_one(server, teacher):
    replies = [
        completion([{"type": "text", "text": "Ice is cold"}]),
        completion("Ice is", "length"),
        completion("Ice is", "content_filter"),
        completion("Ice is", "abort"),
        completion(None, refusal="I cannot."),
        completion(" \n"),
        completion(None, None),
    ]
    server.special = lambda body: replies[int(prompt_of(body)[0])]
    file = writers.save(Path("q.jsonl"), [{"question": f"{i}. Which?", "answer_index": 0} for i in range(len(replies))])
    assert "1 length, 1 content_filter, 1 abort, 1 refusal, 2 empty" in server.ask("--preset=quarel", file=file).err
    assert "right answer is (A)" in server.prompts[0]
    assert column("instruction")[0] == "0. Which?"
    assert column("finish_reason") == ["stop", "length", "content_filter", "abort", "refusal", "empty", "empty"]
    assert column("output") == ["Ice is cold\nAnswer: (A)", *["Ice is"] * 3, *[""] * 3]
    cache = build_cache("out.jsonl", "cache", CacheConfig(teacher=teacher))
    assert [record.source_row for record in cache] == [0]


# What OpenAI, Anthropic and servers that validate with pydantic say of a field that they do not take.
LIMITS = {
    "seed": (422, {"detail": [{"type": "extra_forbidden", "loc": ["body", "seed"]}]}),
    "top_p": (400, "`temperature` and `top_p` cannot both be specified for this model."),
    "max_tokens": (400, {"error": {"message": "Unsupported parameter: 'max_tokens'", "param": "max_tokens"}}),
    "temperature": (400, {"error": {"message": "Only the default, as with top_p.", "param": "temperature"}}),
}


def test_the_advice_for_each_refused_field_gets_past_it(server):
    def special(body):
        for field in filter(body.__contains__, LIMITS):
            raise servers.Refusal(*LIMITS[field])

    server.special = special
    flags = ["--name=job", "--limit=2", "--add-field=top_k=5", "--max-new-tokens=9"]
    for _ in LIMITS:
        flags += re.search(r"pass (--omit-field .*?)\. ", server.ask(*flags).err)[1].split()
    assert server.ask(*flags).code == 0
    assert server.seen[-1].keys() - {"path", "messages"} == {"model", "max_completion_tokens", "top_k"}
    assert "--add-field was" in server.ask(*flags, "--add-field=min_p=0.1").err  # fields are part of a job's identity


def test_a_field_that_the_user_set_is_not_the_one_to_leave_out(server):
    server.refuse(None, *LIMITS["top_p"])
    assert "pass --omit-field temperature." in server.ask("--top-p=0.9").err
    assert "leave out --add-field temperature." in server.ask("--top-p=0.9", "--add-field=temperature=2").err


@pytest.mark.parametrize(
    "flag", ["--omit-field=sead", "--omit-field=model", "--add-field=stream=true", "--add-field=n"]
)
def test_a_field_that_cannot_be_changed_is_refused_before_any_prompt_is_sent(server, flag):
    assert flag.split("=")[0] in server.ask(flag).err
    assert not server.seen


def test_answers_and_results_among_the_prompts_are_not_prompts(server):
    Path("data").mkdir()
    Path("prompts.txt").rename("data/prompts.txt")
    for _ in range(2):
        assert server.ask("--results=data/results", file="data", out="data/out.jsonl").code == 0
    assert server.prompts == PROMPTS
    assert "is the file of the prompts" in server.ask(file="data/out.jsonl", out="data/out.jsonl").err


def test_an_out_that_cannot_be_written_is_refused_before_the_work(server):
    assert "Cannot write in" in server.ask(out="prompts.txt/out.jsonl").err
    assert not server.seen


def test_a_file_that_was_edited_is_not_written_over(server):
    server.ask()
    kept = Path("out.jsonl").read_text().partition("\n")[2]
    Path("out.jsonl").write_text(kept)
    assert "Move it, or choose another --out" in server.ask().err
    assert Path("out.jsonl").read_text() == kept


def test_a_file_that_appears_while_it_works_is_not_written_over(server):
    server.special = lambda _: Path("out.jsonl").write_text("mine") and None
    assert "Move it, or choose another --out" in server.ask().err
    assert Path("out.jsonl").read_text() == "mine"
    server.ask(out="other.jsonl")
    assert column("output", "other.jsonl") == ANSWERS
    assert server.prompts == PROMPTS
