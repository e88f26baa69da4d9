"""What a run and a sweep say before step 1."""

import json
import sys

import pytest

import spanloom
from spanloom.errors import InputError, suggest
from spanloom.models.architectures import CONFIG_KEYS
from spanloom.recipe.loading import load_recipe
from spanloom.runs.sweeps import SweepFolder
from spanloom.sweeps.runner import _SweepRunner
from spanloom.tasks.settings import TaskSettings


@pytest.mark.parametrize(("section", "keys"), [("tasks.kinds", TaskSettings.model_fields), ("model", CONFIG_KEYS)])
def test_an_unknown_key_lists_every_valid_one(recipe, section, keys):
    with pytest.raises(InputError) as caught:
        load_recipe(recipe, [f"{section}.qqq=1"])
    assert set(keys) <= set(str(caught.value).partition("Choose from: ")[2].rstrip(".").split(", "))


def test_a_list_that_is_cut_says_how_many_are_left_out():
    assert suggest("qqq", "abcde", 2) == "Choose from: a, b, and 3 more."


def test_the_main_settings_come_first_and_the_warnings_last(recipe, tiny_bert, tmp_path, log_text, caplog):
    changes = [f"model={tiny_bert}", "train={steps: 12, batch_size: 8}", "tasks.kinds.input={text} {kind}"]
    with pytest.raises(spanloom.Stopped):
        spanloom.run(recipe, [*changes, "mixtures.all.tasks=[kinds]"], out=tmp_path / "run", stop_after="0.001s")
    assert "train: all, 12 steps of 8 examples, adamw at 3e-05 (linear, warm-up 2), clip_norm 1\n" in log_text()
    assert "evaluate: every 4 steps, selecting by kinds/accuracy\n" in log_text()
    assert "scoring" not in log_text()
    *_, last_check, hardware = caplog.records
    assert last_check.levelname == "WARNING" and "parameters in fp32" in hardware.getMessage()


@pytest.mark.slow
def test_a_sweep_gives_a_notice_about_the_vocabulary_once(recipe, tmp_path, log_text):
    changes = ["sweep.seed=[1, 2]", "tokenizer.add=[é]", "tasks.kinds.input=§ {text}", "train.steps=1"]
    spanloom.run(recipe, [*changes, "evaluate={limit: 2, test_limit: 2}"], out=tmp_path / "sweep")
    assert log_text().count("The vocabulary gains") == 1
    assert log_text().count("Selected step 1") == 2
    first, second = (json.loads((tmp_path / f"sweep/seed-{seed}/run.json").read_text())["checks"] for seed in (1, 2))
    assert first == second and "§" in str(first)


def test_parallel_members_give_it_once_too(tmp_path, log_text):
    script = "import sys; print('The vocabulary gains 1.', 'Selected step 1.', sep='\\n', file=sys.stderr); print({})"
    runner = _SweepRunner(SweepFolder(tmp_path), None)
    for name in ("a", "b"):
        runner._run_process(name, [sys.executable, "-c", script], {})
    assert log_text().splitlines() == ["a: The vocabulary gains 1.", "a: Selected step 1.", "b: Selected step 1."]
