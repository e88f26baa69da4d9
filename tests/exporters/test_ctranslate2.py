"""CTranslate2 exports give Spanloom's predictions and the scores of transformers, and other families are refused."""

import json

import ctranslate2
import numpy as np
import pytest
import torch

import spanloom
from spanloom import InputError
from spanloom.models.builder import builder_for
from tests.exporters.runtime_models import (
    TASKS,
    assert_card_predicts_as_spanloom,
    read_check,
    run_card,
    write_encoder,
    write_seq2seq,
)
from tests.helpers import TINY, TINY_1_1, TINY_ENCODERS, load_transformers, padded, random_examples, write_tiny_bert

SEQ2SEQ = {
    "tied and scaled": TINY,
    "neither": TINY_1_1,
    "only tied": TINY.changed(scale_decoder_outputs=False, feed_forward_proj="gated-silu"),
    "only scaled": TINY.changed(tie_word_embeddings=False, feed_forward_proj="gelu", num_decoder_layers=1),
    "mt5": TINY_1_1.changed(model_type="mt5"),
    "umt5": TINY_1_1.changed(model_type="umt5"),
}
ENCODERS = [
    *(("bert", output) for output in [*TASKS, None]),
    *(("roberta", output) for output in ("label", "tags", "span")),
    ("xlm-roberta", "number"),
    ("camembert", "labels"),
    ("distilbert", "label"),
]


def export(model, **options):
    return spanloom.export(model, out=model.parent / options.get("precision", "ct2"), format="ctranslate2", **options)


@pytest.mark.parametrize(("family", "output"), ENCODERS)
def test_an_encoders_card_predicts_as_spanloom_does(family, output, tmp_path):
    model = write_encoder(tmp_path / "model", family, output)
    folder = export(model, check_rows=4)
    assert read_check(folder)["tasks"][0]["agreement"] == 1
    assert_card_predicts_as_spanloom(folder, model, output)


@pytest.mark.parametrize("config", SEQ2SEQ.values(), ids=SEQ2SEQ)
def test_an_encoder_decoder_gives_the_scores_of_transformers(config, tokenizer, tmp_path):
    model = write_seq2seq(tmp_path / "model", config, tokenizer)
    folder = export(model, check_rows=4)
    assert_card_predicts_as_spanloom(folder, model)

    (example,) = random_examples([(30, 10)])
    with torch.no_grad():
        logits = load_transformers(model)(**padded([example])).logits[0]
    vocabulary = np.array(json.loads((folder / "shared_vocabulary.json").read_text()))
    tokens = [vocabulary[example.input].tolist()], [vocabulary[example.target[:-1]].tolist()]
    (result,) = ctranslate2.Translator(str(folder)).score_batch(*tokens)
    np.testing.assert_allclose(result.log_probs, logits.log_softmax(1)[range(10), example.target], atol=1e-3)


def test_a_t5_with_layer_norm_is_exported_too(tokenizer, tmp_path):
    model = write_seq2seq(tmp_path / "model", TINY.changed(norm="layer"), tokenizer)
    assert_card_predicts_as_spanloom(export(model, check_rows=4), model)


@pytest.mark.parametrize("generates", [False, True])
def test_int8_is_smaller_and_close(generates, tokenizer, tmp_path):
    model = tmp_path / "model"
    write_seq2seq(model, TINY, tokenizer) if generates else write_encoder(model, "bert", "label")
    full, small = (export(model, precision=precision, check_rows=8) for precision in ("fp32", "int8"))
    assert (small / "model.bin").stat().st_size < 0.5 * (full / "model.bin").stat().st_size
    assert read_check(full)["difference"] < 1e-4 < read_check(small)["difference"] < 0.3
    assert run_card(small)[1]


def test_a_masked_lm_loses_its_head_with_a_warning(tiny_bert, tmp_path, log_text):
    folder = spanloom.export(tiny_bert, out=tmp_path / "out", format="ctranslate2", check_rows=4)
    assert "no masked-LM head" in log_text()
    assert_card_predicts_as_spanloom(folder, tiny_bert, None)


@pytest.mark.parametrize("family", [name for name, c in TINY_ENCODERS.items() if not builder_for(c).ctranslate2_spec])
def test_other_families_are_refused(family, tmp_path):
    model = write_tiny_bert(tmp_path / "model", family)
    known = "T5, mT5, UMT5, BERT, RoBERTa, XLM-R, CamemBERT, DistilBERT"
    with pytest.raises(InputError, match=f"is for {known}, and this model is .*Use --format onnx"):
        export(model)
    assert list(tmp_path.iterdir()) == [model]


def test_int8_matrices_cannot_overflow_on_a_processor_without_vnni(tmp_path, monkeypatch):
    saved = {}
    save = ctranslate2.specs.ModelSpec.save
    monkeypatch.setattr(
        ctranslate2.specs.ModelSpec, "save", lambda spec, folder: (saved.update(spec.variables()), save(spec, folder))
    )
    export(write_encoder(tmp_path / "model", "bert", "label"), precision="int8", check_rows=4)
    matrices = [value.numpy() for name, value in saved.items() if name.endswith("/weight")]
    assert {(matrix.dtype.name, abs(matrix).max()) for matrix in matrices} == {("int8", 64)}
