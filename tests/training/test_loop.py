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


def loop(model, examples, micro=10**6, seed=0, **keys):
    settings = TrainSettings(**{"task": "t", "steps": 5, "batch_size": 4, "learning_rate": 1e-2} | keys)
    order = DataOrder({"t": as_examples(examples)}, {"t": 1}, 0)
    optimizer = new_optimizer(named_tensors(model), settings.optimizer)
    return (
        order,
        optimizer,
        train(model, optimizer, Phase(settings, order, Ragged(micro)), Engine(PLAIN), seed, Position()),
    )


@pytest.mark.parametrize("count", [4, 3])
@pytest.mark.parametrize("micro", [1, 30, 45])
def test_micro_batches_change_no_gradient(count, micro):
    examples, seen = random_examples([(5, 1), (9, 2), (3, 9), (12, 30)][-count:]), []
    for size in (micro, 10**6):
        model = fresh_model(TINY, 0, CPU)
        _, optimizer, steps = loop(model, examples, size, batch_size=count)
        optimizer.step = lambda rate, model=model: seen.append({n: t.grad for n, t in named_tensors(model).items()})
        next(steps)
    assert len(Ragged(micro)(examples)) > 1
    assert_near(*seen, 2e-6)


def test_the_loop_equals_a_plain_one_in_transformers(tmp_path):
    model, examples = fresh_model(TINY, 0, CPU), mixed_examples(10)
    save_model(model, tmp_path)
    oracle = load_transformers(tmp_path)
    optimizer = torch.optim.Adam(oracle.parameters(), lr=1e-2, eps=1e-5)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 2, 5)
    rate = {"schedule": "linear", "peak": 1e-2, "warmup": 2, "steps": 5}
    order, _, steps = loop(
        model, examples, 60, optimizer={"name": "adam", "eps": 1e-5}, learning_rate=rate, clip_norm=0.5
    )
    for index, result in enumerate(steps):
        loss = oracle(**padded(order.examples(4 * index, 4))).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(oracle.parameters(), 0.5)
        assert (result.loss, result.gradient_norm) == pytest.approx((loss.item(), norm.item()), rel=1e-4)
        assert result.learning_rate == pytest.approx(schedule.get_last_lr()[0]) and norm > 0.5
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    assert_near(named_tensors(model), dict(oracle.named_parameters()), 1e-4)
    assert result.position.drawn == {"t": 20}
    assert result.position.tokens == 2 * sum(len(e.input) + len(e.target) for e in examples)


def test_dropout_differs_by_step_and_by_seed():
    def losses(seed):
        model = fresh_model(TINY.changed(dropout_rate=0.3), 0, CPU)
        return [result.loss for result in loop(model, mixed_examples(1), seed=seed, learning_rate=0)[2]]

    assert losses(0) == losses(0)
    assert len({*losses(0), *losses(1)}) == 10


def test_a_batch_of_65536_tokens_runs_in_micro_batches():
    model, sizes = fresh_model(TINY, 0, CPU), []
    model.register_forward_pre_hook(lambda _, arguments: sizes.append(len(arguments[0].inputs.ids)))
    next(loop(model, mixed_examples(50), 2048, batch_size=None, batch_tokens=65_536)[2])
    assert 65_536 - 40 < sum(sizes) <= 65_536 and max(sizes) <= 2048


@pytest.mark.parametrize("where", ["loss", "gradient"])
def test_a_non_finite_step_never_reaches_the_weights(where):
    model = fresh_model(TINY, 0, CPU)
    _, optimizer, steps = loop(model, mixed_examples(10))
    next(steps), next(steps)
    before = {name: tensor.clone() for name, tensor in (named_tensors(model) | optimizer.state_tensors()).items()}
    if where == "loss":
        model.register_forward_hook(lambda _, __, losses: {"text": losses["text"] + torch.inf})
    else:
        model.encoder.norm.weight.register_hook(lambda gradient: gradient * torch.nan)
    with pytest.raises(NonFiniteError, match="Step 3"):
        next(steps)
    assert all(
        torch.equal(before[name], tensor) for name, tensor in (named_tensors(model) | optimizer.state_tensors()).items()
    )
