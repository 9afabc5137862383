"""What an attribution and a study share: running methods on a lineup, and storing all that they see and find."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from teachercache.attribution.attribute_options import MethodOptions
from teachercache.attribution.features.answers import Answers, Lineup
from teachercache.attribution.features.tagging import Tagger, Tags, text_hash
from teachercache.attribution.methods.scores import Scores, obstacle, score
from teachercache.attribution.methods.similarity import compare, profile
from teachercache.attribution.methods.verdict import Finding, Weighing, judge
from teachercache.errors import TeacherCacheError
from teachercache.evaluate.intervals import keyed_weights
from teachercache.results.jobs import Job
from teachercache.results.run_folder import RunFolder
from teachercache.runtime.hashes import fingerprint
from teachercache.runtime.terminal import say

# These make up about a fifth of English text, and are rare in other languages.
_ENGLISH = frozenset(re.findall(r"\w+", "the and to that with you your this it are be can from which they or not has"))


@dataclass
class Inquiry:
    lineup: Lineup
    folder: RunFolder
    tags: Tags  # empty if there was no tagger
    shared: int = 0  # prompts on which the default method, or that from weights, compared answers one to one
    scores: dict[str, list[Scores]] = field(default_factory=dict)  # of the paper's methods, by method and student
    findings: dict[str, list[Finding]] = field(default_factory=dict)  # by method and student


def inquire(
    command: str,
    lineup: Lineup,
    methods: Sequence[str],
    config: MethodOptions,
    results: str | Path,
    groups: Mapping[str, str],
    truth: Mapping[str, str] | None = None,
    weighing: Weighing | None = None,
) -> Inquiry:
    """Run the methods and store the results. `truth`, each student's known teacher, is stored; no method sees it."""
    for method in methods:
        if fault := obstacle(method, lineup, config):
            raise TeacherCacheError(fault)
    tagger = None
    if "templates" in methods or (config.tagger and "combined" in methods):
        tagger = Tagger(config.tagger or "en_core_web_sm")
    _check_language([each for each in lineup.roles if each.rows], tagger)
    inputs = {
        "method": list(methods),
        "tagger": tagger and tagger.identity,
        "the answers": fingerprint([[role, each.name, fingerprint(each.rows)] for each, role in lineup.roles.items()]),
        "the known teachers": truth,
        "the weights": weighing and weighing.fingerprints,
    }
    job = Job(results, command, config.name, config, inputs)
    inquiry = Inquiry(lineup, job.folder, tagger.tag(list(lineup.roles), results) if tagger else {})

    students = len(lineup.students)
    for method in methods:
        if weighing:
            tests = weighing.tests
            inquiry.shared = weighing.prompts
        elif method == "combined":
            candidates = [profile(each) for each in lineup.candidates]
            tests = []
            # A student and its controls are compared on the same prompts. A study's students need share none.
            for suspects in [lineup.suspects] if students == 1 else [[each] for each in lineup.students]:
                found, inquiry.shared = compare([profile(each) for each in suspects], candidates)
                tests += found
                if not inquiry.shared:
                    say(f"{suspects[0].name} shares too few prompts with the candidates, so only habits are compared.")
        else:
            say(f"Running the method {method}.")
            scores = score(method, lineup, inquiry.tags, config, results)
            inquiry.scores[method] = scores[:students]
            tests = [{"overall": keyed_weights(each.keys) @ each.values} for each in scores]
        base = tests[students] if lineup.bases else None
        controls = tests[students + len(lineup.bases) :]
        inquiry.findings[method] = [judge(each, lineup.names, groups, controls, base) for each in tests[:students]]

    with job.folder.locked(wait=True):
        job.claim()
        _store(inquiry, truth or {})
    return inquiry


def _check_language(files: Sequence[Answers], tagger: Tagger | None) -> None:
    foreign = []
    for each in files:
        answers = [re.findall(r"[^\W\d_]+", text[:1000].lower()) for text in each.texts]
        long = [words for words in answers if sum(map(len, words)) >= 40]  # shorter ones cannot be judged
        others = sum(sum(word in _ENGLISH for word in words) < 0.03 * len(words) for words in long)
        if others > len(long) / 2 and len(long) >= len(answers) / 10:
            foreign.append(each.name)
    if foreign and tagger and tagger.language == "en":
        raise TeacherCacheError(
            f"The answers of {foreign[0]} are mostly not English, so an English tagger's templates would be noise. "
            "Give a --tagger for their language, or --method ngrams, which needs none."
        )
    if 0 < len(foreign) < len(files):
        say(f"Warning: unlike the rest, {foreign[0]} is mostly not English. Language outweighs any trace of a teacher.")


def _store(inquiry: Inquiry, truth: Mapping[str, str]) -> None:
    write = inquiry.folder.write
    for number, (answers, role) in enumerate(inquiry.lineup.roles.items()):
        whose = {"role": role, "model": answers.name}
        texts = [
            whose | {"item": row.item, "instruction": row.prompt, "output": row.text, "text_hash": text_hash(row.text)}
            for row in answers.rows
        ]
        write("texts", str(number), texts)
        if inquiry.tags:
            templates = [each.templates() for each in inquiry.tags[answers]]
            occurrences = Counter(template for each in templates for template in each)
            holders = Counter(template for each in templates for template in set(each))
            counts = [
                whose | {"template": key, "occurrences": occurrences[key], "answers": n, "share": n / len(texts)}
                for key, n in sorted(holders.items())
            ]
            write("template_counts", str(number), counts)
    for method, findings in inquiry.findings.items():
        for number, (student, finding) in enumerate(zip(inquiry.lineup.students, findings, strict=True)):
            whose = {"method": method, "student": student.name}
            stem = f"{method}-{number}"
            if method in inquiry.scores:
                scores = inquiry.scores[method][number]
                predictions = [
                    whose | {"item": row.item, "candidate": name, "score": value, "vote": vote}
                    for row, values, votes in zip(scores.rows, scores.values, scores.votes, strict=True)
                    for name, value, vote in zip(inquiry.lineup.names, values.tolist(), votes.tolist(), strict=True)
                ]
                write("predictions", stem, predictions)
            write("evidence", stem, [whose | asdict(row) for row in finding.evidence])
            known = {"named_group": finding.group, "true_teacher": truth.get(student.name)}
            write("verdicts", stem, [whose | vars(finding) | known])
