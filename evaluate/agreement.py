"""How closely a model follows its teacher on a held-out cache. The teacher does not run."""

import math
from typing import Any

import torch

from teachercache.batches.batch import NO_TARGET, Batch
from teachercache.batches.targets import teacher_target
from teachercache.cache.reader import TeacherCache
from teachercache.evaluate.scorer import Scorer
from teachercache.evaluate.subject import Subject
from teachercache.model.loading import check_fit, check_same_tokens
from teachercache.runtime.devices import autocast
from teachercache.runtime.terminal import progress


class AgreementJob:
    """Measures perplexity, KL and top-1 agreement over a cache's targets. A wrong cache fails on construction."""

    def __init__(self, location: str, subject: Subject) -> None:
        self._location, self._subject, self._cache = location, subject, TeacherCache.open(location)
        fix = "They are compared token by token, so use a cache of a teacher with the model's tokenizer."
        check_same_tokens(subject.folder.name, subject.source.tokenizer, self._cache.tokenizer, fix)
        longest, largest_id = self._cache.manifest.longest, self._cache.tokenizer.vocab_size - 1
        check_fit(subject.source.config, "model", longest, largest_id, "Build a new cache with --max-length {}.")

    def run(self) -> dict[str, Any]:
        """The row of `agreements`, measured and stored unless it is stored already."""
        return self._subject.stored("agreements", self._cache.manifest.identity, self._measure)

    def _measure(self) -> dict[str, Any]:
        scorer, manifest = self._subject.scorer, self._cache.manifest
        totals, loader = torch.zeros(4, dtype=torch.float64), self._cache.loader(attention=False)
        loader.head = loader.head and loader.head.to(scorer.device)
        with progress("Comparing", manifest.tokens, "tokens") as advance:
            for batch in loader:
                totals += scorer.summed(lambda piece: _sums(scorer, piece.to(scorer.device)), batch)
                advance(batch.labels.numel())
        tokens, cross_entropy, kl, agreed = totals.tolist()
        return {
            "step": self._subject.step,
            "cache": self._location,
            "cache_hash": manifest.identity,
            "teacher": manifest.teacher.name,
            "tail": manifest.best_tail,
            "tokens": round(tokens),
            "perplexity": math.exp(cross_entropy / tokens),
            "kl": kl / tokens,
            "top1_agreement": agreed / tokens,
        }


@torch.no_grad()
def _sums(scorer: Scorer, batch: Batch) -> torch.Tensor:
    """Over a batch's targets: their number, the cross-entropy, the KL, and how often the top tokens agree."""
    with autocast(scorer.device, scorer.precision):
        hidden = scorer.model(batch).hidden[0]
    targets, sums = (batch.labels[0] != NO_TARGET).nonzero()[:, 0], []
    assert batch.top_ids is not None
    for places in (targets[chunk] for chunk in scorer.head.chunks(len(targets))):
        log_q = scorer.head.logits(hidden[places]).log_softmax(-1)
        cross_entropy = -log_q.gather(1, batch.labels[0, places, None])[:, 0]
        kl = teacher_target(batch, places, log_q.shape[1]).kl(log_q)
        agreed = log_q.argmax(-1) == batch.top_ids[0, places, 0]
        sums.append(torch.stack([torch.ones_like(kl), cross_entropy, kl, agreed]).sum(1))
    return torch.stack(sums).sum(0)
