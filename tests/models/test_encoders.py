"""Every encoder family and head against `transformers`: token ids, logits, gradients, dropout and exports.

The families are the rows of `TINY_ENCODERS`, and those with real weights also have a row in `RELEASED`.
"""

import json

import numpy as np
import pytest
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pad_sequence
from torch.utils.flop_counter import FlopCounterMode

import spanloom
from spanloom.batching.packed import Packed, fixed_batch
from spanloom.batching.ragged import Ragged, ragged_batch
from spanloom.devices.engines import Engine
from spanloom.devices.memory import DeviceCapacity, MemoryEstimator, MemoryPlan
from spanloom.errors import InputError
from spanloom.evaluation.encoder_runner import EncoderRunner
from spanloom.models import dropout
from spanloom.models.architectures import ARCHITECTURES, DROPOUT_KEYS, architecture_of, parse_config
from spanloom.models.config import Heads
from spanloom.models.dropout import draw_dropout_keys
from spanloom.models.huggingface import load_model, read_config
from spanloom.models.layers import Embedding, Linear
from spanloom.models.loss import DEFAULT_LOSS
from spanloom.models.weights import fresh_model, named_tensors, parameter_count
from spanloom.planning.flops import training_flops
from spanloom.sources.model_source import find_model
from spanloom.tasks.examples import NEXT_SENTENCE, Example, HeadTargets
from tests.helpers import (
    CPU,
    PLAIN,
    TINY_ENCODERS,
    assert_near,
    load_spanloom,
    loss_and_gradients,
    save_model,
    sentences,
    weights_bytes,
    write_csv,
    write_tiny_bert,
)

HEADS = {
    "masked_lm": Heads(masked_lm=True),
    "pretraining": Heads(masked_lm=True, next_sentence=True),
    **{kind: Heads(classifier={"kind": kind, "labels": list("abc")}) for kind in ("label", "labels", "tags")},
    "number": Heads(classifier={"kind": "number", "labels": ["number"]}),
}
RELEASED = {  # the heads to compare
    "google-bert/bert-base-uncased": ["pretraining", "label", "labels", "number", "tags"],
    "FacebookAI/roberta-base": ["masked_lm", "label", "labels", "number", "tags"],
    "distilbert/distilbert-base-cased": ["masked_lm", "label", "labels", "number", "tags"],
    "FacebookAI/xlm-roberta-base": ["label"],
    "albert/albert-base-v2": ["masked_lm", "label"],
    "sentence-transformers/all-mpnet-base-v2": ["label"],
    "dslim/bert-base-NER": ["tags"],
}
TEXT_PAIRS = [("Zoë's ``naïve'' plan  won in Köln.", "東京 😀 مرحبا"), ("Yes", "It is ﬁne, 42%!")]
FIRST_TOKEN = np.zeros(1, np.int64)
each_family = pytest.mark.parametrize("family", TINY_ENCODERS)


def heads_of(family):
    has_next_sentence = NEXT_SENTENCE in architecture_of(TINY_ENCODERS[family]).outputs
    return [head for head in HEADS if has_next_sentence or head != "pretraining"]


def examples_for(head, lengths, seed=0):
    """Return an example with random targets for `HEADS[head]` for each of `lengths`."""
    generator = np.random.default_rng(seed)
    examples = []
    for length in lengths:
        ids = generator.integers(5, 100, length)
        positions = np.sort(generator.permutation(length)[: length // 3 + 1])
        masked = {"masked_lm": HeadTargets(positions, generator.integers(5, 100, len(positions)))}
        targets = {
            "masked_lm": masked,
            "pretraining": masked | {"next_sentence": HeadTargets(FIRST_TOKEN, generator.integers(2, size=1))},
            "label": {"classifier": HeadTargets(FIRST_TOKEN, generator.integers(3, size=1))},
            "labels": {"classifier": HeadTargets(FIRST_TOKEN, generator.integers(2, size=(1, 3)).astype(np.float32))},
            "number": {"classifier": HeadTargets(FIRST_TOKEN, generator.normal(size=(1, 1)).astype(np.float32))},
            "tags": {"classifier": HeadTargets(positions, generator.integers(3, size=len(positions)))},
        }
        examples.append(Example(ids, head_targets=targets[head], second_length=int(generator.integers(length))))
    return examples


def transformers_inputs(examples, config):
    """Return the examples as padded keyword arguments for an encoder of `transformers`."""

    def pad(rows, value):
        return pad_sequence([torch.as_tensor(row) for row in rows], True, value)

    def token_labels(example, head):
        labels = np.full(len(example.input), -100)
        labels[example.head_targets[head].positions] = example.head_targets[head].labels
        return labels

    inputs = {
        "input_ids": pad([e.input for e in examples], config.pad_token_id),
        "attention_mask": pad([np.ones(len(e.input), np.int64) for e in examples], 0),
    }
    if getattr(config, "second_type", 0):
        token_types = [[0] * (len(e.input) - e.second_length) + [1] * e.second_length for e in examples]
        inputs["token_type_ids"] = pad(token_types, 0)
    for head in examples[0].head_targets:
        if head == "masked_lm" or (head == "classifier" and config.heads.classifier.kind == "tags"):
            inputs["labels"] = pad([token_labels(e, head) for e in examples], -100)
        else:
            labels = torch.from_numpy(np.concatenate([e.head_targets[head].labels for e in examples]))
            inputs["labels" if head == "classifier" else "next_sentence_label"] = labels
    return inputs


def load_reference(folder, **options):
    """Load a folder with the `transformers` class that its config names, and require that every tensor fits."""
    architecture = getattr(transformers, json.loads((folder / "config.json").read_text())["architectures"][0])
    model, report = architecture.from_pretrained(folder, output_loading_info=True, **options)
    assert not report["missing_keys"] and not report["mismatched_keys"] and not report["unexpected_keys"]
    return model.eval()


def without_key_biases(tensors):
    """A key's bias shifts all attention scores of a row equally, so its gradient is only rounding error."""
    return {name: tensor for name, tensor in tensors.items() if not name.endswith(("key.bias", "k_lin.bias", "k.bias"))}


def assert_drops_out_as_transformers(model, examples, folder, monkeypatch):
    """Assert the same rates in the same order, and a key of its own for each mask."""
    save_model(model, folder)
    expected = []
    monkeypatch.setattr(torch.nn.functional, "dropout", lambda x, p, *_, **__: expected.append(p) or x)
    load_reference(folder, attn_implementation="eager").train()(**transformers_inputs(examples, model.config))

    masks = []
    monkeypatch.setenv("SPANLOOM_KERNELS", "0")
    monkeypatch.setattr(dropout, "_random_mask", lambda shape, *mask: masks.append(mask) or torch.ones(shape))
    model(ragged_batch(examples), draw_dropout_keys(0, model.dropout_sites))
    assert [threshold / 2**16 for _, _, threshold in masks] == expected
    assert len({(key, part) for key, part, _ in masks}) == len(masks)


def assert_matches_reference(model, reference, examples, tolerance):
    inputs = transformers_inputs(examples, model.config)
    expected = reference(**inputs)
    expected.loss.backward()
    counts = DEFAULT_LOSS.counts(examples)
    loss = sum(total / counts[head] for head, total in model(ragged_batch(examples)).items())
    loss.backward()
    assert loss.item() == pytest.approx(expected.loss.item(), rel=tolerance)

    output_names = {"masked_lm": "prediction_logits", "next_sentence": "seq_relationship_logits"}
    for head, logits in EncoderRunner(model, None, PLAIN).logits(examples).items():
        expected_logits = expected.get("logits", expected.get(output_names.get(head)))
        if expected_logits.ndim == 3:
            expected_logits = expected_logits[inputs["labels"] != -100]
        assert_near({head: logits}, {head: expected_logits.detach()}, tolerance)
    trained = {name: tensor for name, tensor in named_tensors(model).items() if tensor.requires_grad}
    gradients = without_key_biases({name: tensor.grad for name, tensor in trained.items()})
    reference_tensors = dict(reference.named_parameters(remove_duplicate=False))
    assert_near(gradients, {name: reference_tensors[name].grad for name in gradients}, 20 * tolerance)


def perturbed_model(config):
    """Return a fresh model with noise added. Biases of 0 and norm weights of 1 would hide a mistake in either."""
    model = fresh_model(config, 0, CPU)
    generator = torch.Generator().manual_seed(0)
    for tensor in model.parameters():
        tensor.data += 0.1 * torch.randn(tensor.shape, generator=generator)
    return model


def tiny_config(family, heads, **keys):
    return TINY_ENCODERS[family].changed(vocab_size=100, heads=heads, **keys)


def assert_export_matches_reference(config, examples, folder):
    model = perturbed_model(config)
    save_model(model, folder)
    assert read_config(folder) == config
    reference = load_reference(folder)
    assert parameter_count(config) == reference.num_parameters()
    assert_matches_reference(load_spanloom(folder), reference, examples, 1e-5)

    reference.save_pretrained(folder / "back")
    assert read_config(folder / "back") == config
    assert_near(named_tensors(load_spanloom(folder / "back")), named_tensors(model), 0)


def test_every_encoder_family_has_a_row():
    encoders = {model_type for model_type, family in ARCHITECTURES.items() if not family.generates}
    assert {config.model_type for config in TINY_ENCODERS.values()} == encoders


@pytest.mark.parametrize(("family", "head"), [(family, head) for family in TINY_ENCODERS for head in heads_of(family)])
def test_a_tiny_model_and_its_export_equal_transformers(family, head, tmp_path):
    # Not the default activation, since some heads follow the config's and others ignore it.
    activation = {key: "silu" for key in ("hidden_act", "activation") if key in TINY_ENCODERS[family].recipe_keys()}
    config = tiny_config(family, HEADS[head], **activation)
    assert_export_matches_reference(config, examples_for(head, [5, 60, 2, 17, 17, 9]), tmp_path)


@pytest.mark.parametrize(
    ("family", "keys", "length"),
    [
        ("electra", {"embedding_size": 32}, 20),
        ("albert", {"embedding_size": 32, "num_hidden_layers": 5, "num_hidden_groups": 2}, 20),
        ("mpnet", {"max_position_embeddings": 514}, 200),
        ("deberta-v3", {"position_buckets": 256, "max_relative_positions": 0, "max_position_embeddings": 512}, 530),
        ("deberta-v3", {"position_buckets": 0, "norm_rel_ebd": "none"}, 40),
        ("deberta-v2", {"position_biased_input": True, "type_vocab_size": 2}, 20),
        ("deberta-v2", {"num_hidden_layers": 1, "conv_kernel_size": 5, "conv_act": "tanh"}, 20),
    ],
)
def test_other_settings_and_long_texts_equal_transformers(family, keys, length, tmp_path):
    config = tiny_config(family, HEADS["masked_lm"], **keys)
    assert_export_matches_reference(config, examples_for("masked_lm", [length, 1, 3]), tmp_path)


@pytest.mark.long
@pytest.mark.parametrize("name", RELEASED)
def test_a_released_model_equals_transformers(name):
    source = find_model(name)
    tokenizer = source.tokenizer
    reference_tokenizer = transformers.AutoTokenizer.from_pretrained(source.folder)
    inputs = []
    for pair in TEXT_PAIRS:
        first, second = tokenizer.plain_ids(list(pair))
        ids = [tokenizer.start_id, *first, *tokenizer.separator_ids, *second, tokenizer.end_id]
        assert ids == reference_tokenizer(*pair).input_ids
        inputs.append({"input": np.array(ids), "second_length": len(second) + 1})

    auto_classes = {"pretraining": "PreTraining", "masked_lm": "MaskedLM", "tags": "TokenClassification"}
    for head in RELEASED[name]:
        heads = source.config.heads if source.config.heads.classifier else HEADS[head]
        model = load_model(source.folder, source.config.changed(heads=heads), CPU)
        options = {"num_labels": len(heads.classifier.labels)} if heads.classifier else {}
        auto_class = getattr(transformers, f"AutoModelFor{auto_classes.get(head, 'SequenceClassification')}")
        reference, report = auto_class.from_pretrained(source.folder, output_loading_info=True, **options)
        tensors = named_tensors(model)
        reference.load_state_dict({key: tensors[key] for key in report["missing_keys"]}, strict=False)
        if head == "masked_lm" and source.config.model_type == "albert":  # transformers 5 takes the file's zeros.
            reference.predictions.decoder.bias = reference.predictions.bias
        if source.config.vocab_size > 100_000:  # Their two gradients would take 1.5 GB.
            model.encoder.words.requires_grad_(False)
            reference.get_input_embeddings().requires_grad_(False)
        examples = examples_for(head, [len(fields["input"]) for fields in inputs])
        examples = [example._replace(**fields) for example, fields in zip(examples, inputs, strict=True)]
        assert_matches_reference(model, reference.eval(), examples, 1e-4)


@pytest.mark.parametrize("kernels", ["0", "1"])
@each_family
def test_every_layout_gives_the_gradients_of_each_example_alone(family, kernels, monkeypatch):
    pretraining = "pretraining" if "pretraining" in heads_of(family) else "masked_lm"
    heads = HEADS[pretraining].model_copy(update={"classifier": HEADS["labels"].classifier})
    model = perturbed_model(tiny_config(family, heads))
    examples = examples_for(pretraining, range(2, 50, 6)) + examples_for("labels", [7, 30])
    monkeypatch.setenv("SPANLOOM_KERNELS", "0")
    expected_loss, expected_gradients = loss_and_gradients(model, [ragged_batch([example]) for example in examples])

    monkeypatch.setenv("SPANLOOM_KERNELS", kernels)
    ragged = Ragged(100)(examples)
    packed = Packed.best_for([examples], (50, 17), 200, [examples[0], examples[-1]])(examples)
    assert len(ragged) > 1 and len(packed) > 1
    for batches in (Ragged(10**6)(examples), ragged, packed):
        loss, gradients = loss_and_gradients(model, batches)
        assert loss == pytest.approx(expected_loss, rel=1e-5)
        assert_near(without_key_biases(gradients), without_key_biases(expected_gradients), 1e-4)
    target_shapes = [[(t.positions.shape, t.labels.shape) for t in batch.targets.values()] for batch in packed]
    assert all(shapes == target_shapes[0] for shapes in target_shapes)


@each_family
def test_dropout_is_determined_by_its_keys_even_when_layers_are_recomputed(family):
    model = perturbed_model(tiny_config(family, HEADS["label"], dropout_rate=0.2))
    batches = [ragged_batch(examples_for("label", [8, 20]))]
    keys, other_keys = (draw_dropout_keys(seed, model.dropout_sites) for seed in (1, 2))
    loss, gradients = loss_and_gradients(model, batches, keys)
    assert len({loss, loss_and_gradients(model, batches, other_keys)[0], loss_and_gradients(model, batches)[0]}) == 3
    Engine(PLAIN, activation_checkpointing=True).wrap_model(model)
    recomputed_loss, recomputed_gradients = loss_and_gradients(model, batches, keys)
    assert recomputed_loss == loss
    assert_near(without_key_biases(recomputed_gradients), without_key_biases(gradients), 1e-6)


@pytest.mark.parametrize("head", ["masked_lm", "label", "tags"])
@each_family
def test_dropout_has_the_same_sites_and_rates_as_in_transformers(family, head, tmp_path, monkeypatch):
    keys = [key for key in TINY_ENCODERS[family].recipe_keys() if key in DROPOUT_KEYS and key != "dropout_rate"]
    model = perturbed_model(tiny_config(family, HEADS[head], **{key: n / 16 for n, key in enumerate(keys, 1)}))
    assert_drops_out_as_transformers(model, examples_for(head, [7]), tmp_path, monkeypatch)


@each_family
def test_bf16_autocast_stays_near_fp32(family):
    model = perturbed_model(tiny_config(family, HEADS["masked_lm"]))
    batches = [ragged_batch(examples_for("masked_lm", [8, 20]))]
    expected, _ = loss_and_gradients(model, batches)
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(batches[0])["masked_lm"]
    loss.backward()
    assert 0 < abs(loss.item() - expected) < 0.02 * expected


@each_family
def test_every_matrix_can_be_replaced(family):
    model = fresh_model(tiny_config(family, HEADS["masked_lm"]), 0, CPU)
    for name, module in model.named_modules():
        if any(tensor.ndim == 2 for tensor in module.parameters(recurse=False)):
            assert isinstance(module, Linear | Embedding) or name == "encoder.bias"


@each_family
def test_the_planned_flops_are_those_that_one_more_example_costs(family, monkeypatch):
    monkeypatch.setenv("SPANLOOM_KERNELS", "0")
    model = fresh_model(tiny_config(family, HEADS["masked_lm"]), 0, CPU)
    examples = examples_for("masked_lm", [12, 12])
    flops = []
    for count in (1, 2):
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:  # It can't count a fused kernel.
            model(ragged_batch(examples[:count]))["masked_lm"].backward()
        flops.append(counter.get_total_flops())
    assert training_flops(model.config.shape, examples[0]) == pytest.approx(flops[1] - flops[0], rel=0.01)


def test_shared_layers_add_activations_to_the_planned_memory_but_no_weights():
    deep, shallow = (MemoryEstimator(tiny_config("albert", Heads(), num_hidden_layers=n), 64, 2) for n in (12, 1))
    capacity = DeviceCapacity("cuda", 2**30, 8, "bf16", packs_batches=False)
    sharded = MemoryPlan(64, shard=True)
    assert deep.fixed_bytes(capacity, sharded) == shallow.fixed_bytes(capacity, sharded)
    assert deep.bytes_per_token(capacity, sharded, 64) == 12 * shallow.bytes_per_token(capacity, sharded, 64)


@pytest.mark.slow
@each_family
def test_it_plans_trains_resumes_predicts_and_exports(family, tmp_path):
    rows = write_csv(tmp_path / "rows.csv", ["text", "kind"], sentences(20))
    recipe = {
        "model": {"from": str(write_tiny_bert(tmp_path / "start", family)), "dropout_rate": 0.1},
        "tasks": {"kinds": {"train": rows, "input": ["a {text}", "{text}"], "target": "{kind}"}},
        "train": {"steps": 2, "batch_size": 4, "learning_rate": {"peak": 1e-4, "schedule": "constant", "warmup": 0}},
        "hardware": {"device": "cpu", "precision": "fp32"},
    }
    results = spanloom.run(recipe, out=tmp_path / "uninterrupted")
    spanloom.run(recipe, ["train.steps=1"], out=tmp_path / "resumed")
    spanloom.run(recipe, out=tmp_path / "resumed")
    assert weights_bytes(tmp_path / "resumed", 2) == weights_bytes(tmp_path / "uninterrupted", 2)

    export = tmp_path / "resumed/model"
    reference = load_reference(export)
    assert spanloom.plan(recipe, measure=False)["parameters"] == results["parameters"] == reference.num_parameters()
    inputs = transformers.AutoTokenizer.from_pretrained(export)("a red fox", "red fox", return_tensors="pt")
    expected = reference(**inputs).logits[0].softmax(0)
    assert list(spanloom.load(export).probabilities("red fox").values()) == pytest.approx(expected.tolist(), abs=1e-5)


@pytest.mark.parametrize("model_type", ["deberta", "xlnet", None])
def test_an_unsupported_model_is_refused_with_the_list_of_those_that_work(model_type):
    with pytest.raises(InputError, match=f"{model_type!r} is not supported") as error:
        parse_config({"model_type": model_type}, "config.json")
    assert all(family.name in str(error.value) for family in ARCHITECTURES.values())


@pytest.mark.parametrize("family", ["albert", "deberta-v2"])
@pytest.mark.slow
def test_a_layer_of_its_own_kind_compiles_to_one_graph(family, monkeypatch):
    monkeypatch.setenv("SPANLOOM_KERNELS", "0")
    model = perturbed_model(tiny_config(family, HEADS["label"]))
    batches = [fixed_batch(examples_for("label", [5, 12]))]
    expected = without_key_biases(loss_and_gradients(model, batches)[1])
    for layer in model.sharding_units():
        layer.compile(backend="eager", dynamic=False, fullgraph=True)
    assert_near(without_key_biases(loss_and_gradients(model, batches)[1]), expected, 1e-5)
