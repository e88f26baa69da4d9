"""Tests of greedy decoding and beam search."""

import numpy as np
import pytest
import torch

from spanloom.batching.ragged import ragged_batch
from spanloom.errors import SpanloomError
from spanloom.evaluation.generation import Seq2SeqRunner, banned_ids
from spanloom.evaluation.search import beam_search, greedy
from spanloom.models.t5.decoder import DynamicState
from spanloom.models.weights import fresh_model
from spanloom.tasks.examples import Example
from spanloom.tokenization.tokenizer import Tokenizer
from tests.helpers import (
    CPU,
    PLAIN,
    TINY_1_1,
    load_spanloom,
    load_transformers,
    mixed_examples,
    padded,
    save_model,
    text_logits,
)

PROMPTS = [
    "translate English to German: The weather was cold, so we stayed at home and read.",
    "translate English to French: Good morning.",
    "summarize: The council met on Monday and voted to close the old bridge. Repairs will take two years and cost "
    "four million. Until then, traffic will use the ring road, and a ferry will carry people on foot.",
    "sst2 sentence: a dull and lifeless film",
    "question: Who wrote the letter? context: The letter was written by Maria in 1902.",
    "x",
]
INPUTS = [example.input for example in mixed_examples(24)]
BANNED = torch.arange(8, 128)  # With so few tokens left, a random model often picks the end token.


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def assert_equals_generate(outputs, reference_model, inputs, limit, banned):
    """An output may differ from that of `generate` only at a step whose top two logits are within 1e-4."""
    batch = padded([Example(ids, ids) for ids in inputs])
    del batch["labels"]
    keys = {"output_scores": True, "return_dict_in_generate": True, "do_sample": False, "num_beams": 1}
    result = reference_model.generate(**batch, max_new_tokens=limit, suppress_tokens=banned, **keys)
    for row, output in enumerate(outputs):
        expected = result.sequences[row, 1:].tolist()
        expected = expected[: expected.index(1) + 1] if 1 in expected else expected
        if output != expected:
            step = next(step for step, (a, b) in enumerate(zip(output, expected, strict=False)) if a != b)
            first, second = result.scores[step][row].topk(2).values
            assert first - second < 1e-4, (output, expected)


@pytest.mark.slow
def test_greedy_equals_generate_for_released_models(released):
    tokenizer = Tokenizer.load(released)
    inputs = [np.array([*encoding.ids, 1]) for encoding in tokenizer.encode(PROMPTS)]
    outputs = Seq2SeqRunner(load_spanloom(released), tokenizer, PLAIN).generate(inputs, 30)
    assert len(set(map(len, outputs))) > 3
    assert_equals_generate(outputs, load_transformers(released), inputs, 30, banned_ids(tokenizer, 32128, False))


@pytest.mark.parametrize("seed", range(3))
def test_greedy_equals_generate_for_random_models(tmp_path, seed):
    model = fresh_model(TINY_1_1, seed, CPU)
    save_model(model, tmp_path)
    assert_equals_generate(
        greedy(model.make_decoder(), INPUTS, 25, BANNED), load_transformers(tmp_path), INPUTS, 25, BANNED.tolist()
    )


def test_finished_rows_leave_the_batch(monkeypatch):
    batch_sizes = []
    step = DynamicState.step

    def step_with_growing_end_bias(self, tokens):
        batch_sizes.append(len(tokens))
        return step(self, tokens) + (torch.arange(128) == 1) * (0.2 * self._length - 3)

    monkeypatch.setattr(DynamicState, "step", step_with_growing_end_bias)
    model = fresh_model(TINY_1_1, 0, CPU)
    outputs = greedy(model.make_decoder(), INPUTS, 25, BANNED)
    assert len(set(map(len, outputs))) > 4
    assert sum(batch_sizes) == sum(map(len, outputs))
    assert outputs == [greedy(model.make_decoder(), [ids], 25, BANNED)[0] for ids in INPUTS]


def reference_beam_search(model, ids, limit, beams):
    """Search for one input, with no cache and no early stop."""
    live = [(0.0, [])]
    finished = []
    for length in range(1, limit + 1):
        candidates = []
        for total, path in live:
            log_probs = text_logits(model, ragged_batch([Example(ids, np.array([*path, 0]))]))[-1].log_softmax(0)
            candidates += [(total + log_probs[token].item(), [*path, token]) for token in range(8)]
        candidates = sorted(candidates, reverse=True)[: 2 * beams]
        finished += [(total / ((5 + length) / 6) ** 0.6, path) for total, path in candidates if path[-1] == 1]
        live = [(total, path) for total, path in candidates if path[-1] != 1][:beams]
    return max(finished or live)[1]


@pytest.mark.parametrize(("seed", "beams"), [(0, 2), (1, 3), (2, 4)])
def test_beam_search_equals_the_reference(seed, beams):
    model = fresh_model(TINY_1_1, seed, CPU)
    model.head("text").output.weight.mul_(6)  # A confident model, whose best outputs are not all empty.
    model.head("text").output.weight[8:] = 0
    outputs = beam_search(model.make_decoder(), INPUTS[:10], 7, BANNED, beams)
    assert outputs == [reference_beam_search(model, ids, 7, beams) for ids in INPUTS[:10]]
    assert len(set(map(len, outputs))) > 1


@pytest.mark.parametrize("beams", [1, 2])
def test_unused_ids_are_never_generated_and_sentinels_only_for_inputs_with_gaps(tokenizer, monkeypatch, beams):
    sentinel = tokenizer.sentinel_ids[-1]
    step = DynamicState.step
    bias = torch.zeros(128).index_put_((torch.tensor([127, sentinel]),), torch.tensor([200.0, 100.0]))
    monkeypatch.setattr(DynamicState, "step", lambda self, tokens: step(self, tokens) + bias)
    generator = Seq2SeqRunner(fresh_model(TINY_1_1, 0, CPU), tokenizer, PLAIN)
    plain, gapped = generator.generate([np.array([5, 6, 1]), np.array([5, sentinel, 1])], 1, beams)
    assert max(plain) < min(tokenizer.sentinel_ids) < tokenizer.size < 127
    assert gapped == [sentinel] or (beams > 1 and gapped == [1])


def test_outputs_keep_the_order_of_inputs_across_batches(tokenizer, monkeypatch):
    generator = Seq2SeqRunner(fresh_model(TINY_1_1, 0, CPU), tokenizer, PLAIN)
    one_at_a_time = [generator.generate([ids], 5)[0] for ids in INPUTS]
    monkeypatch.setattr("spanloom.evaluation.generation._MAX_ROWS", 5)
    assert generator.generate(INPUTS, 5) == one_at_a_time
    assert generator.generate([], 5) == []


def test_broken_weights_give_an_error_and_no_output():
    model = fresh_model(TINY_1_1, 0, CPU)
    model.decoder.norm.weight[0] = torch.nan
    with pytest.raises(SpanloomError, match="not finite"):
        greedy(model.make_decoder(), INPUTS, 5, BANNED)
