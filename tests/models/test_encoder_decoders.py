"""Every encoder-decoder family against `transformers`: ids, logits, gradients, search, training and export."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers

import spanloom
from spanloom.batching.packed import Packed
from spanloom.batching.ragged import Ragged, ragged_batch
from spanloom.evaluation.generation import Seq2SeqRunner
from spanloom.evaluation.search import beam_search, greedy
from spanloom.kernels.library import kernels_available
from spanloom.models.t5.decoder import TorchDecoder
from spanloom.models.t5.native_decoder import NativeDecoder
from spanloom.models.weights import named_tensors
from spanloom.recipe.loading import load_recipe
from spanloom.sources.lookup import find_tokenizer
from spanloom.tasks.examples import Example
from spanloom.tasks.prompt import Prompt
from spanloom.tasks.seq2seq_inputs import encode_seq2seq_inputs
from spanloom.tasks.template import Text
from tests.encoder_decoders import CODE, FAMILIES, assert_equals_transformers, write_family
from tests.helpers import (
    PLAIN,
    TINY,
    WORDS,
    assert_near,
    json_lines,
    load_spanloom,
    load_transformers,
    loss_and_gradients,
    mixed_examples,
    padded,
    prose,
    random_examples,
    sentences,
    stop_at,
    weights_bytes,
    write_csv,
    write_files,
)

TEXTS = [
    "the old fox",
    "kind: a  very\tsmall pear, 12?",
    "the <extra_id_0> is <extra_id_1>here",
    "naïve 中文 🙂 سَأل",
    "a <s> tag, a <pad> and a <mask> here",
    CODE,
]
INPUTS = [example.input for example in mixed_examples(8)]
NEW_TOKENIZERS_AND_LAYERS = ["umt5", "byt5", "codet5"]  # The other families are trained throughout the tests.
ON_CPU = {"device": "cpu", "precision": "fp32"}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {family: write_family(tmp_path_factory.mktemp(family), family) for family in FAMILIES}


@pytest.fixture(params=FAMILIES)
def folder(request, folders):
    return folders[request.param]


def input_ids(texts, tokenizer, length=512):
    prompt = Prompt(input="{text}", input_length=length)
    return encode_seq2seq_inputs(list(map(Text, texts)), prompt, tokenizer).ids.as_lists()


def generate(reference, inputs, **keys):
    batch = padded([Example(ids, ids) for ids in inputs])
    return reference.generate(batch["input_ids"], attention_mask=batch["attention_mask"], **keys)[:, 1:].tolist()


@pytest.mark.parametrize("length", [512, 7])
def test_ids_equal_those_of_transformers(folder, length):
    reference = transformers.AutoTokenizer.from_pretrained(folder)
    expected = reference(TEXTS, truncation=True, max_length=length)["input_ids"]
    assert input_ids(TEXTS, find_tokenizer(folder), length) == expected


def test_any_ids_decode_as_in_transformers(folder):
    tokenizer = find_tokenizer(folder)
    sequences = np.random.default_rng(0).integers(0, tokenizer.sentinel_ids[0], (200, 12)).tolist()
    expected = transformers.AutoTokenizer.from_pretrained(folder).batch_decode(sequences, skip_special_tokens=True)
    assert tokenizer.decode(sequences) == [text.strip() for text in expected]


@pytest.mark.parametrize("kernels", ["1", "0"])
def test_logits_and_gradients_equal_those_of_transformers(folder, kernels, monkeypatch):
    monkeypatch.setenv("SPANLOOM_KERNELS", kernels)
    examples = random_examples([(1, 1), (7, 3), (200, 2), (9, 150), (8, 4)])
    assert_equals_transformers(load_spanloom(folder), load_transformers(folder), examples, 5e-5)


@pytest.mark.parametrize("layout", [Ragged(100), Packed(100, 64, 16)], ids=["micro-batches", "packed"])
def test_both_layouts_give_the_same_gradients(folder, layout):
    model = load_spanloom(folder)
    examples = mixed_examples(12)
    _, expected = loss_and_gradients(model, [ragged_batch(examples)])
    assert_near(loss_and_gradients(model, layout(examples))[1], expected, 2e-5)


@pytest.mark.parametrize("beams", [1, 3])
@torch.no_grad()
def test_each_decoder_generates_what_transformers_does(folder, beams):
    """The end token is banned, since the two beam searches weigh an output's length differently."""
    model = load_spanloom(folder)
    banned = [model.config.eos_token_id, 0]
    expected = generate(load_transformers(folder), INPUTS, max_new_tokens=12, num_beams=beams, suppress_tokens=banned)
    assert len(set(map(tuple, expected))) > 1
    native = [NativeDecoder(model)] if kernels_available() else []
    for decoder in (TorchDecoder(model), TorchDecoder(model, static_shapes=True), *native):
        arguments = decoder, INPUTS, 12, torch.tensor(banned)
        assert (greedy(*arguments) if beams == 1 else beam_search(*arguments, beams)) == expected


def test_the_probability_of_a_label_is_that_of_its_whole_target(folder):
    reference = load_transformers(folder)
    reference_tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    totals = []
    for label in ("fox", "saw"):
        labels = torch.tensor([reference_tokenizer(label)["input_ids"]])
        totals.append(-reference(torch.from_numpy(INPUTS[0])[None], labels=labels).loss * labels.numel())
    runner = Seq2SeqRunner(load_spanloom(folder), find_tokenizer(folder), PLAIN)
    (probabilities,) = runner.probabilities(INPUTS[:1], ["fox", "saw"], explains=False)
    assert list(probabilities.values()) == pytest.approx(torch.stack(totals).softmax(0).tolist(), rel=1e-3)


def test_an_export_loads_in_transformers_and_comes_back_unchanged(folder, tmp_path):
    spanloom.export(folder, out=tmp_path / "export")
    reference = load_transformers(tmp_path / "export")
    reference_tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "export")
    model = load_spanloom(folder)
    tokenizer = find_tokenizer(folder)
    assert type(reference) is type(load_transformers(folder))
    assert_equals_transformers(model, reference, mixed_examples(4), 5e-5)
    assert reference_tokenizer(TEXTS)["input_ids"] == input_ids(TEXTS, tokenizer)

    reference.save_pretrained(tmp_path / "back")
    reference_tokenizer.save_pretrained(tmp_path / "back")
    returned = load_spanloom(tmp_path / "back")
    assert returned.config == model.config
    assert_near(named_tensors(returned), named_tensors(model), 0)
    assert find_tokenizer(tmp_path / "back").spec == tokenizer.spec
    assert input_ids(TEXTS, find_tokenizer(tmp_path / "back")) == input_ids(TEXTS, tokenizer)


def fine_tuning_recipe(model, folder, steps):
    # Whether a model of bytes learns the double letter of "tool" in so few steps depends on the processor's rounding.
    rows = write_csv(folder / "rows.csv", ["text", "kind"], [row for row in sentences(90) if row[1] != "tool"])
    task = {"train": str(rows), "validation": 0.1, "input": "kind: {text}", "target": "{kind}"}
    train = {"steps": steps, "batch_size": 8, "learning_rate": 2e-2, "optimizer": "adamw"}
    sections = {"checkpoints": {"every": steps}, "evaluate": {"select": "last"}, "hardware": ON_CPU}
    return {"model": str(model), "tasks": {"kinds": task}, "train": train} | sections


@pytest.mark.slow
@pytest.mark.parametrize("family", NEW_TOKENIZERS_AND_LAYERS)
def test_a_fine_tuned_model_resumes_exactly_and_writes_the_same_text_in_transformers(
    folders, family, tmp_path, monkeypatch
):
    recipe = fine_tuning_recipe(folders[family], tmp_path, 60)
    spanloom.run(recipe, out=tmp_path / "run")
    stop_at(monkeypatch, 3)
    with pytest.raises(spanloom.Stopped):
        spanloom.run(recipe, out=tmp_path / "resumed")
    spanloom.run(recipe, out=tmp_path / "resumed")
    assert weights_bytes(tmp_path / "resumed", 60) == weights_bytes(tmp_path / "run", 60)

    texts = [text for text, _ in sentences(6, seed=1)]
    reference = load_transformers(tmp_path / "run/model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "run/model")
    batch = tokenizer([f"kind: {text}" for text in texts], padding=True, return_tensors="pt")
    outputs = reference.generate(**batch)
    predictions = spanloom.load(tmp_path / "run").predict(texts)
    assert predictions == tokenizer.batch_decode(outputs, skip_special_tokens=True)
    assert set(predictions) & set(WORDS)
    target = tokenizer(predictions[0])["input_ids"]  # It has learned the special tokens that transformers would add.
    assert outputs[0, 1 : len(target) + 1].tolist() == target


@pytest.mark.slow
@pytest.mark.parametrize("family", NEW_TOKENIZERS_AND_LAYERS)
def test_a_fresh_model_pretrains_resumes_and_fills_gaps_as_in_transformers(folders, family, tmp_path, monkeypatch):
    write_files(tmp_path, {"text.jsonl": [{"text": text} for text in prose(100)]})
    spanloom.build_corpus(tmp_path / "text.jsonl", tokenizer=folders[family], out=tmp_path / "corpus")
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 48, "num_heads": 2, "num_layers": 2, "num_decoder_layers": 1}
    recipe = {
        "model": {"preset": "t5-1.1-small", "model_type": FAMILIES[family][0]} | sizes,
        "tasks": {"text": {"corpus": str(tmp_path / "corpus"), "input_length": 64}},
        "train": {"steps": 12, "batch_size": 4, "learning_rate": 5e-2},
        "checkpoints": {"every": 12},
        "hardware": ON_CPU,
    }
    spanloom.run(recipe, out=tmp_path / "run")
    stop_at(monkeypatch, 3)
    with pytest.raises(spanloom.Stopped):
        spanloom.run(recipe, out=tmp_path / "resumed")
    spanloom.run(recipe, out=tmp_path / "resumed")
    assert weights_bytes(tmp_path / "resumed", 12) == weights_bytes(tmp_path / "run", 12)
    assert load_recipe(tmp_path / "run")[0].tasks["text"].mean_span_length == (20 if family == "byt5" else 3)

    gap = "<gap_0>" if family == "byt5" else "<extra_id_0>"
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "run/model")
    batch = tokenizer(f"the {gap} old", return_tensors="pt")
    output = load_transformers(tmp_path / "run/model").generate(**batch, max_new_tokens=6)
    prediction = spanloom.load(tmp_path / "run").predict(f"the {gap} old", max_tokens=6)
    assert prediction == find_tokenizer(folders[family]).decode(output.tolist())[0]
    assert gap in prediction and gap in (tmp_path / "run/model/README.md").read_text()


def test_a_umt5_is_known_by_its_class_and_is_not_loaded_as_another_family(folders, tmp_path):
    shutil.copytree(folders["umt5"], tmp_path, dirs_exist_ok=True)
    raw = json.loads((tmp_path / "config.json").read_text())
    del raw["model_type"]
    (tmp_path / "config.json").write_text(json.dumps(raw))
    assert load_spanloom(tmp_path).config.model_type == "umt5"
    (tmp_path / "config.json").write_text(json.dumps(raw | {"model_type": "mt5", "architectures": []}))
    with pytest.raises(spanloom.SpanloomError, match=r"block\.1\.layer\.0\.SelfAttention\.relative_attention_bias"):
        load_spanloom(tmp_path)


def test_a_umt5_with_layer_norm_is_refused_since_its_checkpoints_would_load_as_t5():
    with pytest.raises(ValueError, match="UMT5 takes only"):
        TINY.changed(model_type="umt5", norm="layer")


@pytest.mark.long
def test_the_biases_of_umt5_train_and_decode_in_shards_as_on_one_process(folders, tmp_path):
    """The heads are wide enough for the C decoder, which must not try to pack sharded weights."""
    recipe = fine_tuning_recipe(folders["umt5"], tmp_path, 3) | {"model": {"from": str(folders["umt5"])}}
    recipe["model"]["dropout_rate"] = 0
    spanloom.run(recipe, out=tmp_path / "one")
    sharded = ON_CPU | {"devices": 2, "shard": True, "activation_checkpointing": True}
    spanloom.run(recipe | {"hardware": sharded}, out=tmp_path / "two")
    one, two = (named_tensors(load_spanloom(tmp_path / name / "model")) for name in ("one", "two"))
    assert_near(two, one, 1e-3)
    one, two = (json_lines(tmp_path / name / "eval/validation/kinds-000003.jsonl") for name in ("one", "two"))
    assert one == two
