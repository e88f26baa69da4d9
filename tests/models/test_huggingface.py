"""Reading and writing T5 models as Hugging Face folders: tied weights, shards, old formats and damaged files."""

import json
import os

import pytest
import torch
from safetensors.torch import load_file, save_file

from spanloom.batching.ragged import ragged_batch
from spanloom.errors import InputError
from spanloom.models.huggingface import load_model, read_config
from spanloom.models.weights import fresh_model
from tests.helpers import (
    CPU,
    TINY,
    TINY_1_1,
    load_spanloom,
    load_transformers,
    mixed_examples,
    padded,
    save_model,
    text_logits,
)

EXAMPLES = mixed_examples(4)


def logits(model):
    return text_logits(model, ragged_batch(EXAMPLES))


def reference_logits(model):
    return model(**padded(EXAMPLES)).logits[padded(EXAMPLES)["labels"] != -100]


def edit_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")


@pytest.fixture
def untied(tmp_path):
    """The folder of a tiny model whose output layer is not tied to its embedding."""
    save_model(fresh_model(TINY_1_1, 0, CPU), tmp_path)
    return tmp_path


@pytest.mark.parametrize("family", ["t5", "mt5"])
@pytest.mark.parametrize("scaled", [True, False])
@pytest.mark.parametrize("tied", [True, False])
def test_every_mix_of_tied_and_scaled_survives_two_round_trips(tmp_path, family, tied, scaled):
    model = fresh_model(TINY.changed(model_type=family, tie_word_embeddings=tied, scale_decoder_outputs=scaled), 0, CPU)
    save_model(model, tmp_path / "first")
    reference = load_transformers(tmp_path / "first")
    reference.save_pretrained(tmp_path / "second")
    save_model(load_spanloom(tmp_path / "second"), tmp_path / "third")
    assert "shared.weight" in load_file(tmp_path / "first" / "model.safetensors")
    for result in (
        reference_logits(reference),
        logits(load_spanloom(tmp_path / "second")),
        reference_logits(load_transformers(tmp_path / "third")),
    ):
        torch.testing.assert_close(result, logits(model), atol=3e-5, rtol=1e-5)


def test_shards_are_read_and_written(tmp_path):
    model = fresh_model(TINY_1_1, 0, CPU)
    save_model(model, tmp_path / "spanloom", shard_bytes=30_000)
    load_transformers(tmp_path / "spanloom").save_pretrained(tmp_path / "transformers", max_shard_size=30_000)
    for folder in (tmp_path / "spanloom", tmp_path / "transformers"):
        assert len(list(folder.glob("model-*.safetensors"))) > 3
        assert torch.equal(logits(load_spanloom(folder)), logits(model))
    next((tmp_path / "spanloom").glob("model-00002*")).unlink()
    with pytest.raises(InputError, match=r"names the shard 'model-00002"):
        load_spanloom(tmp_path / "spanloom")


def test_the_aliases_in_an_old_bin_file_load_as_one_tied_tensor(tmp_path):
    model = fresh_model(TINY, 0, CPU)
    save_model(model, tmp_path)
    torch.save(load_transformers(tmp_path).state_dict(), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    assert "lm_head.weight" in torch.load(tmp_path / "pytorch_model.bin")
    assert load_spanloom(tmp_path).head("text").output is None
    assert torch.equal(logits(load_spanloom(tmp_path)), logits(model))


def test_a_pickle_that_would_run_code_is_refused(untied):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(untied / "ran"),)

    (untied / "model.safetensors").unlink()
    torch.save({"shared.weight": Payload()}, untied / "pytorch_model.bin")
    with pytest.raises(InputError, match="not a file of plain tensors"):
        load_spanloom(untied)
    assert not (untied / "ran").exists()


def test_the_embedding_may_be_stored_under_its_name_in_the_decoder(untied):
    expected = logits(load_spanloom(untied))
    edit_tensors(untied, lambda tensors: tensors.update({"decoder.embed_tokens.weight": tensors.pop("shared.weight")}))
    assert torch.equal(logits(load_spanloom(untied)), expected)


def test_half_precision_files_are_trained_in_fp32(untied):
    edit_tensors(untied, lambda tensors: tensors.update({name: tensor.bfloat16() for name, tensor in tensors.items()}))
    assert {tensor.dtype for tensor in load_spanloom(untied).parameters()} == {torch.float32}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop("encoder.final_layer_norm.weight"), "lack tensor encoder.final_layer_norm.weight"),
        (lambda t: t.pop("lm_head.weight"), "output layer is a tensor of its own"),
        (lambda t: t.pop("shared.weight"), "lack"),
        (lambda t: t.update(extra=torch.ones(1)), "spare tensor extra"),
        (lambda t: t.update({"encoder.embed_tokens.weight": t["shared.weight"] + 1}), "differs from shared.weight"),
        (lambda t: t.update({"decoder.final_layer_norm.weight": torch.ones(1)}), r"shape \[1\]"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(untied, change, message):
    edit_tensors(untied, change)
    with pytest.raises(InputError, match=message):
        load_spanloom(untied)


def test_a_truncated_file_is_refused(untied):
    os.truncate(untied / "model.safetensors", 5000)
    with pytest.raises(InputError, match="cut short"):
        load_spanloom(untied)


def test_untying_a_model_keeps_its_logits(tmp_path):
    save_model(fresh_model(TINY, 0, CPU), tmp_path)
    model = load_model(tmp_path, read_config(tmp_path).changed(tie_word_embeddings=False), CPU)
    assert model.head("text").output is not None and torch.equal(logits(model), logits(load_spanloom(tmp_path)))


def test_an_unsupported_family_is_refused_by_name(untied):
    (untied / "config.json").write_text(json.dumps({"model_type": "longt5"}))
    with pytest.raises(InputError, match="'longt5' is not supported"):
        load_spanloom(untied)
