"""Adapters and frozen weights in every family, against the same model with all weights plain and training."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from spanloom.batching.packed import fixed_batch
from spanloom.batching.ragged import ragged_batch
from spanloom.devices.engines import Engine
from spanloom.models.dropout import draw_dropout_keys
from spanloom.models.lora import LORA_A, LORA_B, LoraLinear, is_adapter_tensor
from spanloom.models.tuning import depth, distinct_layers, head_tensor_names
from spanloom.models.weights import fresh_model, named_tensors, trained_tensors
from spanloom.planning.tuned_flops import training_flops_of
from tests.helpers import CPU, PLAIN, TINY, assert_near, loss_and_gradients, random_examples
from tests.tuning import FAMILIES, examples_for, tuned_model


@pytest.mark.parametrize("kernels", ["0", "1"])
@pytest.mark.parametrize("family", FAMILIES)
def test_adapters_get_the_gradients_that_follow_from_those_of_the_merged_matrices(family, kernels, monkeypatch):
    monkeypatch.setenv("SPANLOOM_KERNELS", kernels)
    config = FAMILIES[family]
    model = tuned_model(config, lora={"rank": 4, "alpha": 6})
    tensors = named_tensors(model)
    modules = [name.removesuffix(LORA_A) for name in tensors if name.endswith(LORA_A)]
    plain = fresh_model(config, 0, CPU)
    for module in modules:
        named_tensors(plain)[f"{module}.weight"].data += 1.5 * tensors[module + LORA_B] @ tensors[module + LORA_A]
    batches = [ragged_batch(examples_for(config))]
    expected_loss, full = loss_and_gradients(plain, batches)
    expected = {} if config.shape.decoder_layers else {name: full[name] for name in head_tensor_names(config)}
    for module in modules:
        expected[module + LORA_A] = 1.5 * tensors[module + LORA_B].T @ full[f"{module}.weight"]
        expected[module + LORA_B] = 1.5 * full[f"{module}.weight"] @ tensors[module + LORA_A].T

    loss, gradients = loss_and_gradients(model, batches)
    assert len(modules) >= 4
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    assert_near(gradients, expected, 1e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_frozen_layers_have_no_backward_pass_and_the_rest_keep_their_gradients(family):
    config = FAMILIES[family]
    plain = fresh_model(config, 0, CPU)
    model = tuned_model(config, freeze={"layers": depth(config.shape) // len(distinct_layers(plain))})
    outputs = []
    distinct_layers(model)[0].register_forward_hook(lambda module, args, output: outputs.append(output))
    batches = [ragged_batch(examples_for(config))]
    gradients = loss_and_gradients(model, batches)[1]
    full = loss_and_gradients(plain, batches)[1]
    assert outputs and not any(output.requires_grad for output in outputs)
    assert all(tensor.requires_grad for layer in distinct_layers(model)[1:] for tensor in layer.parameters())
    assert_near(gradients, {name: full[name] for name in trained_tensors(model)}, 1e-5)


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "t5"])
def test_a_frozen_body_trains_only_the_head(family):
    config = FAMILIES[family]
    batches = [ragged_batch(examples_for(config))]
    full = loss_and_gradients(fresh_model(config, 0, CPU), batches)[1]
    gradients = loss_and_gradients(tuned_model(config, freeze="body"), batches)[1]
    assert_near(gradients, {name: full[name] for name in head_tensor_names(config)}, 1e-5)


def test_adapters_go_on_the_named_matrices_of_the_layers_that_are_not_frozen():
    model = tuned_model(TINY, lora={"targets": ["q", "EncDecAttention.v"]}, freeze={"layers": 3})
    modules = ["0.SelfAttention.q", "1.EncDecAttention.q", "1.EncDecAttention.v"]
    names = {f"decoder.block.1.layer.{module}{suffix}" for module in modules for suffix in (LORA_A, LORA_B)}
    assert trained_tensors(model).keys() == names


def test_new_adapters_leave_the_outputs_as_they_were():
    batch = ragged_batch(examples_for(TINY))
    model = fresh_model(TINY.changed(tuning={"lora": 4}), 0, CPU)
    assert any(map(is_adapter_tensor, named_tensors(model)))
    assert model(batch) == fresh_model(TINY, 0, CPU)(batch)


@pytest.mark.parametrize("family", ["t5", "bert"])
def test_adapter_dropout_follows_from_the_keys_when_recomputed_and_is_off_in_evaluation(family):
    config = FAMILIES[family]
    model = tuned_model(config, lora={"dropout": 0.5})
    batch = fixed_batch(examples_for(config))
    keys = draw_dropout_keys(0, model.dropout_sites)
    loss, gradients = loss_and_gradients(model, [batch], keys)
    adapter_keys = [int(module.dropout_key) for module in model.modules() if isinstance(module, LoraLinear)]
    assert len(set(adapter_keys)) == len(adapter_keys)
    with torch.no_grad():
        torch.testing.assert_close(model.features(batch), tuned_model(config, lora={}).features(batch))
    assert loss != loss_and_gradients(model, [batch], draw_dropout_keys(1, model.dropout_sites))[0]
    Engine(PLAIN, activation_checkpointing=True).wrap_model(model)
    assert_near(loss_and_gradients(model, [batch], keys)[1], gradients, 0)


@pytest.mark.slow
def test_a_layer_with_adapters_compiles_whole_and_takes_new_dropout_keys():
    config = FAMILIES["bert"]
    model = tuned_model(config, lora={"dropout": 0.5})
    for layer in distinct_layers(model):
        layer.forward = torch.compile(layer.forward, backend="aot_eager", dynamic=False, fullgraph=True)
    batch = fixed_batch(examples_for(config))
    losses = [loss_and_gradients(model, [batch], draw_dropout_keys(seed, model.dropout_sites))[0] for seed in (0, 1, 0)]
    assert losses[0] == losses[2] != losses[1]


def test_adapters_train_in_bf16():
    model = tuned_model(TINY, lora=4)
    batch = ragged_batch(examples_for(TINY))
    expected = loss_and_gradients(model, [batch])[1]
    model.zero_grad()
    with torch.autocast("cpu", torch.bfloat16):
        loss = sum(model(batch).values())
    loss.backward()
    assert_near({name: tensor.grad for name, tensor in trained_tensors(model).items()}, expected, 0.3)


@pytest.mark.parametrize("family", ["t5-1.1", "bert"])
@pytest.mark.parametrize(
    "tuning",
    [{"lora": 4}, {"lora": 4, "freeze": 1}, {"freeze": 1}, {"freeze": "body"}, {"freeze": {"embeddings": True}}],
    ids=str,
)
def test_the_count_of_flops_is_near_what_torch_computes(family, tuning, monkeypatch):
    monkeypatch.setenv("SPANLOOM_KERNELS", "0")
    model = tuned_model(FAMILIES[family].changed(**dict.fromkeys(FAMILIES[family].layer_keys, 4)), **tuning)
    (example,) = random_examples([(30, 10)]) if family == "t5-1.1" else examples_for(model.config, 1)
    in_place = {torch.ops.aten.addmm_: lambda _, a, b, **kwargs: 2 * a[0] * a[1] * b[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        sum(model(ragged_batch([example])).values()).backward()
    assert training_flops_of(model.config)(example) == pytest.approx(counter.get_total_flops(), rel=0.07)
