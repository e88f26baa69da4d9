"""The training loop, on one device and without compilation."""

from typing import Any, NamedTuple

import pytest
import torch
import transformers

from spanloom.batching.order import DataOrder
from spanloom.batching.ragged import Ragged
from spanloom.devices.engines import Engine
from spanloom.models.weights import fresh_model, named_tensors
from spanloom.runs.position import Position
from spanloom.training.batches import Phase
from spanloom.training.loop import NonFiniteError, train
from spanloom.training.optimizers import new_optimizer
from spanloom.training.settings import TrainSettings
from tests.helpers import (
    CPU,
    PLAIN,
    TINY,
    as_examples,
    assert_near,
    load_transformers,
    mixed_examples,
    padded,
    random_examples,
    save_model,
)


class Loop(NamedTuple):
    order: DataOrder
    optimizer: Any
    steps: Any  # the generator that `train` returns


def make_loop(model, examples, micro_batch_tokens=10**6, seed=0, **keys):
    settings = TrainSettings(**{"task": "t", "steps": 5, "batch_size": 4, "learning_rate": 1e-2} | keys)
    order = DataOrder({"t": as_examples(examples)}, {"t": 1}, 0)
    optimizer = new_optimizer(named_tensors(model), settings.optimizer)
    phase = Phase(settings, order, Ragged(micro_batch_tokens))
    return Loop(order, optimizer, train(model, optimizer, phase, Engine(PLAIN), seed, Position()))


@pytest.mark.parametrize("batch_size", [4, 3])
@pytest.mark.parametrize("micro_batch_tokens", [1, 30, 45])
def test_micro_batches_change_no_gradient(batch_size, micro_batch_tokens):
    examples = random_examples([(5, 1), (9, 2), (3, 9), (12, 30)][-batch_size:])

    def first_gradients(tokens):
        model = fresh_model(TINY, 0, CPU)
        loop = make_loop(model, examples, tokens, batch_size=batch_size)
        gradients = {}
        loop.optimizer.step = lambda _: gradients.update({name: x.grad for name, x in named_tensors(model).items()})
        next(loop.steps)
        assert gradients
        return gradients

    assert len(Ragged(micro_batch_tokens)(examples)) > 1
    assert_near(first_gradients(micro_batch_tokens), first_gradients(10**6), 2e-6)


def test_the_loop_equals_a_plain_loop_over_a_transformers_model(tmp_path):
    model = fresh_model(TINY, 0, CPU)
    examples = mixed_examples(10)
    save_model(model, tmp_path)
    oracle = load_transformers(tmp_path)
    optimizer = torch.optim.Adam(oracle.parameters(), lr=1e-2, eps=1e-5)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 2, 5)
    lr = {"schedule": "linear", "peak": 1e-2, "warmup": 2, "steps": 5}
    loop = make_loop(model, examples, 60, optimizer={"name": "adam", "eps": 1e-5}, learning_rate=lr, clip_norm=0.5)
    for index, result in enumerate(loop.steps):
        loss = oracle(**padded(loop.order.examples(4 * index, 4))).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(oracle.parameters(), 0.5)
        assert (result.loss, result.gradient_norm) == pytest.approx((loss.item(), norm.item()), rel=1e-4)
        assert result.learning_rate == pytest.approx(schedule.get_last_lr()[0])
        assert norm > 0.5
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    assert_near(named_tensors(model), dict(oracle.named_parameters()), 1e-4)
    assert result.position.drawn == {"t": 20}
    assert result.position.tokens == 2 * sum(len(e.input) + len(e.target) for e in examples)


def test_dropout_differs_by_step_and_by_seed():
    def losses(seed):
        model = fresh_model(TINY.changed(dropout_rate=0.3), 0, CPU)
        return [result.loss for result in make_loop(model, mixed_examples(1), seed=seed, learning_rate=0).steps]

    assert losses(0) == losses(0)
    assert len({*losses(0), *losses(1)}) == 10


def test_a_batch_of_65536_tokens_runs_in_micro_batches():
    model = fresh_model(TINY, 0, CPU)
    sizes = []
    model.register_forward_pre_hook(lambda _, arguments: sizes.append(len(arguments[0].inputs.ids)))
    next(make_loop(model, mixed_examples(50), 2048, batch_size=None, batch_tokens=65_536).steps)
    assert 65_536 - 40 < sum(sizes) <= 65_536
    assert max(sizes) <= 2048


@pytest.mark.parametrize("non_finite", ["loss", "gradient"])
def test_a_non_finite_step_never_reaches_the_weights(non_finite):
    model = fresh_model(TINY, 0, CPU)
    loop = make_loop(model, mixed_examples(10))

    def copy_state():
        return {name: x.clone() for name, x in (named_tensors(model) | loop.optimizer.state_tensors()).items()}

    next(loop.steps)
    next(loop.steps)
    before = copy_state()
    if non_finite == "loss":
        model.register_forward_hook(lambda _, __, losses: {"text": losses["text"] + torch.inf})
    else:
        model.encoder.norm.weight.register_hook(lambda gradient: gradient * torch.nan)
    with pytest.raises(NonFiniteError, match="Step 3"):
        next(loop.steps)
    assert all(torch.equal(before[name], tensor) for name, tensor in copy_state().items())
