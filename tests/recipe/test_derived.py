"""A derived value follows the keys that it came from, also in the recipe that a run stores."""

import json

import pytest

import spanloom
from spanloom.errors import InputError, Stopped
from spanloom.models.architectures import PRESETS
from spanloom.planning.plan import make_plan
from spanloom.progress import SILENT
from spanloom.recipe.defaults import with_data_defaults, with_family_defaults
from spanloom.recipe.loading import load_recipe, to_yaml
from tests.helpers import json_lines, stop_at, weights_bytes

LINEAR = "train.learning_rate={schedule: linear, warmup: 0.25}"
DEFAULTS = "train={steps: 12, batch_size: 8}"
BY_EPOCH = ["train.epochs=2", "checkpoints.every=epoch"]
TWO_PHASES = "train=[{steps: 8, learning_rate: {schedule: linear, warmup: 0.25}}, {epochs: 1}]"


def resolved(source, overrides=()):
    return make_plan(load_recipe(source, overrides)[0], None, {}, None, SILENT).recipe


@pytest.fixture
def stored(recipe, tmp_path):
    """A function that returns the file that a run with these overrides stores."""

    def write(overrides):
        (tmp_path / "stored.yaml").write_text(to_yaml(resolved(recipe, overrides).as_stored()))
        return tmp_path / "stored.yaml"

    return write


@pytest.mark.parametrize(
    ("first", "then"),
    [
        ([], []),
        ([], ["checkpoints.every=6"]),
        ([], ["checkpoints.every=6", "evaluate.every=4"]),
        (["evaluate.every=4"], ["checkpoints.every=6"]),
        (["checkpoints=null", "evaluate.every=2"], ["evaluate.every=3"]),
        (["checkpoints=null", LINEAR], ["train.steps=1000"]),
        ([LINEAR], ["train.steps=1000", "train.learning_rate.steps=12", "train.learning_rate.peak=1e-4"]),
        (BY_EPOCH, ["train.batch_size=4"]),
        (BY_EPOCH, ["tasks.kinds.take=20"]),
        (BY_EPOCH, ["train.steps=5"]),
        ([], ["tasks.kinds.metrics=[f1_macro]"]),
        ([], ["tasks.kinds.validation=null"]),
        ([], ["tasks.kinds.target={text} {text}"]),
        (["tasks.other={like: kinds}", "train.task=kinds"], ["train.task=other"]),
        ([DEFAULTS], ["train.optimizer=adamw"]),
        (["train.optimizer=adam"], ["train.optimizer.name=adamw"]),
        (["train.optimizer=adam", "train.optimizer.eps=1e-5"], ["train.optimizer.name=adamw_scaled"]),
        (["train.optimizer=adamw"], ["train.optimizer.name=adafactor"]),
        ([TWO_PHASES], ["train.1.learning_rate=1e-4"]),
        ([TWO_PHASES], ["train.1.epochs=3"]),
    ],
    ids=str,
)
def test_overrides_mean_the_same_for_the_stored_recipe_as_for_the_original(recipe, stored, first, then):
    assert resolved(stored(first), then).as_stored() == resolved(recipe, [*first, *then]).as_stored()


def test_another_family_brings_its_own_defaults(recipe, stored, tiny_bert):
    first = [DEFAULTS]
    then = [f"model={tiny_bert}"]
    assert resolved(stored(first), then).as_written() == resolved(recipe, [*first, *then]).as_written()


def test_the_default_metrics_follow_what_a_task_predicts(recipe, stored, tiny_bert):
    first = [f"model={tiny_bert}"]
    then = ["tasks.kinds.predicts=labels"]
    assert resolved(stored(first), then).as_written() == resolved(recipe, [*first, *then]).as_written()


def test_an_edit_of_the_file_is_followed_and_an_edited_value_is_kept(stored):
    file = stored([])
    file.write_text(file.read_text().replace("checkpoints:\n  every: 4", "checkpoints:\n  every: 6"))
    assert resolved(file).evaluate.every == 6
    file.write_text(file.read_text().replace("  every: 4", "  every: 5"))
    assert resolved(file).evaluate.every == 5


def test_an_unchanged_recipe_keeps_its_values_whatever_the_defaults_are_now(stored, monkeypatch):
    file = stored([DEFAULTS])
    monkeypatch.setattr("spanloom.recipe.defaults.usual_rate", lambda *_: 0.5)
    assert resolved(file, ["log.every=3", "hardware.devices=2"]).train[0].learning_rate[0].peak == 1e-3


def test_a_damaged_list_of_derived_values_can_be_dropped(stored):
    file = stored(BY_EPOCH)
    file.write_text(file.read_text().replace("epochs=2.0", "epochs=two"))
    with pytest.raises(InputError, match="derived=null"):
        resolved(file, ["seed=1"])
    assert resolved(file, ["seed=1", "derived=null"]).train[0].steps == 18


def test_a_resumed_run_saves_and_validates_at_its_new_interval(recipe, tmp_path, monkeypatch):
    run = tmp_path / "run"
    stop_at(monkeypatch, 2)
    with pytest.raises(Stopped):
        spanloom.run(recipe, ["checkpoints.every=1", "train.steps=8", "evaluate.limit=2"], out=run)
    spanloom.run(run, ["checkpoints.every=4"])
    assert sorted(int(path.name) for path in (run / "checkpoints").iterdir()) == [1, 2, 4, 8]
    assert [line["step"] for line in json_lines(run / "eval/validation/kinds-metrics.jsonl")] == [1, 2, 4, 8]


@pytest.mark.slow
def test_what_has_begun_keeps_its_lengths_and_the_stored_recipe_replays_it(recipe, tmp_path, monkeypatch):
    run = tmp_path / "run"
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        stop_at(patch, 2)
        spanloom.run(recipe, [TWO_PHASES, "checkpoints.every=100", "evaluate.limit=2"], out=run)
    spanloom.run(run, ["train.1.epochs=2"])
    assert [change["key"] for change in json.loads((run / "run.json").read_text())["changes"]] == ["train.1.steps"]
    spanloom.run(run / "recipe.yaml", ["log.every=2"], out=tmp_path / "replay")
    assert weights_bytes(tmp_path / "replay", 13) == weights_bytes(run, 13)
    stretched = ["train.1.steps=7", "train.1.learning_rate.steps=15"]
    assert spanloom.run(run, stretched, allow_change=["train.1.learning_rate.steps"])["train"]["steps"] == 15


def pretraining_warmups(train, recorded=None):
    recipe = load_recipe({"model": {"preset": "bert-tiny"}, "tasks": {"text": {"corpus": "c"}}, "train": train})[0]
    recipe = with_family_defaults(recipe, PRESETS["bert-tiny"])
    recipe = with_data_defaults(recipe, lambda phase, epochs: int(100_000 * epochs), {}, recorded)
    return [phase.learning_rate[0].warmup for phase in recipe.train]


@pytest.mark.parametrize(
    ("train", "warmups"),
    [
        ({"epochs": 10}, [10_000]),
        ({"epochs": 0.5}, [5000]),
        ([{"steps": 90_000}, {"steps": 90_000}], [10_000, 10_000]),
        ([{"steps": 900_000}, {"steps": 2000, "restart": "schedule"}], [10_000, 200]),
        ([{"steps": 2000}, {"steps": 900_000, "restart": "schedule"}], [200, 10_000]),
        ({"epochs": 10, "learning_rate": {"schedule": "bert", "warmup": 0.1}}, [100_000]),
    ],
)
def test_the_default_warmup_of_pretraining_is_capped_by_each_schedules_own_length(train, warmups):
    assert pretraining_warmups(train) == warmups


def test_a_run_of_0_1_0_keeps_the_warmups_that_it_began_with():
    recorded = {"train.learning_rate.steps": 10**6, "train.learning_rate.warmup": 100_000}
    assert pretraining_warmups({"epochs": 10}, recorded) == [100_000]
    phases = [{"steps": 900_000}, {"steps": 2000, "restart": "schedule"}]
    recorded = {"train.1.learning_rate.steps": 2000, "train.1.learning_rate.warmup": 10_000}
    assert pretraining_warmups(phases, recorded) == [10_000, 10_000]


def test_a_phase_that_is_added_to_a_run_leaves_its_model_as_it_is(recipe, corpus, tmp_path):
    pretraining = [f"tasks.web={{corpus: {corpus}, input_length: 32}}", "train={task: web, steps: 1, batch_size: 2}"]
    spanloom.run(recipe, pretraining, out=tmp_path / "run")
    stored = load_recipe(tmp_path / "run")[0].as_stored()
    stored["train"] = [stored["train"], {"task": "kinds", "steps": 1}]
    (tmp_path / "run/recipe.yaml").write_text(to_yaml(stored))
    assert spanloom.run(tmp_path / "run")["train"]["steps"] == 2
    assert load_recipe(tmp_path / "run")[0].as_written()["model"]["dropout_rate"] == 0
