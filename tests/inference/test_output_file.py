"""Tests of `predict --out`: its formats, what it refuses, and going on after a kill."""

import csv
import datetime
import itertools
import json
import signal
import subprocess
import sys
import time

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import spanloom
from spanloom.errors import InputError
from spanloom.inference import table_writers
from spanloom.inference.rows import RowPredictor
from spanloom.runs.provenance import Provenance
from spanloom.storage.lock import lock_folder
from tests.helpers import json_lines, snapshot, write_csv, write_tiny_model
from tests.inference.test_streaming import TEXTS, sample_files, word_table
from tests.sample_runs import conll_text
from tests.serving.servers import write_model

READERS = {
    ".csv": pd.read_csv,
    ".tsv": lambda path: pd.read_csv(path, sep="\t"),
    ".jsonl": lambda path: pd.DataFrame(json_lines(path)),
    ".parquet": pd.read_parquet,
    ".xlsx": pd.read_excel,
}


@pytest.fixture(scope="module")
def predictor(classifier):
    return spanloom.load(classifier)


@pytest.fixture
def table(tmp_path):
    return write_csv(tmp_path / "in.csv", ["id", "text"], enumerate(TEXTS))


@pytest.fixture
def model_calls(monkeypatch):
    """The number of rows in each call of the model. The call whose index is `stop_at` is interrupted."""

    class Calls(list):
        stop_at = None

    calls = Calls()
    predict = RowPredictor.predict

    def counted(self, rows, *arguments):
        if len(calls) == calls.stop_at:
            calls.stop_at = None
            raise KeyboardInterrupt
        calls.append(len(rows))
        return predict(self, rows, *arguments)

    monkeypatch.setattr(RowPredictor, "predict", counted)
    return calls


@pytest.mark.parametrize(("name", "suffix"), list(itertools.product(sample_files(TEXTS), READERS)))
def test_every_input_can_be_written_in_every_format(predictor, small_chunks, tmp_path, name, suffix):
    texts = [*TEXTS[:4], "", *TEXTS[4:]]
    (tmp_path / name).write_bytes(sample_files(texts)[name])
    out = tmp_path / f"out{suffix}"
    assert predictor.predict_to_file(tmp_path / name, out) == (out, 11, 0)
    frame = READERS[suffix](out)
    assert frame["text"].fillna("").tolist() == texts
    assert frame["prediction"].fillna("").tolist() == predictor.predict(texts)
    expected = [row.get("fruit", float("nan")) for row in predictor.probabilities(texts)]
    assert frame["probability:fruit"].tolist() == pytest.approx(expected, abs=1e-5, nan_ok=True)
    assert name == "a.txt" or frame["id"].astype(int).tolist() == list(range(11))
    assert sorted(path.name for path in tmp_path.iterdir()) == [name, out.name]


def test_values_keep_their_types_where_the_format_has_them(predictor, tmp_path):
    columns = {"text": ["fox", None], "day": [datetime.date(2020, 1, 2), None], "size": pa.array([1.5, 2], "float32")}
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    predictor.predict_to_file(tmp_path / "a.parquet", tmp_path / "b.parquet")
    assert pq.read_table(tmp_path / "b.parquet").select(list(columns)) == pa.table(columns)

    rows = [{"text": "fox", "n": 1, "mixed": 1, "list": [1]}, {"text": "pear", "n": 2.5, "mixed": "a", "id": 2**62}]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    predictor.predict_to_file(tmp_path / "a.jsonl", tmp_path / "c.parquet")
    written = pq.read_table(tmp_path / "c.parquet").to_pydict()
    assert [written[name] for name in ("n", "mixed", "list")] == [[1, 2.5], ["1", "a"], ["[1]", None]]
    assert written["id"] == [None, 2**62]
    predictor.predict_to_file(tmp_path / "a.jsonl", tmp_path / "c.xlsx")
    assert openpyxl.load_workbook(tmp_path / "c.xlsx").active["E3"].value == str(2**62)

    write_csv(tmp_path / "a.csv", ["id", "id", "text"], [["007", "8", "fox"]])
    predictor.predict_to_file(tmp_path / "a.csv", tmp_path / "d.jsonl")
    assert list(json_lines(tmp_path / "d.jsonl")[0].items())[:2] == [("id", "007"), ("id.1", "8")]


def test_text_stays_text_in_a_spreadsheet(predictor, tmp_path):
    texts = ["=1+1", "@SUM(A1)", "#N/A", "007", "bell\a", "_x0041_"]
    (tmp_path / "a.txt").write_text("\n".join(texts))
    predictor.predict_to_file(tmp_path / "a.txt", tmp_path / "a.xlsx")
    cells = [row[0] for row in openpyxl.load_workbook(tmp_path / "a.xlsx").active.iter_rows(2)]
    assert {cell.data_type for cell in cells} == {"s"}
    assert [openpyxl.utils.escape.unescape(cell.value) for cell in cells] == texts
    predictor.predict_to_file(tmp_path / "a.txt", tmp_path / "a.csv")
    rows = list(csv.reader((tmp_path / "a.csv").read_text().splitlines()))
    assert [row[0] for row in rows[1:]] == ["'=1+1", "'@SUM(A1)", *texts[2:]]


def test_tags_and_entities_can_be_written(tagger, tmp_path):
    predictor = spanloom.load(tagger)
    (tmp_path / "words.csv").write_bytes(word_table(TEXTS))
    (tmp_path / "a.conll").write_text(conll_text([(text, "") for text in TEXTS]))
    (tmp_path / "a.txt").write_text("\n".join(TEXTS))
    for suffix, read in READERS.items():
        predictor.predict_to_file(tmp_path / "words.csv", out := tmp_path / f"1{suffix}")
        tags = read(out)["prediction"].fillna("").tolist()  # An empty row ends each sentence but the last.
        assert tags == "  ".join(predictor.predict(TEXTS)).split(" ")
        predictor.predict_to_file(tmp_path / "a.conll", out := tmp_path / f"2{suffix}")
        assert read(out)["prediction"].tolist() == predictor.predict(TEXTS)
        predictor.predict_to_file(tmp_path / "a.txt", out := tmp_path / f"3{suffix}", entities=True)
        entities = [cell if suffix == ".jsonl" else json.loads(cell) for cell in read(out)["prediction"]]
        assert any(entities) and entities == predictor.predict(TEXTS, entities=True)


@pytest.mark.slow
def test_what_a_workbook_cannot_hold_is_refused_before_the_model_runs(predictor, table, model_calls, monkeypatch):
    folder = table.parent
    (folder / "a.txt").write_text("a\n" * 2**20)
    with pytest.raises(InputError, match="more rows than the 1,048,575"):
        predictor.predict_to_file(folder / "a.txt", folder / "out.xlsx")
    (folder / "a.txt").write_text("a\n" + "b" * 32_768)
    with pytest.raises(InputError, match="line 2: a workbook's cell holds at most 32,767"):
        predictor.predict_to_file(folder / "a.txt", folder / "out.xlsx")
    monkeypatch.setattr(table_writers, "XLSX_ROWS", 9)
    with pytest.raises(InputError, match="more rows than the 9"):
        predictor.predict_to_file(table, folder / "out.xlsx")
    assert not model_calls and not list(folder.glob("*out*"))


def test_no_file_is_lost(predictor, table, tmp_path):
    (tmp_path / "link.csv").symlink_to(table)
    (tmp_path / "mine.csv").write_text("precious")
    (tmp_path / "other.csv.unfinished").mkdir()
    (tmp_path / "other.csv.unfinished/notes").write_text("precious")
    before = snapshot(tmp_path)
    for name, overwrite, message in [
        ("in.csv", True, "is the input"),
        ("link.csv", True, "is the input"),
        ("mine.csv", False, "exists already"),
        ("other.csv", True, "is in the way"),
        ("out.doc", False, "ends in one of .csv"),
    ]:
        with pytest.raises(InputError, match=message):
            predictor.predict_to_file(table, tmp_path / name, overwrite=overwrite)
    assert snapshot(tmp_path) == before
    with lock_folder(tmp_path / "busy.csv.unfinished"), pytest.raises(InputError, match="Another process is using"):
        predictor.predict_to_file(table, tmp_path / "busy.csv")
    predictor.predict_to_file(table, tmp_path / "mine.csv", overwrite=True)
    assert (tmp_path / "mine.csv").read_text().splitlines() == list(predictor.predict_file(table)[1])


def test_a_stopped_job_goes_on_and_a_finished_one_does_nothing(predictor, table, small_chunks, model_calls, log_text):
    out = table.with_name("out.csv")
    table.write_text(table.read_text().replace("\n1,", "\n1,broken,"))
    model_calls.stop_at = 2
    with pytest.raises(KeyboardInterrupt):
        predictor.predict_to_file(table, out)
    assert not out.exists()
    with table.with_name("out.csv.unfinished").joinpath("cells.jsonl").open("a") as file:
        file.write('["half a li')
    for _ in range(2):
        assert predictor.predict_to_file(table, out) == (out, 10, 1)
    assert model_calls == [3, 3, 3, 1]
    assert "Going on after row 6" in log_text() and "1 of 10 rows could not be read" in log_text()
    assert out.read_text().splitlines() == list(predictor.predict_file(table)[1])
    out.write_text(out.read_text() + "an edit")
    with pytest.raises(InputError, match="exists already"):
        predictor.predict_to_file(table, out)


@pytest.mark.parametrize("change", ["the input", "the model", "an option"])
def test_a_changed_job_is_refused_or_starts_again(tiny_model, tmp_path, small_chunks, model_calls, change):
    (tmp_path / "a.txt").write_text("\n".join(TEXTS))
    arguments = tmp_path / "a.txt", tmp_path / "out.jsonl"
    model = tiny_model
    options = {"max_tokens": 3, "top_k": 9}
    model_calls.stop_at = 1
    with pytest.raises(KeyboardInterrupt):
        spanloom.load(model).predict_to_file(*arguments, **options)
    if change == "the input":
        (tmp_path / "a.txt").write_text("\n".join(TEXTS[::-1]))
    elif change == "the model":
        model = write_tiny_model(tmp_path / "other", seed=1)
    else:
        options["seed"] = 1
    predictor = spanloom.load(model)
    with pytest.raises(InputError, match=f"holds 3 predictions, and since then there is a change in {change}\\."):
        predictor.predict_to_file(*arguments, **options)
    predictor.predict_to_file(*arguments, overwrite=True, **options)
    rows = json_lines(tmp_path / "out.jsonl")
    assert [row["prediction"] for row in rows] == predictor.predict([row["input"] for row in rows], **options)


def test_an_input_that_changes_during_the_job_is_an_error(classifier, table, small_chunks):
    class Appender(spanloom.Progress):
        def bar(self, *arguments):
            table.write_text(table.read_text() + "10,fox\n")
            return super().bar(*arguments)

    with pytest.raises(InputError, match="was changed while it was being read"):
        spanloom.load(classifier, progress=Appender()).predict_to_file(table, table.with_name("out.csv"))
    assert [path.name for path in table.parent.iterdir()] == ["in.csv"]


KILLED_AT_EACH_STEP = """
import itertools, os, signal, sys
from pathlib import Path

import torch
import spanloom
from spanloom.inference import file_job

torch.set_num_threads(1)
file_job.ENCODER_CHUNK = file_job.ENCODER_CHUNK._replace(rows=4)
model, table = sys.argv[1:]
predictor = spanloom.load(model)
predictor.predict("fox")
for step in itertools.count(1):
    out = Path(table).parent / str(step) / "out.csv"
    if not (child := os.fork()):
        steps = itertools.count(1)
        def kill_at_step(event, arguments):
            is_change = event in ("open", "os.rename", "os.remove", "os.mkdir", "os.rmdir", "shutil.rmtree")
            if is_change and str(out.parent) in str(arguments[0]) and next(steps) == step:
                os.kill(os.getpid(), signal.SIGKILL)
        sys.addaudithook(kill_at_step)
        predictor.predict_to_file(table, out)
        os._exit(0)
    status = os.waitpid(child, 0)[1]
    predictor.predict_to_file(table, out)
    if status != signal.SIGKILL:
        sys.exit(status and 1)
"""


@pytest.mark.slow
def test_a_kill_before_any_operation_on_a_file_loses_nothing(classifier, table):
    subprocess.run([sys.executable, "-c", KILLED_AT_EACH_STEP, classifier, table], check=True)
    folders = [path for path in table.parent.iterdir() if path.is_dir()]
    assert len(folders) > 20 and all(list(folder.iterdir()) == [folder / "out.csv"] for folder in folders)
    (content,) = {(folder / "out.csv").read_text() for folder in folders}
    assert len(content.splitlines()) == 11


@pytest.mark.slow
def test_the_command_goes_on_after_a_kill_even_from_standard_input(classifier, predictor, tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(TEXTS * 3000))
    out = tmp_path / "out.parquet"
    command = [sys.executable, "-m", "spanloom", "predict", classifier, "--out", out, "--json"]
    with (tmp_path / "a.txt").open() as stdin, subprocess.Popen(command, stdin=stdin) as process:
        while process.poll() is None and not (tmp_path / "out.parquet.unfinished/state.json").exists():
            time.sleep(0.005)
        process.kill()
    assert process.returncode == -signal.SIGKILL and not out.exists()
    result = subprocess.run(command, input="\n".join(TEXTS * 3000), capture_output=True, text=True)
    assert "Going on after row" in result.stderr
    assert json.loads(result.stdout) == {"path": str(out), "rows": 30_000, "unreadable": 0}
    assert pq.read_table(out)["prediction"].to_pylist() == predictor.predict(TEXTS) * 3000


def test_another_task_with_the_same_template_is_another_job(tiny_bert, tmp_path):
    model = write_model(tmp_path / "model", tiny_bert, "tags", ["A", "B", "X", "Y"], "{words}")
    task = Provenance.read(model).tasks["task"]
    tasks = {labels: task.model_copy(update={"labels": list(labels)}) for labels in ("AB", "XY")}
    Provenance(step=1, tasks=tasks).write(model)
    (tmp_path / "in.txt").write_text("fox\n")
    for name in tasks:
        spanloom.load(model, task=name).predict_to_file(tmp_path / "in.txt", tmp_path / "out.csv", overwrite=True)
        assert (tmp_path / "out.csv").read_text().strip()[-1] in name


def test_a_table_of_words_keeps_the_empty_rows_between_sentences(tagger, tmp_path):
    (tmp_path / "in.csv").write_text("words,n\nthe,1\nold,2\nfox,3\n\na,4\nbig,5\npear,6\n")
    spanloom.load(tagger).predict_to_file(tmp_path / "in.csv", tmp_path / "out.csv")
    words = [line.split(",")[0] for line in (tmp_path / "out.csv").read_text().splitlines()]
    assert words == ["words", "the", "old", "fox", "", "a", "big", "pear"]


def test_a_tsv_without_quoting_gets_none(classifier, tmp_path):
    (tmp_path / "in.tsv").write_text('id\ttext\n1\t"old" fox said "hi\n')
    spanloom.load(classifier).predict_to_file(tmp_path / "in.tsv", tmp_path / "out.tsv")
    assert (tmp_path / "out.tsv").read_text().splitlines()[1].startswith('1\t"old" fox said "hi\t')
