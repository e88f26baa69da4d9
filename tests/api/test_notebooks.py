"""Tables in memory as a recipe's data, and progress and results in a notebook."""

import datasets
import nbclient
import nbformat
import pandas
import polars
import pytest

import spanloom
from spanloom.errors import InputError, Stopped
from tests.helpers import sentences, stop_at, weights_bytes, write_csv
from tests.sample_runs import train_task

ROWS = [{"text": text, "kind": kind} for text, kind in sentences(60)]
TASK = {"validation": 0.2, "input": "{text}", "target": "{kind}"}
SHORT = {"train": {"steps": 4}, "checkpoints": {"every": 2}}


@pytest.mark.slow
def test_a_table_in_memory_trains_like_its_file_and_resumes_without_it(tiny_bert, tmp_path, monkeypatch):
    file = write_csv(tmp_path / "rows.csv", ["text", "kind"], [row.values() for row in ROWS])
    train_task(tiny_bert, TASK | {"train": str(file)}, tmp_path / "file", **SHORT)
    tables = {"list": ROWS, "pandas": pandas.DataFrame(ROWS, range(100, 160)), "polars": polars.DataFrame(ROWS)}
    tables["dataset"] = datasets.Dataset.from_list(ROWS[::-1]).select(range(59, -1, -1))
    tables["parts"] = [pandas.DataFrame(ROWS[:30]), polars.DataFrame(ROWS[30:])]
    for name, table in tables.items():
        with monkeypatch.context() as patch, pytest.raises(Stopped):
            stop_at(patch, 2)
            train_task(tiny_bert, TASK | {"train": table}, tmp_path / name, **SHORT)
        spanloom.run(tmp_path / name)
        assert weights_bytes(tmp_path / name, 4) == weights_bytes(tmp_path / "file", 4)
    scores = spanloom.evaluate(tmp_path / "file", overrides={"tasks.task.test": ROWS[:7]}, split="test")["scores"]
    assert scores[0]["examples"] == 7


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (pandas.DataFrame(columns=["text", "kind"]), "tasks.task.train: the table has no rows"),
        (pandas.DataFrame([["a", "b"]], columns=["text", "text"]), "2 columns named 'text'"),
        (pandas.DataFrame([*ROWS, {"text": "the fox", "kind": None}]), "61"),
    ],
)
def test_a_table_that_cannot_be_trained_on_is_refused(table, message, tiny_bert, tmp_path):
    with pytest.raises(InputError, match=message):
        train_task(tiny_bert, TASK | {"train": table}, tmp_path / "run")


@pytest.mark.slow
def test_a_notebook_shows_progress_and_then_the_results_as_tables(tiny_bert, tmp_path):
    rows = [row | {"kind": f"<b>{row['kind']}"} for row in ROWS]
    recipe = {"model": str(tiny_bert), "tasks": {"task": TASK | {"train": rows}}} | SHORT
    code = f"import spanloom\nspanloom.run({recipe!r}, out={str(tmp_path / 'run')!r})"
    shown = []

    class Client(nbclient.NotebookClient):
        def process_message(self, message, *arguments):
            shown.append(message["content"].get("data", {}).get("text/html", ""))
            return super().process_message(message, *arguments)

    Client(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)])).execute()
    *bars, results = filter(None, shown)
    assert any("<progress" in bar and "train" in bar for bar in bars)
    assert "<table" in results and "accuracy" in results and "&lt;b&gt;fruit" in results and "tfidf" in results
