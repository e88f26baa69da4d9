"""Every encoder family and head against `transformers`: losses, logits, gradients and dropout."""

import json

import numpy as np
import pytest
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from spanloom.batching.packed import Packed
from spanloom.batching.ragged import Ragged, ragged_batch
from spanloom.evaluation.encoder_runner import EncoderRunner
from spanloom.models import dropout
from spanloom.models.config import Heads
from spanloom.models.dropout import draw_dropout_keys
from spanloom.models.huggingface import load_model, read_config
from spanloom.models.loss import DEFAULT_LOSS
from spanloom.models.weights import fresh_model, named_tensors
from spanloom.sources.model_source import find_model
from spanloom.tasks.examples import Example, HeadTargets
from tests.helpers import (
    CPU,
    PLAIN,
    TINY_BERT,
    TINY_ENCODERS,
    assert_near,
    load_spanloom,
    loss_and_gradients,
    save_model,
)

HEADS = {
    "masked_lm": Heads(masked_lm=True),
    "pretraining": Heads(masked_lm=True, next_sentence=True),
    **{kind: Heads(classifier={"kind": kind, "labels": list("abc")}) for kind in ("label", "labels", "tags")},
    "number": Heads(classifier={"kind": "number", "labels": ["number"]}),
}
FIRST_TOKEN = np.zeros(1, np.int64)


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
    if config.model_type == "bert":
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
    return {name: tensor for name, tensor in tensors.items() if not name.endswith(("key.bias", "k_lin.bias"))}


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
    gradients = without_key_biases({name: tensor.grad for name, tensor in named_tensors(model).items()})
    reference_tensors = dict(reference.named_parameters(remove_duplicate=False))
    assert_near(gradients, {name: reference_tensors[name].grad for name in gradients}, 20 * tolerance)


def perturbed_model(config):
    """Return a fresh model with noise added. Biases of 0 and norm weights of 1 would hide a mistake in either."""
    model = fresh_model(config, 0, CPU)
    generator = torch.Generator().manual_seed(0)
    for tensor in model.parameters():
        tensor.data += 0.1 * torch.randn(tensor.shape, generator=generator)
    return model


@pytest.mark.parametrize(
    ("family", "head"),
    [(family, head) for family in TINY_ENCODERS for head in HEADS if family == "bert" or head != "pretraining"],
)
def test_a_tiny_model_and_its_export_equal_transformers(family, head, tmp_path):
    activation = {"bert": {"hidden_act": "gelu_new"}, "distilbert": {"activation": "relu"}}.get(family, {})
    model = perturbed_model(TINY_ENCODERS[family].changed(vocab_size=100, heads=HEADS[head], **activation))
    save_model(model, tmp_path)
    assert read_config(tmp_path) == model.config
    examples = examples_for(head, [5, 60, 2, 17, 17, 9])
    assert_matches_reference(load_spanloom(tmp_path), load_reference(tmp_path), examples, 1e-5)


@pytest.mark.parametrize(
    "name", ["google-bert/bert-base-uncased", "FacebookAI/roberta-base", "distilbert/distilbert-base-cased"]
)
@pytest.mark.slow
def test_a_released_model_equals_transformers_with_each_head(name):
    source = find_model(name)
    pretraining_head = "pretraining" if source.config.model_type == "bert" else "masked_lm"
    auto_classes = {"pretraining": "PreTraining", "masked_lm": "MaskedLM", "tags": "TokenClassification"}
    for head in (pretraining_head, "label", "labels", "number", "tags"):
        model = load_model(source.folder, source.config.changed(heads=HEADS[head]), CPU)
        options = {"num_labels": len(HEADS[head].classifier.labels)} if HEADS[head].classifier else {}
        auto_class = getattr(transformers, f"AutoModelFor{auto_classes.get(head, 'SequenceClassification')}")
        reference = auto_class.from_pretrained(source.folder, **options).eval()
        tensors = named_tensors(model)
        new_head = {key: tensors[key] for key in tensors if key.startswith(("classifier.", "pre_classifier."))}
        reference.load_state_dict(new_head, strict=False)
        assert_matches_reference(model, reference, examples_for(head, [9, 4]), 1e-4)


@pytest.mark.parametrize("layout", ["alone", "micro-batches", "packed"])
def test_every_layout_gives_the_gradients_of_one_ragged_batch(layout):
    heads = HEADS["pretraining"].model_copy(update={"classifier": HEADS["labels"].classifier})
    model = perturbed_model(TINY_BERT.changed(vocab_size=100, heads=heads))
    examples = examples_for("pretraining", range(2, 50, 3)) + examples_for("labels", [7, 30])
    batches = {
        "alone": [ragged_batch([example]) for example in examples],
        "micro-batches": Ragged(100)(examples),
        "packed": Packed.best_for([examples], (50, 17), 300, [examples[0], examples[-1]])(examples),
    }[layout]
    assert len(batches) > 1
    loss, gradients = loss_and_gradients(model, batches)
    expected_loss, expected_gradients = loss_and_gradients(model, Ragged(10**6)(examples))
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    assert_near(without_key_biases(gradients), without_key_biases(expected_gradients), 1e-4)
    if layout == "packed":
        target_shapes = [[(t.positions.shape, t.labels.shape) for t in batch.targets.values()] for batch in batches]
        assert all(shapes == target_shapes[0] for shapes in target_shapes)


def test_dropout_is_determined_by_its_keys():
    model = perturbed_model(TINY_BERT.changed(vocab_size=100, heads=HEADS["label"], dropout_rate=0.2))
    batch = ragged_batch(examples_for("label", [8, 20]))
    losses = [model(batch, draw_dropout_keys(seed, model.dropout_sites))["classifier"].item() for seed in (1, 1, 2)]
    assert losses[0] == losses[1] != losses[2] != model(batch)["classifier"].item()


@pytest.mark.parametrize("head", ["masked_lm", "label", "tags"])
@pytest.mark.parametrize("family", ["bert", "roberta", "distilbert"])
def test_dropout_has_the_same_sites_and_rates_as_in_transformers(family, head, tmp_path, monkeypatch):
    rates = {"hidden_dropout_prob": 0.125, "attention_probs_dropout_prob": 0.25, "classifier_dropout": 0.5}
    if family == "distilbert":
        rates = {"dropout": 0.125, "attention_dropout": 0.25, "seq_classif_dropout": 0.5}
    model = perturbed_model(TINY_ENCODERS[family].changed(vocab_size=100, heads=HEADS[head], **rates))
    save_model(model, tmp_path)
    examples = examples_for(head, [7])
    expected = []
    monkeypatch.setattr(torch.nn.functional, "dropout", lambda x, p, *_, **__: expected.append(p) or x)
    load_reference(tmp_path, attn_implementation="eager").train()(**transformers_inputs(examples, model.config))

    masks = []
    monkeypatch.setenv("SPANLOOM_KERNELS", "0")
    monkeypatch.setattr(dropout, "_random_mask", lambda shape, *mask: masks.append(mask) or torch.ones(shape))
    model(ragged_batch(examples), draw_dropout_keys(0, model.dropout_sites))
    assert [threshold / 2**16 for _, _, threshold in masks] == expected
    assert len({(key, part) for key, part, _ in masks}) == len(masks)
