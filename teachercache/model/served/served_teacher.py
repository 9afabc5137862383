"""A teacher on a vLLM or SGLang server, and the probes that the server must pass. None of it needs the weights."""

import re

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from teachercache.batches.batch import Batch, TeacherShape
from teachercache.batches.ragged import runs_within
from teachercache.model.finding import ModelSource
from teachercache.model.prefixes import Prefix
from teachercache.model.served.endpoint_options import ServedTeacherOptions
from teachercache.model.served.rankings import Ranking, alike, gap
from teachercache.model.served.server import Server
from teachercache.runtime.hashes import fingerprint

REQUEST_TOKENS = 1024  # a reply takes about 2.3 kB a token at a top 32. vLLM also takes at most 1,024 rows
ROUNDS = 8  # of requests in a pass. The server idles as each pass ends
SIGNATURE_TOKENS = 64
PROBE_TOKENS = 160  # more than one block of a prefix cache
DECODED_TOGETHER = 8192
# A cache knows its served teacher by the values for the start of this text, so that must never change.
PROBE_TEXT = (
    "The ferry left at six, and by noon the fog had lifted enough for Mara to count nineteen boats in the harbour. "
    "Question: why does ice float? Answer: because it is less dense than water. def mean(xs): return sum(xs) / len(xs) "
    "Sorry, I can't help with that, but here are three things to try instead. Le marché ouvre à huit heures."
)
_TIDIED = re.compile(r" *([.?!,']|n't) *")  # some releases of transformers drop these spaces as they decode


class ServedTeacher:
    head = None
    prefix: Prefix | None = None
    replayable = False
    device = torch.device("cpu")
    precision = "auto"
    weights_dtype = torch.float32

    def __init__(self, source: ModelSource, top_k: int, options: ServedTeacherOptions) -> None:
        """Probe the server, and refuse one whose targets would be wrong."""
        architecture = source.config.get_text_config()
        self.shape = TeacherShape(architecture.vocab_size, architecture.num_hidden_layers, (), top_k)
        self.server = Server(source.name, architecture.vocab_size, top_k, options)
        self.budget = min(ROUNDS * options.concurrency, 256) * REQUEST_TOKENS
        self._tokenizer = source.tokenizer
        self._concurrency = options.concurrency
        self._longest = self.server.context and self.server.context - self.server.dialect.spare
        _check_tokenizer(self.server, source.tokenizer, source.name)
        row = self._probe_row(min(PROBE_TOKENS, self._longest or PROBE_TOKENS))
        # What stands in for a hash of the weights: the log-probabilities of a fixed text.
        self.signature = _check_values(self.server, row)[:SIGNATURE_TOKENS].round(3).tolist()
        self.fingerprint = f"served-{fingerprint(self.signature)}"
        self._signed = row[: SIGNATURE_TOKENS + 1]

    def check_length(self, tokens: int) -> None:
        """Refuse rows that the server would refuse or cut. It may take fewer tokens than it says, so one is tried."""
        if self._longest and tokens > self._longest:
            raise self.server.fault(
                f"takes rows of {self._longest:,} tokens, and the longest has {tokens:,}",
                f"Pass --max-length {self._longest}, or restart it with a larger {self.server.dialect.context_flag}.",
            )
        if tokens > PROBE_TOKENS:
            self.server.rank([self._probe_row(tokens)])

    def find_prefix(self, sample: Batch) -> None:
        """A server has a prefix cache of its own."""

    def targets(self, batch: Batch) -> Batch:
        lengths = batch.lengths.numpy()
        # A server gives a distribution only for a token that is there, so each row gets one more. Any token will do.
        rows = [[*ids.tolist(), self._signed[-1]] for ids in batch.input_ids[0].split(lengths.tolist())]
        size = min(REQUEST_TOKENS, -(-int(lengths.sum()) // self._concurrency))
        requests = [rows[run] for run in runs_within(lengths, size)]
        requests.append([self._signed])
        replies = dict(self.server.connection.each(lambda n: self.server.rank(requests[n]), range(len(requests))))
        *rankings, signed = (ranking for n in range(len(requests)) for ranking in replies[n])
        if not alike(signed.actual, self.signature):
            raise self.server.fault(
                "no longer gives the values that it gave when this build began",
                "Serve the same weights on every replica, and run the same command again.",
            )
        whole = Ranking(*map(np.concatenate, zip(*rankings, strict=True)))
        ids = torch.from_numpy(whole.ids)[None]
        logprobs = torch.from_numpy(whole.logprobs).float()[None]
        logmass = torch.from_numpy(whole.tail_mass(self.shape.vocab_size)).log().float()[None]
        return batch.with_top_k(self.shape, ids, logprobs, logmass)

    def _probe_row(self, tokens: int) -> list[int]:
        start = [] if self._tokenizer.bos_token_id is None else [self._tokenizer.bos_token_id]
        text = self._tokenizer.encode(PROBE_TEXT, add_special_tokens=False)
        return [*start, *np.resize(text, tokens - len(start)).tolist()]


def _check_tokenizer(server: Server, tokenizer: PreTrainedTokenizerBase, teacher: str) -> None:
    """Every id must mean the same to the server. It is sent ids, so how it would split text does not matter."""

    def differs(ids: list[int]) -> bool:
        ours = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        return _TIDIED.sub(r"\1", server.decode(ids)) != _TIDIED.sub(r"\1", ours)

    vocabulary = sorted(set(tokenizer.get_vocab().values()))
    chunks = [vocabulary[start : start + DECODED_TOGETHER] for start in range(0, len(vocabulary), DECODED_TOGETHER)]
    ids = next(filter(differs, chunks), None)
    if ids is None:
        return
    while len(ids) > 1 and (half := next(filter(differs, [ids[: len(ids) // 2], ids[len(ids) // 2 :]]), None)):
        ids = half
    raise server.fault(
        f"has another tokenizer than {teacher}: from id {ids[0]:,} it reads {server.decode(ids)!r:.60} "
        f"where the teacher has {tokenizer.decode(ids)!r:.60}",
        "Give the model that it serves as --teacher, or restart it with the teacher's tokenizer.",
    )


def _check_values(server: Server, row: list[int]) -> np.ndarray:
    """Probe what no single reply shows. Gives the row's own log-probabilities."""
    [first] = server.rank([row])
    unlisted = np.where((first.ids == np.array(row[1:])[:, None]).any(1), 0, np.exp(first.actual))
    if 2 * server.top_k < server.vocab_size and (first.tail_bounds(server.vocab_size)[0] - unlisted < 1e-5).all():
        raise server.unnormalised("the tokens that it lists always hold all of the mass")

    # Position p has seen the tokens up to p. So a change to token p moves it, and leaves the one before alone.
    places = np.linspace(3, min(len(row), 40) - 3, 8, dtype=int).tolist()
    changed = [[*row[:p], next(x for x in row[p + 1 :] + row[1:] if x != row[p]), *row[p + 1 : p + 3]] for p in places]
    again, *others = server.rank([row, *changed])
    if not alike(first.actual, again.actual):
        raise server.fault(
            "gives other values for a text the second time, as a stale prefix cache does",
            f"Restart it with {server.dialect.no_prefix_cache_flag}, or in a wider --dtype.",
        )
    before = sum(gap(first, other, p - 1) for p, other in zip(places, others, strict=True))
    at = sum(gap(first, other, p) for p, other in zip(places, others, strict=True))
    if at <= 3 * before + 1e-3:
        raise server.misaligned("a change to one token does not show first in the prediction that follows it")
    return first.actual
