import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.nn.utils.rnn import pad_sequence

from spanloom.batching.packed import Packed
from spanloom.batching.ragged import Ragged, ragged_batch
from spanloom.errors import InputError
from spanloom.evaluation.encoder_runner import EncoderRunner
from spanloom.models import dropout
from spanloom.models.architectures import PRESETS
from spanloom.models.config import Heads
from spanloom.models.dropout import dropout_keys
from spanloom.models.huggingface import load_model, read_config
from spanloom.models.loss import DEFAULT_LOSS
from spanloom.models.weights import fresh_model, named_tensors, parameter_count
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
FIRST = np.zeros(1, np.int64)


def examples_for(head, lengths, seed=0):
    generator, examples = np.random.default_rng(seed), []
    for length in lengths:
        ids, some = generator.integers(5, 100, length), np.sort(generator.permutation(length)[: length // 3 + 1])
        masked = {"masked_lm": HeadTargets(some, generator.integers(5, 100, len(some)))}
        picks = {
            "masked_lm": masked,
            "pretraining": masked | {"next_sentence": HeadTargets(FIRST, generator.integers(2, size=1))},
            "label": {"classifier": HeadTargets(FIRST, generator.integers(3, size=1))},
            "labels": {"classifier": HeadTargets(FIRST, generator.integers(2, size=(1, 3)).astype(np.float32))},
            "number": {"classifier": HeadTargets(FIRST, generator.normal(size=(1, 1)).astype(np.float32))},
            "tags": {"classifier": HeadTargets(some, generator.integers(3, size=len(some)))},
        }
        examples.append(Example(ids, head_targets=picks[head], second_length=int(generator.integers(length))))
    return examples


def padded(examples, config):
    def rows(arrays, filler):
        return pad_sequence([torch.as_tensor(own) for own in arrays], True, filler)

    def by_token(example, head):
        labels = np.full(len(example.input), -100)
        labels[example.head_targets[head].positions] = example.head_targets[head].labels
        return labels

    given = {
        "input_ids": rows([e.input for e in examples], config.pad_token_id),
        "attention_mask": rows([np.ones(len(e.input), np.int64) for e in examples], 0),
    }
    if config.model_type == "bert":
        given["token_type_ids"] = rows(
            [[0] * (len(e.input) - e.second_length) + [1] * e.second_length for e in examples], 0
        )
    for head in examples[0].head_targets:
        if head == "masked_lm" or (head == "classifier" and config.heads.classifier.kind == "tags"):
            given["labels"] = rows([by_token(e, head) for e in examples], -100)
        else:
            answers = torch.from_numpy(np.concatenate([e.head_targets[head].labels for e in examples]))
            given["labels" if head == "classifier" else "next_sentence_label"] = answers
    return given


def oracle_of(folder, **keys):
    architecture = getattr(transformers, json.loads((folder / "config.json").read_text())["architectures"][0])
    model, report = architecture.from_pretrained(folder, output_loading_info=True, **keys)
    assert not report["missing_keys"] and not report["mismatched_keys"] and not report["unexpected_keys"]
    return model.eval()


def assert_equals_oracle(model, oracle, examples, tolerance):
    given, counts = padded(examples, model.config), DEFAULT_LOSS.counts(examples)
    expected = oracle(**given)
    expected.loss.backward()
    loss = sum(total / counts[head] for head, total in model(ragged_batch(examples)).items())
    loss.backward()
    assert loss.item() == pytest.approx(expected.loss.item(), rel=tolerance)

    for head, logits in EncoderRunner(model, None, PLAIN).logits(examples).items():
        names = {"masked_lm": "prediction_logits", "next_sentence": "seq_relationship_logits"}
        theirs = expected.get("logits", expected.get(names.get(head)))
        theirs = theirs[given["labels"] != -100] if theirs.ndim == 3 else theirs
        assert_near({head: logits}, {head: theirs.detach()}, tolerance)
    # A key's bias moves all scores of a row alike, so its gradient is rounding alone.
    names = [name for name in named_tensors(model) if not name.endswith(("key.bias", "k_lin.bias"))]
    gradients, theirs = named_tensors(model), dict(oracle.named_parameters(remove_duplicate=False))
    assert_near({n: gradients[n].grad for n in names}, {n: theirs[n].grad for n in names}, 20 * tolerance)


def stirred(config):
    """Fresh biases are 0 and fresh norms 1, which would hide a mistake in either."""
    model, generator = fresh_model(config, 0, CPU), torch.Generator().manual_seed(0)
    for tensor in model.parameters():
        tensor.data += 0.1 * torch.randn(tensor.shape, generator=generator)
    return model


@pytest.mark.parametrize(
    ("family", "head"),
    [(family, head) for family in TINY_ENCODERS for head in HEADS if family == "bert" or head != "pretraining"],
)
def test_a_tiny_model_and_its_export_equal_transformers(family, head, tmp_path):
    activation = {"bert": {"hidden_act": "gelu_new"}, "distilbert": {"activation": "relu"}}.get(family, {})
    model = stirred(TINY_ENCODERS[family].changed(vocab_size=100, heads=HEADS[head], **activation))
    save_model(model, tmp_path)
    assert read_config(tmp_path) == model.config
    assert_equals_oracle(load_spanloom(tmp_path), oracle_of(tmp_path), examples_for(head, [5, 60, 2, 17, 17, 9]), 1e-5)


@pytest.mark.parametrize(
    "name", ["google-bert/bert-base-uncased", "FacebookAI/roberta-base", "distilbert/distilbert-base-cased"]
)
@pytest.mark.slow
def test_a_released_model_equals_transformers_with_each_head(name):
    source = find_model(name)
    for head in (
        "pretraining" if source.config.model_type == "bert" else "masked_lm",
        "label",
        "labels",
        "number",
        "tags",
    ):
        model = load_model(source.folder, source.config.changed(heads=HEADS[head]), CPU)
        auto = {"pretraining": "PreTraining", "masked_lm": "MaskedLM", "tags": "TokenClassification"}
        keys = {"num_labels": 1 if head == "number" else 3} if HEADS[head].classifier else {}
        oracle = getattr(transformers, f"AutoModelFor{auto.get(head, 'SequenceClassification')}")
        oracle = oracle.from_pretrained(source.folder, **keys).eval()
        fresh = {
            key: own for key, own in named_tensors(model).items() if key.startswith(("classifier.", "pre_classifier."))
        }
        oracle.load_state_dict(fresh, strict=False)
        assert_equals_oracle(model, oracle, examples_for(head, [9, 4]), 1e-4)


def test_presets_have_the_published_sizes():
    def body(name):
        return (
            parameter_count(PRESETS[name].changed(heads=Heads(next_sentence=True))) - 2 * PRESETS[name].hidden_size - 2
        )

    assert [body(name) for name in ("bert-tiny", "bert-base", "bert-large")] == [4_385_920, 109_482_240, 335_141_888]


@pytest.mark.parametrize("layout", ["alone", "micro-batches", "packed"])
def test_every_layout_gives_the_gradients_of_one_ragged_batch(layout):
    config = TINY_BERT.changed(
        vocab_size=100, heads=HEADS["pretraining"].model_copy(update={"classifier": HEADS["labels"].classifier})
    )
    model, examples = stirred(config), examples_for("pretraining", range(2, 50, 3)) + examples_for("labels", [7, 30])
    batches = {
        "alone": [ragged_batch([example]) for example in examples],
        "micro-batches": Ragged(100)(examples),
        "packed": Packed.best_for([examples], (50, 17), 300, [examples[0], examples[-1]])(examples),
    }[layout]
    assert len(batches) > 1
    (loss, gradients), expected = loss_and_gradients(model, batches), loss_and_gradients(model, Ragged(10**6)(examples))
    assert loss == pytest.approx(expected[0], rel=1e-5)
    assert_near(*({k: v for k, v in own.items() if "key.bias" not in k} for own in (gradients, expected[1])), 1e-4)
    if layout == "packed":
        assert (
            len({str([(own.positions.shape, own.labels.shape) for own in batch.targets.values()]) for batch in batches})
            == 1
        )


def test_dropout_follows_its_keys():
    model = stirred(TINY_BERT.changed(vocab_size=100, heads=HEADS["label"], dropout_rate=0.2))
    batch = ragged_batch(examples_for("label", [8, 20]))
    losses = [model(batch, dropout_keys(seed, model.dropout_sites))["classifier"].item() for seed in (1, 1, 2)]
    assert losses[0] == losses[1] != losses[2] != model(batch)["classifier"].item()


@pytest.mark.parametrize("head", ["masked_lm", "label", "tags"])
@pytest.mark.parametrize("family", ["bert", "roberta", "distilbert"])
def test_dropout_has_the_rates_and_places_that_it_has_in_transformers(family, head, tmp_path, monkeypatch):
    rates = {"hidden_dropout_prob": 0.125, "attention_probs_dropout_prob": 0.25, "classifier_dropout": 0.5}
    if family == "distilbert":
        rates = {"dropout": 0.125, "attention_dropout": 0.25, "seq_classif_dropout": 0.5}
    model = stirred(TINY_ENCODERS[family].changed(vocab_size=100, heads=HEADS[head], **rates))
    save_model(model, tmp_path)
    examples = examples_for(head, [7])
    expected = []
    monkeypatch.setattr(torch.nn.functional, "dropout", lambda x, p, *_, **__: expected.append(p) or x)
    oracle_of(tmp_path, attn_implementation="eager").train()(**padded(examples, model.config))

    masks = []
    monkeypatch.setenv("SPANLOOM_KERNELS", "0")
    monkeypatch.setattr(dropout, "_random_mask", lambda shape, *mask: masks.append(mask) or torch.ones(shape))
    model(ragged_batch(examples), dropout_keys(0, model.dropout_sites))
    assert [threshold / 2**16 for _, _, threshold in masks] == expected
    assert len({(key, part) for key, part, _ in masks}) == len(masks)


def test_googles_files_and_old_names_load(tiny_bert, tmp_path):
    tensors = load_file(tiny_bert / "model.safetensors")
    old = {
        name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta"): own
        for name, own in tensors.items()
    }
    old |= {"cls.predictions.decoder.weight": tensors["bert.embeddings.word_embeddings.weight"]}
    torch.save(old | {"bert.embeddings.position_ids": torch.arange(66)}, tmp_path / "pytorch_model.bin")
    config = json.loads((tiny_bert / "config.json").read_text())
    (tmp_path / "bert_config.json").write_text(
        json.dumps({k: v for k, v in config.items() if k not in ("model_type", "architectures")})
    )
    (tmp_path / "bert_model.ckpt.index").touch()
    assert find_model(tmp_path).config.hidden_act == "gelu_new"
    assert_near(named_tensors(load_spanloom(tmp_path)), tensors, 0)


def test_a_bare_model_loads_and_gets_the_head_that_is_asked_for(tiny_bert, tmp_path):
    transformers.AutoModel.from_pretrained(tiny_bert).save_pretrained(tmp_path)
    assert read_config(tmp_path).heads == Heads()
    tensors = named_tensors(load_model(tmp_path, read_config(tmp_path).changed(heads=HEADS["label"]), CPU))
    assert torch.equal(
        tensors["bert.pooler.dense.weight"], load_file(tmp_path / "model.safetensors")["pooler.dense.weight"]
    )
    assert tensors["classifier.weight"].shape == (3, 32)


@pytest.mark.parametrize(
    ("change", "keys", "message"),
    [
        (lambda own: own.pop("bert.encoder.layer.1.output.dense.bias"), {}, "lack tensor bert.encoder.layer.1"),
        (lambda own: own.pop("cls.predictions.bias"), {}, "lack tensor cls.predictions.bias"),
        (lambda own: None, {"num_hidden_layers": 1}, "have a spare tensor"),
        (lambda own: own.update({"cls.predictions.decoder.weight": torch.ones(3)}), {}, "can't be one tensor"),
        (lambda own: None, {"position_embedding_type": "relative_key"}, "relative_key"),
        (lambda own: None, {"num_attention_heads": 5}, "does not divide"),
        (lambda own: None, {"model_type": "gpt2"}, "'gpt2' is not supported"),
    ],
)
def test_files_that_would_compute_something_else_are_refused(tiny_bert, tmp_path, change, keys, message):
    shutil.copytree(tiny_bert, tmp_path, dirs_exist_ok=True)
    change(tensors := load_file(tiny_bert / "model.safetensors"))
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(json.loads((tiny_bert / "config.json").read_text()) | keys))
    with pytest.raises(InputError, match=message):
        load_spanloom(tmp_path)
