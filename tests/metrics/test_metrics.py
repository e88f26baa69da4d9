"""Metrics against their reference implementations, their intervals, and custom metrics."""

from dataclasses import replace

import numpy as np
import pytest
import sacrebleu
from rouge_score.rouge_scorer import RougeScorer
from scipy import stats
from sklearn import metrics

from spanloom.errors import InputError
from spanloom.metrics.bounds import wilson_bounds
from spanloom.metrics.catalogue import METRICS, find_metric
from spanloom.metrics.intervals import estimate_metric
from spanloom.metrics.outcomes import Outcomes
from tests.helpers import sentences


def make_outcomes(targets, predictions, labels=(), groups=None):
    """Each target is one reference, or a list of references."""
    references = [target if isinstance(target, list) else [target] for target in targets]
    return Outcomes(references, list(predictions), np.arange(len(targets)) if groups is None else groups, list(labels))


def measure(name, targets, predictions, labels=(), groups=None):
    return estimate_metric(find_metric(name, labels), make_outcomes(targets, predictions, labels, groups))


@pytest.mark.parametrize("seed", range(4))
def test_metrics_equal_scikit_learn(seed):
    generator = np.random.default_rng(seed)
    targets = generator.choice(list("abc"), 60, p=[0.6, 0.3, 0.1])
    predictions = np.where(generator.random(60) < 0.6, targets, generator.choice(list("abcd?"), 60))
    weights = generator.integers(1, 4, 60).astype(float)
    outcomes = make_outcomes(targets, predictions, "abcde")
    occurring = sorted({*targets, *predictions} - {"?"})
    options = {"labels": occurring, "sample_weight": weights, "zero_division": 0}
    for name, expected in {
        "accuracy": metrics.accuracy_score(targets, predictions, sample_weight=weights),
        "f1_macro": metrics.f1_score(targets, predictions, average="macro", **options),
        "f1_weighted": metrics.f1_score(targets, predictions, average="weighted", **options),
        "matthews_corrcoef": metrics.matthews_corrcoef(targets, predictions, sample_weight=weights),
        "precision:b": metrics.precision_score(targets, predictions, average="macro", **options | {"labels": ["b"]}),
        "recall:b": metrics.recall_score(targets, predictions, average="macro", **options | {"labels": ["b"]}),
        "f1:c": metrics.f1_score(targets, predictions, average="macro", **options | {"labels": ["c"]}),
    }.items():
        assert find_metric(name, outcomes.labels).statistic(outcomes)(weights) == pytest.approx(100 * expected), name


@pytest.mark.parametrize(
    ("name", "targets", "predictions", "expected"),
    [
        ("f1", "0110", "0122", 50),
        ("f1_macro", "0112", "0022", 44.44),
        ("f1_macro", "aabb", "acbb", 55.56),
        ("f1_macro_all", "0112", "0022", 44.44),
        ("f1_macro_all", "01", "01", 66.67),
        ("squad_em", [["abc abd", "$$$$"]], ["abd"], 0),
        ("squad_f1", [["abc abd", "$$$$"]], ["abd"], 66.67),
        ("squad_em", [["a", "b", "The Nile"]], ["nile"], 100),
        ("accuracy", [["x", "y"], ["z"]], "yy", 50),
        ("squad_em", ["The Nile."], ["nile"], 100),
        ("squad_f1", ["the cat, the cat; a dog-house"], ["An old cat"], 40),
        ("squad_f1", ["The"], ["a"], 100),
        ("squad_f1", ["The", "Nile"], ["Nile", "."], 0),
        ("qa_f1", ["؟"], [""], 100),
        ("squad_em", [["the", "Nile"]], [""], 0),
        ("qa_em", [["?", "Nile"]], [""], 0),
        ("squad_f1", ["unanswerable"] * 2, ["Unanswerable.", ""], 100),
        ("qa_f1", ["unanswerable", "unanswerable riddle"], ["unanswerable riddle", "unanswerable"], 0),
        ("accuracy", ["A"], [""], 0),
        ("qa_em", ["A"], [""], 0),
        ("squad_em", ["نعم، هنا"], ["نعم هنا"], 0),
        ("qa_em", ["نعم، هنا"], ["نعم هنا"], 100),
        ("qa_f1", ["北京大学"], ["北京。"], 66.67),
        ("rougeLsum", ["Rain fell. Roads closed."], ["Roads closed. Rain fell."], 100),
        ("rougeL", ["Rain fell. Roads closed."], ["Roads closed. Rain fell."], 50),
        ("rougeLsum", ["هطل المطر؟ أغلقت الطرق."], ["أغلقت الطرق. هطل المطر؟"], 100),
        ("rouge1", ["ولد عام 2020"], ["سافر سنة 2020"], 33.33),
        ("rouge1", ["año"], ["a o"], 0),
        ("rouge1", ["कि"], ["की"], 0),
        ("rouge2", ["今天下雨"], ["明天下雨"], 66.67),
        ("pearson_corrcoef", "123", "222", 0),
        ("matthews_corrcoef", "011", "111", 0),
    ],
)
def test_known_values(name, targets, predictions, expected):
    labels = {"f1": "01", "f1_macro_all": "012"}.get(name, "")
    assert measure(name, targets, predictions, labels).value == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("name", ["rouge1", "rouge2", "rougeL", "rougeLsum", "qa_em", "qa_f1", "chrf"])
def test_identical_text_scores_100_in_any_script(name):
    texts = ["ذهب الولد إلى المدرسة", "मैं घर जा रहा हूँ", "我今天很高兴。", "ฉันรักแมว", "Él comió"]
    assert measure(name, texts, texts).value == pytest.approx(100)


def test_correlations_equal_scipy_on_a_resample():
    generator = np.random.default_rng(0)
    targets = generator.integers(0, 26, 80) / 5
    predictions = np.round(targets + generator.normal(0, 1, 80), 1)
    weights = generator.integers(0, 3, 80)
    outcomes = make_outcomes([str(x) for x in targets], ["junk", "nan", *(str(x) for x in predictions[2:])])
    predictions[:2] = -1  # An output that is not a number counts as -1.
    weights[:2] = 1
    for name, oracle in (("pearson_corrcoef", stats.pearsonr), ("spearman_corrcoef", stats.spearmanr)):
        expected = oracle(targets.repeat(weights), predictions.repeat(weights)).statistic
        assert METRICS[name].statistic(outcomes)(weights.astype(float)) == pytest.approx(100 * expected)


def test_text_metrics_equal_their_reference_tools_on_english():
    lines = [f"{text.capitalize()}, it's {kind}-like_{n}." for n, (text, kind) in enumerate(sentences(90))]
    targets = [lines[n : n + 3] for n in range(0, 90, 3)]
    predictions = [[lines[n + 2], lines[n - 7], lines[n]] if n % 9 else lines[n : n + 3] for n in range(0, 90, 3)]
    predictions[1] = []
    gold = ["\n".join(text) for text in targets]
    outputs = [" ".join(text) for text in predictions]
    scorer = RougeScorer(["rouge1", "rouge2", "rougeL", "rougeLsum"])
    rouge = [scorer.score(target, "\n".join(text)) for target, text in zip(gold, predictions, strict=True)]
    expected = {kind: 100 * np.mean([scores[kind].fmeasure for scores in rouge]) for kind in scorer.rouge_types}
    for name, oracle in (("bleu", sacrebleu.BLEU(tokenize="intl")), ("chrf", sacrebleu.CHRF())):
        expected[name] = oracle.corpus_score(outputs, [gold]).score
        assert f"|{METRICS[name].method.rpartition(' ')[2]}|version" in str(oracle.get_signature())
    for name, value in expected.items():
        result = measure(name, gold, outputs)
        assert result.value == pytest.approx(value) and 0 < result.low < value < result.high < 100, name


@pytest.mark.parametrize(("correct", "total"), [(0, 10), (7, 20), (20, 20), (5500, 6853)])
def test_wilson_equals_scipy(correct, total):
    expected = stats.binomtest(correct, total).proportion_ci(method="wilson")
    assert wilson_bounds(correct / total, total) == pytest.approx((expected.low, expected.high))


@pytest.mark.parametrize("name", ["accuracy", "f1_macro"])
def test_a_perfect_score_on_few_rows_still_has_an_interval(name):
    value, low, high = measure(name, "ab" * 10, "ab" * 10)
    assert (value, high) == (100, 100) and low == pytest.approx(83.89, abs=0.01)


def test_the_interval_is_seeded_and_agrees_with_theory():
    first, again = (measure("accuracy", "a" * 2000, "a" * 1600 + "b" * 400) for _ in range(2))
    assert first == again
    assert (first.low, first.high) == pytest.approx((78.2, 81.7), abs=0.25)


def test_rows_that_fail_together_widen_the_interval():
    targets, predictions = "a" * 400, "a" * 200 + "b" * 200
    alone = measure("accuracy", targets, predictions)
    grouped = measure("accuracy", targets, predictions, groups=np.arange(400) // 20)
    assert grouped.high - grouped.low > 3.5 * (alone.high - alone.low)


def test_several_references_equal_the_reference_tools():
    texts = [text for text, _ in sentences(120)]
    references = [[f"{texts[n]} {texts[n + 40]}", f"{texts[n + 80]} {texts[n]}"][: 1 + n % 2] for n in range(40)]
    predictions = [f"{texts[n + 80]} {texts[n]} today" for n in range(40)]
    streams = [[row[0] for row in references], [row[1] if len(row) > 1 else None for row in references]]
    for name, oracle in (("bleu", sacrebleu.BLEU(tokenize="intl")), ("chrf", sacrebleu.CHRF())):
        expected = oracle.corpus_score(predictions, streams).score
        assert measure(name, references, predictions).value == pytest.approx(expected)
    best = [
        RougeScorer(["rouge2"]).score_multi(*pair)["rouge2"].fmeasure
        for pair in zip(references, predictions, strict=True)
    ]
    assert measure("rouge2", references, predictions).value == pytest.approx(100 * np.mean(best))


def test_a_group_counts_once_and_is_correct_only_if_all_its_rows_are():
    assert measure("group_exact_match", "010110", "010111", groups=np.array([0, 0, 0, 1, 1, 1])).value == 50
    assert measure("group_exact_match", "00000", "00001", groups=np.array([0, 0, 0, 0, 1])).value == 50


def test_explanations_are_scored_separately_from_labels():
    references = [["a dog is an animal", "dogs are all animals"], ["it is red"], []]
    explanations = ["dogs are all animals", "", "so"]
    outcomes = replace(make_outcomes("aab", "aaa"), explanations=make_outcomes(references, explanations))
    names = ("accuracy", "explanation_bleu", "explanation_length", "explanation_share")
    results = {name: estimate_metric(METRICS[name], outcomes) for name in names}
    streams = [["a dog is an animal", "it is red"], ["dogs are all animals", None]]
    bleu = sacrebleu.BLEU(tokenize="intl").corpus_score(explanations[:2], streams).score
    assert [result.value for result in results.values()] == pytest.approx([200 / 3, bleu, 22 / 3, 200 / 3])
    assert 0 < bleu < 100


@pytest.mark.parametrize("seed", range(3))
def test_without_labels_every_prediction_is_a_class_as_in_scikit_learn(seed):
    generator = np.random.default_rng(seed)
    targets = generator.choice(list("abc"), 60)
    predictions = np.where(generator.random(60) < 0.6, targets, generator.choice([*"abcde", ""], 60))
    expected = {f"f1_{mean}": metrics.f1_score(targets, predictions, average=mean) for mean in ("macro", "weighted")}
    expected["matthews_corrcoef"] = metrics.matthews_corrcoef(targets, predictions)
    for name, value in expected.items():
        assert measure(name, targets, predictions).value == pytest.approx(100 * value), name


def test_a_class_is_bounded_by_its_own_rows_and_a_precision_of_no_predictions_has_no_interval():
    targets, predictions, labels = "p" * 11 + "u" * 49, "u" * 60, "pnu"
    assert measure("recall:p", targets, predictions, labels) == pytest.approx((0, 0, 25.88), abs=0.01)
    assert measure("f1:p", targets, predictions, labels) == pytest.approx((0, 0, 41.12), abs=0.01)
    for name in ("precision:p", "recall:n", "f1:n", "precision:p+n"):
        assert measure(name, targets, predictions, labels) == (0, None, None), name
    assert measure("precision:p+u", targets, predictions, labels).high > 90


def test_no_interval_has_a_width_of_zero():
    assert measure("rmse", "123", "123") == (0, None, None)
    assert measure("matthews_corrcoef", "aaa", "aaa") == (0, None, None)
    for name in ("pearson_corrcoef", "matthews_corrcoef"):
        value, low, high = measure(name, "12" * 10, "1" * 20)
        assert value == 0 and low < -20 and high > 20, name
    assert measure("qa_f1", ["a b"] * 20, ["a c"] * 20).low < 45


CUSTOM_METRICS = """
import numpy as np
def share(targets, predictions): return 100 * np.mean([t == p for t, p in zip(targets, predictions)])
def any_of(targets, predictions, references): return {"x": sum(p in r for p, r in zip(predictions, references))}
def precision(targets, predictions): return 1 / predictions.count("b")
def text(targets, predictions): return "good"
def nan(targets, predictions): return float("nan")
def broken(targets, predictions): return targets.nothing
"""


def test_a_custom_metric_gets_an_interval_and_is_identified_by_its_source(tmp_path):
    path = tmp_path / "custom.py"
    path.write_text(CUSTOM_METRICS)
    targets, predictions = "a" * 400, "a" * 300 + "b" * 100
    accuracy = measure("accuracy", targets, predictions)
    assert measure(f"{path}:share", targets, predictions) == pytest.approx(accuracy, abs=1)
    assert measure(f"{path}:any_of", [["a", "b"], ["c"]], "bb").value == 1
    assert measure(f"{path}:precision", "aaa", "aab").value == 1  # It has no value on some resamples.
    assert measure("sklearn.metrics:accuracy_score", "ab", "aa").value == 0.5
    for name, message in (
        ("text", "must return one number"),
        ("nan", "returned nan"),
        ("broken", "raised AttributeError"),
    ):
        with pytest.raises(InputError, match=message):
            measure(f"{path}:{name}", "a", "a")
    with pytest.raises(ValueError, match=r"no function 'shar'\. Did you mean 'share'"):
        find_metric(f"{path}:shar", [])
    before = find_metric(f"{path}:share", []).method
    path.write_text(CUSTOM_METRICS.replace("100 *", "1 *"))
    assert find_metric(f"{path}:share", []).method != before and measure(f"{path}:share", "a", "a").value == 1
