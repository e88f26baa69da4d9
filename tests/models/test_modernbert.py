"""ModernBERT against `transformers`, on inputs that are longer than its windows, and through the public API."""

import json
import random
import shutil

import pytest
import tokenizers
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

import spanloom
from spanloom.batching.packed import Packed
from spanloom.batching.ragged import ragged_batch
from spanloom.devices.memory import DeviceCapacity, MemoryEstimator
from spanloom.devices.settings import HardwareSettings
from spanloom.errors import InputError
from spanloom.models.architectures import PRESETS, parse_config
from spanloom.models.config import Heads
from spanloom.models.huggingface import load_model, read_config
from spanloom.models.modernbert.config import GLOBAL, LOCAL, ModernBertConfig
from spanloom.models.weights import fresh_model, named_tensors, parameter_count
from spanloom.planning.flops import encoder_flops
from spanloom.sources.lookup import find_tokenizer
from spanloom.sources.model_source import find_model
from spanloom.tasks.encoder_inputs import encode_for_encoder
from spanloom.tasks.prompt import Prompt
from spanloom.tasks.template import Text
from tests.helpers import (
    CPU,
    assert_near,
    load_spanloom,
    loss_and_gradients,
    prose,
    save_model,
    sentences,
    weights_bytes,
    write_csv,
)
from tests.models.test_encoders import (
    HEADS,
    assert_drops_out_as_transformers,
    assert_matches_reference,
    examples_for,
    load_reference,
    perturbed_model,
)
from tests.sample_runs import train_task

TOKEN_IDS = {"pad_token_id": 0, "bos_token_id": 1, "cls_token_id": 1, "eos_token_id": 2, "sep_token_id": 2}
TINY = ModernBertConfig(
    vocab_size=100,
    hidden_size=32,
    num_hidden_layers=4,
    num_attention_heads=2,
    intermediate_size=24,
    initializer_range=0.1,
    **TOKEN_IDS,
)
UNUSUAL = TINY.changed(
    **dict.fromkeys(["norm_bias", "attention_bias", "mlp_bias", "classifier_bias"], True),
    decoder_bias=False,
    classifier_pooling="cls",
    classifier_activation="silu",
    hidden_activation="gelu_new",
    layer_types=(LOCAL, GLOBAL, GLOBAL, LOCAL),
    local_attention=21,
    global_rope_theta=500,
    local_rope_theta=70,
    norm_eps=1e-3,
)
LENGTHS = [5, 230, 2, 66, 65]
TEXTS = ["A red  fox,\nnaïve 日本 🦊 [MASK] <mask>!", " the old    hammer ", "<s>e\u0301 مرحبا</s>"]


def write_tokenizer(folder, kind):
    """Write a tokenizer with the pipeline and the special tokens of ModernBERT's, or of mmBERT's."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token=None if kind == "bytes" else "<unk>"))
    if kind == "bytes":
        special = ["[PAD]", "[SEP]", "[CLS]", "[UNK]", "[MASK]"]
        backend.normalizer = tokenizers.normalizers.NFC()
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    else:
        special = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>"]
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
        backend.decoder = tokenizers.decoders.Metaspace()
        alphabet = []
    added = [*special[:4], tokenizers.AddedToken(special[4], lstrip=True)]
    options = {"special_tokens": added, "initial_alphabet": alphabet, "show_progress": False}
    backend.train_from_iterator(prose(50), tokenizers.trainers.BpeTrainer(vocab_size=len(alphabet) + 90, **options))
    backend.add_tokens(["  ", "    "] if kind == "bytes" else ["<s>", "</s>"])
    _, end, start, *_ = special
    templates = f"{start} $A {end}", f"{start} $A {end} $B {end}"
    backend.post_processor = tokenizers.processors.TemplateProcessing(*templates, [(start, 2), (end, 1)])
    roles = dict(zip(["pad_token", "sep_token", "cls_token", "unk_token", "mask_token"], special, strict=True))
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **roles).save_pretrained(folder)


@pytest.fixture(scope="module", params=["bytes", "gemma"])
def folder(request, tmp_path_factory):
    """A pre-trained model as transformers saves it."""
    folder = tmp_path_factory.mktemp(request.param)
    write_tokenizer(folder, request.param)
    torch.manual_seed(0)
    config = transformers.ModernBertConfig(**TINY.changed(vocab_size=384).model_dump(exclude={"model_type"}))
    transformers.ModernBertForMaskedLM(config).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("config", [TINY, UNUSUAL], ids=["usual", "unusual"])
@pytest.mark.parametrize("head", ["masked_lm", "label", "labels", "number", "tags"])
def test_a_tiny_model_and_its_export_equal_transformers(head, config, tmp_path):
    model = perturbed_model(config.changed(heads=HEADS[head]))
    save_model(model, tmp_path)
    assert read_config(tmp_path) == model.config
    assert_matches_reference(load_spanloom(tmp_path), load_reference(tmp_path), examples_for(head, LENGTHS), 2e-5)


@pytest.mark.parametrize("layout", ["plain", "packed"])
def test_every_layout_gives_the_same_gradients_with_two_heads(layout, monkeypatch):
    model = perturbed_model(TINY.changed(heads=HEADS["label"].model_copy(update={"masked_lm": True})))
    examples = examples_for("masked_lm", LENGTHS) + examples_for("label", [7, 210, 30])
    expected_loss, expected = loss_and_gradients(model, [ragged_batch([example]) for example in examples])
    monkeypatch.setenv("SPANLOOM_KERNELS", "0")
    packed = Packed(2, 264, 96, (examples[0], examples[-1]))
    loss, gradients = loss_and_gradients(model, packed(examples) if layout == "packed" else [ragged_batch(examples)])
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    assert_near(gradients, expected, 1e-4)


@pytest.mark.slow
def test_a_layer_traces_as_one_graph_on_packed_rows():
    model = perturbed_model(TINY.changed(num_hidden_layers=2, local_attention=32, heads=HEADS["label"]))
    examples = examples_for("label", [70, 9, 30])
    batches = Packed(2, 72, 8, (examples[0],))(examples)
    _, expected = loss_and_gradients(model, batches)
    model.encoder.layers[1].compile(backend="aot_eager", fullgraph=True, dynamic=False)
    assert_near(loss_and_gradients(model, batches)[1], expected, 1e-5)


def test_dropout_has_the_same_sites_and_rates_as_in_transformers(tmp_path, monkeypatch):
    rates = {"embedding_dropout": 0.125, "attention_dropout": 0.25, "mlp_dropout": 0.375, "classifier_dropout": 0.5}
    model = perturbed_model(TINY.changed(heads=HEADS["label"], **rates))
    assert_drops_out_as_transformers(model, examples_for("label", [7]), tmp_path, monkeypatch)


def test_both_spellings_of_the_config_mean_the_same():
    common = {"model_type": "modernbert", "num_hidden_layers": 5}
    old = {"global_attn_every_n_layers": 2, "global_rope_theta": 5.0, "local_rope_theta": 7.0}
    rope = {GLOBAL: {"rope_theta": 5.0}, LOCAL: {"rope_theta": 7.0, "rope_type": "default"}}
    new = {"layer_types": [GLOBAL, LOCAL, GLOBAL, LOCAL, GLOBAL], "rope_parameters": rope}
    expected = ModernBertConfig(**common, **old, classifier_pooling="cls")
    assert parse_config(common | old, "old") == parse_config(common | new, "new") == expected
    assert parse_config(common | old | {"local_rope_theta": None}, "one theta").local_rope_theta == 5


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"rope_scaling": {"rope_type": "yarn"}}, "rope_type = 'yarn' is not supported"),
        ({"rope_parameters": {LOCAL: {"rope_type": "linear"}}}, "rope_type = 'linear' is not supported"),
        ({"rope_parameters": [1]}, "must be a mapping"),
        ({"is_causal": True}, "causal attention"),
        ({"layer_types": [GLOBAL]}, "lists 1 layers"),
        ({"num_attention_heads": 256}, "even widths"),
    ],
)
def test_a_config_that_would_compute_something_else_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        parse_config({"model_type": "modernbert"} | keys, "config.json")


@pytest.mark.parametrize("name", ["tiny", "base", "large"])
def test_presets_have_the_parameters_of_transformers(name):
    config = PRESETS[f"modernbert-{name}"].changed(heads=HEADS["masked_lm"])
    with torch.device("meta"):
        reference = transformers.ModernBertForMaskedLM(transformers.ModernBertConfig(**config.model_dump()))
    assert parameter_count(config) == reference.num_parameters()


def test_fresh_weights_have_the_scales_of_transformers():
    config = TINY.changed(hidden_size=128, heads=HEADS["label"])
    reference = transformers.ModernBertForSequenceClassification(transformers.ModernBertConfig(**config.model_dump()))
    expected = dict(reference.named_parameters())
    for name, tensor in named_tensors(fresh_model(config, 0, CPU)).items():
        assert tensor.square().mean().item() == pytest.approx(expected[name].square().mean().item(), rel=0.4), name


def test_a_new_classifier_keeps_the_pretrained_transform_and_a_bare_encoder_gets_one(folder, tmp_path):
    reference = transformers.AutoModelForMaskedLM.from_pretrained(folder)
    config = read_config(folder).changed(heads=HEADS["tags"])
    assert torch.equal(load_model(folder, config, CPU).pooler.dense.weight, reference.head.dense.weight)
    reference.model.save_pretrained(tmp_path)
    assert read_config(tmp_path).heads == Heads()
    model = load_model(tmp_path, config, CPU)
    assert torch.equal(model.encoder.layers[3].wo.weight, reference.model.layers[3].mlp.Wo.weight)
    assert torch.equal(model.pooler.dense.weight, fresh_model(config, 0, CPU).pooler.dense.weight)


def assert_tokenizes_as_transformers(folder):
    tokenizer = find_tokenizer(folder)
    reference = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = Prompt(input="{text}", predicts="label")
    for text in TEXTS:
        (single,), (pair,) = encode_for_encoder([Text(text), Text(f"a {text}", second_start=2)], prompt, tokenizer)
        assert single.ids == reference(text).input_ids and pair.ids == reference("a", text).input_ids

    # A token's offsets include the space before its word, which lies outside the word and outside the field.
    words = ["the", "zebrafox", "🦊", "is", "here"]
    text = " ".join(words)
    ((tagged,),) = encode_for_encoder(
        [Text(text, (("w", 0, len(text)),))], Prompt(input="{w}", predicts="tags"), tokenizer
    )
    assert tagged.positions == [len(reference(" ".join(words[:i])).input_ids) - 1 for i in range(len(words))]
    expected = reference("a fox today").input_ids
    long_text = Text("a fox is here today", (("text", 2, 13),))
    ((cut,),) = encode_for_encoder([long_text], prompt.model_copy(update={"input_length": len(expected)}), tokenizer)
    assert cut.ids == expected

    first, *rest = (tokenizer.begins_word[id_] for id_ in tokenizer.plain_ids([" zebrahammerw"])[0])
    assert first and rest and not any(rest)


def test_the_tokenizer_gives_the_ids_of_transformers_with_or_without_its_model(folder, tmp_path):
    assert_tokenizes_as_transformers(folder)
    for file in folder.glob("tokenizer*"):
        shutil.copy(file, tmp_path)
    assert_tokenizes_as_transformers(tmp_path)


@pytest.mark.slow
def test_the_released_model_equals_transformers():
    source = find_model("answerdotai/ModernBERT-base")
    assert_tokenizes_as_transformers(source.folder)
    assert source.config == PRESETS["modernbert-base"].changed(heads=HEADS["masked_lm"])
    reference = transformers.AutoModelForMaskedLM.from_pretrained(source.folder).eval()
    examples = examples_for("masked_lm", [100])
    examples[0].input[:] = source.tokenizer.plain_ids([" ".join(prose(20))])[0][:100]
    examples[0].input[[0, -1]] = source.tokenizer.start_id, source.tokenizer.end_id
    assert_matches_reference(load_spanloom(source.folder), reference, examples, 1e-4)


def test_it_reads_long_texts_whole_resumes_and_exports(folder, tmp_path):
    long_text = "the old " * 300 + "fox"
    rows = write_csv(tmp_path / "rows.csv", ["text", "kind"], [*sentences(7), (long_text, "animal")])
    recipe = {
        "model": {"from": str(folder), "dropout_rate": 0.1},
        "tasks": {"kinds": {"train": rows, "input": "{text}", "target": "{kind}"}},
        "train": {"steps": 4, "batch_size": 4, "learning_rate": 1e-3},
        "checkpoints": {"every": 2},
        "hardware": {"device": "cpu", "precision": "fp32"},
    }
    spanloom.run(recipe, out=tmp_path / "whole")
    assert json.loads((tmp_path / "whole/run.json").read_text())["settings"]["tasks.kinds.input_length"] == 8192
    spanloom.run(recipe, ["train.steps=2", "hardware.activation_checkpointing=true"], out=tmp_path / "resumed")
    spanloom.run(recipe, out=tmp_path / "resumed")
    assert weights_bytes(tmp_path / "resumed", 4) == weights_bytes(tmp_path / "whole", 4)

    export = tmp_path / "resumed/model"
    inputs = transformers.AutoTokenizer.from_pretrained(export)(long_text, return_tensors="pt")
    assert inputs.keys() == {"input_ids", "attention_mask"} and inputs.input_ids.shape[1] > 600
    expected = load_reference(export)(**inputs).logits[0].softmax(0).tolist()
    assert list(spanloom.load(export).probabilities(long_text).values()) == pytest.approx(expected, abs=1e-5)


@pytest.mark.long
@pytest.mark.parametrize("folder", ["bytes"], indirect=True)
def test_evidence_after_token_512_is_found_by_the_whole_text_and_by_windows_but_not_by_cutting(folder, tmp_path):
    generator = random.Random(0)
    words = generator.choices(["fox", "river"], k=120)
    fillers = [" ".join(generator.choices(["the", "a"], k=515)) for _ in words]
    rows = [(filler + f" {word}" * 8, word) for filler, word in zip(fillers, words, strict=True)]
    task = {"train": str(write_csv(tmp_path / "rows.csv", ["text", "kind"], rows)), "validation": 0.3}
    task |= {"input": "{text}", "target": "{kind}"}
    sections = {"train": {"steps": 30, "batch_size": 6, "learning_rate": 5e-3}, "checkpoints": {"every": 30}}

    def accuracy(name, **keys):
        (score,) = train_task(folder, task | keys, tmp_path / name, **sections)["scores"]
        return score["value"]

    assert accuracy("cut", input_length=512) < 75
    assert accuracy("windows", input_length=512, long_inputs="windows") > 95
    assert accuracy("whole") > 95


def test_it_pretrains_from_a_preset_on_a_corpus_of_its_own_tokenizer(folder, corpus, tmp_path):
    spanloom.build_corpus(corpus.parent / "text.jsonl", tokenizer=folder, out=tmp_path / "corpus")
    recipe = {
        "model": {"preset": "modernbert-tiny", "hidden_size": 16, "num_hidden_layers": 2},
        "tasks": {"text": {"corpus": tmp_path / "corpus"}},
        "train": {"steps": 2, "batch_size": 4},
    }
    scores = spanloom.run(recipe, out=tmp_path / "run")["scores"]
    assert [score["metric"] for score in scores] == ["masked_lm_loss", "masked_lm_accuracy"]
    settings = json.loads((tmp_path / "run/run.json").read_text())["settings"]
    assert (settings["tasks.text.input_length"], settings["tasks.text.masked_lm_prob"]) == (1024, 0.3)
    assert load_reference(tmp_path / "run/model").config.cls_token_id == 2
    assert_tokenizes_as_transformers(tmp_path / "run/model")
    with pytest.raises(InputError, match="--kind wordpiece"):
        spanloom.plan(recipe, [f"tasks.text.corpus={corpus}"], measure=False)


@pytest.mark.parametrize("length", [9, 65, 66, 300])
def test_the_flop_count_leaves_out_the_keys_beyond_a_window(length, monkeypatch):
    monkeypatch.setenv("SPANLOOM_KERNELS", "0")
    config = TINY.changed(heads=HEADS["label"])
    batch = ragged_batch(examples_for("label", [length]))
    with FlopCounterMode(display=False) as counter:
        fresh_model(config, 0, CPU).encoder(batch.inputs, None, None)
    visible = int(((torch.arange(length) - torch.arange(length)[:, None]).abs() <= 64).sum())
    attention = 4 * config.hidden_size * (2 * length**2 + 2 * visible)
    assert encoder_flops(config.shape, length) == counter.get_flop_counts()["Global"][torch.ops.aten.mm] + attention


@pytest.mark.parametrize("device", [("cpu", "fp32", False), ("cuda", "bf16", True)])
def test_the_base_model_is_planned_to_train_on_8192_tokens_in_8_gb(device):
    kind, precision, packs_batches = device
    capacity = DeviceCapacity(kind, 8e9, 1, precision, packs_batches)
    estimator = MemoryEstimator(PRESETS["modernbert-base"], 8192, 2)
    plan = estimator.plan_memory(capacity, HardwareSettings())
    assert plan.activation_checkpointing and estimator.minimum_bytes(capacity, plan) < 5e9


def test_stored_attention_weights_are_counted_only_within_the_window():
    capacity = DeviceCapacity("cuda", 8e9, 1, "bf16", True)
    sizes = []
    for period in (1, 3):
        config = PRESETS["modernbert-base"].changed(attention_dropout=0.1, global_attn_every_n_layers=period)
        estimator = MemoryEstimator(config, 8192, 2)
        plan = estimator.plan_memory(capacity, HardwareSettings(activation_checkpointing=False))
        sizes.append(estimator.minimum_bytes(capacity, plan))
    assert 8 / 22 < sizes[1] / sizes[0] < 0.45
