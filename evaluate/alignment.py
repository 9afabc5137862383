"""How closely a student matches its teacher on sentences that neither trained on (Figure S2 of Yamakoshi et al.)."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from teachercache.batches.batch import Batch, collate
from teachercache.batches.ragged import TokenSequence
from teachercache.evaluate.agreement import compare_with_teacher
from teachercache.evaluate.eval_options import EvalConfig
from teachercache.evaluate.pairs.benchmarks import Benchmark, Pair
from teachercache.evaluate.pairs.conventions import encode_pairs
from teachercache.evaluate.scorer import Scorer
from teachercache.evaluate.subject import Subject
from teachercache.model.attention_loss import squared_error
from teachercache.model.finding import ModelSource
from teachercache.model.loading import check_fit, check_same_tokens
from teachercache.model.model_options import DEFAULT_TEACHER
from teachercache.model.teacher import LocalTeacher
from teachercache.runtime.devices import autocast
from teachercache.runtime.draws import Use, draw
from teachercache.runtime.hashes import fingerprint

ITEMS_PER_TASK = 3


class AlignmentJob:
    """Measures a student's alignment. The teacher is loaded on construction, so a wrong one fails before any work."""

    def __init__(self, benchmark: Benchmark, config: EvalConfig, subject: Subject) -> None:
        self._config, self._subject, self._pairs = config, subject, sample(benchmark)
        self._name = config.teacher or subject.source.options.get("teacher") or DEFAULT_TEACHER
        revision = (
            subject.source.options.get("revision") if self._name == subject.source.options.get("teacher") else None
        )
        source = ModelSource(self._name, revision, config.allow_pickle)
        self._architecture = source.config
        fix = "Alignment compares the two token by token, so choose a --teacher with the student's tokenizer."
        check_same_tokens(subject.folder.name, subject.source.tokenizer, source.tokenizer, fix)
        self._teacher = LocalTeacher(source, config.device, subject.precision, max_memory=config.max_memory)

    def run(self) -> dict[str, Any]:
        """The row of `alignments`, measured and stored unless it is stored already."""
        stem = fingerprint([self._teacher.fingerprint, self._config.convention, [p.hash for p in self._pairs]])
        return self._subject.stored("alignments", stem, self._measure)

    def _measure(self) -> dict[str, Any]:
        subject, scorer, convention = self._subject, self._subject.scorer, self._config.convention
        good = encode_pairs(scorer, self._pairs, "blimp", convention)[::2]
        batch = collate(
            [TokenSequence(i, i, 0, {"input_ids": np.array(s.ids)}) for i, s in enumerate(good) if s.ids[1:]]
        )
        longest, largest_id = int(batch.lengths.max()), int(batch.input_ids.max())
        check_fit(self._architecture, "teacher", longest, largest_id, "Choose another --teacher.")
        teacher = self._teacher
        maps = teacher.model.gives_maps() and scorer.model.gives_maps()
        if maps:
            teacher.shape = replace(teacher.shape, attention_layers=tuple(range(teacher.shape.layers)))
        rules = {rule: value for rule, value in subject.source.options.items() if rule in ("layer_map", "head_map")}
        totals = scorer.summed(lambda piece: _distances(scorer, teacher.targets(piece), rules), batch).numpy()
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
    """Sample a few pairs of each task, at the same random indices for every task and every model."""
    drawn: dict[str, list[tuple[int, Pair]]] = {}
    for pair in benchmark.read():
        lot = int(draw(Use.ALIGNMENT_ITEMS, pair.item)[0])
        drawn[pair.task] = sorted([*drawn.get(pair.task, ()), (lot, pair)])[:ITEMS_PER_TASK]
    return [pair for task in drawn.values() for _, pair in task]


@torch.no_grad()
def _distances(student: Scorer, batch: Batch, rules: Mapping[str, str]) -> torch.Tensor:
    """Return the summed KL, attention loss, and attention loss after averaging over layers and heads."""
    with autocast(student.device, student.precision):
        output = student.model(batch, attention=batch.attention is not None)
    _, divergences, _ = compare_with_teacher(output.hidden[0], student.head, batch)
    kl = divergences.sum().item()
    if batch.attention is None:
        return torch.tensor([kl, 0, 0])
    attention, _ = squared_error(output.maps, output.layers, batch, **rules)
    averaged = torch.stack(list(output.maps.values()), 1).mean((1, 2)) - batch.attention.float().mean((1, 2))
    return torch.tensor([kl, attention.item(), averaged.square().sum().item()])
