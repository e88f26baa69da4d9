"""LoRA adapters go to peft and come from it, with the same logits."""

import json
import shutil

import peft
import pytest
import torch
import transformers

import spanloom
from spanloom import InputError
from spanloom.batching.ragged import ragged_batch
from spanloom.models.config import Heads
from spanloom.models.tensor_files import save_tensors
from spanloom.models.weights import fresh_model, model_from_tensors, named_tensors, trained_tensors
from spanloom.runs.checkpoints import Checkpoints, CheckpointState
from spanloom.runs.position import Position
from spanloom.runs.provenance import Provenance
from spanloom.sources.model_source import ModelSource, find_model
from spanloom.sources.tuning_record import TuningRecord
from spanloom.tokenization.tokenizer import Tokenizer
from tests.helpers import CPU, load_spanloom, save_model, write_tiny_bert
from tests.tuning import FAMILIES, examples_for, tuned_model


@pytest.fixture(scope="module")
def bases(tmp_path_factory, tiny_model):
    """A function that returns the folder of a family's pre-trained model, which has no classifier."""
    root = tmp_path_factory.mktemp("bases")

    def base(family):
        folder = root / family
        if folder.exists():
            return folder
        if not FAMILIES[family].shape.decoder_layers:
            return write_tiny_bert(folder, family)
        folder.mkdir()
        Tokenizer.load(tiny_model).save(folder)
        save_model(fresh_model(FAMILIES[family], 0, CPU), folder)
        return folder

    return base


def save_checkpoint(folder, base, heads, **tuning):
    """Return a model with trained adapters on `base`, and the checkpoint that a run would save of it."""
    source = ModelSource(base)
    model = tuned_model(source.config.changed(heads=heads), **tuning)
    for name, read in source.tensors(model.config, seed=7).items():
        named_tensors(model)[name].data.copy_(read())

    def write(path):
        TuningRecord(base=source.pinned_as(str(base)), heads=heads, lora=model.config.tuning.lora).write(path)
        save_tensors(trained_tensors(model), path / "weights", "rank-0")

    state = CheckpointState(Position(1), "adamw", False)
    Checkpoints(folder).save(state, model.config, write, source.tokenizer, Provenance(step=1))
    return model, folder / "1"


def from_source(name):
    source = find_model(name)
    return model_from_tensors(source.config, source.tensors(source.config), CPU)


@torch.no_grad()
def logits(model):
    """Return the logits for one example: of its first token, or of its whole target."""
    ((name, features),) = model.features(ragged_batch(examples_for(model.config, 1))).items()
    return model.head(name)(features)


@torch.no_grad()
def peft_logits(model, config):
    (example,) = examples_for(config, 1)
    ids = torch.from_numpy(example.input)[None]
    if config.shape.decoder_layers:
        return model.eval()(input_ids=ids, labels=torch.from_numpy(example.target)[None]).logits[0]
    return model.eval()(input_ids=ids).logits.flatten(0, -2)[:1]


def check_export(folder, base, heads, auto_class, **arguments):
    model, checkpoint = save_checkpoint(folder, base, heads, lora={"rank": 4, "alpha": 6})
    expected = logits(model)
    adapter = spanloom.export(checkpoint, out=folder / "adapter", format="adapter")
    loaded = peft.PeftModel.from_pretrained(auto_class.from_pretrained(base, **arguments), adapter)
    torch.testing.assert_close(peft_logits(loaded, model.config), expected, atol=1e-4, rtol=1e-4)
    merged = spanloom.export(checkpoint, out=folder / "merged")
    for copy in (from_source(adapter), from_source(checkpoint), load_spanloom(merged)):
        torch.testing.assert_close(logits(copy), expected, atol=1e-4, rtol=1e-4)
    return adapter


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_an_exported_adapter_gives_the_same_logits_in_peft_and_here_and_merged(family, bases, tmp_path):
    config = FAMILIES[family]
    if config.shape.decoder_layers:
        check_export(tmp_path, bases(family), Heads(), transformers.AutoModelForSeq2SeqLM)
    else:
        check_export(
            tmp_path, bases(family), config.heads, transformers.AutoModelForSequenceClassification, num_labels=3
        )


def run_card(adapter, monkeypatch):
    """Run the code in an adapter's card, and return its variables."""
    monkeypatch.chdir(adapter)
    variables = {}
    exec("\n".join(line[4:] for line in (adapter / "README.md").read_text().splitlines() if line[:1] == " "), variables)
    return variables


def test_the_card_of_a_span_adapter_loads_a_model_that_reads_token_types(bases, tmp_path, monkeypatch):
    heads = Heads(classifier={"kind": "span", "labels": ["start", "end"]})
    _, checkpoint = save_checkpoint(tmp_path, bases("bert"), heads, lora=4)
    merged = transformers.AutoModelForQuestionAnswering.from_pretrained(spanloom.export(checkpoint, out=tmp_path / "m"))
    variables = run_card(spanloom.export(checkpoint, out=tmp_path / "adapter", format="adapter"), monkeypatch)
    inputs = variables["tokenizer"]("the fox", "the old fox", return_tensors="pt")
    assert inputs["token_type_ids"].any()
    torch.testing.assert_close(variables["model"](**inputs).start_logits, merged(**inputs).start_logits)


def test_a_tagger_exports_and_the_code_in_its_card_runs(bases, tmp_path, monkeypatch):
    heads = Heads(classifier={"kind": "tags", "labels": ["O", "B-é", "I-é"]})
    adapter = check_export(tmp_path, bases("bert"), heads, transformers.AutoModelForTokenClassification, num_labels=3)
    variables = run_card(adapter, monkeypatch)
    assert variables["model"].config.id2label[1] == "B-é"
    ours = from_source(adapter)
    torch.testing.assert_close(peft_logits(variables["model"], ours.config), logits(ours), atol=1e-4, rtol=1e-4)


def test_a_regression_adapter_predicts_in_the_targets_units_and_can_be_trained_further(bases, tmp_path):
    heads = Heads(classifier={"kind": "number", "labels": ["number"], "target_scale": {"mean": 50, "std": 9}})
    auto_class = transformers.AutoModelForSequenceClassification
    source = find_model(check_export(tmp_path, bases("bert"), heads, auto_class, num_labels=1))
    config = source.config.changed(heads=heads)
    continued = model_from_tensors(config, source.tensors(config), CPU)
    torch.testing.assert_close(logits(continued), logits(from_source(source.folder)))


def test_what_an_adapter_cannot_hold_is_refused(bases, tmp_path):
    for name, family, heads, tuning, problem in [
        ("frozen", "bert", FAMILIES["bert"].heads, {"freeze": 1}, "model.lora"),
        ("masked", "bert", Heads(masked_lm=True), {"lora": 2}, "without a classifier"),
        ("embeddings", "t5", Heads(), {"lora": 2, "freeze": {"embeddings": False}}, "in full"),
    ]:
        _, checkpoint = save_checkpoint(tmp_path / name, bases(family), heads, **tuning)
        with pytest.raises(InputError, match=problem):
            spanloom.export(checkpoint, out=tmp_path / "adapter", format="adapter")


def save_with_peft(folder, base, auto_class, task_type, arguments=None, **options):
    """Return a model of peft's whose trainable weights are all random, after saving its adapter."""
    torch.manual_seed(0)
    config = peft.LoraConfig(**{"task_type": task_type, "r": 4, "target_modules": "all-linear"} | options)
    model = peft.get_peft_model(auto_class.from_pretrained(base, **arguments or {}), config)
    for tensor in model.parameters():
        if tensor.requires_grad:
            tensor.data += 0.05 * torch.randn_like(tensor)
    model.save_pretrained(folder)
    return model


@pytest.fixture(scope="module")
def t5_adapter(bases, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    save_with_peft(folder, bases("t5"), transformers.AutoModelForSeq2SeqLM, "SEQ_2_SEQ_LM", target_modules=["q", "v"])
    return folder


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_rslora": True, "lora_alpha": 3},
        {"use_dora": True},
        {"bias": "all"},
        {"rank_pattern": {"query": 2}, "alpha_pattern": {"value": 40, r"layer\.0\..*key": 1}},
        {"target_modules": ["query", "dense"], "layers_to_transform": [1], "exclude_modules": ["output.dense"]},
        {"target_modules": r".*\.(key|value)", "init_lora_weights": "gaussian", "modules_to_save": ["LayerNorm"]},
    ],
    ids=lambda options: "-".join(options),
)
def test_the_options_of_an_adapter_from_peft_are_honoured(options, bases, tmp_path):
    options = options | {"modules_to_save": ["pooler", *options.get("modules_to_save", [])]}
    auto_class = transformers.AutoModelForSequenceClassification
    theirs = save_with_peft(tmp_path, bases("bert"), auto_class, "SEQ_CLS", {"num_labels": 3}, **options)
    ours = from_source(tmp_path)
    torch.testing.assert_close(logits(ours), peft_logits(theirs, ours.config), atol=1e-4, rtol=1e-4)


def test_a_pooler_that_peft_did_not_save_gets_a_warning(bases, tmp_path, log_text):
    auto_class = transformers.AutoModelForSequenceClassification
    save_with_peft(tmp_path, bases("bert"), auto_class, "SEQ_CLS", target_modules=["query"])
    from_source(tmp_path)
    assert "bert.pooler.dense.weight, so that is random" in log_text()


@pytest.mark.parametrize("saved", [None, ["classifier"]])
def test_a_head_that_peft_did_not_save_gets_a_warning(saved, bases, tmp_path, log_text):
    auto_class = transformers.AutoModelForQuestionAnswering
    options = {"target_modules": ["Wqkv"], "modules_to_save": saved}
    save_with_peft(tmp_path, bases("modernbert"), auto_class, "QUESTION_ANS", **options)
    assert bool(from_source(tmp_path).config.heads.classifier) == bool(saved)
    assert ("neither it nor its base has the head" in log_text()) != bool(saved)


def test_an_adapter_of_a_bare_encoder_is_merged(bases, tmp_path):
    theirs = save_with_peft(tmp_path, bases("bert"), transformers.AutoModel, "FEATURE_EXTRACTION")
    expected = theirs.merge_and_unload().encoder.layer[1].output.dense.weight
    torch.testing.assert_close(
        named_tensors(from_source(tmp_path))["bert.encoder.layer.1.output.dense.weight"], expected
    )


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"peft_type": "IA3"}, "only LoRA"),
        ({"lora_bias": True}, "with lora_bias"),
        ({"layer_replication": [[0, 2]]}, "with layer_replication"),
        ({"an_option_of_the_future": 1}, "with an_option_of_the_future"),
        ({"init_lora_weights": "pissa"}, "not plain LoRA"),
        ({"lora_alpha": "much"}, "lora_alpha"),
        ({"base_model_name_or_path": None}, "names no base"),
        ({"base_model_name_or_path": "/no/such/model"}, "set base_model_name_or_path"),
        ({"base_model_name_or_path": "."}, "is itself an adapter"),
        ({"base_model_name_or_path": "../bert"}, "has no place in the base model"),
    ],
)
def test_an_adapter_that_would_give_other_outputs_is_refused(change, problem, t5_adapter, bases, tmp_path, monkeypatch):
    folder = shutil.copytree(t5_adapter, tmp_path / "adapter")
    (tmp_path / "bert").symlink_to(bases("bert"))
    monkeypatch.chdir(folder)
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(InputError, match=problem):
        from_source(folder)


def test_a_run_starts_from_an_adapter(t5_adapter, recipe, tmp_path):
    spanloom.run(recipe, [f"model.from={t5_adapter}", "model.freeze=2", "train.steps=2"], out=tmp_path / "run")
    name = "encoder.block.0.layer.0.SelfAttention.q.weight"
    assert torch.equal(named_tensors(from_source(tmp_path / "run"))[name], named_tensors(from_source(t5_adapter))[name])


def test_an_adapter_and_its_base_load_from_the_hub_and_a_run_pins_their_commit(
    t5_adapter, bases, server, recipe, tmp_path, monkeypatch
):
    commit = "c" * 40
    adapter = shutil.copytree(t5_adapter, tmp_path / "adapter")
    file = adapter / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"base_model_name_or_path": "owner/base"}))
    for name, folder in (("base", bases("t5")), ("adapter", adapter)):
        server.files |= {f"/owner/{name}/resolve/main/{path.name}": path.read_bytes() for path in folder.iterdir()}
    expected = logits(from_source(t5_adapter))
    assert torch.equal(logits(from_source("owner/adapter")), expected)
    spanloom.run(recipe, ["model.from=owner/base", "model.lora=2", "train.steps=1"], out=tmp_path / "run")

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert torch.equal(logits(from_source("owner/adapter")), expected)
    exported = spanloom.export(tmp_path / "run", out=tmp_path / "exported", format="adapter")
    options = json.loads((exported / "adapter_config.json").read_text())
    assert (options["base_model_name_or_path"], options["revision"]) == ("owner/base", commit)
