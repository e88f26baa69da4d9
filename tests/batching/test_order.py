"""The order in which training examples are drawn."""

from collections import Counter

import numpy as np
import pytest

from spanloom.batching.order import DataOrder, shuffled_rows
from tests.helpers import as_examples, mixed_examples


def make_order(shares, sizes, seed=0):
    return DataOrder({name: as_examples(mixed_examples(size)) for name, size in sizes.items()}, shares, seed)


@pytest.mark.parametrize("size", [1, 2, 3, 4, 5, 16, 17, 100, 1025])
def test_each_epoch_holds_every_row_once(size):
    epochs = shuffled_rows(np.arange(3 * size), size, seed=7).reshape(3, size)
    assert (np.sort(epochs) == np.arange(size)).all()
    assert size < 16 or len({tuple(epoch) for epoch in epochs}) == 3


def test_every_row_is_equally_likely_at_every_position():
    epochs = shuffled_rows(np.arange(10 * 5000), 10, seed=1).reshape(-1, 10)
    counts = np.stack([np.bincount(column) for column in epochs.T])
    assert counts.min() > 410
    assert counts.max() < 590


def test_neighbours_in_the_file_are_not_neighbours_in_the_order():
    rows = shuffled_rows(np.arange(20_000), 10**6, seed=0)
    assert abs(np.corrcoef(rows[:-1], rows[1:])[0, 1]) < 0.03
    assert abs(np.corrcoef(rows, np.arange(len(rows)))[0, 1]) < 0.03


def test_the_order_is_the_same_in_every_version():
    """Stored runs depend on this order when they resume."""
    draws = make_order({"a": 0.3, "b": 0.7}, {"a": 10, "b": 990}, seed=13).draws(1000, 6)
    assert (draws.tasks.tolist(), draws.rows.tolist()) == ([0, 1, 1, 0, 1, 1], [1, 854, 52, 2, 863, 243])


def test_any_range_equals_the_same_slice_of_the_full_sequence():
    order = make_order({"a": 0.2, "b": 0.5, "c": 0.3}, {"a": 7, "b": 50, "c": 23})
    all_draws = np.stack(order.draws(0, 1000))
    for start, count in [(0, 1), (13, 64), (999, 1), (400, 600)]:
        assert (np.stack(order.draws(start, count)) == all_draws[:, start : start + count]).all()
    assert len(order.examples(10**12, 8)) == 8  # Replaying the sequence could never get this far.


def test_every_batch_holds_each_task_in_its_share_and_each_task_has_separate_epochs():
    tasks, rows, _ = make_order({"a": 0.25, "b": 0.74, "c": 0.01}, {"a": 10, "b": 990, "c": 5}).draws(0, 10_000)
    assert Counter(tasks.tolist()) == pytest.approx({0: 2500, 1: 7400, 2: 100}, abs=1)
    assert set((tasks.reshape(-1, 100) == 0).sum(1)) <= {24, 25, 26}
    assert (np.sort(rows[tasks == 0][:2000].reshape(-1, 10)) == np.arange(10)).all()


def test_the_seed_decides_the_order():
    def first_rows(seed):
        return make_order({"a": 1}, {"a": 50}, seed).draws(0, 50).rows.tolist()

    assert first_rows(1) == first_rows(1) != first_rows(2)


@pytest.mark.parametrize("tokens", [1, 100, 5000])
def test_a_batch_sized_in_tokens_has_as_many_examples_as_fit(tokens):
    order = make_order({"a": 0.5, "b": 0.5}, {"a": 30, "b": 9})
    count = order.count_within(77, tokens)
    lengths = [len(example.input) for example in order.examples(77, count + 1)]
    assert sum(lengths) > tokens
    assert count == 1 or sum(lengths[:-1]) <= tokens
