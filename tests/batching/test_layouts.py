import numpy as np
import pytest

from spanloom.batching.packed import Packed
from spanloom.batching.ragged import Ragged, ragged_batch
from tests.helpers import mixed_examples, random_examples


def first_tokens(batch):
    """The number of real target tokens that begin an example."""
    return ((batch.decoder.position_ids == 0) * batch.targets["text"].weights).sum()


def unpacked(batches):
    """The examples that the layouts describe, each of which must lie in the same row on both sides."""
    found = []
    for batch in batches:
        sides = []
        for ids, _, _, layout in (batch.inputs, batch.decoder):
            slots = ids if layout.token_of_slot is None else ids[layout.token_of_slot]
            rows = [
                zip(*pair, strict=True) for pair in zip(layout.split(slots), layout.split(layout.segments), strict=True)
            ]
            rows = [row for rectangle in rows for row in rectangle]
            sides.append([{s: tuple(x[own == s].tolist()) for s in set(own.tolist()) - {0}} for x, own in rows])
        for inputs, targets in zip(*sides, strict=True):
            assert inputs.keys() == targets.keys()
            found += [(inputs[segment], targets[segment]) for segment in inputs]
    return sorted(found)


@pytest.mark.parametrize("seed", range(15))
@pytest.mark.parametrize("layout", [Ragged(10**6), Ragged(500), Packed(3, 96, 32)])
def test_every_example_is_laid_out_once(layout, seed):
    examples = mixed_examples(1 + 7 * seed, seed, longest=(96, 32))
    batches = layout(examples)
    assert unpacked(batches) == sorted((tuple(e.input.tolist()), tuple(e.target.tolist())) for e in examples)
    assert sum(batch.targets["text"].weights.sum() for batch in batches) == sum(len(e.target) for e in examples)
    assert sum(first_tokens(batch) for batch in batches) == len(examples)


def test_a_large_batch_is_cut_into_equal_micro_batches():
    sizes = [len(batch.inputs.ids) + len(batch.decoder.ids) for batch in Ragged(2048)(mixed_examples(3000))]
    assert max(sizes) <= 2048 + 52 and min(sizes) > 1900


def test_groups_follow_both_lengths():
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
def test_no_micro_batch_of_several_examples_is_over_its_size(tokens):
    examples = mixed_examples(100)
    batches = Ragged(tokens)(examples)
    assert all(len(own.inputs.ids) + len(own.decoder.ids) <= tokens or first_tokens(own) == 1 for own in batches)
    assert sum(first_tokens(own) for own in batches) == len(examples)
