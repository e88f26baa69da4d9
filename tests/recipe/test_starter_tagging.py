"""Tests of the starter recipe for a CoNLL file."""

import spanloom
from spanloom.readers.rows import TableFormat
from spanloom.recipe.starter import starter_recipe
from tests.sample_runs import write_tasks


def test_init_writes_a_working_recipe_for_tagging(tiny_bert, tmp_path):
    tasks = write_tasks(tmp_path)
    (tmp_path / "r.yaml").write_text(starter_recipe(tasks["tags"]["train"], tmp_path, None, TableFormat()))
    results = spanloom.run(tmp_path / "r.yaml", {"model": tiny_bert, "train.steps": 1}, out=tmp_path / "run")
    assert results["scores"][0]["metric"] == "entity_f1"
