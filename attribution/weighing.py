"""Runs the tests that need a suspect's weights, with one model in memory at a time."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from teachercache.attribution.attribute_options import AttributeConfig
from teachercache.attribution.features.answers import Lineup
from teachercache.attribution.methods import logits
from teachercache.attribution.methods.gains import Openings, check_base, gain_signals, weight_sample
from teachercache.attribution.methods.scores import teacher_models
from teachercache.attribution.methods.verdict import Finding, Signals, evidence_of, judge
from teachercache.cache.reader import TeacherCache
from teachercache.cache.stored import is_cache
from teachercache.errors import TeacherCacheError
from teachercache.evaluate.scorer import Scorer
from teachercache.model.finding import find_model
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
    sources = [find_model(x, results, None, config.allow_pickle) for x in (config.student_model, config.base_model)]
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

    texts, theirs = _guesses(models, openings, config, results)
    logprobs, ours = [], []
    for source in sources:
        scorer = Scorer.frozen(source.load(), source.tokenizer, config.device)
        logprobs.append(openings.logprobs(scorer, source))
        ours.append(logits.guesses_at(scorer, texts, theirs[0]) if theirs else {})
        del scorer
    signals = gain_signals(logprobs[0], logprobs[1], openings.keys)
    finding = judge(signals, lineup.names, lineup.groups)
    if theirs:
        # This test favours the weakest candidate when the suspect is weak, so it is shown and decides nothing.
        by_logits = logits.logit_signals(ours[0], ours[1], theirs, texts)
        finding = replace(finding, evidence=evidence_of(by_logits, list(models), lineup.groups) + finding.evidence)
    return Weighing(signals, finding, fingerprints)


def _guesses(
    models: Mapping[str, str], openings: Openings, config: AttributeConfig, results: str | Path
) -> tuple[list[str], list[logits.Guesses]]:
    """The texts for the test of logits, and each candidate's guesses. A cache has guesses only on its own texts."""
    cached = {name: logits.cached_guesses(TeacherCache.open(x)) for name, x in models.items() if is_cache(x)}
    answers = (
        [f"{prompt}\n{text}" for text in row] for prompt, *row in zip(openings.prompts, *openings.texts, strict=True)
    )
    texts = next(iter(cached.values()))[0] if cached else list(chain(*answers))[: logits.TEXTS]

    def run(model: str) -> logits.Guesses:
        source = find_model(model, results, None, config.allow_pickle)
        return logits.top_guesses(Scorer.frozen(source.load(), source.tokenizer, config.device), texts)

    return texts, [cached[name][1] if name in cached else run(model) for name, model in models.items()]
