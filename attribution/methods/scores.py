"""One interface to the methods of Wadhwa et al.: each scores every student answer under every candidate."""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.preprocessing import normalize

from teachercache.attribution.attribute_options import MethodOptions, by_name
from teachercache.attribution.features.answers import MIN_ANSWERS, Lineup
from teachercache.attribution.features.tagging import Tags
from teachercache.attribution.methods.classifiers import Classifier, by_templates, by_words, classify
from teachercache.errors import TeacherCacheError

CLASSIFIERS = ("templates", "bow", "ngrams", "bert")
SIMILARITIES = ("cosine", "bertscore")


@dataclass(frozen=True)
class Scores:
    places: np.ndarray  # of the scored answers, in the student's rows
    candidates: list[str]
    values: np.ndarray  # (answers, candidates); higher is more alike

    @property
    def votes(self) -> np.ndarray:
        """Each answer's one vote, shared among the candidates that tie for its best score."""
        best = self.values == self.values.max(1, keepdims=True)
        return best / best.sum(1, keepdims=True)


def obstacle(method: str, lineup: Lineup, config: MethodOptions) -> str | None:
    """Return why the method cannot run on these inputs and how to fix that, or None if it can run."""
    models = teacher_models(lineup, config)
    if method == "perplexity" and not models:
        return "--method perplexity needs the candidates' weights. Give each as --teacher-model NAME=MODEL."
    if method in SIMILARITIES and (least := min(len(lineup.shared_keys(s)) for s in lineup.students)) < MIN_ANSWERS:
        return (
            f"--method {method} compares answers to the same prompt, and the files share {least} prompts. "
            f"Give each an instruction column with at least {MIN_ANSWERS} in common, or choose another method."
        )
    return None


def teacher_models(lineup: Lineup, config: MethodOptions) -> dict[str, str]:
    models = by_name("--teacher-model", config.teacher_model or (), "NAME=MODEL")
    if unknown := sorted(models.keys() - set(lineup.names)):
        raise TeacherCacheError(f"--teacher-model: {unknown[0]!r} is no candidate. Use: {', '.join(lineup.names)}.")
    return models


def score(method: str, lineup: Lineup, tags: Tags, config: MethodOptions, results: str | Path) -> list[Scores]:
    """Score each student's answers with one method. Only the methods that need torch import it."""
    if method in SIMILARITIES:
        return _similarities(method, lineup, config)
    texts, names = [text for student in lineup.students for text in student.texts], lineup.names
    if method == "perplexity":
        from teachercache.attribution.methods.neural import mean_logprobs

        models = teacher_models(lineup, config)
        names = [name for name in names if name in models]
        values = np.stack([mean_logprobs(models[name], texts, config, results) for name in names], 1)
    else:
        train, test = (
            [answer for each in files for answer in (tags[each] if method == "templates" else each.texts)]
            for files in (lineup.candidates, lineup.students)
        )
        train_keys, test_keys = (np.concatenate([e.keys for e in fs]) for fs in (lineup.candidates, lineup.students))
        labels = np.repeat(np.arange(len(names)), [len(each.rows) for each in lineup.candidates])
        values = classify(_classifier(method, config), train, train_keys, labels, test, test_keys)
    stops = np.cumsum([len(student.rows) for student in lineup.students])
    return [Scores(np.arange(len(part)), names, part) for part in np.split(values, stops[:-1])]


def _classifier(method: str, config: MethodOptions) -> Classifier:
    if method == "bert":
        from teachercache.attribution.methods.neural import by_bert

        return partial(by_bert, config)
    return by_templates if method == "templates" else partial(by_words, 1 if method == "bow" else 4)


def _similarities(method: str, lineup: Lineup, config: MethodOptions) -> list[Scores]:
    """Score by cosine or BERTScore, prompt by prompt, so a candidate's answer is embedded once for all students."""
    asked: dict[int, list[tuple[int, int]]] = defaultdict(list)  # a prompt's students, and places in their rows
    for number, student in enumerate(lineup.students):
        shared = set(lineup.shared_keys(student))
        for place, row in enumerate(student.rows):
            if row.key in shared:
                asked[row.key].append((number, place))
    theirs = zip(*([each.rows[i].text for i in each.find(list(asked))] for each in lineup.candidates), strict=True)
    ours = ([lineup.students[number].rows[place].text for number, place in entries] for entries in asked.values())
    groups = list(zip(ours, theirs, strict=True))
    if method == "bertscore":
        from teachercache.attribution.methods.neural import bertscores

        values = np.concatenate(bertscores(config, groups))
    else:
        values = np.concatenate([_cosines(*group) for group in groups])
    numbers, places = np.concatenate(list(asked.values())).T
    return [Scores(places[numbers == i], lineup.names, values[numbers == i]) for i in range(len(lineup.students))]


def _cosines(ours: list[str], theirs: tuple[str, ...]) -> np.ndarray:
    """Cosine similarities of word counts. An extra dummy text keeps the vocabulary from being empty."""
    counts = normalize(CountVectorizer().fit_transform([*ours, *theirs, "word"]))
    return (counts[: len(ours)] @ counts[len(ours) : -1].T).toarray()
