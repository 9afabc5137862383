"""Imitations of vLLM 0.36 and SGLang 1.0 on the loopback, written from their source and backed by a model of ours.

Each has the routes that a build uses, with the real servers' validation, errors and quirks. `faults` breaks them.
"""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch


class Refusal(Exception):
    """Its arguments are a status and a message, a whole reply, or where a redirect leads."""


class Imitation:
    def __init__(self, model, tokenizer, name="teacher"):
        self.model = model
        self.tokenizer = tokenizer
        self.name = name
        self.context = 1024
        self.max_logprobs = 20
        self.faults = set()
        self.before = lambda body: None  # is called for each request to score, and may raise a Refusal
        self.scored = []
        self.headers = []
        self._cached = set()
        self._turn = threading.Lock()

    def answer(self, path, body):
        if path == "/v1/models":
            card = {"id": self.name, "object": "model", "owned_by": self.owner, "root": self.name, "parent": None}
            return {"object": "list", "data": [card | {"max_model_len": self.context}]}
        if path == "/detokenize" and "gateway" not in self.faults:
            return self.detokenize(body)
        if path != self.path:
            raise Refusal(404, "Not Found")
        self.before(body)
        with self._turn:
            return self.score(body)

    def positions(self, row, k):
        """The row as it was run, and for each token after its first the top k, and its own value and rank."""
        faults = self.faults
        self.scored.append(row)
        row = [0, *row] if "adds BOS" in faults else row[:200] if "truncates" in faults else row
        with torch.no_grad():
            logits = self.model(torch.tensor([row])).logits[0].float()
        if "noisy" in faults:
            logits += 0.02 * torch.randn(logits.shape, generator=torch.Generator().manual_seed(len(self.scored)))
        if "masks" in faults:
            logits[::2, 5:] = -torch.inf
        if "stale" in faults and len(row) > 16:
            block = tuple(row[:16])
            logits[:16] = logits[:16].flip(1) if block in self._cached else logits[:16]
            self._cached.add(block)
        values = logits if "logits" in faults else logits - 100 if "low logits" in faults else logits.log_softmax(-1)
        if "renormalised" in faults:
            values = values - values.topk(k).values.logsumexp(-1, keepdim=True)
        if "late" in faults:
            values = torch.cat([values[:1], values[:-1]])
        values = values[1:] if "early" in faults else values[:-1]
        top = values.topk(min(k, 5) if "caps k" in faults else k)
        own = values.gather(1, torch.tensor(row[1:])[:, None])
        tops = [list(zip(*each, strict=True)) for each in zip(top.indices.tolist(), top.values.tolist(), strict=True)]
        return row, list(zip(tops, own[:, 0].tolist(), (values >= own).sum(1).tolist(), strict=True))


class Vllm(Imitation):
    owner = "vllm"
    path = "/v1/completions"

    def detokenize(self, body):
        return {"prompt": self.tokenizer.decode(body["tokens"])}

    def score(self, body):
        if body["model"] != self.name:
            raise Refusal(404, f"The model `{body['model']}` does not exist.")
        k = body["prompt_logprobs"]
        if k > self.max_logprobs:
            raise Refusal(
                400, f"Requested prompt logprobs of {k}, which is greater than max allowed: {self.max_logprobs}"
            )
        if max(map(len, body["prompt"])) + body["max_tokens"] > self.context:
            raise Refusal(400, f"This model's maximum context length is {self.context} tokens.")
        return {"choices": [self._choice(index, row, k) for index, row in enumerate(body["prompt"])]}

    def _choice(self, index, row, k):
        row, positions = self.positions(row, k)
        entries = [None]
        for token, (top, own, rank) in zip(row[1:], positions, strict=True):  # the prompt's own token comes first
            listed = [(rank, (token, own)), *enumerate(top, 1)]
            entries.append({str(i): {"logprob": max(x, -9999.0), "rank": rank} for rank, (i, x) in listed})
        choice = {"index": index, "text": " the", "finish_reason": "length"}
        return choice if "no prompt values" in self.faults else choice | {"prompt_logprobs": entries}


class Sglang(Imitation):
    owner = "sglang"
    path = "/generate"

    def detokenize(self, body):
        return {
            "text": self.tokenizer.decode(body["tokens"], skip_special_tokens=body.get("skip_special_tokens", True))
        }

    def score(self, body):
        longest = max(map(len, body["input_ids"]))
        if longest > self.context - 6:
            raise Refusal(400, f"Input length ({longest} tokens) exceeds the maximum allowed length.")
        scores = body.get("return_logprob") and body.get("logprob_start_len") == 0
        return [
            {"text": "", "meta_info": self._meta(row, body["top_logprobs_num"]) if scores else {}}
            for row in body["input_ids"]
        ]

    def _meta(self, row, k):
        def number(value):
            return None if value == -torch.inf else value

        row, positions = self.positions(row, k)
        echoed = [token if token < self.model.config.vocab_size - 1 else 0 for token in row]
        own = [None, *(number(own) for _, own, _ in positions)]
        tops = [top for top, _, _ in positions]
        if "top k alone late" in self.faults:
            tops = [tops[0], *tops[:-1]]
        return {
            "input_token_logprobs": [[value, token, None] for value, token in zip(own, echoed, strict=True)],
            "input_top_logprobs": [None, *([[number(x), i, None] for i, x in top] for top in tops)],
        }


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "null")
        self.server.imitation.headers.append(dict(self.headers))
        try:
            reply = self.server.imitation.answer(self.path, body)
            self.send_response(200)
        except Refusal as refusal:
            status, said = refusal.args
            reply = said if isinstance(said, dict) else {"error": {"message": said}}
            self.send_response(status)
            if status == 307:
                self.send_header("Location", said)
        self.send_header("Content-Type", "application/json")
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    do_GET = do_POST

    def log_message(self, *_):
        pass


@contextmanager
def serving(imitation):
    """Yields the server's base URL."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as http:
        http.imitation = imitation
        threading.Thread(target=http.serve_forever, args=[0.002], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{http.server_port}/v1"
        finally:
            http.shutdown()
