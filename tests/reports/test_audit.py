"""`audit`, on a run whose file has some wrong labels, conflicting duplicates, formulas and markup."""

import csv
import io
import json
import shutil

import openpyxl
import pytest
from typer.testing import CliRunner

import spanloom
from spanloom.cli.app import app
from spanloom.errors import InputError
from tests.helpers import FILLER, snapshot, write_csv
from tests.reports.conftest import ARABIC, MARKUP

WORDS = {"fox": "animal", "pear": "fruit", "saw": "tool"}
CLEAN = [(f"{a} {word} {b}", kind) for a in FILLER[:8] for b in FILLER[4:] for word, kind in WORDS.items()]
FLIPPED = {7: "fruit", 50: "tool", 120: "animal", 151: "tool"}  # by row
FORMULA = '=HYPERLINK("x")\x1b[31m'
TRAIN = {"steps": 50, "batch_size": 16, "learning_rate": 3e-3}
QUICK = {"checkpoints.every": 50, "hardware.precision": "fp32"}


@pytest.fixture(scope="module")
def run(tmp_path_factory, tiny_bert):
    folder = tmp_path_factory.mktemp("audit")
    rows = [(text, FLIPPED.get(number, kind), FORMULA) for number, (text, kind) in enumerate(CLEAN, 1)]
    rows += [(f"{CLEAN[0][0].upper()} ", "tool", "two\nlines"), (MARKUP, "tool", ARABIC), (MARKUP, "fruit", "-1")]
    task = {"train": write_csv(folder / "rows.csv", ["text", "kind", "score"], rows), "input": "{text}"}
    recipe = {"model": tiny_bert, "tasks": {"kinds": task | {"target": "{kind}"}}, "train": TRAIN}
    spanloom.run(recipe | {"folds": {"k": 3, "repeats": 2}}, QUICK, out=folder / "run")
    return folder / "run"


def test_the_flipped_rows_are_listed_with_their_true_labels_worst_first(run):
    audit = spanloom.audit(run)
    assert audit["columns"] == ["row", "given", "suggested", "score", "text", "kind", "score_column", "reason"]
    scores = [row["score"] for row in audit["rows"]]
    assert scores == sorted(scores, reverse=True) and len(scores) <= 10
    listed = {row["row"]: row for row in audit["rows"]}
    for number, given in FLIPPED.items():
        assert (listed[number]["text"], listed[number]["suggested"]) == CLEAN[number - 1]
        assert listed[number]["given"] == given and listed[number]["score"] > 0.9


def test_the_score_is_the_mean_doubt_over_the_repeats(run):
    lines = map(json.loads, (run / "eval/folds/kinds-000050.jsonl").read_text().splitlines())
    first, second = (line["probabilities"]["fruit"] for line in lines if line["row"] == 7)
    (score,) = (row["score"] for row in spanloom.audit(run)["rows"] if row["row"] == 7)
    assert score == pytest.approx(1 - (first + second) / 2, abs=1e-6)


def test_both_sides_of_a_conflicting_duplicate_are_listed(run):
    reasons = {row["row"]: row["reason"] for row in spanloom.audit(run)["rows"]}
    assert reasons[1] == "the same input has another label in row 193"
    assert reasons[193].endswith("the same input has another label in row 1")
    assert "row 195" in reasons[194] and "row 194" in reasons[195]


def test_csv_and_xlsx_hold_the_same_rows_as_text_and_nothing_else_changes(run, tmp_path):
    before = snapshot(run.parent)
    for name in ("audit.csv", "audit.xlsx") * 2:  # An earlier audit is replaced.
        rows = spanloom.audit(run, out=tmp_path / name)["rows"]
    with (tmp_path / "audit.csv").open(newline="", encoding="utf-8") as file:
        written = list(csv.DictReader(file))
    assert [int(row["row"]) for row in written] == [row["row"] for row in rows]
    assert {row["score_column"] for row in written} == {f"'{FORMULA}", "two\nlines", ARABIC, "-1"}
    header, *cells = openpyxl.load_workbook(tmp_path / "audit.xlsx").active.iter_rows()
    assert [cell.value for cell in header] == list(rows[0])
    assert [[cell.value for cell in row[:5]] for row in cells] == [list(row.values())[:5] for row in rows]
    assert {row[6].data_type for row in cells} == {"s"} and FORMULA[:15] in {row[6].value[:15] for row in cells}
    assert snapshot(run.parent) == before


def test_the_command_prints_csv_or_json(run):
    printed = CliRunner().invoke(app, ["audit", str(run)]).stdout
    document = json.loads(CliRunner().invoke(app, ["audit", str(run), "--json"]).stdout)
    assert document == spanloom.audit(run) and "\x1b" not in printed
    assert [int(row["row"]) for row in csv.DictReader(io.StringIO(printed))] == [row["row"] for row in document["rows"]]


def test_the_report_lists_them_as_text(run):
    page = (run / "report.html").read_text()
    section = page[page.index("Likely label errors") : page.index("Predictions:")]
    assert f"{len(spanloom.audit(run)['rows'])} of 195 training rows may be mislabelled" in section
    assert CLEAN[6][0] in section and "&lt;script&gt;" in section and MARKUP not in page


def test_no_file_of_the_user_is_overwritten(run, tmp_path):
    (tmp_path / "link.csv").symlink_to(run.parent / "rows.csv")
    (tmp_path / "other.csv").write_text("text,kind\n")
    (tmp_path / "other.xlsx").write_text("not a workbook")
    before = snapshot(tmp_path) | snapshot(run.parent)
    problems = {run.parent / "rows.csv": "training rows", "link.csv": "training rows", "audit.txt": r"\.csv or \.xlsx"}
    for name, problem in (problems | dict.fromkeys(["other.csv", "other.xlsx"], "not an earlier audit")).items():
        with pytest.raises(InputError, match=problem):
            spanloom.audit(run, out=tmp_path / name)
    assert snapshot(tmp_path) | snapshot(run.parent) == before


def test_a_run_that_cannot_be_audited_is_told_what_it_needs(run, tmp_path):
    with pytest.raises(InputError, match="is not the folder of a run"):
        spanloom.audit(tmp_path)
    copy = shutil.copytree(run, tmp_path / "run")
    predictions = copy / "eval/folds/kinds-000050.jsonl"
    predictions.write_bytes(predictions.read_bytes()[:5000])
    with pytest.raises(InputError, match="is damaged"):
        spanloom.audit(copy)
    spanloom.run(copy, ["folds=null"])
    with pytest.raises(InputError, match=f"spanloom run {copy} folds=5"):
        spanloom.audit(copy)
    (copy / "results.json").unlink()
    with pytest.raises(InputError, match="has not finished"):
        spanloom.audit(copy)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("predicts", "targets", "wrong"),
    [("labels", ("pet, wild", "food", "-"), "food, pet, wild"), ("number", ("1", "2", "3"), "9")],
)
def test_a_wrong_set_of_labels_or_number_comes_first(tiny_bert, tmp_path, predicts, targets, wrong):
    rows = [(text, wrong if number == 7 else targets[(number - 1) % 3]) for number, (text, _) in enumerate(CLEAN, 1)]
    task = {"train": write_csv(tmp_path / "rows.csv", ["text", "y"], rows), "input": "{text}", "target": "{y}"}
    recipe = {"model": tiny_bert, "tasks": {"task": task | {"predicts": predicts}}, "train": TRAIN, "folds": 2}
    spanloom.run(recipe, QUICK, out=tmp_path / "run")
    first = spanloom.audit(tmp_path / "run")["rows"][0]
    assert (first["row"], first["given"]) == (7, wrong)
    assert first["suggested"] == targets[0] if predicts == "labels" else abs(float(first["suggested"]) - 1) < 0.5
