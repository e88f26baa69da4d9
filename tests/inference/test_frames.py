"""Tests of predicting for the frames of pandas and Polars."""

import datasets
import pandas as pd
import polars as pl
import pytest

import spanloom
from spanloom.errors import InputError

TEXTS = ["old fox", None, "big pear"]


@pytest.fixture(scope="module")
def predictor(classifier):
    return spanloom.load(classifier)


@pytest.fixture(scope="module")
def expected(predictor):
    """The outputs, and the probabilities of one label."""
    texts = [text or "" for text in TEXTS]
    return predictor.predict(texts), [row.get("fruit") for row in predictor.probabilities(texts)]


def test_pandas_keeps_its_index(predictor, expected):
    outputs, probabilities = expected
    frame = pd.DataFrame({"Text": TEXTS, 0: [1, 2, 3]}, index=["b", "a", "b"])
    pd.testing.assert_frame_equal(predictor.predict(frame), frame.assign(prediction=outputs))
    column = predictor.probabilities(frame)["fruit"]
    pd.testing.assert_series_equal(column, pd.Series(probabilities, frame.index, name="fruit"))
    assert "prediction" not in frame and predictor.predict(frame[:0]).shape == (0, 3)


def test_polars(predictor, expected):
    outputs, probabilities = expected
    frame = pl.DataFrame({"text": TEXTS})
    assert predictor.predict(frame).to_dict(as_series=False) == {"text": TEXTS, "prediction": outputs}
    assert predictor.probabilities(frame)["fruit"].to_list() == probabilities


def test_a_series_and_a_dataset_give_lists_as_in_version_0_1_0(predictor):
    texts = ["old fox", "big pear"]
    for inputs in (pd.Series(texts, index=[5, 3]), pl.Series(texts), datasets.Dataset.from_dict({"text": texts})):
        assert predictor.predict(inputs) == predictor.predict(texts)


@pytest.mark.parametrize("library", [pd, pl])
def test_cells_may_be_lists_of_words_and_of_entities(tagger, library):
    predictor = spanloom.load(tagger)
    frame = library.DataFrame({"words": [["the"], ["old", "fox"]]})
    assert list(predictor.predict(frame)["prediction"]) == predictor.predict(["the", "old fox"])
    entities = predictor.predict(library.DataFrame({"words": ["the", "old fox"]}), entities=True)[
        "prediction"
    ].to_list()
    assert entities == predictor.predict(["the", "old fox"], entities=True) and [*map(len, entities)] == [0, 1]


def test_a_frame_needs_the_templates_columns_and_room_for_the_prediction(predictor):
    with pytest.raises(InputError, match="there is no column 'text'"):
        predictor.predict(pd.DataFrame({"body": TEXTS}))
    with pytest.raises(InputError, match="has a column 'prediction' already"):
        predictor.predict(pd.DataFrame({"text": TEXTS, "prediction": TEXTS}))
