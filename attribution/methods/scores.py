"""The methods of Wadhwa et al. Each scores every answer of every suspect under every candidate."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize

from teachercache.attribution.attribute_options import MethodOptions, by_name
from teachercache.attribution.features.answers import MIN_ANSWERS, Answer, Lineup, folds, shared_prompts
from teachercache.attribution.features.tagging import Tagged, Tags
from teachercache.errors import TeacherCacheError

CLASSIFIERS = ("templates", "bow", "ngrams", "bert")
SIMILARITIES = ("cosine", "bertscore")
TOP_TEMPLATES = 50


class Scores(NamedTuple):
    rows: list[Answer]  # of one suspect: those that were scored
    values: np.ndarray  # (answers, candidates); higher is more alike

    @property
    def keys(self) -> np.ndarray:
        return np.array([row.key for row in self.rows], np.uint64)

    @property
    def votes(self) -> np.ndarray:
        """Each answer's one vote, shared among the candidates that tie for its best score."""
        best = self.values == self.values.max(1, keepdims=True)
        return best / best.sum(1, keepdims=True)


def obstacle(method: str, lineup: Lineup, config: MethodOptions) -> str | None:
    """Why the method cannot run on these inputs and how to fix that, or None if it can run."""
    models = by_name("--teacher-model", config.teacher_model or (), "NAME=MODEL")
    for name in sorted(models.keys() - lineup.names):
        raise TeacherCacheError(f"--teacher-model: {name!r} is no candidate. Use: {', '.join(lineup.names)}.")
    if method == "perplexity" and len(models) < len(lineup.names):
        return "--method perplexity needs the candidates' weights. Give each one's as --teacher-model NAME=MODEL."
    if method in SIMILARITIES:
        fewest = min(len(shared_prompts([suspect, *lineup.candidates])) for suspect in lineup.suspects)
        if fewest < MIN_ANSWERS:
            return (
                f"--method {method} compares answers to the same prompt, and the files share {fewest} prompts. "
                f"Give each an instruction column with at least {MIN_ANSWERS} in common, or choose another method."
            )
    return None


def score(method: str, lineup: Lineup, tags: Tags, config: MethodOptions, results: str | Path) -> list[Scores]:
    """Score each suspect's answers with one method. Only the methods that need torch import it."""
    if method in SIMILARITIES:
        return _similarities(method, lineup, config)
    answers: Mapping[Any, Sequence[Any]] = tags if method == "templates" else {x: x.texts for x in lineup.roles}
    test = [answer for suspect in lineup.suspects for answer in answers[suspect]]
    if method == "perplexity":
        from teachercache.attribution.methods.neural import mean_logprobs

        models = by_name("--teacher-model", config.teacher_model or ())
        values = np.stack([mean_logprobs(models[name], test, config, results) for name in lineup.names], 1)
    else:
        classify: Callable[..., np.ndarray] = partial(_regress, method)
        if method == "bert":
            from teachercache.attribution.methods.neural import by_bert

            classify = partial(by_bert, config)
        train = [answer for candidate in lineup.candidates for answer in answers[candidate]]
        labels = np.repeat(np.arange(len(lineup.names)), [len(each.rows) for each in lineup.candidates])
        train_keys = np.concatenate([each.keys for each in lineup.candidates])
        test_keys = np.concatenate([each.keys for each in lineup.suspects])
        values = np.empty((len(test), len(lineup.names)))
        for seen, asked in splits(train_keys, labels, test_keys):
            values[asked] = classify([train[i] for i in seen], labels[seen], [test[i] for i in asked])
    stops = np.cumsum([len(suspect.rows) for suspect in lineup.suspects])
    return [Scores(x.rows, part) for x, part in zip(lineup.suspects, np.split(values, stops[:-1]), strict=True)]


def splits(
    train_keys: np.ndarray, labels: np.ndarray, test_keys: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield (train, test) indices. Each test answer appears once, and no prompt is on both sides of a split."""
    apart = ~np.isin(train_keys, test_keys)
    sizes = np.bincount(labels)
    if (np.bincount(labels[apart], minlength=len(sizes)) >= np.maximum(sizes / 2, MIN_ANSWERS)).all():
        yield np.flatnonzero(apart), np.arange(len(test_keys))
        return
    for half in np.unique(folds(test_keys)):
        test = np.flatnonzero(folds(test_keys) == half)
        train = np.flatnonzero(~np.isin(train_keys, test_keys[test]))
        if len(set(labels[train])) < len(sizes):
            raise TeacherCacheError("A candidate answered too few different prompts. Give it more of them.")
        yield train, test


def _regress(method: str, train: Sequence[Any], labels: np.ndarray, test: Sequence[Any]) -> np.ndarray:
    """(test answers, candidates) probabilities from a logistic regression on templates, words or n-grams."""
    if method == "templates":
        counts = Counter(template for tagged in train for template in tagged.templates())
        common = sorted(counts, key=lambda template: (-counts[template], template))[:TOP_TEMPLATES]
        vectorizer = CountVectorizer(analyzer=Tagged.templates, vocabulary=common, binary=True, lowercase=False)
    else:  # most n-grams occur in only one answer, where they cost memory and carry no signal
        vectorizer = CountVectorizer(ngram_range=(1, 1 if method == "bow" else 4), min_df=2)
    try:
        features = vectorizer.fit_transform(train)
    except ValueError:  # an empty vocabulary
        raise TeacherCacheError("The candidates' answers are too short to learn from. Give longer ones.") from None
    model = LogisticRegression(class_weight="balanced", max_iter=2000).fit(features, labels)
    return model.predict_proba(vectorizer.transform(test))


def _similarities(method: str, lineup: Lineup, config: MethodOptions) -> list[Scores]:
    """Score by cosine or BERTScore, prompt by prompt, so a candidate's answer is embedded once for all suspects."""
    asked: dict[int, list[tuple[int, Answer]]] = defaultdict(list)  # by prompt: each suspect's number and answer
    for number, suspect in enumerate(lineup.suspects):
        shared = set(shared_prompts([suspect, *lineup.candidates]))
        for row in (row for row in suspect.rows if row.key in shared):
            asked[row.key].append((number, row))
    theirs = zip(*([each.rows[i].text for i in each.find(list(asked))] for each in lineup.candidates), strict=True)
    ours = ([row.text for _, row in entries] for entries in asked.values())
    pairs = list(zip(ours, theirs, strict=True))
    if method == "bertscore":
        from teachercache.attribution.methods.neural import bertscores

        parts = bertscores(config, pairs)
    else:
        parts = []
        for first, second in pairs:  # the extra text keeps the vocabulary from being empty
            counts = normalize(CountVectorizer().fit_transform([*first, *second, "word"]))
            parts.append((counts[: len(first)] @ counts[len(first) : -1].T).toarray())
    values = np.concatenate(parts)
    numbers, rows = zip(*chain.from_iterable(asked.values()), strict=True)
    owned = [np.flatnonzero(np.equal(numbers, number)) for number in range(len(lineup.suspects))]
    return [Scores([rows[i] for i in places], values[places]) for places in owned]
