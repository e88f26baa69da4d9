"""A huge number in a recipe or a config.json is refused before anything is built, or costs nothing."""

import json
import shutil

import pytest

import spanloom
from spanloom.devices.hardware import Hardware
from spanloom.errors import InputError
from spanloom.evaluation.generation_options import OPTION_NAMES
from spanloom.models.architectures import CONFIG_CLASSES, PRESETS
from spanloom.recipe.loading import load_recipe
from spanloom.trainer.pipeline import dry_run
from tests.surface import recipe_keys

HUGE = 10**12
NUMERIC_KEYS = sorted(
    {key for key, entry in recipe_keys() if any(form.get("type") in ("integer", "number") for form in entry["anyOf"])}
)
# These take any size, since nothing is allocated by them. Every other key must refuse HUGE.
COUNTS_FOR_TABLES = [
    "seed",
    "tasks.*.split_seed",
    "tasks.*.take",
    "mixtures.*.cap",
    "mixtures.*.temperature",
    "model.relative_attention_max_distance",
    "train.steps",
    "train.learning_rate.steps",
    "train.learning_rate.warmup",
    "train.learning_rate.max_warmup",
    "evaluate.every",
    "evaluate.limit",
    "evaluate.test_limit",
    "evaluate.patience",
    "evaluate.seed",
    "evaluate.top_k",
    "checkpoints.every",
    "checkpoints.keep.last",
    "checkpoints.keep.best",
    "checkpoints.keep.every",
    "checkpoints.keep.optimizer",
    "checkpoints.archive.every",
    "divergence.patience",
    "divergence.rewinds",
    "log.every",
    "hardware.micro_batch_tokens",
    "hardware.price_per_hour",
]
COUNTS_FOR_CORPORA = ["tasks.*.mean_span_length", "tasks.*.max_predictions"]
CHECKED_AGAINST_DATA = ["tasks.*.skip", "model.pad_token_id", "model.eos_token_id", "model.decoder_start_token_id"]
CHECKED_AGAINST_DATA += ["model.freeze", "model.freeze.layers"]
NOT_SIZES = [
    *(f"model.{key}" for key in ("layer_norm_eps", "layer_norm_epsilon", "initializer_range", "initializer_factor")),
    *(f"train.{key}" for key in ("clip_norm", "z_loss", "optimizer.eps", "optimizer.weight_decay", "learning_rate")),
    *(f"train.learning_rate.{key}" for key in ("peak", "start", "end")),
    "model.lora.alpha",
    "evaluate.temperature",
    "tasks.*.no_answer_threshold",
    "tasks.*.validation",  # A number that is no share is a file's name.
    "tasks.*.test",
]
UNBOUNDED = {*COUNTS_FOR_TABLES, *COUNTS_FOR_CORPORA, *CHECKED_AGAINST_DATA, *NOT_SIZES}


def overrides(keys, value=HUGE):
    return [f"{key.replace('tasks.*', 'tasks.kinds').replace('*', 'all')}={value}" for key in keys]


@pytest.mark.parametrize("key", sorted({*NUMERIC_KEYS, "skips.3"} - UNBOUNDED))
def test_a_size_has_a_limit_that_the_error_states(recipe, key):
    is_of_tables = any(name in key for name in ("long_inputs", "fold", "label_thresholds"))
    task = ["tasks.kinds={corpus: c}"] if key.startswith("tasks.") and not is_of_tables else []
    task += ["tasks.kinds.fold={k: 2, number: 1}"] if ".fold." in key else []
    section, _, name = key.rpartition(".")
    limit = r"it should be less than( or equal to)? [\d.]+"
    if section == "evaluate" and name in {*OPTION_NAMES} - {"beams"}:  # These have the messages of their flags.
        limit = rf"{name} must be .* and (at most )?[\d.]+"
    with pytest.raises(InputError, match=f"{name}: {limit}"):
        load_recipe(recipe, [*task, "train.optimizer=adam", *overrides([key], "1e12")])


@pytest.mark.parametrize("value", ["1e30", "1e999", "inf", "nan", "-1"])
def test_no_whole_number_is_unbounded(recipe, value):
    integers = {key for key, entry in recipe_keys() if {"type": "integer"} in entry["anyOf"]}
    for key in integers:
        with pytest.raises(InputError):
            load_recipe(recipe, overrides([key], value))


@pytest.mark.slow
def test_the_counts_without_a_limit_cost_nothing(recipe, corpus, tiny_bert, bert_corpus, tmp_path):
    sections = ["mixtures.all.tasks=[kinds]", f"checkpoints.archive.to={tmp_path / 'archive'}"]
    runs = [
        [*sections, *overrides(COUNTS_FOR_TABLES)],
        [f"tasks.kinds={{corpus: {corpus}, input_length: 16}}", *overrides(COUNTS_FOR_CORPORA[:1])],
        [f"model={tiny_bert}", f"tasks.kinds={{corpus: {bert_corpus}}}", *overrides(COUNTS_FOR_CORPORA[1:])],
    ]
    for index, changes in enumerate(runs):
        with pytest.raises(spanloom.Stopped, match="step 1"):
            spanloom.run(recipe, changes, out=tmp_path / str(index), stop_after="0.001s")


@pytest.mark.parametrize("key", CHECKED_AGAINST_DATA)
def test_a_number_past_the_end_of_the_data_or_the_vocabulary_is_refused(recipe, key):
    with pytest.raises(InputError):
        dry_run(load_recipe(recipe, overrides([key]))[1])


def test_a_model_without_positions_is_refused(recipe, tiny_roberta):
    with pytest.raises(InputError, match="fewer than two tokens"):
        dry_run(load_recipe(recipe, [f"model={tiny_roberta}", "model.pad_token_id=100"])[1])


def size_limits(config):
    properties = config.model_json_schema()["properties"]
    limits = {key: form.get("maximum") for key, entry in properties.items() for form in entry.get("anyOf", [entry])[:1]}
    return {key: limit for key, limit in limits.items() if limit and f"model.{key}" not in UNBOUNDED}


@pytest.mark.parametrize("config", CONFIG_CLASSES)
def test_the_widest_model_is_refused_by_arithmetic(recipe, config, tiny_model, tiny_bert, tiny_roberta):
    name, preset = next((name, preset) for name, preset in PRESETS.items() if isinstance(preset, config))
    encoder_tokenizer = tiny_roberta if preset.model_type == "mpnet" else tiny_bert
    model = {"preset": name, "tokenizer": tiny_model if preset.shape.decoder_layers else encoder_tokenizer}
    model |= size_limits(config) | dict.fromkeys(config.layer_keys, 2)
    with pytest.raises(InputError, match=r"Training needs [\d.,]+ GiB"):
        dry_run(load_recipe(recipe, {"model": model})[1])


@pytest.mark.parametrize("family", ["tiny_model", "tiny_bert", "tiny_distilbert"])
def test_a_config_file_is_refused_past_the_limits_or_the_memory(family, request, recipe, tmp_path):
    folder = shutil.copytree(request.getfixturevalue(family), tmp_path / "model")
    stored = json.loads((folder / "config.json").read_text())
    config = next(config for config in CONFIG_CLASSES if config().model_type == stored["model_type"])
    for key, limit in size_limits(config).items():
        (folder / "config.json").write_text(json.dumps(stored | {key: HUGE}))
        with pytest.raises(InputError, match=f"{key}: .* {limit}"):
            spanloom.load(folder)
    (folder / "config.json").write_text(json.dumps(stored | size_limits(config) | dict.fromkeys(config.layer_keys, 2)))
    with pytest.raises(InputError, match="GiB"):
        if family == "tiny_model":
            spanloom.evaluate(folder, "kinds", recipe=recipe)
        else:
            dry_run(load_recipe(recipe, {"model": folder})[1])


@pytest.mark.parametrize("override", ["train.batch_size=1e6", "train.batch_tokens=6e7", "hardware.devices=60000"])
def test_batches_and_processes_are_checked_against_memory(recipe, tmp_path, monkeypatch, override):
    monkeypatch.setattr(Hardware, "total_memory", 2**29)
    monkeypatch.setattr("spanloom.distributed.worker_group.spawn_group", None)
    with pytest.raises(InputError, match=f"{override.partition('=')[0]}: .* GiB"):
        spanloom.run(recipe, [override], out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
