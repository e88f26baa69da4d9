"""The operations on flat sequences, against lists."""

import json
import random

import numpy as np
import pytest

from spanloom.storage.sequences import Sequences


@pytest.mark.parametrize(("low", "high"), [(0, 9), (0, 2**18), (-(2**31), 2**31 - 1)])
def test_each_operation_gives_what_lists_give(low, high):
    rng = random.Random(0)
    for count in (0, 1, 30):
        first, second = (
            [[rng.randint(low, high) for _ in range(rng.randint(0, 3))] for _ in range(count)] for _ in "ab"
        )
        sequences = Sequences.of(first)
        rows = rng.sample(range(count), count // 3)
        assert sequences.as_lists() == first
        assert sequences.as_text() == [json.dumps(ids)[1:-1] for ids in first]
        assert sequences.take(np.array(rows, np.int64)).as_lists() == [first[row] for row in rows]
        replaced = sequences.replace(rows, [second[row] for row in rows])
        assert replaced.as_lists() == [(second if row in rows else first)[row] for row in range(count)]
        joined = Sequences.join([sequences, Sequences.repeat([7], count), Sequences.of(second)])
        assert joined.as_lists() == [[*a, 7, *b] for a, b in zip(first, second, strict=True)]
