"""The predictions of the baselines: one constant answer, and a linear model on TF-IDF features."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from spanloom.metrics.label_sets import join_labels, split_labels

MAX_TEXT_CHARACTERS = 2000
_MAX_FEATURES = 100_000  # of each kind
_INVERSE_PENALTY = 10.0  # scikit-learn's C. Its default of 1 underfits rows of unit length.
Matrix = Any  # SciPy's sparse [rows, features]


class Baseline(NamedTuple):
    """Both functions take the training targets, and return predictions in the same form."""

    constant_name: str
    constant: Callable[[Sequence[str]], str]
    linear_name: str
    linear: Callable[[Sequence[str], Matrix, Matrix], list[str]]  # also takes the training and the scored features
    method: str


def tfidf_features(train_texts: Sequence[str], texts: Sequence[str]) -> tuple[Matrix, Matrix]:
    """Return the features of both. Character n-grams serve the scripts that have no spaces, and rich morphology."""
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.pipeline import make_union

    options = {"sublinear_tf": True, "max_features": _MAX_FEATURES}
    # The default pattern would break words at combining marks. The extra word keeps a vocabulary from being empty.
    words = TfidfVectorizer(token_pattern=r"[^\s!-/:-@\[-`{-~]+|^", ngram_range=(1, 2), **options)
    union = make_union(words, TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 4), **options))
    train_features = union.fit_transform([text[:MAX_TEXT_CHARACTERS].strip() or "-" for text in train_texts])
    return train_features, union.transform([text[:MAX_TEXT_CHARACTERS] for text in texts])


def _log_odds(flags: Iterator[NDArray[np.bool_]], train_features: Matrix, features: Matrix) -> Iterator[Any]:
    """Yield the log-odds [rows] of a logistic regression for each of `flags`. Only one is in memory at a time."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    for is_member in flags:
        if is_member.all():
            yield np.full(features.shape[0], np.inf)
            continue
        # With far more features than rows, the dual problem is several times quicker to solve.
        model = LogisticRegression(C=_INVERSE_PENALTY, solver="liblinear", dual=True, tol=1e-2, random_state=0)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            model.fit(train_features, is_member)
        yield model.decision_function(features)


def _predict_label(targets: Sequence[str], train_features: Matrix, features: Matrix) -> list[str]:
    labels = sorted(set(targets))
    label_ids = {label: index for index, label in enumerate(labels)}
    classes = np.array([label_ids[target] for target in targets])
    best = np.full(features.shape[0], -np.inf)
    chosen = np.zeros(features.shape[0], np.int64)
    for index, odds in enumerate(_log_odds((classes == i for i in range(len(labels))), train_features, features)):
        chosen[odds > best] = index
        best = np.maximum(best, odds)
    return [labels[index] for index in chosen.tolist()]


def _predict_labels(targets: Sequence[str], train_features: Matrix, features: Matrix) -> list[str]:
    label_sets = [set(split_labels(target)) for target in targets]
    labels = sorted(set().union(*label_sets))
    flags = (np.array([label in row for row in label_sets]) for label in labels)
    predicted: list[list[str]] = [[] for _ in range(features.shape[0])]
    for label, odds in zip(labels, _log_odds(flags, train_features, features), strict=True):
        for row in np.flatnonzero(odds > 0).tolist():
            predicted[row].append(label)
    return list(map(join_labels, predicted))


def _predict_number(targets: Sequence[str], train_features: Matrix, features: Matrix) -> list[str]:
    from sklearn.linear_model import Ridge

    model = Ridge().fit(train_features, np.array(targets, float))
    return [f"{number:.7g}" for number in model.predict(features).tolist()]


def _commonest_label(targets: Sequence[str]) -> str:
    counts = Counter(targets)
    return max(sorted(counts), key=counts.__getitem__)


def _labels_of_most_rows(targets: Sequence[str]) -> str:
    counts = Counter(label for target in targets for label in split_labels(target))
    return join_labels(label for label, count in counts.items() if count > len(targets) / 2)


def _mean_number(targets: Sequence[str]) -> str:
    return f"{fmean(map(float, targets)):.7g}"


_FEATURES = "TF-IDF of 1 or 2 words and of 2 to 4 characters"
_LOGISTIC = f"logistic regression for each label, on {_FEATURES}"
# The key is what the task predicts.
BASELINES = {
    "label": Baseline("majority", _commonest_label, "tfidf", _predict_label, _LOGISTIC),
    "labels": Baseline("majority", _labels_of_most_rows, "tfidf", _predict_labels, _LOGISTIC),
    "number": Baseline("mean", _mean_number, "ridge", _predict_number, f"ridge regression on {_FEATURES}"),
}
