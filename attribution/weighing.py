"""Runs the tests that need a suspect's weights, with one model in memory at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np

from teachercache.attribution.attribute_options import AttributeConfig
from teachercache.attribution.features.answers import Lineup
from teachercache.attribution.methods.gains import Openings, Reading, check_base, gain_signals, weight_sample
from teachercache.attribution.methods.logits import TEXTS, Matching, Rows, logit_signals
from teachercache.attribution.methods.scores import teacher_models
from teachercache.attribution.methods.verdict import Finding, Signals, judge
from teachercache.cache.reader import TeacherCache
from teachercache.cache.stored import is_cache
from teachercache.errors import TeacherCacheError
from teachercache.evaluate.scorer import Scorer
from teachercache.model.finding import ModelSource, find_model
from teachercache.model.fingerprints import weights_fingerprint


@dataclass(frozen=True)
class Weighing:
    signals: Signals
    finding: Finding
    fingerprints: list[str]  # of the suspect and the base


def weigh(lineup: Lineup, config: AttributeConfig, results: str | Path) -> Weighing:
    assert config.student_model is not None and config.base_model is not None
    openings, models = Openings([*lineup.candidates, *lineup.controls]), teacher_models(lineup, config)
    if models and len({lineup.groups.get(name, (name,)) for name in models}) < 2:
        raise TeacherCacheError(
            "The test of logits compares candidates. Give --teacher-model for two or more, of different groups."
        )

    def find(model: str) -> ModelSource:
        return find_model(model, results, None, config.allow_pickle)

    sources = [find(config.student_model), find(config.base_model)]
    teachers = {name: TeacherCache.open(x) if is_cache(x) else find(x) for name, x in models.items()}
    samples, fingerprints = [], []
    for source in sources:  # loading twice costs little beside scoring under a wrong base
        samples.append(weight_sample(model := source.load()))
        fingerprints.append(weights_fingerprint(model))
        del model
    check_base(*samples)
    if fingerprints[0] == fingerprints[1]:
        raise TeacherCacheError(
            "--student-model and --base-model have the same weights. Give the model that the suspect was tuned from."
        )

    test = _LogitTest([*sources, *teachers.values()], openings) if teachers else None

    def read(source: ModelSource) -> Reading:
        scorer = _scorer(source, config.device)
        if test:
            test.add(scorer)
        return openings.read(scorer, source)

    signals = gain_signals(read(sources[0]), read(sources[1]), openings.keys)
    finding = judge(signals, lineup.names, lineup.groups)
    if test:
        for teacher in teachers.values():
            test.add(teacher if isinstance(teacher, TeacherCache) else _scorer(teacher, config.device))
        finding = _firmer(finding, judge(test.signals(), list(teachers), lineup.groups))
    return Weighing(signals, finding, fingerprints)


class _LogitTest:
    """The suspect, its base and the candidates on the same texts. A cache has predictions only for its own."""

    def __init__(self, models: Sequence[ModelSource | TeacherCache], openings: Openings) -> None:
        cached = {i: Rows.cached(model) for i, model in enumerate(models) if isinstance(model, TeacherCache)}
        rows = zip(openings.prompts, *openings.texts, strict=True)
        answers = (f"{prompt}\n{answer}" for prompt, *row in rows for answer in row)
        texts = cached[min(cached)].texts if cached else list(islice(answers, TEXTS))
        self._rows = [
            Rows.tokenised(x, texts) if isinstance(x, ModelSource) else cached[i] for i, x in enumerate(models)
        ]
        self._matching = Matching(self._rows)
        self._counts: list[np.ndarray] = []

    def add(self, model: Scorer | TeacherCache) -> None:
        """Count what the next of the models expects."""
        rows, matching = self._rows[len(self._counts)], self._matching
        self._counts.append(
            matching.of_model(rows, model) if isinstance(model, Scorer) else matching.of_cache(rows, model)
        )

    def signals(self) -> Signals:
        suspect, base, *candidates = self._counts
        return logit_signals(*self._matching.misfits(suspect, base, candidates))


def _firmer(by_answers: Finding, by_logits: Finding) -> Finding:
    """The finding whose lead is less likely to be chance, with the evidence of both.

    A test of logits that covers only some of the candidates decides only if it gives a name.
    """
    assert by_answers.chance is not None and by_logits.chance is not None
    whole = by_logits.outcome == "undecided" and by_logits.probabilities.keys() == by_answers.probabilities.keys()
    decides = (whole or by_logits.outcome in ("named", "group")) and by_logits.chance <= by_answers.chance
    first, other = (by_logits, by_answers) if decides else (by_answers, by_logits)
    return replace(
        first,
        summary=f"By the test of logits: {first.summary}" if decides else first.summary,
        evidence=[row for row in other.evidence if row.test not in ("gain", "overall")] + first.evidence,
        probabilities=first.probabilities | dict.fromkeys(sorted(other.probabilities.keys() - first.probabilities), 0),
    )


def _scorer(source: ModelSource, device: str) -> Scorer:
    return Scorer.frozen(source.load(), source.tokenizer, device)
