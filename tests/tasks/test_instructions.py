"""Built-in tasks as instructions, and the words that stand for labels."""

import shutil

import pytest

import spanloom
from spanloom.errors import InputError
from spanloom.recipe.loading import load_recipe
from spanloom.reports.tables import comparison_table, score_notes
from spanloom.tasks import builtin
from spanloom.tasks.instructions import with_instruction
from spanloom.tasks.settings import TaskSettings
from spanloom.tasks.template import Template
from tests.helpers import json_lines, sentences, write_csv, write_files

TASK = "glue/sst2"


@pytest.fixture
def flan(tiny_model, data, tmp_path):
    rows = "".join(f"{text}\t{int(kind == 'fruit')}\n" for text, kind in sentences(12))
    write_files(data, {f"glue/SST-2/{split}.tsv": f"sentence\tlabel\n{rows}" for split in ("train", "dev")})
    return shutil.copytree(tiny_model, tmp_path / "flan-t5-tiny")


def predictions(folder):
    return json_lines(next(folder.glob("eval/validation/*--*.jsonl")))


def test_every_built_in_task_has_a_valid_instruction():
    names = [name for name in builtin.all_names() if builtin.find_task(name)]
    recipe, _ = load_recipe({}, also=names)
    for name in names:
        task = recipe.tasks[name]
        instructed = TaskSettings(**with_instruction(task).model_dump(exclude_unset=True))
        assert (instructed.scoring == "likelihood") == bool(task.labels and not task.candidate), name
        if not task.dataset.startswith("circa"):
            assert {*Template(instructed.input).fields} == {*Template(task.input).fields}, name
        for word in instructed.words_of_labels if instructed.label_words else ():
            assert word in instructed.input, name


def test_flan_gets_the_instruction_and_the_score_names_it(flan, tiny_model, tmp_path, log_text):
    (score,) = spanloom.evaluate(flan, TASK, out=tmp_path / "flan")["scores"]
    assert (score["settings"]["template"], score["settings"]["scoring"]) == ("instruction", "likelihood")
    assert score_notes([score]) == [f"Scored with instruction templates: {TASK}."]
    assert predictions(tmp_path / "flan")[0]["input"]["inputs_pretokenized"].startswith("Review: ")
    assert "valid label" not in log_text()
    (repeated,) = spanloom.run(tmp_path / "flan/recipe.yaml", out=tmp_path / "again")["scores"]
    assert (repeated["settings"], repeated["value"]) == (score["settings"], score["value"])
    with pytest.raises(InputError, match="has the instruction as"):
        spanloom.evaluate(flan, TASK, [f"tasks.{TASK}.template=prefix"], recipe=tmp_path / "flan/recipe.yaml")

    (chosen,) = spanloom.evaluate(tiny_model, TASK, [f"tasks.{TASK}.template=instruction"])["scores"]
    assert (chosen["settings"], chosen["value"]) == (score["settings"], score["value"])
    (plain,) = spanloom.evaluate(tiny_model, TASK, out=tmp_path / "plain")["scores"]
    assert "template" not in plain["settings"] and "almost no output is a valid label" in log_text()
    comparison = spanloom.compare([tmp_path / "flan", tmp_path / "plain"], baseline="plain")
    assert comparison["scores"][0]["difference"]["value"] == pytest.approx(score["value"])
    assert "Scored with instruction templates: flan." in comparison_table(comparison).notes


@pytest.mark.parametrize("override", ["template=prefix", "input=mine: {sentence}"])
def test_a_users_choice_of_template_is_kept(flan, override):
    (score,) = spanloom.evaluate(flan, TASK, [f"tasks.{TASK}.{override}", f"tasks.{TASK}.target_length=2"])["scores"]
    assert "template" not in score["settings"] and score["settings"]["scoring"] == "generate"


def test_a_fine_tuned_flan_keeps_the_prefix_that_it_learned(flan, tmp_path):
    recipe = {"model": flan, "tasks": {TASK: {"splits": ["train", "validation"], "target_length": 12}}}
    recipe["train"] = {"steps": 1}
    spanloom.run(recipe, out=tmp_path / "flan-t5-run")
    for model in (tmp_path / "flan-t5-run", shutil.copytree(tmp_path / "flan-t5-run/model", tmp_path / "flan-t5-own")):
        assert spanloom.evaluate(model, TASK)["scores"][0]["settings"]["input"] == "sst2 sentence: {sentence}"
    with pytest.raises(InputError, match="has not learned the task"):
        spanloom.run(recipe, [f"tasks.{TASK}.template=instruction"], out=tmp_path / "refused")


def test_label_words_are_scored_in_place_of_the_labels(tiny_model, tiny_bert, tmp_path):
    rows = [(text, "a" if kind == "fruit" else "b") for text, kind in sentences(12)]
    task = {"validation": write_csv(tmp_path / "rows.csv", ["text", "kind"], rows), "scoring": "likelihood"}
    task |= {"input": "{text}", "target": "{kind}"}
    words = {"a": "fruit", "b": "tool"}
    tasks = {"words": {"labels": ["a", "b"], "label_words": words}, "mapped": {"labels": words}}
    for name, keys in tasks.items():
        spanloom.evaluate(tiny_model, recipe={"tasks": {"task": task | keys}}, out=tmp_path / name)
    for line, expected in zip(*(predictions(tmp_path / name) for name in tasks), strict=True):
        assert words[line["prediction"]] == expected["prediction"]
        assert {words[label]: value for label, value in line["probabilities"].items()} == expected["probabilities"]

    for model, keys, message in [
        (tiny_model, {"label_words": {"c": "x"}}, "'c' is not among"),
        (tiny_model, {"label_words": {"a": "b"}}, "the same word"),
        (tiny_model, {"template": "instruction"}, "no built-in instruction"),
        (tiny_bert, {"label_words": words}, "writes none"),
    ]:
        with pytest.raises(InputError, match=message):
            spanloom.evaluate(model, recipe={"tasks": {"task": task | {"labels": ["a", "b"]} | keys}})
