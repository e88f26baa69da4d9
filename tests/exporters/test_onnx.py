"""ONNX exports give the outputs of transformers in ONNX Runtime, at any batch size and length."""

import json
from itertools import cycle

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers
from typer.testing import CliRunner

import spanloom
from spanloom.cli.app import app
from spanloom.exporters.onnx import writer
from tests.exporters.runtime_models import (
    assert_card_predicts_as_spanloom,
    read_check,
    write_encoder,
    write_seq2seq,
)
from tests.helpers import TINY, TINY_1_1, TINY_ENCODERS, load_transformers, mixed_examples, padded, sentences

# Tracing is slow, so each family gets one head, and only as many layers as its parts need.
OUTPUTS = dict(zip(TINY_ENCODERS, cycle(["span", "number", "tags", "labels", "masked_lm", None, "entities"])))
OUTPUTS |= {"deberta-v2": "tags", "deberta-v3": "label", "modernbert": "label"}
KEYS = {
    "albert": {"num_hidden_layers": 2},
    "distilbert": {"n_layers": 1},
    "modernbert": {"classifier_pooling": "mean", "max_position_embeddings": 256},
}
ONE_LAYER = {"num_layers": 1, "num_decoder_layers": 1}


def session(folder, name="model"):
    return onnxruntime.InferenceSession(folder / "onnx" / f"{name}.onnx")


def run(graph, **arrays):
    return graph.run(None, {input_.name: np.asarray(arrays[input_.name]) for input_ in graph.get_inputs()})


def pairs(lengths):
    """Return a padded batch of random tokens, in which the second half of each row has type 1."""
    lengths = np.array(lengths)[:, None]
    columns = np.arange(lengths.max())
    mask = (columns < lengths).astype(np.int64)
    ids = np.random.default_rng(0).integers(5, 100, mask.shape)
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": mask * (columns > lengths // 2)}


@pytest.mark.slow
def test_the_command_exports_a_lora_run_and_checks_it_on_its_validation_rows(recipe, tiny_bert, tmp_path):
    overrides = [f"model={{from: {tiny_bert}, lora: 4}}", "train.steps=30", "checkpoints.every=30"]
    results = spanloom.run(recipe, overrides, out=tmp_path / "run")
    out = tmp_path / "onnx"
    arguments = ["export", str(tmp_path / "run"), "--format", "onnx", "--out", str(out), "--json"]
    document = json.loads(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout)

    assert document == {"folder": str(out), "check": read_check(out)}
    (task,) = document["check"]["tasks"]
    score = next(score for score in results["scores"] if score["split"] == "validation")
    assert (task["task"], task["data"], task["rows"], task["agreement"]) == ("kinds", "validation", 15, 1)
    change = {"metric": score["metric"], "original": score["value"], "exported": score["value"], "change": 0}
    assert task["scores"][0] == change
    assert document["check"]["difference"] < 1e-5
    assert_card_predicts_as_spanloom(out, tmp_path / "run", "label", [{"text": text} for text, _ in sentences(20)])

    files = {path.relative_to(out).as_posix() for path in out.rglob("*.*")}
    loaded = {"config.json", "tokenizer.json", "tokenizer_config.json", "onnx/model.onnx"}
    assert files == loaded | {"README.md", "check.json", "spanloom.json"}
    inputs = [(input_.name, input_.type, input_.shape) for input_ in session(out).get_inputs()]
    names = "input_ids", "attention_mask", "token_type_ids"
    assert inputs == [(name, "tensor(int64)", ["batch_size", "sequence_length"]) for name in names]
    assert [(output.name, output.shape) for output in session(out).get_outputs()] == [("logits", ["batch_size", 3])]
    assert b".py" not in onnx.printer.to_text(onnx.load(out / "onnx/model.onnx")).encode()
    assert b"spanloom/" not in (out / "onnx/model.onnx").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize(("family", "output"), OUTPUTS.items())
def test_every_encoder_gives_the_outputs_of_transformers(family, output, tmp_path):
    model = write_encoder(tmp_path / "model", family, output, **KEYS.get(family, {"num_hidden_layers": 1}))
    folder = spanloom.export(model, out=tmp_path / "onnx", format="onnx", check_rows=4)
    assert read_check(folder)["tasks"][0]["agreement"] == 1
    assert_card_predicts_as_spanloom(folder, model, output)

    graph = session(folder)
    config = json.loads((folder / "config.json").read_text())
    reference = getattr(transformers, config["architectures"][0]).from_pretrained(model).eval()
    longest = config["max_position_embeddings"] - 2
    for lengths in ([1], [2, 1], [longest, 3, 40, 17]):
        arrays = pairs(lengths)
        with torch.no_grad():
            expected = reference(**{input_.name: torch.tensor(arrays[input_.name]) for input_ in graph.get_inputs()})
        is_token = arrays["attention_mask"] == 1
        shifted = {name: np.stack(list(map(np.roll, array, (~is_token).sum(1)))) for name, array in arrays.items()}
        results = zip(graph.get_outputs(), run(graph, **arrays), run(graph, **shifted), strict=True)
        for node, right_padded, left_padded in results:
            wanted = expected[node.name].numpy()
            if "sequence_length" in node.shape:
                wanted, right_padded = wanted[is_token], right_padded[is_token]
                left_padded = left_padded[shifted["attention_mask"] == 1]
            np.testing.assert_allclose(right_padded, wanted, rtol=1e-4, atol=1e-4)
            np.testing.assert_allclose(left_padded, wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "config",
    [
        pytest.param(TINY.changed(**ONE_LAYER), id="t5"),
        TINY_1_1.changed(model_type="umt5", num_layers=1, num_decoder_layers=2),
    ],
)
def test_the_merged_decoder_gives_the_logits_of_transformers(config, tokenizer, tmp_path, monkeypatch):
    is_split = config.model_type == "umt5"
    monkeypatch.setattr(writer, "MAX_EMBEDDED_BYTES", 1000 if is_split else 10**9)
    model = write_seq2seq(tmp_path / "model", config, tokenizer)
    folder = spanloom.export(model, out=tmp_path / "onnx", format="onnx", check_rows=8)
    assert read_check(folder)["tasks"][0]["agreement"] == 1
    assert_card_predicts_as_spanloom(folder, model)
    js_config = json.loads((folder / "config.json").read_text())["transformers.js_config"]
    assert js_config["use_external_data_format"] == {
        "encoder_model.onnx": is_split,
        "decoder_model_merged.onnx": is_split,
    }
    assert (folder / "onnx/decoder_model_merged.onnx_data").exists() == is_split
    onnx.checker.check_model(folder / "onnx/decoder_model_merged.onnx")

    inputs = padded(mixed_examples(3, longest=(200, 2)))
    ids, mask = inputs["input_ids"], inputs["attention_mask"].long()
    targets = torch.randint(3, 100, (3, 140), generator=torch.Generator().manual_seed(0))  # past the last bucket
    with torch.no_grad():
        expected = load_transformers(model)(ids, mask, targets).logits
    (states,) = run(session(folder, "encoder_model"), input_ids=ids, attention_mask=mask)
    decoder = session(folder, "decoder_model_merged")
    past_names = [input_.name for input_ in decoder.get_inputs()[3:-1]]
    assert [output.name.replace("present", "past_key_values") for output in decoder.get_outputs()[1:]] == past_names
    # Some loaders fill the first step's cache with a dummy position, which must be ignored.
    arrays = dict.fromkeys(past_names, np.ones((3, config.num_heads, 1, config.d_kv), np.float32))
    arrays |= {"encoder_hidden_states": states, "encoder_attention_mask": mask}
    for start, end in ((0, 3), (3, 4), (4, 139), (139, 140)):
        logits, *present = run(decoder, input_ids=targets[:, start:end], use_cache_branch=[start > 0], **arrays)
        np.testing.assert_allclose(logits, expected[:, start:end], rtol=1e-4, atol=1e-4)
        for name, cache in zip(past_names, present, strict=True):
            assert (len(cache) == 0) == (start > 0 and ".encoder." in name)
            arrays[name] = cache if len(cache) else arrays[name]


@pytest.mark.slow
def test_an_int8_encoder_is_close_and_answers_each_row_as_if_alone(tmp_path):
    model = write_encoder(tmp_path / "model", "bert", "masked_lm", num_hidden_layers=1)
    folder = spanloom.export(model, out=tmp_path / "onnx", format="onnx", precision="int8")
    check = read_check(folder)
    assert check["precision"] == "int8" and 1e-4 < check["difference"] < 0.2
    weights = onnx.load(folder / "onnx/model.onnx").graph.initializer
    matrices = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in weights if len(tensor.dims) == 2}
    integers = [matrix for name, matrix in matrices.items() if matrix.dtype == np.int8 and "words" not in name]
    assert len(integers) == 7  # six in the layer, and the output layer
    assert max(abs(matrix).max() for matrix in integers) == 64  # More could overflow without VNNI.

    arrays = pairs([5, 60, 30])
    (together,) = run(session(folder), **arrays)
    (alone,) = run(session(folder), **{name: array[:1, :5] for name, array in arrays.items()})
    np.testing.assert_allclose(together[:1, :5], alone, atol=1e-4)


@pytest.mark.slow
def test_an_int8_encoder_decoder_is_close_even_with_layer_norm(tokenizer, tmp_path):
    model = write_seq2seq(tmp_path / "model", TINY.changed(norm="layer", **ONE_LAYER), tokenizer)
    folder = spanloom.export(model, out=tmp_path / "onnx", format="onnx", precision="int8", check_rows=8)
    assert 1e-4 < read_check(folder)["difference"] < 0.1
    assert json.loads((folder / "config.json").read_text())["model_type"] == "t5"
