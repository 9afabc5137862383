"""A teacher on a vLLM or SGLang server. It gives a top k and the mass of the rest, and its weights stay there."""

from dataclasses import replace

import numpy as np
import torch

from teachercache.batches.batch import Batch, TeacherShape
from teachercache.batches.ragged import runs_within
from teachercache.model.finding import ModelSource
from teachercache.model.served.endpoint_options import ServedTeacherOptions
from teachercache.model.served.probes import PROBE_TOKENS, check_tokenizer, check_values, probe_row
from teachercache.model.served.rankings import Ranking, alike
from teachercache.model.served.server import Server
from teachercache.runtime.hashes import fingerprint

REQUEST_TOKENS = 1024  # a reply takes about 2.3 kB a token at a top 32. vLLM also takes at most 1,024 rows
ROUNDS = 8  # of requests in a pass. The server idles as each pass ends
SIGNATURE_TOKENS = 64


class ServedTeacher:
    head, replayable = None, False
    device, precision, weights_dtype = torch.device("cpu"), "auto", torch.float32

    def __init__(self, source: ModelSource, top_k: int, options: ServedTeacherOptions) -> None:
        """Probe the server, and refuse one whose targets would be wrong. `source` needs no weights."""
        architecture, self._tokenizer = source.config.get_text_config(), source.tokenizer
        self.shape = TeacherShape(architecture.vocab_size, architecture.num_hidden_layers, (), top_k)
        self.server = server = Server(source.name, architecture.vocab_size, top_k, options)
        self._concurrency, self.budget = options.concurrency, min(ROUNDS * options.concurrency, 256) * REQUEST_TOKENS
        self._most = server.context and server.context - server.dialect.spare
        check_tokenizer(server, source.tokenizer, source.name)
        row = probe_row(source.tokenizer, min(PROBE_TOKENS, self._most or PROBE_TOKENS))
        # What stands in for a hash of the weights: the log-probabilities of a fixed text.
        self.signature = check_values(server, row)[:SIGNATURE_TOKENS].round(3).tolist()
        self._signed, self.fingerprint = row[: SIGNATURE_TOKENS + 1], f"served-{fingerprint(self.signature)}"

    def check_length(self, tokens: int) -> None:
        """Refuse rows that the server would refuse or cut. It may take fewer tokens than it says, so one is tried."""
        server = self.server
        if self._most and tokens > self._most:
            raise server.fault(
                f"takes rows of {self._most:,} tokens, and the longest has {tokens:,}",
                f"Pass --max-length {self._most}, or restart it with a larger {server.dialect.context_flag}.",
            )
        if tokens > PROBE_TOKENS:
            server.rank([probe_row(self._tokenizer, tokens)])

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
        ids, logprobs = torch.from_numpy(whole.ids)[None], torch.from_numpy(whole.logprobs).float()[None]
        logmass = torch.from_numpy(whole.tail_mass(self.shape.vocab_size)).log().float()[None]
        return replace(
            batch,
            teacher=self.shape,
            top_ids=ids,
            top_logprobs=logprobs,
            tail_ids=ids[..., :0],
            tail_logprobs=logprobs[..., :0],
            tail_logmass=logmass,
            tail_threshold=torch.full_like(logmass, -torch.inf),
        )
