"""Tagging, multi-label and regression metrics against seqeval and scikit-learn."""

import random

import numpy as np
import pytest
from seqeval import metrics as seqeval
from sklearn import metrics as sklearn
from sklearn.preprocessing import MultiLabelBinarizer

from spanloom.metrics.catalogue import find_metric
from spanloom.metrics.label_sets import join_labels
from spanloom.metrics.outcomes import Outcomes


def score(name, kind, targets, predictions, labels=(), weights=None):
    outcomes = Outcomes([[target] for target in targets], predictions, np.arange(len(targets)), labels)
    return find_metric(name, labels, kind).statistic(outcomes)(np.ones(len(targets)) if weights is None else weights)


@pytest.mark.parametrize("prefixes", ["BI", "BIES"])
@pytest.mark.parametrize("seed", range(3))
def test_tags_equal_seqeval_and_scikit_learn(prefixes, seed):
    generator = random.Random(seed)
    tags = ["O", "O", *(f"{prefix}-{kind}" for prefix in prefixes for kind in ("PER", "LOC-X"))]
    targets = [generator.choices(tags, k=generator.randint(1, 9)) for _ in range(80)]
    predictions = [[tag if generator.random() < 0.7 else generator.choice(tags) for tag in row] for row in targets]
    weights = np.array([generator.randint(0, 2) for _ in targets], float)
    texts = [[" ".join(row) for row in side] for side in (targets, predictions)]
    indices = np.repeat(np.arange(len(targets)), weights.astype(int))
    drawn = [[side[index] for index in indices] for side in (targets, predictions)]
    words = [[tag for row in side for tag in row] for side in drawn]
    expected = {f"entity_{name}": getattr(seqeval, f"{name}_score")(*drawn) for name in ("f1", "precision", "recall")}
    expected |= {"accuracy": sklearn.accuracy_score(*words), "f1_macro": sklearn.f1_score(*words, average="macro")}
    expected |= {"f1:O": sklearn.f1_score(*words, labels=["O"], average="macro")}
    for name, value in expected.items():
        assert score(name, "tags", *texts, ["O"], weights) == pytest.approx(100 * value), name


def test_missing_tags_are_wrong():
    assert score("accuracy", "tags", ["A B C D", "A"], ["A B", "A A A"]) == 60
    assert score("entity_f1", "tags", ["B-X I-X"], ["B-X"]) == 0


def test_sets_of_labels_equal_scikit_learn():
    generator = random.Random(0)
    labels = ["a", "b c", "d"]
    sets = [[generator.sample(labels, generator.randint(0, 2)) for _ in range(90)] for _ in range(2)]
    texts = [list(map(join_labels, side)) for side in sets]
    arrays = [MultiLabelBinarizer(classes=labels).fit_transform(side) for side in sets]
    expected = {f"f1_{mean}": sklearn.f1_score(*arrays, average=mean) for mean in ("micro", "macro", "weighted")}
    expected |= {
        "accuracy": sklearn.accuracy_score(*arrays),
        "recall:b c": sklearn.recall_score(*arrays, average=None)[1],
    }
    for name, value in expected.items():
        assert score(name, "labels", *texts, labels) == pytest.approx(100 * value), name


def test_without_labels_a_tag_or_label_that_is_only_predicted_is_a_class():
    assert score("f1_macro", "tags", ["A A B B"], ["A C B B"]) == pytest.approx(55.56, abs=0.01)
    assert score("f1_macro", "tags", ["A B B"], ["A B"]) == pytest.approx(83.33, abs=0.01)  # A missing tag is none.
    assert score("f1_macro", "labels", ["a", "b"], ["a, c, d", "b"]) == 50
    assert score("f1_macro", "labels", ["a", "b"], ["a, c, d", "b"], ["a", "b"]) == 100


def test_rmse_mae_and_the_mean_f1_of_two_classes():
    assert score("rmse", None, ["1", "2"], ["4", "6"]) == pytest.approx(sklearn.root_mean_squared_error([1, 2], [4, 6]))
    assert score("mae", None, ["1", "2"], ["4", "-2"]) == 3.5
    targets, predictions = list("ppnnuu"), list("pnnupu")
    expected = sklearn.f1_score(targets, predictions, labels=["p", "n"], average="macro")
    assert score("f1:p+n", None, targets, predictions, list("pnu")) == pytest.approx(100 * expected)
