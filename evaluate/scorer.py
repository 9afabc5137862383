"""Log-probabilities of many texts, with each prefix that they share computed once.

Sorted texts form a trie. The model's body and head run on its nodes, as one packed row; only attention sees each text
whole. The two sentences of a pair share a prefix, and so do the templates of a task.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from teachercache.errors import TeacherCacheError
from teachercache.model.attention import Pass
from teachercache.model.layouts import Layout
from teachercache.model.loading import context_length
from teachercache.model.packed import PackedModel
from teachercache.model.prefixes import Prefix
from teachercache.model.teacher import freeze
from teachercache.model.weights.placement import Placement, pass_tokens
from teachercache.runtime.devices import autocast
from teachercache.runtime.memory import PassSize

MAX_SHARING = 4  # positions in a row for each token of the budget; attention's memory grows with them


class Span(NamedTuple):
    ids: tuple[int, ...]
    start: int = 1  # the first token that is scored; those before it are context


@dataclass
class _Trie:
    """A prefix tree of spans. Each node is a prefix with a next token, so a span's last token needs no node."""

    spans: list[Span] = field(default_factory=list)
    skipped: list[int] = field(default_factory=list)  # each span's tokens that a `Prefix` holds, and that need no node
    tokens: list[int] = field(default_factory=list)  # the last of each node
    depths: list[int] = field(default_factory=list)
    paths: list[list[int]] = field(default_factory=list)  # each span's nodes
    positions: int = 0

    def shared(self, span: Span, skipped: int) -> int:
        """Count a span's tokens that need no new node. Spans come sorted, so only the previous one needs checking."""
        if not self.spans or self.skipped[-1] != skipped:
            return skipped
        before = self.spans[-1].ids[:-1]
        depth = min(len(before), len(span.ids) - 1)
        return next((i for i in range(skipped, depth) if before[i] != span.ids[i]), depth)

    def add(self, span: Span, skipped: int) -> None:
        shared = self.shared(span, skipped)
        first = len(self.tokens)
        self.tokens += span.ids[shared:-1]
        self.depths += range(shared, len(span.ids) - 1)
        known = self.paths[-1][: shared - skipped] if self.paths else []
        self.paths.append([*known, *range(first, len(self.tokens))])
        self.spans.append(span)
        self.skipped.append(skipped)
        self.positions += len(self.paths[-1])


def _tries(spans: Sequence[Span], budget: int, prefix: Prefix | None = None) -> Iterator[_Trie]:
    trie = _Trie()
    for span in spans:
        length = len(span.ids) - 1
        skipped = prefix.shared(span.ids[: span.start - 1]) if prefix else 0
        nodes = len(trie.tokens) + length - trie.shared(span, skipped)
        if trie.spans and (nodes > budget or trie.positions + length - skipped > MAX_SHARING * budget):
            yield trie
            trie = _Trie()
        trie.add(span, skipped)
    if trie.spans:
        yield trie


class Scorer:
    """Scores spans under a model. The body autocasts to `precision`; the head runs in fp32 and the sums in fp64."""

    def __init__(
        self, model: PackedModel, tokenizer: PreTrainedTokenizerBase, precision: str = "fp32", budget: int | None = None
    ) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.precision = precision
        self.device = model.model.device
        self.context = context_length(model.model.config)
        self.head = model.head.to(torch.float32)
        fix = "Use a lower --max-memory, a smaller --window or --precision bf16."
        self.size = PassSize(budget or pass_tokens(model.model), self.device, fix)

    @classmethod
    def frozen(
        cls, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, device: str, precision: str = "fp32"
    ) -> "Scorer":
        """A scorer of a model that will not be trained."""
        packed, _, autocast_precision = freeze(model, Placement(device, precision=precision))
        return cls(packed, tokenizer, autocast_precision)

    def logprobs(self, spans: Sequence[Span], advance: Callable[[float], None] = lambda _: None) -> list[float]:
        """Sum each span's scored log-probs. Equal spans get equal sums. `advance` gets each fraction completed."""
        sums = {span: float(values.sum()) for span, values in self.predictions(spans, (), advance)}
        return [sums.get(span, 0.0) for span in spans]

    @torch.no_grad()
    def predictions(
        self, spans: Sequence[Span], tokens: Sequence[int], advance: Callable[[float], None] = lambda _: None
    ) -> Iterator[tuple[Span, np.ndarray]]:
        """Yield each distinct span, with a row for each scored token: its log-prob, and then those of `tokens`."""
        self.model.eval()
        distinct = sorted({span for span in spans if span.start < len(span.ids)})
        largest = max((max(span.ids) for span in distinct), default=0)
        if largest >= len(self.head.weight):
            raise TeacherCacheError(
                f"The tokenizer gives the id {largest:,}, but the model has only {len(self.head.weight):,} tokens. "
                "Save it with the tokenizer that it was trained with."
            )
        with autocast(self.device, self.precision):
            contexts = [span.ids[: span.start - 1] for span in distinct]
            prefix = Prefix.of(self.model, contexts, sum(len(span.ids) for span in distinct))
        done = 0
        while done < len(distinct):
            for trie in _tries(distinct[done:], self.size.tokens, prefix):
                found = self.size.once(partial(self._predict, trie, tokens, prefix), len(trie.tokens), len(trie.spans))
                if found is None:  # memory ran out, so the rest goes into smaller tries
                    break
                yield from zip(trie.spans, found, strict=True)
                done += len(trie.spans)
                advance(len(trie.spans) / len(distinct))

    def _predict(self, trie: _Trie, tokens: Sequence[int], prefix: Prefix | None) -> list[np.ndarray]:
        layout = Layout(np.array([len(path) for path in trie.paths]), self.device, np.concatenate(trie.paths))
        state = Pass(layout, prefix=prefix.stored if prefix else None)
        with autocast(self.device, self.precision):
            hidden = self.model.run(self._tensor(trie.tokens), self._tensor(trie.depths), state)

        # An edge leads from a node to a token that is scored after it.
        targets = np.concatenate([span.ids[span.start :] for span in trie.spans])
        sources = [path[span.start - len(span.ids) :] for span, path in zip(trie.spans, trie.paths, strict=True)]
        nodes, node_of_edge = np.unique(np.concatenate(sources), return_inverse=True)
        edges = np.empty((len(targets), 1 + len(tokens)))
        for chunk in self.head.chunks(len(nodes)):
            logits = self.head.logits(hidden[self._tensor(nodes[chunk])])
            torch.log_softmax(logits, -1, out=logits)
            inside = (chunk.start <= node_of_edge) & (node_of_edge < chunk.stop)
            rows = self._tensor(node_of_edge[inside] - chunk.start)
            edges[inside, 0] = logits[rows, self._tensor(targets[inside])].cpu()
            edges[inside, 1:] = logits.index_select(1, self._tensor(tokens))[rows].cpu()
        check_numbers(edges, self.precision)
        return np.split(edges, np.cumsum([len(source) for source in sources[:-1]], dtype=int))

    def _tensor(self, values: Sequence[int] | np.ndarray) -> torch.Tensor:
        return torch.as_tensor(values, dtype=torch.int64, device=self.device)


def check_numbers(scores: np.ndarray, precision: str) -> None:
    if np.isnan(scores).any():
        fix = "Check its weights." if precision == "fp32" else "Score it with --precision fp32."
        raise TeacherCacheError(f"The model's output is NaN. {fix}")
