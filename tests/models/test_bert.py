"""BERT's presets, and the layouts of its checkpoint files that are loaded or refused."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from spanloom.errors import InputError
from spanloom.models.architectures import PRESETS
from spanloom.models.config import Heads
from spanloom.models.huggingface import load_model, read_config
from spanloom.models.weights import named_tensors, parameter_count
from spanloom.sources.model_source import find_model
from tests.helpers import (
    CPU,
    assert_near,
    load_spanloom,
)


def test_presets_have_the_published_parameter_counts():
    def count_without_head(name):
        """The published counts include the pooler, which comes with the next-sentence head, but not that head."""
        config = PRESETS[name].changed(heads=Heads(next_sentence=True))
        return parameter_count(config) - (2 * config.hidden_size + 2)

    counts = [count_without_head(name) for name in ("bert-tiny", "bert-base", "bert-large")]
    assert counts == [4_385_920, 109_482_240, 335_141_888]


def test_the_original_google_layout_and_old_tensor_names_load(tiny_bert, tmp_path):
    tensors = load_file(tiny_bert / "model.safetensors")
    old_tensors = {
        name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta"): tensor
        for name, tensor in tensors.items()
    }
    old_tensors |= {"cls.predictions.decoder.weight": tensors["bert.embeddings.word_embeddings.weight"]}
    torch.save(old_tensors | {"bert.embeddings.position_ids": torch.arange(66)}, tmp_path / "pytorch_model.bin")
    config = json.loads((tiny_bert / "config.json").read_text())
    old_config = {key: value for key, value in config.items() if key not in ("model_type", "architectures")}
    (tmp_path / "bert_config.json").write_text(json.dumps(old_config))
    (tmp_path / "bert_model.ckpt.index").touch()
    assert find_model(tmp_path).config.hidden_act == "gelu_new"
    assert_near(named_tensors(load_spanloom(tmp_path)), tensors, 0)


def test_a_model_without_heads_loads_and_gets_the_requested_one(tiny_bert, tmp_path):
    transformers.AutoModel.from_pretrained(tiny_bert).save_pretrained(tmp_path)
    assert read_config(tmp_path).heads == Heads()
    heads = Heads(classifier={"kind": "label", "labels": list("abc")})
    tensors = named_tensors(load_model(tmp_path, read_config(tmp_path).changed(heads=heads), CPU))
    stored = load_file(tmp_path / "model.safetensors")
    assert torch.equal(tensors["bert.pooler.dense.weight"], stored["pooler.dense.weight"])
    assert tensors["classifier.weight"].shape == (3, 32)


@pytest.mark.parametrize(
    ("edit_tensors", "config_keys", "message"),
    [
        (lambda tensors: tensors.pop("bert.encoder.layer.1.output.dense.bias"), {}, "lack tensor bert.encoder.layer.1"),
        (lambda tensors: tensors.pop("cls.predictions.bias"), {}, "lack tensor cls.predictions.bias"),
        (lambda tensors: None, {"num_hidden_layers": 1}, "have a spare tensor"),
        (lambda tensors: tensors.update({"cls.predictions.decoder.weight": torch.ones(3)}), {}, "can't be one tensor"),
        (lambda tensors: None, {"position_embedding_type": "relative_key"}, "relative_key"),
        (lambda tensors: None, {"num_attention_heads": 5}, "does not divide"),
        (lambda tensors: None, {"model_type": "gpt2"}, "'gpt2' is not supported"),
    ],
)
def test_files_that_would_compute_something_else_are_refused(tiny_bert, tmp_path, edit_tensors, config_keys, message):
    shutil.copytree(tiny_bert, tmp_path, dirs_exist_ok=True)
    tensors = load_file(tiny_bert / "model.safetensors")
    edit_tensors(tensors)
    save_file(tensors, tmp_path / "model.safetensors")
    config = json.loads((tiny_bert / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | config_keys))
    with pytest.raises(InputError, match=message):
        load_spanloom(tmp_path)
