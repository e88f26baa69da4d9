"""Ragged and packed micro-batches."""

import numpy as np
import pytest

from spanloom.batching.packed import Packed
from spanloom.batching.ragged import Ragged, ragged_batch
from tests.helpers import mixed_examples, random_examples


def count_examples(batch):
    """Count the target tokens that begin an example and are not padding."""
    return ((batch.decoder.position_ids == 0) * batch.targets["text"].weights).sum()


def read_rows(tokens):
    """Return, for each row of the layout, the token ids of each segment in that row."""
    layout = tokens.layout
    slots = tokens.ids if layout.token_of_slot is None else tokens.ids[layout.token_of_slot]
    rows = []
    for rectangle_ids, rectangle_segments in zip(layout.split(slots), layout.split(layout.segments), strict=True):
        for ids, segments in zip(rectangle_ids, rectangle_segments, strict=True):
            rows.append({segment: tuple(ids[segments == segment].tolist()) for segment in set(segments.tolist()) - {0}})
    return rows


def unpack_examples(batches):
    """Return the sorted pairs of input and target, and check that both sides of each lie in the same row."""
    pairs = []
    for batch in batches:
        for inputs, targets in zip(read_rows(batch.inputs), read_rows(batch.decoder), strict=True):
            assert inputs.keys() == targets.keys()
            pairs += [(inputs[segment], targets[segment]) for segment in inputs]
    return sorted(pairs)


def count_tokens(batch):
    return len(batch.inputs.ids) + len(batch.decoder.ids)


@pytest.mark.parametrize("seed", range(15))
@pytest.mark.parametrize("layout", [Ragged(10**6), Ragged(500), Packed(3, 96, 32)])
def test_every_example_is_laid_out_once(layout, seed):
    examples = mixed_examples(1 + 7 * seed, seed, longest=(96, 32))
    batches = layout(examples)
    assert unpack_examples(batches) == sorted((tuple(e.input.tolist()), tuple(e.target.tolist())) for e in examples)
    assert sum(batch.targets["text"].weights.sum() for batch in batches) == sum(len(e.target) for e in examples)
    assert sum(count_examples(batch) for batch in batches) == len(examples)


def test_a_large_batch_is_cut_into_equal_micro_batches():
    sizes = [count_tokens(batch) for batch in Ragged(2048)(mixed_examples(3000))]
    assert max(sizes) <= 2048 + 52
    assert min(sizes) > 1900


def test_examples_are_grouped_by_input_and_target_length():
    batch = ragged_batch(random_examples([(20, 2), (20, 60), (200, 2)] * 10))
    shapes = zip(batch.inputs.layout.shapes, batch.decoder.layout.shapes, strict=True)
    assert sorted(shapes) == [((10, 20), (10, 2)), ((10, 20), (10, 60)), ((10, 200), (10, 2))]


def test_packed_rows_are_nearly_full_and_of_one_shape():
    generator = np.random.default_rng(0)
    lengths = np.stack([generator.integers(15, 80, 5000), generator.choice([2, 3, 5, 18, 30], 5000)], 1)
    examples = random_examples(lengths.tolist())
    batches = [examples[start : start + 1000] for start in range(0, 5000, 1000)]
    packed = Packed.best_for(batches[:3], (80, 30), 20_000)
    assert packed.rows * (packed.input_length + packed.target_length) <= 20_000
    micro_batches = [micro for batch in batches for micro in packed(batch)]
    assert len({(micro.inputs.ids.shape, micro.decoder.ids.shape) for micro in micro_batches}) == 1
    assert np.mean([(micro.inputs.layout.segments > 0).float().mean() for micro in micro_batches]) > 0.88


@pytest.mark.parametrize("tokens", [1, 52, 60, 300, 10_000])
def test_no_micro_batch_of_several_examples_exceeds_the_token_limit(tokens):
    examples = mixed_examples(100)
    batches = Ragged(tokens)(examples)
    assert all(count_tokens(batch) <= tokens or count_examples(batch) == 1 for batch in batches)
    assert sum(count_examples(batch) for batch in batches) == len(examples)
