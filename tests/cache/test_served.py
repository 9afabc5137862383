import json
import re
import shutil
import threading
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer

import chats
import servers
import tiny
from teachercache import CacheConfig, TeacherCache, TeacherCacheError, build_cache

BOTH = pytest.mark.parametrize("kind", [servers.Vllm, servers.Sglang])


@pytest.fixture(scope="module")
def weights(teacher):
    return tiny.load(teacher)


@pytest.fixture
def serve(tc, teacher, weights, corpus, monkeypatch):
    """Starts a server of the teacher. This side has only the folder `teacher`, with a config and a tokenizer."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("teachercache.model.served.served_teacher.PROBE_TOKENS", 24)  # blocks here have 16
    monkeypatch.setenv("OPENAI_API_KEY", "private-key")
    shutil.copytree(teacher, "teacher", ignore=shutil.ignore_patterns("*.safetensors"))

    def start(kind=servers.Vllm, *faults):
        server = kind(weights, tiny.tokenizer(), "/models/teacher")
        server.faults = set(faults)
        server.url = stack.enter_context(servers.serving(server))
        usual = ["--teacher=teacher", "--endpoint", server.url]
        server.build = lambda *flags, text=corpus, out="cache": tc("cache", "build", text, "--out", out, *usual, *flags)
        return server

    with ExitStack() as stack:
        yield start


def advised(outcome, flag):
    """The flag and the value that an error recommends."""
    assert flag in outcome.err
    assert not Path("cache").exists()
    return re.search(rf"{flag} (\S+?)[.,]?\s", outcome.err)[0].strip(" \n.,").split()


def assert_same_targets(served, local):
    assert served.manifest.fingerprints.tokens == local.manifest.fingerprints.tokens
    for ours, theirs in zip(served, local, strict=True):
        assert torch.equal(ours.top_ids, theirs.top_ids)
        assert torch.equal(ours.target_mask, theirs.target_mask)
        assert torch.allclose(ours.top_logprobs, theirs.top_logprobs, rtol=1e-3, atol=1e-5)  # a step of fp16
        assert torch.allclose(ours.probs(), theirs.probs(), rtol=5e-3, atol=1e-6)


@BOTH
def test_a_servers_cache_equals_a_local_one(serve, caches, kind):
    server = serve(kind)
    assert server.build("--top-k=8", "--json").json["served"]["model"] == "teacher"
    assert_same_targets(TeacherCache.open("cache"), TeacherCache.open(caches["bucket"]))
    assert not any(server.url.encode() in content for content in tiny.contents(Path("cache")).values())
    assert "private-key" not in str(server.headers)


def test_so_does_one_of_conversations(serve, teacher):
    turns = [{"role": role, "content": line} for role, line in zip(["user", "assistant"] * 2, tiny.LINES, strict=False)]
    text = chats.write([{"messages": turns}])
    template = "{% for m in messages %}[{{ m.content }}]<end>{% endfor %}"
    assert serve().build("--top-k=8", "--chat-template", template, text=text).code == 0
    config = CacheConfig(teacher=teacher, top_k=8, samples=0, hidden_bits=0, attention=False, chat_template=template)
    assert_same_targets(TeacherCache.open("cache"), build_cache(text, "local", config))


@BOTH
def test_minus_infinity_and_the_last_id_are_read_as_what_they_are(serve, kind):
    text = tiny.write_lines(Path("ids.jsonl"), [json.dumps({"input_ids": [0, tiny.VOCAB - 1, 3]})])
    assert serve(kind, "masks").build("--top-k=8", text=text).code == 0
    record = TeacherCache.open("cache")[0]
    assert record.top_logprobs.isneginf().tolist() == [[False] * 5 + [True] * 3, [False] * 8]


@pytest.mark.parametrize(
    ("kind", "fault", "message"),
    [
        (servers.Vllm, "logits", "may be logits. Restart it with --logprobs-mode raw_logprobs"),
        (servers.Vllm, "low logits", "may be logits"),  # as GPT-2's are, so that their exponentials sum to under 1
        (servers.Sglang, "renormalised", "always hold all of the mass"),
        (servers.Vllm, "early", "a change to one token does not show first"),
        (servers.Sglang, "late", "a change to one token does not show first"),
        (servers.Sglang, "top k alone late", "disagrees with the top k"),
        (servers.Vllm, "adds BOS", "a prompt of 24 tokens got 25 entries"),
        (servers.Sglang, "truncates", "a prompt of 300 tokens got 200 entries"),
        (servers.Vllm, "stale", "the second time.* --no-enable-prefix-caching"),
        (servers.Sglang, "stale", "the second time.* --disable-radix-cache"),
        (servers.Vllm, "no prompt values", "gives no log-probabilities of a prompt"),
        (servers.Vllm, "gateway", "refused to show its tokenizer.* no gateway"),
    ],
)
def test_a_server_that_would_give_wrong_targets_is_refused_before_anything_is_written(serve, kind, fault, message):
    text = tiny.write_lines(Path("long.txt"), [" ".join(tiny.LINES[:60])])
    config = CacheConfig(teacher="teacher", endpoint=serve(kind, fault).url, top_k=8, max_length=300)
    with pytest.raises(TeacherCacheError, match=message):
        build_cache(text, "cache", config)
    assert not Path("cache").exists()


@BOTH
def test_a_tokenizer_with_two_rare_ids_swapped_is_refused(serve, kind):
    server = serve(kind)
    saved = json.loads(Path("teacher/tokenizer.json").read_bytes())
    tokens = {number: token for token, number in saved["model"]["vocab"].items()}
    saved["model"]["vocab"] |= {tokens[390]: 395, tokens[395]: 390}
    server.tokenizer = type(server.tokenizer)(tokenizer_object=Tokenizer.from_str(json.dumps(saved)))
    assert "another tokenizer than teacher: from id 390" in server.build("--top-k=8").err


def test_the_advice_for_a_servers_limits_and_name_gets_past_them(serve):
    server = serve()
    flags = ["--limit=8"]
    server.name = "alias"
    server.context = 10
    flags += advised(server.build(*flags), "--served-model")
    assert advised(server.build(*flags), "--max-logprobs") == ["--max-logprobs", "32"]
    top_k = advised(server.build(*flags), "--top-k")
    flags += advised(server.build(*flags, *top_k), "--max-length")
    server.faults = {"caps k"}
    server.context = 100
    flags += advised(server.build(*flags, *top_k), "--top-k")
    built = server.build(*flags, "--json").json["options"]
    assert built["top_k"] == 5
    assert built["max_length"] == 9


def test_sglang_is_given_rows_up_to_its_own_limit(serve):
    server = serve(servers.Sglang)
    server.name = "/hub/models--owner--Teacher/snapshots/abc"
    server.context = 16
    assert server.build(*advised(server.build("--limit=4"), "--max-length"), "--limit=4").code == 0
    assert max(map(len, server.scored)) == server.context - 6


def test_what_a_server_cannot_give_is_refused(serve):
    server = serve()
    flags = ["--exact", "--samples=4", "--attention", "--layers=0", "--precision=fp32"]
    while flags:
        name = re.search(r"Leave out (\S+), or --endpoint", server.build(*flags).err)[1]
        flags.remove(next(flag for flag in flags if flag.startswith(name)))
    assert not server.scored
    assert server.build("--top-k=8", "--limit=1").code == 0


def test_requests_overlap_up_to_the_limit_and_are_retried(serve, caches):
    server = serve()
    together = threading.Barrier(3, timeout=20)
    turns = iter(range(100))

    def before(body):
        if len(body["prompt"]) > 9 and (turn := next(turns)) < 4:  # of the corpus, not of a probe
            if turn < 3:
                together.wait()
            raise servers.Refusal(503 if turn % 2 else 429, "Busy")

    server.before = before
    assert server.build("--top-k=8", "--concurrency=3").code == 0
    assert_same_targets(TeacherCache.open("cache"), TeacherCache.open(caches["bucket"]))


def test_it_resumes_and_repairs_through_rounding_noise_but_not_with_other_weights(tc, serve, weights, small_parts):
    server = serve(servers.Vllm, "noisy")
    flags = ["--top-k=8", "--limit=20", "--retries=0"]

    def once_a_part_is_built(happen):
        server.before = lambda _: happen() if Path("cache/parts/00000").exists() else None

    def crash():
        raise servers.Refusal(500, "The engine died")

    once_a_part_is_built(crash)
    assert "The engine died" in server.build(*flags).err
    first = Path("cache/parts/00000/manifest.json").stat().st_mtime_ns
    server.before = lambda _: None
    server.model = tiny.model(seed=1)
    assert "serve the same weights" in server.build(*flags).err
    server.model = weights
    assert "Writing 1 of 2 parts from teacher on vLLM" in server.build(*flags).err
    assert Path("cache/parts/00000/manifest.json").stat().st_mtime_ns == first

    shutil.rmtree("cache/parts/00001/tail")
    assert "Pass --endpoint with its URL" in tc("cache", "verify", "cache", "--repair").err
    repair = ["cache", "verify", "cache", "--repair", "--endpoint", server.url]
    server.max_logprobs = 4
    refused = tc(*repair)
    assert "--max-logprobs 8" in refused.err
    assert "--corpus" not in refused.err
    server.max_logprobs = 8
    assert tc(*repair).code == 0
    assert server.build(*flags, "--skip=20", out="more").code == 0
    trained = tc("train", "--from-cache=cache", "--from-cache=more", "--validation=more", "--steps=1")
    assert trained.code == 0
    assert "Warning" not in trained.err  # of another teacher

    shutil.rmtree("cache")
    once_a_part_is_built(lambda: setattr(server, "model", tiny.model(seed=1)))
    assert "no longer gives the values" in server.build(*flags).err
    assert not Path("cache/parts/00001").exists()


def test_a_local_cache_is_not_finished_by_a_server(tc, serve, caches, corpus, teacher):
    shutil.copytree(caches["bucket"], "cache")
    assert "Leave out --endpoint" in serve().build("--top-k=8").err
    local = ["cache", "build", corpus, "--out=cache", "--teacher", teacher]
    local += ["--top-k=8", "--samples=0", "--no-attention"]
    assert "Give its URL with --endpoint" in tc(*local, "--served-model=m").err
    assert "Nothing to do" in tc(*local).err
