"""The `Key` annotations, what is derived from them, and that adding a key leaves stored runs and scores valid."""

import json
import shutil
from pathlib import Path

import pytest

import spanloom
from spanloom.errors import InputError
from spanloom.evaluation.generation_options import OPTION_NAMES
from spanloom.exporters.model_card import model_card
from spanloom.launch.frozen_recipe import local_inputs
from spanloom.models.architectures import CONFIG_KEYS, DROPOUT_KEYS, PRESETS
from spanloom.recipe.keys import KEYS, collect_keys, default_value, find_key, is_eval_override
from spanloom.recipe.loading import load_recipe
from spanloom.recipe.schema import Recipe
from spanloom.runs.provenance import Provenance
from spanloom.settings import Guarded, Key
from spanloom.tasks.prompt import Prompt

TABLE_TASK = {"train": "/data/train.tsv", "input": "{text}", "target": "{label}"}


def keys_where(condition, section=""):
    """Return the keys directly in `section` whose annotation meets the condition."""
    names = {name.removeprefix(section): key for name, key in KEYS.items() if name.startswith(section)}
    return {name for name, key in names.items() if "." not in name and condition(key)}


def values_of(attribute):
    """Return an attribute of `Key` for every key that sets it."""
    default = getattr(Key(), attribute)
    return {name: getattr(key, attribute) for name, key in KEYS.items() if getattr(key, attribute) != default}


def test_every_field_has_a_key_and_task_classes_agree_on_those_they_share():
    for name, key in collect_keys(Recipe):
        assert key is not None, f"Annotate {name} with a Key."
        assert key == KEYS[name], name


def test_the_keys_of_a_free_section_are_free():
    for name, key in KEYS.items():
        if find_key(name.split(".")[:-1]).resume == "free":
            assert key.resume == "free", name


def test_which_keys_may_change_on_resume():
    def is_free(key):
        return key.resume == "free"

    assert keys_where(lambda key: key.resume == "fixed") == {"model", "tokenizer"}
    assert keys_where(lambda key: key.resume == "guarded") == {"seed", "tasks", "mixtures", "train"}
    assert keys_where(lambda key: key.resume == "separate") == {"skips"}
    free_in_a_task = {"metrics", "allow_unknown", "format", "scoring", "explains", "references", "splits", "corpus"}
    free_in_a_task |= {"train", "no_answer_threshold", "label_thresholds", "test_sets", "template", "label_words"}
    assert keys_where(is_free, "tasks.*.") == free_in_a_task
    assert keys_where(is_free, "mixtures.*.") == {"average"}
    assert all(key.resume == "guarded" for name, key in KEYS.items() if name.startswith("train."))
    assert keys_where(lambda key: key.resume != "fixed", "model.") == set(DROPOUT_KEYS)
    assert keys_where(lambda key: key.resume != "fixed", "tokenizer.") == set()
    model_keys = {"from", "preset", "tokenizer", "config", "lora", "freeze", "classifier_init"}
    assert keys_where(bool, "model.") == {*model_keys, *CONFIG_KEYS}


def test_which_keys_do_not_affect_records():
    expected = {"train", "validation", "test", "corpus", "splits", "skip", "take", "metrics", "allow_unknown"}
    expected |= {"scoring", "explains", "input_length", "target_length", "truncate"}
    windows = ("long_inputs.windows", "long_inputs.windows.overlap", "long_inputs.windows.combine")
    expected = {*expected, "no_answer_threshold", "long_inputs", "long_inputs.method", *windows}
    expected |= {"fraction", "fold", "class_weights", "label_thresholds", "test_sets", "template", "label_words"}
    assert set(values_of("affects_records")) == {f"tasks.*.{name}" for name in expected}


def test_which_keys_are_paths():
    assert values_of("path") == {
        "model": "model",
        "model.from": "model",
        "model.tokenizer": "model",
        "model.config": "data",
        "tasks.*.train": "data",
        "tasks.*.validation": "data",
        "tasks.*.test": "data",
        "tasks.*.test_sets": "data",
        "tasks.*.corpus": "data",
        "tasks.*.metrics": "metric",
        "checkpoints.archive.to": "store",
    }


def test_which_keys_have_special_syntax():
    templates = ("input", "encoder_input", "target", "references", "explanation", "candidate")
    assert values_of("syntax") == {f"tasks.*.{name}": "template" for name in templates} | {
        "tokenizer.add": "characters"
    }
    assert set(values_of("keeps_null")) == {"tasks.*.labels", "tasks.*.where", "tasks.*.label_words"}
    mappings = {"tasks.*.labels", "tasks.*.where", "tasks.*.splits", "tasks.*.metrics", "mixtures.*.rates"}
    mappings |= {"tasks.*.test_sets", "tasks.*.label_words"}
    assert set(values_of("is_mapping")) == mappings | {"derived", "tasks.*.class_weights", "tasks.*.label_thresholds"}
    assert values_of("short_for") == {
        "model": "from",
        "train.optimizer": "name",
        "train.learning_rate": "peak",
        "model.lora": "rank",
        "model.freeze": "layers",
        "tasks.*.long_inputs": "method",
        "folds": "k",
    }


def test_which_keys_replace_each_other():
    assert values_of("replaces") == {
        "model.from": ("preset", "config"),
        "model.preset": ("from", "config"),
        "model.config": ("from", "preset"),
        "train.steps": ("epochs",),
        "train.epochs": ("steps",),
        "train.batch_size": ("batch_tokens",),
        "train.batch_tokens": ("batch_size",),
    }


def test_which_keys_an_evaluation_uses():
    assert set(values_of("in_evaluation")) == {"model", "seed", "tasks", "mixtures", "evaluate", "hardware"}
    overridable = {"tasks", "mixtures", "hardware", "vars", "seed", "evaluate.beams", "evaluate.task"}
    overridable |= {f"evaluate.{name}" for name in OPTION_NAMES}
    assert set(values_of("eval_override")) == overridable
    for key in ("hardware.device", "tasks.a.input", "vars.kind", "evaluate.beams"):
        assert is_eval_override(key.split("."))
    for key in ("model", "train.steps", "evaluate", "evaluate.limit", "typo"):
        assert not is_eval_override(key.split("."))


@pytest.mark.parametrize(
    ("written", "name"),
    [
        ("train.1.steps", "train.steps"),
        ("train.0.learning_rate.2", "train.learning_rate"),
        ("tasks.7.labels.null", "tasks.*.labels"),
        ("tasks.train.train.source", "tasks.*.train"),
    ],
)
def test_the_lookup_skips_indices_names_and_items(written, name):
    assert find_key(written.split(".")) is KEYS[name]


@pytest.mark.parametrize("written", ["typo", "model.typo", "train.optimizer.typo", "sweep.model", "tasks.labels"])
def test_an_unknown_key_does_not_inherit_from_its_section(written):
    assert find_key(written.split(".")) == Key()


def test_a_default_comes_from_the_class_of_its_section():
    tasks = {"table": TABLE_TASK, "text": {"corpus": "/corpus", "objective": "masked_lm"}}
    recipe, _ = load_recipe({"model": {"preset": "t5-small", "d_model": 8}, "tasks": tasks, "train": {"z_loss": 1}})
    defaults = {
        "tasks.table.input_length": 512,
        "tasks.text.input_length": 128,
        "tasks.table.target": None,
        "train.z_loss": 0.0,
        "train.0.learning_rate.schedule": "constant",
        "model.d_model": None,
    }
    assert {key: default_value(recipe, key.split(".")) for key in defaults} == defaults


def test_local_inputs_are_the_paths_that_a_run_reads():
    task = TABLE_TASK | {"validation": 0.1, "test": "gs://bucket/test.tsv", "labels": ["/a", "/b"]}
    tasks = {"table": task, "text": {"corpus": "/corpus"}}
    recipe, _ = load_recipe({"model": "a/b", "tasks": tasks, "train": {}, "checkpoints": {"archive": {"to": "/old"}}})
    assert local_inputs(recipe) == ["/data/train.tsv", "/corpus"]


def test_the_model_card_shortens_paths_and_no_other_text():
    recipe = {"tokenizer": {"add": ["/"]}, "tasks": {"a": TABLE_TASK}, "skips": {"5": 2}, "log": {"every": 1}}
    card = "\n".join(model_card(Provenance(), [], PRESETS["t5-small"], "", recipe))
    assert "train: train.tsv" in card and "/data" not in card
    assert "add: [/]" in card
    assert "skips:" in card and "log:" not in card


@pytest.mark.parametrize(
    ("name", "key", "other_value"),
    [("t5", "train.z_loss", 0.5), ("bert", "tasks.text.short_seq_prob", 0.5), ("bert", "train.0.z_loss", 0.5)],
)
def test_a_key_that_a_stored_run_lacks_is_read_as_its_default(name, key, other_value, tmp_path):
    run = shutil.copytree(Path(__file__).parents[1] / "fixtures/format-1", tmp_path / "stored") / name
    record = json.loads((run / "run.json").read_text())
    default = record["settings"].pop(key)
    (run / "run.json").write_text(json.dumps(record))
    with pytest.raises(InputError, match=f"{key} was {default} and is now {other_value}"):
        spanloom.run(run, [f"{key}={other_value}"])
    assert spanloom.run(run)["train"]["steps"] == 6
    assert json.loads((run / "run.json").read_text())["changes"] == []


def test_a_new_prompt_field_enters_the_settings_of_a_score_only_when_it_is_set():
    class NewPrompt(Prompt):
        prefix: Guarded[str | None] = None
        stride: Guarded[int] = 128

    original = {"input": "{text}", "input_length": 512, "target_length": None, "truncate": None}
    original |= {"scoring": "generate", "explains": False, "predicts": None}
    assert list(NewPrompt(input="{text}").score_settings().items()) == list(original.items())
    assert NewPrompt(input="{text}", stride=128).score_settings() == original
    assert NewPrompt(input="{text}", prefix="a", stride=64).score_settings() == original | {"prefix": "a", "stride": 64}
