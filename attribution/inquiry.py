"""What an attribution and a study share: running methods on a lineup, and storing all that they see and find."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING

from teachercache.attribution.attribute_options import MethodOptions
from teachercache.attribution.features.answers import Answers, Lineup
from teachercache.attribution.features.tagging import Tagger, Tags, count_templates, text_hash
from teachercache.attribution.methods.scores import Scores, obstacle, score
from teachercache.attribution.methods.similarity import compare, profile
from teachercache.attribution.methods.verdict import Finding, Signals, judge, judge_closed_set
from teachercache.errors import TeacherCacheError
from teachercache.evaluate.intervals import keyed_weights
from teachercache.results.jobs import Job
from teachercache.results.run_folder import RunFolder
from teachercache.runtime.terminal import say

if TYPE_CHECKING:
    from teachercache.attribution.weighing import Weighing

ALIKE = 0.99  # the likeness in habits above which two candidates are pointed out. It decides nothing
_TAGGED = {"combined", "templates"}  # the default method needs tags only for its report's examples


@dataclass
class Inquiry:
    lineup: Lineup
    folder: RunFolder
    tags: Tags  # empty if no method needed them
    templates: dict[Answers, Counter[str]] = field(default_factory=dict)  # how often each occurs
    scores: dict[str, list[Scores]] = field(default_factory=dict)  # by method, then student
    signals: list[Signals] = field(default_factory=list)  # of the default method or of weights, by student
    findings: dict[str, list[Finding]] = field(default_factory=dict)


def inquire(
    command: str,
    lineup: Lineup,
    methods: Sequence[str],
    config: MethodOptions,
    results: str | Path,
    truth: Mapping[str, str] | None = None,
    weighing: "Weighing | None" = None,
) -> Inquiry:
    """Run the methods and store the results. `truth`, each student's known teacher, is stored; no method sees it."""
    for method in methods:
        if fault := obstacle(method, lineup, config):
            raise TeacherCacheError(fault)
    tagger = Tagger(config.tagger) if _TAGGED & set(methods) else None
    _check_language(lineup, tagger)
    inputs = {
        "method": list(methods),
        "tagger": tagger and tagger.identity,
        "the answers": lineup.fingerprint,
        "the known teachers": truth,
    } | ({"the weights": weighing.fingerprints} if weighing else {})
    job = Job(results, command, config.name, config, inputs)
    folder, config = job.folder, job.config
    inquiry = Inquiry(lineup, folder, tagger.tag(list(lineup.roles), results) if tagger else {})
    for method in methods:
        if weighing:
            inquiry.signals, inquiry.findings[method] = [weighing.signals], [weighing.finding]
        elif method == "combined":
            _compare_texts(inquiry)
        else:
            say(f"Running the method {method}.")
            inquiry.scores[method] = scores = score(method, lineup, inquiry.tags, config, results)
            inquiry.findings[method] = [
                judge_closed_set(keyed_weights(student.keys[each.places]) @ each.values, each.candidates, lineup.names)
                for student, each in zip(lineup.students, scores, strict=True)
            ]
    with folder.locked(wait=True):
        job.claim()
        _store_texts(inquiry)
        for method in methods:
            _store_method(inquiry, method, truth or {})
    return inquiry


def _compare_texts(inquiry: Inquiry) -> None:
    lineup = inquiry.lineup
    others = [profile(answers) for answers in [*lineup.candidates, *lineup.controls]]
    inquiry.findings["combined"] = []
    for student in lineup.students:
        likeness = compare(profile(student), others)
        signals, between = likeness.signals(), likeness.between()
        for base in (compare(profile(answers), others) for answers in lineup.bases):
            signals = signals._replace(base=(base if likeness.shared else base._replace(overlap=None)).signals().scores)
        alike = [(a, b) for (i, a), (j, b) in combinations(enumerate(lineup.names), 2) if between[i, j] > ALIKE]
        inquiry.signals.append(signals)
        inquiry.findings["combined"].append(judge(signals, lineup.names, lineup.groups, alike))
    if not all(each.shared for each in inquiry.signals):
        _warn_of_style_alone(lineup)


def _check_language(lineup: Lineup, tagger: Tagger | None) -> None:
    for answers in lineup.roles:
        if (tagger is None or tagger.language == "en") and not answers.seems_english:
            fault = f"The answers of {answers.name} are mostly not English"
            if tagger:
                raise TeacherCacheError(
                    f"{fault}, so an English tagger's templates would be noise. Give English answers, a --tagger for "
                    "their language, or --method ngrams, which needs none."
                )
            say(f"Warning: {fault}. A difference of language outweighs any trace of a teacher.")


def _warn_of_style_alone(lineup: Lineup) -> None:
    bare = ", ".join(
        each.name for each in [*lineup.students, *lineup.candidates, *lineup.controls] if not each.has_prompts
    )
    cause = f"Prompts are missing for {bare} (see --prompt-column)" if bare else "The files share too few prompts"
    say(f"Warning: {cause}, so only style is compared. That seldom gives a name.")


def _store_texts(inquiry: Inquiry) -> None:
    for number, (answers, role) in enumerate(inquiry.lineup.roles.items()):
        whose = {"role": role, "model": answers.name}
        texts = [
            whose | {"item": row.item, "instruction": row.prompt, "output": row.text, "text_hash": text_hash(row.text)}
            for row in answers.rows
        ]
        inquiry.folder.write("texts", str(number), texts)
        if inquiry.tags:
            occurrences, holders = count_templates(inquiry.tags[answers])
            inquiry.templates[answers] = occurrences
            counts = [
                whose | {"template": key, "occurrences": occurrences[key], "answers": n, "share": n / len(texts)}
                for key, n in holders.items()
            ]
            inquiry.folder.write("template_counts", str(number), counts)


def _store_method(inquiry: Inquiry, method: str, truth: Mapping[str, str]) -> None:
    for number, student in enumerate(inquiry.lineup.students):
        whose, stem = {"method": method, "student": student.name}, f"{method}-{number}"
        if method in inquiry.scores:
            scores = inquiry.scores[method][number]
            predictions = [
                whose | {"item": student.rows[place].item, "candidate": name, "score": value, "vote": vote}
                for place, values, votes in zip(scores.places, scores.values, scores.votes, strict=True)
                for name, value, vote in zip(scores.candidates, values.tolist(), votes.tolist(), strict=True)
            ]
            inquiry.folder.write("predictions", stem, predictions)
        finding = asdict(inquiry.findings[method][number])
        odds = finding["probabilities"]
        evidence = [whose | row | {"probability": odds[row["candidate"]]} for row in finding["evidence"]]
        inquiry.folder.write("evidence", stem, evidence)
        finding["named_group"] = finding["group"]
        inquiry.folder.write("verdicts", stem, [whose | finding | {"true_teacher": truth.get(student.name)}])
