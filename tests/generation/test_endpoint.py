import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import chats
import tiny
import writers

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
        status, headers, reply = (server.faults.get(prompt) or [usual]).pop(0)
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
        vars(http).update(seen=[], faults={}, active=0, most=0, lock=threading.Lock())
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
