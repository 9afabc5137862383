"""How closely a student matches its teacher on sentences that neither trained on (Figure S2 of Yamakoshi et al.)."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from teachercache.batches.batch import Batch, collate
from teachercache.batches.ragged import TokenSequence
from teachercache.evaluate.agreement import compare_with_teacher
from teachercache.evaluate.eval_options import EvalConfig
from teachercache.evaluate.pairs.benchmarks import Benchmark
from teachercache.evaluate.pairs.pair_scores import encode_pairs
from teachercache.evaluate.subject import Subject
from teachercache.losses.attention_loss import squared_error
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
        self._convention = config.convention
        self._subject = subject
        self._pairs = []
        for pairs in benchmark.tasks.values():  # the same random items of every task, as in the paper
            lots = draw(Use.ALIGNMENT_ITEMS, np.array([pair.item for pair in pairs]))
            self._pairs += [pairs[i] for i in np.argsort(lots)[:ITEMS_PER_TASK]]
        trained = subject.source.options
        name = config.teacher or trained.get("teacher") or DEFAULT_TEACHER
        revision = trained.get("revision") if name == trained.get("teacher") else None
        self._source = ModelSource(name, revision, config.allow_pickle)
        fix = "Alignment compares the two token by token, so choose a --teacher with the student's tokenizer."
        check_same_tokens(subject.folder.name, subject.source.tokenizer, self._source.tokenizer, fix)
        self._teacher = LocalTeacher(self._source, config.device, subject.precision, max_memory=config.max_memory)

    def run(self) -> dict[str, Any]:
        """The row of `alignments`, measured and stored unless it is stored already."""
        stem = fingerprint([self._teacher.fingerprint, self._convention, [pair.hash for pair in self._pairs]])
        return self._subject.stored("alignments", stem, self._measure)

    def _measure(self) -> dict[str, Any]:
        scorer = self._subject.scorer
        teacher = self._teacher
        good = [span.ids for span in encode_pairs(scorer, self._pairs, "blimp", self._convention)[::2]]
        batch = collate([TokenSequence(i, i, 0, {"input_ids": np.array(ids)}) for i, ids in enumerate(good) if ids[1:]])
        longest = int(batch.lengths.max())
        check_fit(self._source.config, "teacher", longest, int(batch.input_ids.max()), "Choose another --teacher.")
        maps = teacher.model.gives_maps() and scorer.model.gives_maps()
        if maps:
            teacher.shape = replace(teacher.shape, attention_layers=tuple(range(teacher.shape.layers)))
        tokens = batch.labels.numel()
        kl, attention, averaged = scorer.size.attempt(partial(self._sums, batch), tokens, int(batch.lengths.min()))
        return {
            "step": self._subject.step,
            "convention": self._convention,
            "teacher": self._source.name,
            "sentences": len(batch.lengths),
            "logit_kl": kl / tokens,
            "attention_loss": attention / len(batch.lengths) if maps else None,
            "averaged_attention_loss": averaged / len(batch.lengths) if maps else None,
        }

    @torch.no_grad()
    def _sums(self, batch: Batch, max_tokens: int) -> np.ndarray:
        """The summed KL, attention loss, and attention loss after averaging over layers and heads."""
        student = self._subject.scorer
        rules = {rule: x for rule, x in self._subject.source.options.items() if rule in ("layer_map", "head_map")}
        sums = np.zeros(3)
        for piece in map(self._teacher.targets, batch.split(max_tokens)):
            with autocast(student.device, student.precision):
                output = student.model(piece, attention=piece.attention is not None)
            _, kl, _ = compare_with_teacher(output.hidden[0], student.head, piece)
            sums[0] += kl.sum().item()
            if piece.attention is not None:
                attention, _ = squared_error(output.maps, output.layers, piece, **rules)
                gap = torch.stack(list(output.maps.values()), 1).mean((1, 2)) - piece.attention.float().mean((1, 2))
                sums[1:] += [attention.item(), gap.square().sum().item()]
        return sums
