"""What the published files of ELECTRA, MPNet, ALBERT and DeBERTa hold, and which of their configs are refused."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import spanloom
from spanloom.errors import InputError
from spanloom.models.architectures import PRESETS, parse_config
from spanloom.models.builder import builder_for
from spanloom.models.config import Heads
from spanloom.models.weights import fresh_model, named_tensors, parameter_count
from tests.helpers import CPU, TINY_ENCODERS, assert_near, load_spanloom, save_model


def save_tiny(family, folder, **keys):
    model = fresh_model(TINY_ENCODERS[family].changed(vocab_size=50, heads=Heads(masked_lm=True), **keys), 3, CPU)
    save_model(model, folder)
    return named_tensors(model)


def test_microsofts_deberta_files_load_with_their_head_and_without_their_unused_tables(tmp_path):
    expected = save_tiny("deberta-v3", tmp_path)
    tensors = {
        name.replace(".transform.", ".").replace("cls.predictions", "lm_predictions.lm_head"): tensor
        for name, tensor in load_file(tmp_path / "model.safetensors").items()
    }
    unused = ["word_embeddings._weight", "position_embeddings._weight", "position_embeddings.weight"]
    tensors |= {f"deberta.embeddings.{name}": torch.ones(2) for name in unused}
    save_file(tensors | {"mask_predictions.dense.weight": torch.ones(2)}, tmp_path / "model.safetensors")
    assert_near(named_tensors(load_spanloom(tmp_path)), expected, 0)


def test_an_electra_discriminator_loads_without_its_head_and_an_unused_projection(tmp_path):
    config = transformers.ElectraConfig(**TINY_ENCODERS["electra"].changed(embedding_size=32).model_dump())
    discriminator = transformers.ElectraForPreTraining(config)
    discriminator.electra.embeddings_project = torch.nn.Linear(32, 32)
    discriminator.save_pretrained(tmp_path)
    model = load_spanloom(tmp_path)
    assert model.config.heads == Heads()
    stored = discriminator.state_dict()
    assert_near(named_tensors(model), {name: stored[name] for name in named_tensors(model)}, 0)


def test_alberts_trained_bias_wins_over_an_alias_of_zeros_and_over_no_other(tmp_path):
    save_tiny("albert", tmp_path)
    tensors = load_file(tmp_path / "model.safetensors") | {"predictions.bias": torch.ones(50)}
    save_file(tensors | {"predictions.decoder.bias": torch.zeros(50)}, tmp_path / "model.safetensors")
    assert named_tensors(load_spanloom(tmp_path))["predictions.bias"].tolist() == [1] * 50
    save_file(tensors | {"predictions.decoder.bias": -torch.ones(50)}, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=r"differs from predictions\.bias"):
        load_spanloom(tmp_path)


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("albert", "inner_group_num", 2),
        ("albert", "num_hidden_groups", 4),
        ("electra", "is_decoder", True),
        ("mpnet", "relative_attention_num_buckets", 64),
        ("deberta-v3", "relative_attention", False),
        ("deberta-v3", "share_att_key", None),
        ("deberta-v3", "pos_att_type", "c2p"),
        ("deberta-v3", "pos_att_type", 7),
        ("deberta-v3", "embedding_size", 16),
        ("deberta-v3", "attention_head_size", 4),
        ("deberta-v3", "position_buckets", 1),
        ("deberta-v3", "position_buckets", 46),
        ("deberta-v2", "conv_groups", 2),
        ("deberta-v2", "conv_kernel_size", 2),
    ],
)
def test_a_config_that_would_compute_something_else_is_refused_by_its_key(family, key, value):
    raw = builder_for(TINY_ENCODERS[family]).hf_config()
    assert parse_config(raw, "config.json") == TINY_ENCODERS[family]
    with pytest.raises(InputError, match=f"config.json: .*{key}"):
        parse_config(raw | {key: value}, "config.json")


@pytest.mark.parametrize(
    ("preset", "parameters"),
    [
        ("electra-small", 13_483_008),
        ("mpnet-base", 108_895_872),
        ("albert-base", 11_092_992),
        ("deberta-v3-base", 183_831_552),
    ],
)
def test_a_preset_has_the_size_of_the_released_encoder(preset, parameters):
    assert parameter_count(PRESETS[preset]) == parameters


def test_the_keys_that_a_deberta_config_leaves_out_mean_what_they_do_in_transformers():
    config = transformers.DebertaV2Config(relative_attention=True, share_att_key=True, pos_att_type="p2c|c2p")
    with torch.device("meta"):
        expected = transformers.DebertaV2Model(config).num_parameters()
    assert parameter_count(parse_config(config.to_dict(), "config.json")) == expected


def test_mpnet_says_which_tokenizer_it_needs(recipe, tiny_bert):
    with pytest.raises(InputError, match="MPNet needs one like that of sentence-transformers/all-mpnet-base-v2"):
        spanloom.plan(recipe, {"model": {"preset": "mpnet-base", "tokenizer": tiny_bert}}, measure=False)
