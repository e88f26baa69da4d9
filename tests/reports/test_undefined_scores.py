"""Tables and pages with a score that has no interval, and the intervals of means over seeds."""

import pytest

import spanloom
from spanloom import InputError
from spanloom.cli.output import print_results
from spanloom.reports.formats import format_comparison
from spanloom.reports.samples import sample_predictions
from spanloom.runs.scores import Score, ScoreFiles
from tests.helpers import write_csv


@pytest.fixture(scope="module")
def sweep(tmp_path_factory, tiny_model):
    """An untrained model writes none of the labels."""
    folder = tmp_path_factory.mktemp("undefined")
    rows = [(f"fox {n}", "animal" if n < 11 else "tool") for n in range(60)]
    task = {"test": write_csv(folder / "test.csv", ["text", "kind"], rows), "input": "{text}", "target": "{kind}"}
    task |= {"labels": ["animal", "tool"], "metrics": ["precision:animal", "recall:animal"], "target_length": 8}
    sweep = {"variants": {"a": {}, "b": {"evaluate.beams": 2}}, "seed": [1, 2]}
    spanloom.run({"model": tiny_model, "tasks": {"kinds": task}, "sweep": sweep}, out=folder / "sweep")
    return folder / "sweep"


def test_a_result_says_that_there_is_no_interval(sweep, read_results, capsys):
    print_results(False, read_results(sweep / "a_seed-1"))
    for text in (capsys.readouterr().out, (sweep / "a_seed-1/report.html").read_text()):
        assert "none" in text and "0.00 to 25.88" in text and "precision:animal: there is no interval" in text


def test_an_undefined_score_gets_no_interval_over_seeds_and_no_test(sweep):
    comparison = spanloom.compare(sweep, baseline="a", metrics="all")
    _, precision, _, recall = comparison["scores"]
    assert (precision["low"], precision["high"], precision["difference"]) == (None, None, None)
    assert (recall["low"], recall["high"]) == pytest.approx((0, 25.88), abs=0.01)
    for name in ("markdown", "latex", "html"):
        text = format_comparison(comparison, name)
        assert "there is no interval" in text and "custom" not in text
    assert "precision:animal,0.0,,," in format_comparison(comparison, "csv")


def test_without_labels_a_prediction_has_its_own_column_in_the_confusion_matrix(tmp_path):
    files = ScoreFiles(tmp_path)
    pairs = zip("aabb" * 2, "acbb" * 2, strict=True)
    lines = [{"input": {"inputs_pretokenized": ""}, "target": target, "prediction": text} for target, text in pairs]
    files.write_predictions("t", "test", 0, lines)
    score = Score("t", "test", 0, "", {"predicts": None, "labels": [], "classes": []}, 8, 0, {}, {}, "")
    sample = sample_predictions(score, files, 10)
    assert sample.confusion_columns == ["a", "b", "c"] and sample.confusion["a"] == [2, 0, 2]


@pytest.mark.parametrize("price", ["inf", "nan", "-1"])
def test_a_price_must_be_finite_and_not_negative(sweep, price):
    with pytest.raises(InputError, match=f"a finite number, 0 or more, but {price}"):
        spanloom.compare(sweep, price_per_hour=float(price))
