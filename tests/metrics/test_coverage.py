"""A quick, seeded part of the simulation in benchmarks/coverage.py."""

import pytest

from benchmarks import coverage
from spanloom.metrics.catalogue import ENTITY_METRICS, METRICS

CASES = {case.name: case for case in coverage.CASES}


def test_every_metric_is_simulated():
    assert {*METRICS, *ENTITY_METRICS} <= {name for case in coverage.CASES for name in case.metrics}


@pytest.mark.parametrize(
    ("case", "metric", "widest"),
    [
        ("Two equal classes", "f1_macro", 14),
        ("Two classes, nearly all right", "matthews_corrcoef", 50),
        ("A class of 5%, mostly missed", "recall:1", 85),
        ("A class of 5%, mostly missed", "f1", 90),
        ("Three classes, one of 2%", "f1_macro", 50),
        ("77 classes", "f1_macro", 22),
        ("Votes of 5 rows", "vote_f1_macro", 40),
        ("Tags, mostly right", "entity_f1", 35),
        ("Numbers, normal errors", "rmse", 0.6),
        ("Short answers, nearly all wrong", "squad_f1", 30),
    ],
)
def test_an_interval_covers_the_population_and_is_not_needlessly_wide(case, metric, widest, monkeypatch):
    monkeypatch.setattr(coverage, "POPULATION", 5000)
    result = coverage.simulate(CASES[case]._replace(metrics=[metric]), trials=100, resamples=50)[metric]
    assert result.covered >= 92 and result.undefined <= 10 and result.width <= widest
