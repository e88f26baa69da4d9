import pytest
import torch
import transformers

from spanloom.training.schedules import learning_rate
from spanloom.training.settings import TrainSettings


def learning_rates(schedule, steps):
    return [learning_rate(TrainSettings(learning_rate=schedule).learning_rate, step) for step in steps]


@pytest.mark.parametrize(
    ("name", "transformers_name"),
    [
        ("constant", "constant_with_warmup"),
        ("linear", "linear"),
        ("cosine", "cosine"),
        ("inverse_sqrt", "inverse_sqrt"),
    ],
)
def test_schedules_equal_those_of_transformers(name, transformers_name):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    factor = transformers.get_scheduler(transformers_name, optimizer, 4, 20).lr_lambdas[0]
    actual = learning_rates({"schedule": name, "peak": 0.5, "warmup": 4, "steps": 20}, range(21))
    assert actual == pytest.approx([0.5 * factor(step) for step in range(21)])


def test_wsd_equals_that_of_transformers():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    factor = transformers.get_wsd_schedule(optimizer, 4, 4, 24, decay_type="linear", min_lr_ratio=0.2).lr_lambdas[0]
    actual = learning_rates(
        {"schedule": "wsd", "peak": 0.5, "warmup": 4, "start": 0.1, "end": 0.1, "steps": 24}, range(26)
    )
    assert actual == pytest.approx([0.5 * factor(step) for step in range(26)])


def test_the_t5_pretraining_schedule():
    steps = [0, 5000, 10_000, 40_000, 10**6]
    schedule = {"schedule": "inverse_sqrt", "start": 0.01, "peak": 0.01, "warmup": 10_000}
    assert learning_rates(schedule, steps) == pytest.approx([max(step, 10_000) ** -0.5 for step in steps])


def test_each_stage_counts_from_zero_and_the_last_rate_holds():
    stages = [
        {"schedule": "linear", "peak": 0, "end": 4, "steps": 2},
        {"peak": 4, "steps": 2},
        {"schedule": "cosine", "peak": 4, "end": 2, "steps": 2},
    ]
    assert learning_rates(stages, range(9)) == pytest.approx([0, 2, 4, 4, 4, 3, 2, 2, 2])
    assert learning_rates(0.25, [0, 10**9]) == [0.25, 0.25]
