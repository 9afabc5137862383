"""The classifiers of Wadhwa et al.: trained on the candidates' answers, then applied to the students'."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression

from teachercache.attribution.features.answers import MIN_ANSWERS, folds
from teachercache.attribution.features.tagging import Tagged
from teachercache.errors import TeacherCacheError

TOP_TEMPLATES = 50
FOLDS = 2

# (training answers, their candidates' numbers, test answers) to (test answers, candidates) probabilities
Classifier = Callable[[Sequence[Any], np.ndarray, Sequence[Any]], np.ndarray]


def splits(
    train_keys: np.ndarray, labels: np.ndarray, test_keys: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield (train, test) indices. Each test answer appears once, and no prompt is on both sides of a split."""
    apart, sizes = ~np.isin(train_keys, test_keys), np.bincount(labels)
    if (np.bincount(labels[apart], minlength=len(sizes)) >= np.maximum(sizes / FOLDS, MIN_ANSWERS)).all():
        yield np.flatnonzero(apart), np.arange(len(test_keys))
        return
    for fold in range(FOLDS):
        if len(test := np.flatnonzero(folds(test_keys, FOLDS) == fold)):
            train = np.flatnonzero(~np.isin(train_keys, test_keys[test]))
            if len(set(labels[train])) < len(sizes):
                raise TeacherCacheError("A candidate answered too few different prompts. Give it more of them.")
            yield train, test


def classify(
    classifier: Classifier,
    train: Sequence[Any],
    train_keys: np.ndarray,
    labels: np.ndarray,
    test: Sequence[Any],
    test_keys: np.ndarray,
) -> np.ndarray:
    probabilities = np.empty((len(test), labels.max() + 1))
    for seen, asked in splits(train_keys, labels, test_keys):
        probabilities[asked] = classifier([train[i] for i in seen], labels[seen], [test[i] for i in asked])
    return probabilities


def by_templates(train: Sequence[Tagged], labels: np.ndarray, test: Sequence[Tagged]) -> np.ndarray:
    """Classify by whether an answer contains each of the 50 most common templates of the training answers."""
    counts = Counter(template for tagged in train for template in tagged.templates())
    common = sorted(counts, key=lambda template: (-counts[template], template))[:TOP_TEMPLATES]
    vectorizer = CountVectorizer(analyzer=Tagged.templates, vocabulary=common, binary=True, lowercase=False)
    return _regress(vectorizer, train, labels, test)


def by_words(longest: int, train: Sequence[str], labels: np.ndarray, test: Sequence[str]) -> np.ndarray:
    """Classify by n-gram counts. Most n-grams occur in only one answer and carry no signal, so those are dropped."""
    return _regress(CountVectorizer(ngram_range=(1, longest), min_df=2), train, labels, test)


def _regress(vectorizer: CountVectorizer, train: Sequence[Any], labels: np.ndarray, test: Sequence[Any]) -> np.ndarray:
    try:
        features = vectorizer.fit_transform(train)
    except ValueError:  # an empty vocabulary
        raise TeacherCacheError("The candidates' answers are too short to learn from. Give longer ones.") from None
    model = LogisticRegression(class_weight="balanced", max_iter=2000).fit(features, labels)
    return model.predict_proba(vectorizer.transform(test))
