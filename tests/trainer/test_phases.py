"""Runs with several training phases."""

import json
import shutil

import pytest
from safetensors.torch import load_file

import spanloom
from spanloom.errors import InputError
from spanloom.models.architectures import PRESETS
from spanloom.recipe.defaults import with_data_defaults, with_family_defaults
from spanloom.recipe.loading import load_recipe
from spanloom.training.phases import phase_ranges
from spanloom.training.schedules import learning_rate
from tests.helpers import json_lines, sentences, weights_bytes, write_csv

pytestmark = pytest.mark.slow

FIRST = {
    "task": "short",
    "steps": 5,
    "batch_size": 8,
    "learning_rate": {"schedule": "linear", "peak": 8e-4, "warmup": 1},
}
SECOND = {"task": "long", "steps": 4, "batch_size": 2}


@pytest.fixture
def run_phases(tiny_bert, bert_corpus, tmp_path):
    """A function that trains the tiny BERT with the phases that it is given."""
    rows = write_csv(tmp_path / "rows.csv", ["text", "kind"], sentences(40))
    tasks = {"short": {"corpus": str(bert_corpus), "input_length": 16}, "long": {"like": "short", "input_length": 64}}
    tasks["kinds"] = {"train": str(rows), "validation": 0.2, "input": "{text}", "target": "{kind}"}

    def run_phases(*phases, out="run", allow=(), **sections):
        recipe = {"model": str(tiny_bert), "tasks": tasks, "train": list(phases), "evaluate": {"limit": 4}}
        recipe |= {"checkpoints": {"every": 2}, "hardware": {"device": "cpu", "precision": "fp32"}}
        return spanloom.run(recipe | sections, out=tmp_path / out, allow_change=allow)

    return run_phases


def optimizer_steps(run, step):
    return load_file(run / f"checkpoints/{step}/optimizer/rank-0.safetensors")["steps"].item()


@pytest.mark.parametrize(
    ("second_phase", "rates", "steps"),
    [
        ({}, [0, 8, 7, 6, 5, 4, 3, 2, 1], 9),
        ({"restart": "optimizer"}, [0, 8, 7, 6, 5, 4, 3, 2, 1], 4),
        ({"restart": ["schedule"]}, [0, 8, 6, 4, 2, 0, 8, 16 / 3, 8 / 3], 9),
        ({"learning_rate": 3e-4, "optimizer": "adafactor"}, [0, 8, 6, 4, 2, 3, 3, 3, 3], 4),
    ],
)
def test_a_phase_keeps_or_restarts_the_optimizer_and_the_schedule(run_phases, tmp_path, second_phase, rates, steps):
    results = run_phases(FIRST, SECOND | second_phase, checkpoints={"every": 2, "keep": {"last": 1}})
    assert [1e4 * line["learning_rate"] for line in json_lines(tmp_path / "run/train.jsonl")] == pytest.approx(rates)
    assert sorted(path.name for path in (tmp_path / "run/checkpoints").iterdir()) == ["5", "9"]
    assert optimizer_steps(tmp_path / "run", 9) == steps
    assert {score["task"] for score in results["scores"]} == {"short", "long"}
    spanloom.run(tmp_path / "run/recipe.yaml", out=tmp_path / "again")
    assert weights_bytes(tmp_path / "again", 9) == weights_bytes(tmp_path / "run", 9)


@pytest.mark.parametrize(
    "second", [SECOND, SECOND | {"optimizer": "adafactor", "clip_norm": 0}, SECOND | {"task": "kinds"}]
)
def test_a_resume_before_at_and_after_the_boundary_is_bit_for_bit(run_phases, tmp_path, second):
    run_phases(FIRST, second)
    expected = weights_bytes(tmp_path / "run", 9)
    for step in (6, 5, 4):
        for path in (tmp_path / "run/checkpoints").iterdir():
            if int(path.name) > step:
                shutil.rmtree(path)
        (tmp_path / "run/results.json").unlink()
        run_phases(FIRST, second)
        assert weights_bytes(tmp_path / "run", 9) == expected
        assert [line["step"] for line in json_lines(tmp_path / "run/train.jsonl")] == list(range(1, 10))


def test_a_phase_can_be_added_to_a_finished_run(run_phases, tmp_path):
    second = {"task": "kinds", "epochs": 1, "learning_rate": None, "optimizer": "adamw"}
    run_phases(FIRST)
    results = run_phases(FIRST, second)
    assert run_phases(FIRST, second, out="at once")["train"]["steps"] == results["train"]["steps"] == 9
    assert weights_bytes(tmp_path / "run", 9) == weights_bytes(tmp_path / "at once", 9)
    config = json.loads((tmp_path / "run/model/config.json").read_text())
    assert config["architectures"] == ["BertForSequenceClassification"]


def test_only_the_current_phase_may_change_on_resume(run_phases):
    run_phases(FIRST, SECOND)
    for phases, allow, message in [
        ((FIRST | {"steps": 6}, SECOND), ["train"], "train.0.steps is 6, but the run has already reached step 9"),
        ((FIRST | {"batch_size": 4}, SECOND | {"steps": 6}), ["train"], "That phase is over"),
        ((FIRST, SECOND | {"steps": 6, "batch_size": 3}), [], "--allow-change train.1.batch_size"),
        ((FIRST,), ["train"], "already reached step 9"),
        ((FIRST, SECOND | {"optimizer": "adafactor", "restart": []}), ["train"], "train.1.restart"),
    ]:
        with pytest.raises(InputError, match=message):
            run_phases(*phases, allow=allow)
    assert (
        run_phases(FIRST, SECOND | {"steps": 6, "batch_size": 3}, allow=["train.1.batch_size"])["train"]["steps"] == 11
    )


def test_patience_waits_for_the_last_phase(run_phases):
    results = run_phases(
        FIRST | {"learning_rate": 1e-9}, {"task": "kinds", "steps": 20}, evaluate={"patience": 1, "limit": 4}
    )
    assert results["train"]["steps"] == 8


def test_t5_trains_in_phases(recipe, corpus, tmp_path):
    overrides = {"tasks.text": {"corpus": corpus, "input_length": 16}, "evaluate.limit": 4}
    overrides["train"] = [{"task": "text", "steps": 3, "batch_size": 4}, {"task": "kinds", "steps": 2}]
    results = spanloom.run(recipe, overrides, out=tmp_path / "run")
    assert [line["learning_rate"] for line in json_lines(tmp_path / "run/train.jsonl")] == [1e-2] * 3 + [1e-3] * 2
    assert {score["task"] for score in results["scores"] if score["split"] == "test"} == {"kinds"}


def test_the_shipped_camelbert_has_the_published_settings():
    recipe = load_recipe("camelbert", ["tasks.short.corpus=c", "tasks.short.fraction=1/8"])[0]
    recipe = with_data_defaults(with_family_defaults(recipe, PRESETS["bert-base"]), None, {})
    for phase in recipe.train:
        task = recipe.tasks[phase.task]
        assert (phase.batch_size * task.input_length, task.fraction) == (131_072, "1/8")
    ranges = [(phase.last, phase.schedule_first) for phase in phase_ranges(recipe.train)]
    assert ranges == [(900_000, 0), (1_000_000, 900_000)]
    rates = [learning_rate(recipe.train[0].learning_rate, step) for step in (0, 5000, 10_000, 900_000)]
    assert rates == pytest.approx([0, 5e-5, 9.98e-5, 8.2e-5])


def test_an_override_changes_one_key_of_what_a_phase_inherits():
    overrides = [
        "tasks.short.corpus=c",
        "train.1.learning_rate.steps=9000",
        "train.0.optimizer=bert_adam",
        "train.1.optimizer.eps=1e-7",
    ]
    first, second = with_family_defaults(load_recipe("camelbert-tiny", overrides)[0], PRESETS["bert-tiny"]).train
    assert second.learning_rate == [first.learning_rate[0].model_copy(update={"steps": 9000})]
    assert (second.optimizer.name, second.optimizer.eps, second.restart) == ("bert_adam", 1e-7, [])
    assert first.optimizer.eps == 1e-6


def test_a_checkpoint_from_before_the_classification_phase_fills_masks(run_phases, tmp_path):
    run_phases(FIRST, SECOND | {"task": "kinds"})
    assert len(spanloom.load(tmp_path / "run", checkpoint=5).probabilities("a [MASK]")) == 5
    assert spanloom.load(tmp_path / "run").predict("a [MASK]") in ("fruit", "animal", "tool")


def test_phases_on_different_fractions_of_a_corpus_warn(run_phases, tmp_path, log_text):
    run_phases(FIRST, SECOND)
    spanloom.run(tmp_path / "run", ["tasks.short.fraction=1/2"], out=tmp_path / "half")
    assert log_text().count("different parts of one corpus") == 1
