import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import chats
import tiny
import writers
from teachercache import CacheConfig, build_cache

KEY = "dummy-key-123"


class Handler(BaseHTTPRequestHandler):
    """Answers with the prompt in capitals, unless the server's `faults` hold a reply for that prompt."""

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        prompt = body["messages"][0]["content"]
        with server.lock:
            server.seen.append(body | {"prompt": prompt, "at": time.monotonic(), "auth": self.headers["Authorization"]})
            server.active += 1
            server.most = max(server.most, server.active)
        time.sleep(0.02)
        usual = 200, {}, {"choices": [{"message": {"content": prompt.upper()}}]}
        status, headers, reply = server.refuses(body) or (server.faults.get(prompt) or [usual]).pop(0)
        with server.lock:
            server.active -= 1
        self.send_response(status if self.path == "/v1/chat/completions" else 404)
        for header in (headers | {"Content-Type": "application/json"}).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tc, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        vars(http).update(seen=[], faults={}, refuses=lambda body: None, active=0, most=0, lock=threading.Lock())
        url = f"http://127.0.0.1:{http.server_port}/v1"
        http.ask = lambda *flags, file="prompts.txt": tc(
            "generate", file, "--model=m", "--endpoint", url, "--out=out.jsonl", *flags
        )
        tiny.write_lines(Path("prompts.txt"), [f"p{i}" for i in range(12)])
        threading.Thread(target=http.serve_forever, args=[0.01], daemon=True).start()
        yield http
        http.shutdown()


def outputs():
    return [json.loads(line)["output"] for line in Path("out.jsonl").read_text().splitlines()]


def test_answers_come_in_order_within_the_bounds_and_the_key_is_never_stored(server):
    assert server.ask("--concurrency=3", "--max-new-tokens=7").code == 0
    assert outputs() == [f"P{i}" for i in range(12)] and 1 < server.most <= 3
    assert {(seen["auth"], seen["max_tokens"], seen["model"]) for seen in server.seen} == {(f"Bearer {KEY}", 7, "m")}
    assert len({seen["seed"] for seen in server.seen}) == 12
    assert not any(KEY.encode() in content for content in tiny.contents(Path()).values())


def test_it_waits_as_long_as_it_is_told_and_retries(server):
    server.faults = {"p3": [(429, {"Retry-After": "1"}, {})], "p5": [(503, {"Retry-After-Ms": "1"}, {})] * 3}
    assert server.ask().code == 0 and len(outputs()) == 12
    first, second = (seen["at"] for seen in server.seen if seen["prompt"] == "p3")
    assert second - first >= 1 and len(server.seen) == 16


def test_requests_keep_to_a_rate(server):
    started = time.monotonic()
    assert server.ask("--requests-per-minute=600", "--concurrency=12").code == 0
    assert server.seen[-1]["at"] - started >= 11 * 0.1


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ((401, {}, {"error": {"message": f"Wrong key {KEY}"}}), "Set $OPENAI_API_KEY"),
        ((429, {}, {"error": {"code": "insufficient_quota"}}), "Check your quota"),
        ((200, {}, {"choices": []}), "gave no chat completion for prompts.txt, line 7"),
        ((200, {}, "<html>"), "gave no chat completion"),
        ((200, {}, {"error": {"message": f"No provider for {KEY}"}}), "No provider"),
    ],
)
def test_a_fault_stops_it_and_no_answer_is_asked_for_twice(server, fault, message):
    server.faults = {"p6": [fault]}
    code, _, err = server.ask("--retries=0")
    assert code == 1 and message in err and KEY not in err and not Path("out.jsonl").exists()
    assert server.ask().code == 0 and outputs() == [f"P{i}" for i in range(12)] and len(server.seen) == 13


def test_a_server_that_is_down_is_named(server):
    server.shutdown()
    server.server_close()
    assert "cannot be reached" in server.ask("--retries=0").err


def test_a_teachers_reasoning_and_the_answer_become_the_students_target(server):
    file = writers.save(Path("q.jsonl"), [{"question": "Which? (A) ice (B) sand", "answer_index": 1}])
    assert server.ask("--preset=quarel", file=file).code == 0
    row, [seen] = json.loads(Path("out.jsonl").read_text()), server.seen
    assert row == {"instruction": "Which? (A) ice (B) sand", "output": f"{seen['prompt'].upper()}\nAnswer: (B)"}
    assert "right answer is (B)" in seen["prompt"]


def test_a_conversation_is_sent_whole_and_its_reasoning_and_tool_calls_come_back_apart(server):
    said = [("human", "calls"), ("function_call", '{"name": "f", "arguments": {"x": 1}}'), ("observation", "R")]
    rows = [{"conversations": [{"from": who, "value": text} for who, text in said], "tools": [{"name": "f"}]}]
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": '{"x": 2}'}}
    replies = {
        "calls": {"message": {"reasoning_content": "Hm.", "tool_calls": [call]}, "finish_reason": "tool_calls"},
        "thinks": {"message": {"content": "Hm.\n</think>\n\nA pe"}, "finish_reason": "length"},
    }
    server.faults = {prompt: [(200, {}, {"choices": [choice]})] for prompt, choice in replies.items()}
    done = server.ask("--template-var=effort=low", "--json", file=chats.write([*rows, {"prompt": "thinks"}]))
    assert done.json["endings"] == {"tool_calls": 1, "length": 1}
    [sent] = (seen for seen in server.seen if seen["prompt"] == "calls")
    _, calling, result = sent["messages"]
    assert calling["tool_calls"][0]["function"] == {"name": "f", "arguments": '{"x": 1}'}
    assert result["tool_call_id"] == calling["tool_calls"][0]["id"]
    assert (sent["tools"][0]["function"], sent["chat_template_kwargs"]) == ({"name": "f"}, {"effort": "low"})
    calls, thinks = map(json.loads, Path("out.jsonl").read_text().splitlines())
    assert calls["messages"][-1]["tool_calls"][0]["function"] == {"name": "f", "arguments": {"x": 2}}
    assert thinks == {"instruction": "thinks", "output": "A pe", "reasoning": "Hm.", "finish_reason": "length"}


def test_no_broken_answer_passes_for_a_whole_one(server, teacher):
    choices = [
        {"message": {"content": [{"type": "text", "text": "Ice is cold"}]}, "finish_reason": "stop"},
        {"message": {"content": "Ice is"}, "finish_reason": "length"},
        {"message": {"content": "Ice is"}, "finish_reason": "content_filter"},
        {"message": {"content": "Ice is"}, "finish_reason": "abort"},
        {"message": {"content": None, "refusal": "I cannot."}, "finish_reason": "stop"},
        {"message": {"content": " \n"}, "finish_reason": "stop"},
        {"message": {"content": None}},
    ]
    server.refuses = lambda body: (200, {}, {"choices": [choices[int(body["messages"][0]["content"][0])]]})
    file = writers.save(Path("q.jsonl"), [{"question": f"{i}. Which?", "answer_index": 0} for i in range(len(choices))])
    done = server.ask("--preset=quarel", "--json", file=file)
    assert done.json["endings"] == {"stop": 1, "length": 1, "content_filter": 1, "abort": 1, "refusal": 1, "empty": 2}
    assert "1 content_filter, 1 abort, 1 refusal, 2 empty" in done.err and "cut off 1 of 7" in done.err
    endings = [json.loads(line)["finish_reason"] for line in Path("out.jsonl").read_text().splitlines()]
    assert endings == ["stop", "length", "content_filter", "abort", "refusal", "empty", "empty"]
    assert outputs() == ["Ice is cold\nAnswer: (A)", *["Ice is"] * 3, *[""] * 3]
    cache = build_cache("out.jsonl", "cache", CacheConfig(teacher=teacher))
    stops = {record.source_row: record.input_ids[-1] == cache.tokenizer.eos_token_id for record in cache}
    assert stops == {0: True, 1: False, 2: False, 3: False}


# What OpenAI, Anthropic and servers that validate with pydantic say of a field that they do not take.
LIMITS = {
    "seed": (422, {"detail": [{"type": "extra_forbidden", "loc": ["body", "seed"]}]}),
    "top_p": (400, {"error": {"message": "`temperature` and `top_p` cannot both be specified for this model."}}),
    "max_tokens": (400, {"error": {"message": "Unsupported parameter: 'max_tokens'", "param": "max_tokens"}}),
    "temperature": (400, {"error": {"message": "Only the default, as with top_p.", "param": "temperature"}}),
}


def test_the_advice_for_each_refused_field_gets_past_it(server):
    server.refuses = lambda body: next(((code, {}, x) for field, (code, x) in LIMITS.items() if field in body), None)
    flags = ["--name=job", "--limit=2", "--add-field=top_k=5"]
    for _ in LIMITS:
        flags += re.search(r"pass (--omit-field .*?)\. ", server.ask(*flags).err)[1].split()
    assert server.ask(*flags).code == 0 and len(outputs()) == 2
    assert server.seen[-1].keys() - {"prompt", "at", "auth"} == {"model", "messages", "max_completion_tokens", "top_k"}
    assert (server.seen[-1]["max_completion_tokens"], server.seen[-1]["top_k"]) == (256, 5)
    assert "--add-field was" in server.ask(*flags, "--add-field=min_p=0.1").err  # fields are part of a job's identity


def test_a_field_that_the_user_set_is_not_the_one_to_leave_out(server):
    server.refuses = lambda body: (400, {}, LIMITS["top_p"][1]) if {"top_p", "temperature"} <= body.keys() else None
    assert "pass --omit-field temperature." in server.ask("--top-p=0.9").err
    flags = ["--top-p=0.9", "--omit-field=temperature"]
    assert "leave out --add-field temperature." in server.ask(*flags, "--add-field=temperature=2").err
    assert server.ask(*flags).code == 0


@pytest.mark.parametrize(
    "flag", ["--omit-field=sead", "--omit-field=model", "--add-field=stream=true", "--add-field=n"]
)
def test_a_field_that_cannot_be_changed_is_refused_before_any_request(server, flag):
    code, _, err = server.ask(flag)
    assert code == 1 and flag.split("=")[0] in err and not server.seen


def test_answers_and_results_among_the_prompts_are_not_prompts(server):
    Path("data").mkdir(), Path("prompts.txt").rename("data/prompts.txt")
    for _ in range(2):
        assert server.ask("--out=data/out.jsonl", "--results=data/results", "--json", file="data").json["answers"] == 12
    assert len(server.seen) == 12
    assert "is the file of the prompts" in server.ask("--out=data/out.jsonl", file="data/out.jsonl").err


def test_a_file_that_appears_while_it_works_is_not_written_over(server):
    def appear(_):
        Path("out.jsonl").write_text("mine")

    server.refuses = appear
    assert "Move it, or choose another --out" in server.ask().err and Path("out.jsonl").read_text() == "mine"
    Path("out.jsonl").rename("mine.jsonl")
    assert server.ask().code == 0 and len(outputs()) == len(server.seen) == 12
