"""`init` on files of entities and of answers."""

import json

import pytest

from spanloom.errors import InputError
from spanloom.models import released
from tests.readers.test_annotations import EXPORTS, TEXT
from tests.starter.test_init import squad


@pytest.mark.parametrize("tool", EXPORTS)
def test_exports_of_annotation_tools_are_taken_for_entities(init, tool):
    row, text, target = EXPORTS[tool]
    starter = init("a.json", "[" + ",".join(json.dumps(row).replace(TEXT, f"{TEXT} {n}") for n in range(30)) + "]")
    task = starter.task
    assert (task.predicts, task.input, task.target) == ("entities", f"{{{text}}}", f"{{{target}}}")
    assert task.where == ({"answer": ["accept"]} if tool == "Prodigy" else None)
    assert {target for _, target in starter.records} == {'[[9, 13, "LOC", "Lyon"]]'}


def test_questions_get_an_encoder_and_keep_those_without_an_answer(init):
    starter = init("qa.json", squad(impossible=True))
    task = starter.task
    assert (task.predicts, task.input, task.target) == ("span", ["{question}", "{context}"], "{answers}")
    assert (starter.recipe.model.source, task.group_by) == (released.ENGLISH_ENCODER, "context")
    assert sum(target == "unanswerable" for _, target in starter.records) == 30
    assert max(len(record.references) for record in starter.folds[0].held_out) == 2
    with pytest.raises(InputError, match="holds an answer, so --predicts can't be entities"):
        init("qa.json", squad(), "--predicts", "entities")
