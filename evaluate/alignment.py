"""How like its teacher a student is on sentences that neither trained on: Figure S2 of Yamakoshi et al."""

import heapq
from collections.abc import Mapping
from itertools import groupby
from typing import Any

import numpy as np
import torch

from teachercache.batch import Batch, Sentence, collate
from teachercache.config import DEFAULT_TEACHER
from teachercache.draws import Use, draw
from teachercache.evaluate.benchmarks import Benchmark, Pair
from teachercache.evaluate.config import EvalConfig
from teachercache.evaluate.conventions import encode_pairs
from teachercache.evaluate.matching import squared_error
from teachercache.evaluate.scorer import Scorer
from teachercache.evaluate.subject import Subject
from teachercache.hardware import autocast
from teachercache.hashes import fingerprint
from teachercache.identity import weights_fingerprint
from teachercache.models import check_fit, check_same_tokens, load_config, load_model, load_tokenizer
from teachercache.targets import teacher_target
from teachercache.teacher import Teacher

ITEMS_PER_TASK = 3


class AlignmentJob:
    """Making it loads the teacher, so a wrong one fails before any work."""

    def __init__(self, blimp: Benchmark, config: EvalConfig, subject: Subject) -> None:
        self._config, self._subject, self._pairs = config, subject, sample(blimp)
        self._name = config.teacher or subject.options.get("teacher") or DEFAULT_TEACHER
        revision = subject.options.get("revision") if self._name == subject.options.get("teacher") else None
        load_config(self._name, revision)
        fix = "Alignment compares the two token by token, so choose a --teacher with the student's tokenizer."
        check_same_tokens(subject.folder.name, subject.tokenizer, load_tokenizer(self._name, revision), fix)
        self._weights = load_model(self._name, revision, config.allow_pickle)

    def run(self) -> dict[str, Any]:
        """The row of `alignments`, measured and stored unless it is stored already."""
        folder = self._subject.folder
        stem = fingerprint([weights_fingerprint(self._weights), self._config.convention, [p.hash for p in self._pairs]])
        if not folder.read("alignments", stem):
            folder.write("alignments", stem, [self._measure()])
        return folder.read("alignments", stem)[0]

    def _measure(self) -> dict[str, Any]:
        subject, scorer, convention = self._subject, self._subject.scorer, self._config.convention
        good = encode_pairs(scorer, self._pairs, "blimp", convention)[::2]
        batch = collate([Sentence(i, i, 0, {"input_ids": np.array(s.ids)}) for i, s in enumerate(good) if s.ids[1:]])
        check_fit(self._weights.config, "teacher", int(batch.lengths.max()), int(batch.input_ids.max()))
        teacher = Teacher(self._weights, scorer.device, subject.precision)
        maps = teacher.model.gives_maps() and scorer.model.gives_maps()
        teacher.keep_maps(tuple(range(teacher.model.layers * maps)))
        rules = {rule: value for rule, value in subject.options.items() if rule in ("layer_map", "head_map")}
        totals = np.sum([_distances(scorer, teacher.annotate(piece), rules) for piece in batch.split(scorer.budget)], 0)
        kl, attention, averaged = np.divide(totals, [batch.labels.numel(), len(batch.lengths), len(batch.lengths)])
        return {
            "step": subject.step,
            "convention": convention,
            "teacher": self._name,
            "sentences": len(batch.lengths),
            "logit_kl": kl,
            "attention_loss": attention if maps else None,
            "averaged_attention_loss": averaged if maps else None,
        }


def sample(benchmark: Benchmark) -> list[Pair]:
    """The same random places in every task, for every model."""
    tasks = groupby(benchmark.read(), lambda pair: pair.task)
    return [pair for _, pairs in tasks for pair in heapq.nsmallest(ITEMS_PER_TASK, pairs, _lot)]


def _lot(pair: Pair) -> int:
    return int(draw(Use.ALIGNMENT_ITEMS, pair.item)[0])


@torch.no_grad()
def _distances(student: Scorer, batch: Batch, rules: Mapping[str, str]) -> np.ndarray:
    """The KL, the attention loss, and that loss between maps averaged over layers and heads; each summed."""
    with autocast(student.device, student.precision):
        output = student.model(batch, attention=batch.attention is not None)
    kl = 0.0
    for chunk in student.head.chunks(batch.labels.numel()):
        log_q = student.head.logits(output.hidden[0, chunk]).log_softmax(-1)
        kl += teacher_target(batch, chunk, log_q.shape[1]).kl(log_q).sum().item()
    if batch.attention is None:
        return np.array([kl, 0, 0])
    attention, _ = squared_error(output.maps, output.layers, batch, **rules)
    averaged = torch.stack(list(output.maps.values()), 1).mean((1, 2)) - batch.attention.float().mean((1, 2))
    return np.array([kl, attention.item(), averaged.square().sum().item()])
