"""Runs the tests that need a suspect's weights, with one model in memory at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from teachercache.attribution.attribute_options import AttributeConfig
from teachercache.attribution.features.answers import Lineup
from teachercache.attribution.methods.gains import Openings, check_base, gain_signals, weight_sample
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

    by_logits = _test_logits([*sources, *teachers.values()], openings, config.device) if teachers else None
    suspect, base = (openings.read(_scorer(source, config.device), source) for source in sources)
    signals = gain_signals(suspect, base, openings.keys)
    finding = judge(signals, lineup.names, lineup.groups)
    if by_logits:
        finding = _firmer(finding, judge(by_logits, list(teachers), lineup.groups))
    return Weighing(signals, finding, fingerprints)


def _test_logits(models: Sequence[ModelSource | TeacherCache], openings: Openings, device: str) -> Signals:
    """Compare the suspect, its base and the candidates. A cache has predictions only for its own texts."""
    cached = {i: Rows.cached(model) for i, model in enumerate(models) if isinstance(model, TeacherCache)}
    answers = (f"{prompt}\n{x}" for prompt, *row in zip(openings.prompts, *openings.texts, strict=True) for x in row)
    texts = cached[min(cached)].texts if cached else list(islice(answers, TEXTS))
    rows = [Rows.tokenised(x, texts) if isinstance(x, ModelSource) else cached[i] for i, x in enumerate(models)]
    matching = Matching(rows)
    suspect, base, *candidates = (
        matching.of_model(own, _scorer(x, device)) if isinstance(x, ModelSource) else matching.of_cache(own, x)
        for own, x in zip(rows, models, strict=True)
    )
    return logit_signals(*matching.misfits(suspect, base, candidates))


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
