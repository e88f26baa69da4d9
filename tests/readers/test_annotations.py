"""Character spans as annotation tools export them, and their offsets through the cleaning of cells."""

import json
import random

import pytest
import regex

from spanloom.errors import InputError
from spanloom.readers.offsets import CellOffsets
from spanloom.readers.rows import clean_cell
from spanloom.tasks.loading import load_splits
from spanloom.tasks.settings import TaskSettings
from tests.helpers import write_csv

TEXT = "Ann left Lyon."
LABEL_STUDIO = {"start": 9, "end": 13, "text": "Lyon", "labels": ["LOC"]}
RESULTS = [{"type": "labels", "value": LABEL_STUDIO}, {"type": "relation"}, {"value": {"choices": ["ok"]}}]
EXPORTS = {
    "doccano": ({"id": 1, "text": TEXT, "label": [[9, 13, "LOC"]], "Comments": []}, "text", "label"),
    "doccano with relations": (
        {"text": TEXT, "entities": [{"id": 7, "label": "LOC", "start_offset": 9, "end_offset": 13}], "relations": []},
        "text",
        "entities",
    ),
    "Label Studio": (
        {"id": 1, "data": {"text": TEXT}, "annotations": [{"result": [], "was_cancelled": True}, {"result": RESULTS}]},
        "data.text",
        "annotations",
    ),
    "Label Studio, minimal": ({"text": TEXT, "id": 1, "label": [LABEL_STUDIO], "annotator": 1}, "text", "label"),
    "Prodigy": (
        {
            "text": TEXT,
            "tokens": [{"text": "Ann", "start": 0, "end": 3, "id": 0}, {"text": "left", "start": 4, "end": 8, "id": 1}],
            "spans": [{"start": 9, "end": 13, "token_start": 2, "token_end": 2, "label": "LOC"}],
            "answer": "accept",
        },
        "text",
        "spans",
    ),
    "spaCy": ({"text": TEXT, "ents": [{"start": 9, "end": 13, "label": "LOC"}]}, "text", "ents"),
    "spaCy's examples": ([TEXT, {"entities": [[9, 13, "LOC"]]}], "text", "entities"),
}


def read(folder, rows, text="text", target="label", predicts="entities", **keys):
    path = folder / "rows.json"
    path.write_text(json.dumps(rows))
    keys = {"train": str(path), "input": f"{{{text}}}", "target": f"{{{target}}}", "predicts": predicts} | keys
    return load_splits("task", TaskSettings(**keys))["train"]


def covered(record):
    """The text at each entity's offsets."""
    return [record.input.string[start:end] for start, end, *_ in json.loads(record.target)]


@pytest.mark.parametrize("tool", EXPORTS)
def test_each_export_gives_the_same_entity(tool, tmp_path):
    row, text, target = EXPORTS[tool]
    assert json.loads(read(tmp_path, [row], text, target)[0].target) == [[9, 13, "LOC", "Lyon"]]


def test_a_csv_holds_spans_as_text_and_a_row_may_have_none(tmp_path):
    path = write_csv(tmp_path / "a.csv", ["text", "label"], [(f" {TEXT}", "[(10, 14, 'LOC')]"), ("No one.", "")])
    task = TaskSettings(train=str(path), input="{text}", target="{label}", predicts="entities", labels={"LOC": "place"})
    assert [record.target for record in load_splits("task", task)["train"]] == ['[[9, 13, "place", "Lyon"]]', "-"]
    assert read(tmp_path, [EXPORTS["doccano"][0], {"text": "No one."}])[1].target == "-"


def test_offsets_survive_cleaning_in_both_directions():
    pieces = [
        "a",
        " ",
        "\r\n",
        "\r",
        "\xa0",
        "e\u0301",
        "😀",
        "👩\u200d🚒",
        "ا\u0654",
        "بّ\u064e",
        "\u1112\u1161\u11ab",
        "\u0958",
    ]
    generator = random.Random(0)
    for _ in range(300):
        before, inside, after = ("".join(generator.choices(pieces, k=generator.randrange(5))) for _ in range(3))
        entity = f"x{inside}y"
        cell = CellOffsets(before + entity + after)
        start, end = cell.to_cleaned(len(before), len(before + entity))
        assert cell.cleaned[start:end] == clean_cell(entity)
        assert cell.to_original(start, end) == (len(before), len(before + entity))


@pytest.mark.parametrize("encoding", ["utf-32-le", "utf-16-le"])
@pytest.mark.parametrize("text", ["😀 Zoe\u0301 left Lyon today", " 👩\u200d🚒👍🏽 in Lyon", "زارَ 😀😀 Lyon أمس"])
def test_code_points_and_utf16_units_are_told_apart(text, encoding, tmp_path):
    width = len("a".encode(encoding))
    start, end = (len(text[:offset].encode(encoding)) // width for offset in regex.search("Lyon", text).span())
    assert covered(read(tmp_path, [{"text": text, "label": [[start, end, "LOC"]]}])[0]) == ["Lyon"]


def test_the_unit_can_be_stated_where_both_fit(tmp_path):
    rows = [{"text": "😀他去了北京大学", "label": [[5, 7, "LOC"]]}]
    assert covered(read(tmp_path, rows)[0]) == ["京大"]
    assert covered(read(tmp_path, rows, format={"offsets": "utf16"})[0]) == ["北京"]


@pytest.mark.parametrize(
    ("label", "message"),
    [
        ([[9, 99, "LOC"]], "line 1: the LOC entity from 9 to 99 .* has 14 characters"),
        ([[9, 13]], "line 1: .* is not an entity with a start, an end and a type"),
        ("LOC", "line 1: 'LOC' is not a list of entities"),
        ([], "no row has anything in the target"),
    ],
)
def test_a_malformed_span_is_named(label, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read(tmp_path, [{"text": TEXT, "label": label}])


@pytest.mark.parametrize(
    ("cells", "start"),
    [
        ({"answers": {"text": ["12", "in 12"], "answer_start": [21, 18]}}, 18),
        ({"answers": [{"text": "12", "answer_start": 21}]}, 18),
        ({"answers": "{'text': array(['12'], dtype=object), 'answer_start': array([21], dtype=int32)}"}, 18),
        ({"answers": "12", "answer_start": 20}, 18),
        ({"answers": ["12"]}, 11),
    ],
)
def test_an_answer_is_found_where_the_file_says_or_else_as_a_whole_word(cells, start, tmp_path):
    split = read(tmp_path, [{"text": "  2012 cafe\u0301: 12, in 12"} | cells], target="answers", predicts="span")
    ((_, (answer,)),) = split.chunks()
    assert (answer.target, answer.start) == ("12", start)
