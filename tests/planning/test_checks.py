import re
import shutil
from collections import namedtuple

import pytest

import spanloom
from spanloom.errors import InputError
from spanloom.planning.data_checks import check_overlap, check_task
from spanloom.planning.plan import make_plan
from spanloom.planning.task_data import TaskData
from spanloom.progress import SILENT
from spanloom.recipe.loading import load_recipe
from spanloom.tasks.loading import load_splits
from spanloom.tasks.settings import TaskSettings
from spanloom.tokenization.tokenizer import Tokenizer
from tests.helpers import TINY, write_csv, write_tiny_model

UNWRITABLE_ROWS = [("a", '{"n": 2}'), ("b", "x < y"), ("c", "a\nb"), ("d", "مرحبا")]


@pytest.fixture
def check(tmp_path, t5_small):
    """Return a function that runs the data checks on (input, target) rows."""

    def check(rows, **keys):
        path = write_csv(tmp_path / "rows.csv", ["text", "gold"], rows)
        tokenizer = Tokenizer.load(t5_small)
        settings = TaskSettings(train=str(path), input="{text}", target="{gold}", **keys)
        data = TaskData.encode("t", settings, load_splits("t", settings), TINY, tokenizer)
        check_task("t", data.settings, data.splits, tokenizer)
        check_overlap({"t": data.splits})

    return check


def test_targets_that_cannot_be_written_stop_the_run_with_each_character_and_row(check):
    with pytest.raises(InputError) as error:
        check(UNWRITABLE_ROWS)
    for part in ("4 of 4 targets", "'{' '}' (rows.csv, line 2)", "'<' (rows.csv, line 3)", r"'\n' (rows.csv, line 4)"):
        assert part in str(error.value)
    assert "'م' 'ر' 'ح' 'ب' 'ا' (rows.csv, line 6)" in str(error.value) and "allow_unknown=true" in str(error.value)


def test_unwritable_targets_only_warn_if_they_are_few_or_allowed(check, log_text):
    check(UNWRITABLE_ROWS, allow_unknown=True)
    check([("a", "x < y")] + [("b", "fine")] * 99)
    assert "4 of 4 targets (100%) can't be written" in log_text()
    assert "1 of 100 targets (1%) can't be written" in log_text()


def test_inputs_that_are_cut_unreadable_or_seen_in_training_are_reported(check, log_text, tmp_path):
    rows = [("cat " * 40, "x"), ("a {b}", "x"), ("", "x")]
    check(rows, input_length=32, test=str(write_csv(tmp_path / "test.csv", ["text", "gold"], [("A {B}", "x")])))
    assert "1 of 3 inputs (33.3%) are cut to 32 tokens" in log_text() and "tasks.t.input_length=41" in log_text()
    unknown = "1 of 3 inputs (33.3%) contain characters that the vocabulary lacks, which become <unk>: '{' '}'"
    assert unknown in log_text()
    assert "'text' is empty in 1 of 3 rows" in log_text()
    assert "t, test: 1 of 1 inputs (100%) occur in train too" in log_text()


def test_truncation_keeps_the_question_and_counts_lost_answers(tmp_path, t5_small, log_text):
    rows = [
        ("cat " * 100 + "Paris", "where", "Paris"),
        ("Rome " + "cat " * 100, "where", "Rome"),
        ("Oslo", "where", "Oslo"),
    ]
    path = write_csv(tmp_path / "qa.csv", ["passage", "question", "gold"], rows)
    tokenizer = Tokenizer.load(t5_small)
    keys = {"input": "{passage} question: {question}", "truncate": "passage", "input_length": 32}
    settings = TaskSettings(train=str(path), target="{gold}", **keys)
    data = TaskData.encode("t", settings, load_splits("t", settings), TINY, tokenizer)
    check_task("t", data.settings, data.splits, tokenizer)
    assert tokenizer.decode([data.splits["train"].examples[0].input])[0].endswith("cat question: where")
    assert "2 of 3 inputs (66.7%) are cut" in log_text() and "1 of 3 inputs (33.3%) lose their answer" in log_text()


def test_rows_read_kept_and_dropped_are_counted(check, log_text):
    check([("a", "0"), ("b", "1"), ("c", "2"), ("d", "-1"), ("e", "-")], labels=["x", "y", "z"])
    assert "3 rows of 5 read, 2 dropped without a label" in log_text()


def test_a_correlation_needs_numbers(check):
    with pytest.raises(InputError, match="line 3 has 'high'"):
        check([("a", "1.0"), ("b", "high")], metrics=["pearson_corrcoef"])


def test_clean_data_gives_no_warning(check, caplog):
    check([("Grüße, Köln!", "a fine day."), ("b", "007")])
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


def test_a_tokenizer_larger_than_the_model_is_refused(recipe, tmp_path):
    small = write_tiny_model(tmp_path / "small", TINY.changed(vocab_size=50))
    with pytest.raises(InputError, match="embedding has only 50 rows"):
        spanloom.run(recipe, {"model": small}, out=tmp_path / "run")


def test_an_unusual_learning_rate_warns(recipe, tmp_path, log_text):
    spanloom.run(recipe, ["train.learning_rate=1e-6"], out=tmp_path / "run")
    assert "A learning rate of 1e-06 is far from the 0.001" in log_text()


def test_too_little_disk_is_found_before_step_1(recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: namedtuple("Usage", "free")(10**5))
    with pytest.raises(InputError, match=r"need 0\.00\d+ GB, .* has 0\.0001 GB free"):
        spanloom.run(recipe, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_labels_that_are_shifted_by_minus_one_are_noticed(check, log_text):
    check([("a", "-1"), ("b", "0"), ("c", "1")], labels=["bad", "fair", "good"])
    assert "no row has the label 'good'. If -1 is a label" in log_text()


def test_line_breaks_count_as_unwritable_and_explanations_must_exist(check):
    with pytest.raises(InputError, match=r"The vocabulary lacks '\\n'"):
        check([("a", "one\ntwo")])
    with pytest.raises(InputError, match="no row of train has one"):
        check([("", "x")], explanation="{text}")


def test_special_tokens_in_cells_are_named_as_the_cause(check, log_text):
    check([("was <s>10</s>", "<pad> ten</s>"), ("b", "two")])
    assert "1 of 2 inputs (50%) hold text that the model reads as a special token: '</s>'" in log_text()
    assert "These are special tokens, as in another tool's raw output: '<pad>' '</s>'" in log_text()
    assert "tokenizer.add" not in log_text()


def test_the_advice_for_each_lost_character_is_true(tmp_path, t5_small, log_text):
    path = write_csv(tmp_path / "rows.csv", ["text", "gold"], [("a", "3 m² … or ½ {of} 6")])
    settings = TaskSettings(train=str(path), input="{text}", target="{gold}")
    splits = load_splits("t", settings)

    def check(tokenizer):
        data = TaskData.encode("t", settings, splits, TINY, tokenizer)
        data.check(tokenizer)

    tokenizer = Tokenizer.load(t5_small)
    with pytest.raises(InputError, match=r"lacks '½' '\{' '\}' .*tokenizer.add=missing.* rewrites '²' '…' '½' "):
        check(tokenizer)
    check(tokenizer.extended(tokenizer.missing_characters(splits["train"].characters)))
    assert "rewrites '²' '…' '½'" in log_text() and "count as errors" in log_text() and "add=" not in log_text()


@pytest.mark.parametrize(("words", "input_length"), [(20, 8), (300, 8), (300, None)])
def test_the_advised_input_length_is_one_that_the_model_accepts(tmp_path, tiny_bert, log_text, words, input_length):
    path = write_csv(tmp_path / "rows.csv", ["text", "gold"], [("fox " * words, "a"), ("saw", "b")])
    task = {"train": str(path), "input": "{text}", "target": "{gold}", "input_length": input_length}
    recipe = {
        "model": tiny_bert,
        "tasks": {"t": {key: value for key, value in task.items() if value}},
        "train": {"steps": 1},
    }
    make_plan(load_recipe(recipe)[0], None, {}, None, SILENT).check()
    hints = re.findall(r"tasks\.t\.input_length=\d+", log_text())
    assert len(hints) == bool(input_length)
    make_plan(load_recipe(recipe, hints)[0], None, {}, None, SILENT).check()
    assert log_text().count("This model can take no more") == (words == 300) * (2 - len(hints))
