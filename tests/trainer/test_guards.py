"""Guards against changes to a run, and uses of it, that could give a wrong score or lose work."""

import json
import shutil

import pytest

import spanloom
from spanloom.errors import InputError, SpanloomError
from spanloom.readers.files import TextFile
from spanloom.recipe.loading import load_recipe
from tests.helpers import TINY, sentences, write_csv, write_tiny_model


@pytest.fixture
def run(recipe, tmp_path):
    spanloom.run(recipe, out=tmp_path / "run")
    return tmp_path / "run"


def notes(results):
    return [score.get("note", "") for score in results["scores"]]


def test_a_score_on_rows_that_were_trained_on_carries_a_note(run, tmp_path):
    assert notes(spanloom.evaluate(run, split="test", overrides=["tasks.kinds.input=other words: {text}"])) == [""]
    (note,) = notes(spanloom.evaluate(run, split="test", overrides=["tasks.kinds.split_seed=1"]))
    assert note.startswith("the run's training data holds") and int(note.split()[5]) > 5
    changed = spanloom.run(run, ["tasks.kinds.split_seed=1", "train.steps=13"], allow_change="tasks.kinds.split_seed")
    assert notes(changed)[-1] == note and note in (run / "model/README.md").read_text()


def test_two_prompts_on_one_file_share_their_splits_and_a_leak_through_another_field_is_reported(
    recipe, tmp_path, log_text
):
    write_csv(tmp_path / "rows.csv", ["text", "kind", "id"], [(*row, f"n {n}") for n, row in enumerate(sentences(100))])
    for template, leaks in (("explain: {text}", False), ("{id}", True)):
        overrides = {"tasks.second": {"like": "kinds", "input": template}, "mixtures.both.tasks": ["kinds", "second"]}
        spanloom.run(recipe, overrides | {"train.steps": 1}, out=tmp_path / str(leaks))
        assert ("occur in the train split of" in log_text()) == leaks


def test_allowing_a_key_does_not_allow_different_rows(run, tmp_path):
    write_csv(tmp_path / "rows.csv", ["text", "kind"], sentences(80))
    with pytest.raises(InputError, match=r"tasks\.kinds\.train holds other rows"):
        spanloom.run(run, ["tasks.kinds.input_length=99", "train.steps=13"], allow_change="tasks.kinds.input_length")


def test_a_change_needs_a_step_to_act_on_and_the_advice_for_fewer_steps_works(run, recipe):
    with pytest.raises(InputError, match="No step is left"):
        spanloom.run(run, ["tasks.kinds.input=other {text}"], allow_change="tasks.kinds.input")
    spanloom.run(run, ["train.steps=14"])
    with pytest.raises(InputError, match=r"Set train\.steps=14"):
        spanloom.run(recipe, out=run)
    assert spanloom.run(recipe, ["train.steps=14"], out=run)["train"]["steps"] == 14


def test_a_selected_checkpoint_and_user_files_survive_a_new_export(recipe, tmp_path, log_text):
    run = tmp_path / "run"
    (tmp_path / "mine.py").write_text(
        "import itertools\ncalls = itertools.count()\ndef falls(t, p): return -next(calls)\n"
    )
    overrides = [f"tasks.kinds.metrics={tmp_path}/mine.py:falls", "checkpoints.keep.last=1"]
    assert spanloom.run(recipe, overrides, out=run)["best_step"] == 4
    (run / "model/.git").mkdir()
    (run / "model/.git/HEAD").write_text("mine")
    assert spanloom.run(run, ["evaluate.select=last"])["best_step"] == 12
    assert spanloom.run(run, ["evaluate.select=falls"])["best_step"] == 4
    assert (run / "model/.git/HEAD").read_text() == "mine" and "is gone" not in log_text()
    shutil.rmtree(run / "checkpoints/4")
    assert spanloom.run(run, ["log.every=2"])["best_step"] == 12 and "Step 4 scored better" in log_text()


@pytest.mark.parametrize("name", ["model/model.safetensors", "results.json"])
def test_a_finished_run_repairs_its_export_and_results(run, name):
    if name == "results.json":
        (run / name).write_text("{}")
    else:
        (run / name).unlink()
    assert spanloom.run(run)["scores"] == json.loads((run / "results.json").read_text())["scores"]
    assert spanloom.load(run / "model").predict("old fox") is not None and (run / name).stat().st_size > 100


def test_a_finished_run_rescores_changed_test_rows_and_tolerates_missing_data(recipe, tmp_path, log_text):
    test = write_csv(tmp_path / "test.csv", ["text", "kind"], sentences(9, seed=5))
    spanloom.run(recipe, [f"tasks.kinds.test={test}"], out=tmp_path / "run")
    write_csv(test, ["text", "kind"], sentences(4, seed=5))
    assert spanloom.run(tmp_path / "run")["scores"][-1]["examples"] == 4
    test.unlink()
    assert spanloom.run(tmp_path / "run")["scores"][-1]["examples"] == 4 and "could not be checked" in log_text()


def test_weights_that_overflow_are_never_saved(recipe, tmp_path):
    with pytest.raises(SpanloomError, match="makes the weights overflow"):
        spanloom.run(recipe, ["train.learning_rate=1e39", "train.steps=1"], out=tmp_path / "run")
    assert not list(tmp_path.glob("run/checkpoints/*"))


def test_eval_ignores_no_override_and_overwrites_no_other_model(recipe, tiny_model, tmp_path, log_text):
    for override in ("evaluate.limit=3", "model=x", "train.steps=5", "tokenizer.add=é"):
        with pytest.raises(InputError, match="has no effect on `eval`"):
            spanloom.evaluate(tiny_model, "kinds", [override], recipe=recipe)
    spanloom.evaluate(tiny_model, "kinds", ["tasks.squad.input_length=9"], recipe=recipe, out=tmp_path / "out")
    assert "a task that is not scored" in log_text()
    with pytest.raises(InputError, match="another model"):
        spanloom.evaluate(write_tiny_model(tmp_path / "other", TINY, seed=1), recipe=recipe, out=tmp_path / "out")


def test_overrides_keep_what_they_do_not_name():
    def overridden_model(section):
        return load_recipe({"model": section}, ["model=other/name"])[0].as_written()["model"]

    assert overridden_model({"from": "a/b", "dropout_rate": 0.3}) == {"from": "other/name", "dropout_rate": 0.3}
    assert overridden_model({"preset": "t5-small", "d_ff": 8, "dropout_rate": 0}) == {
        "from": "other/name",
        "dropout_rate": 0,
    }
    recipe, _ = load_recipe({"mixtures": {"m": {"rates": {"squad": 1, "dpr": 2}}}}, ["mixtures.m.rates=equal"])
    mixture = recipe.mixtures["m"]
    assert (mixture.tasks, mixture.rates) == (["squad", "dpr"], "equal")


def test_a_table_on_standard_input_is_read_as_a_table(run, tmp_path):
    lines = spanloom.load(run).predict_file(TextFile(tmp_path / "standard input", content=b"id,text\n1,old fox\n"))[1]
    assert next(lines) == "id,text,prediction"


def test_keeping_every_checkpoint_saves_no_more_of_them(recipe, tmp_path):
    spanloom.run(recipe, ["train.steps=4", "checkpoints={every: 2, keep: {last: 1, every: 1}}"], out=tmp_path / "run")
    assert sorted(path.name for path in (tmp_path / "run/checkpoints").iterdir()) == ["2", "4"]
