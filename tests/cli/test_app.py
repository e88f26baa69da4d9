"""Tests of the command line, each run as a real process."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.helpers import write_files
from tests.surface import commands

COMMAND = [sys.executable, "-m", "spanloom"]


def spanloom(*arguments, **options):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, **options)


def test_help_imports_no_torch():
    command = [sys.executable, "-X", "importtime", *COMMAND[1:], "--help"]
    result = subprocess.run(command, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0 and "predict" in result.stdout
    assert "typer" in imported and not imported & {"torch", "numpy", "pydantic"}


def test_every_command_and_parameter_has_help_text():
    for name, command in commands():
        assert command.help, name
        assert [parameter.name for parameter in command.params if not parameter.help] == [], name


@pytest.mark.slow
def test_run_eval_export_and_predict(recipe, tmp_path):
    run = tmp_path / "run"
    result = spanloom("run", recipe, "train.steps=60", "--out", run, "--json", "checkpoints.every=30")
    assert json.loads(result.stdout) == json.loads((run / "results.json").read_text())
    assert "tokens/s" in result.stderr and "left" in result.stderr and "adafactor at 0.005" in result.stderr

    repeated = spanloom("run", run)
    assert (
        "95% interval" in repeated.stdout
        and str(run / "model") in repeated.stdout
        and "tokens/s" not in repeated.stderr
    )

    result = spanloom("eval", run, "kinds", "tasks.kinds.metrics=[f1_macro]", "--split", "test", "--limit", 5, "--json")
    scores = json.loads(result.stdout)["scores"]
    assert [(score["metric"], score["split"], score["examples"]) for score in scores] == [("f1_macro", "test", 5)]

    exported = tmp_path / "export"
    assert spanloom("export", run, "--checkpoint", "last", "--out", exported).stdout == f"{exported}\n"
    lines = spanloom("predict", exported, input="old fox\n\nbig pear\n").stdout.splitlines()
    assert len(lines) == 3 and lines[1] == "" and {lines[0], lines[2]} <= {"animal", "fruit", "tool"}


@pytest.mark.parametrize(
    ("old", "new", "expected_messages"),
    [
        ("batch_size", "batchsize", ["recipe.yaml, line 11", "Did you mean 'batch_size'?"]),
        ("rows.csv", "row.csv", ["recipe.yaml, line 4", "There is no file", "Did you mean 'rows.csv'?"]),
        ("{text}", "{txt}", ["recipe.yaml, line 4", "rows.csv, line 1", "no column 'txt'", "Did you mean 'text'?"]),
        ("model: /", "model: ./gpt #", ["recipe.yaml, line 1", "'gpt2' is not supported", "google-t5/t5-small"]),
    ],
)
@pytest.mark.slow
def test_bad_input_exits_2_with_its_location_and_a_suggestion(recipe, tmp_path, old, new, expected_messages):
    (tmp_path / "gpt").mkdir()
    (tmp_path / "gpt" / "config.json").write_text('{"model_type": "gpt2"}')
    recipe.write_text(recipe.read_text().replace(old, new))
    result = spanloom("run", recipe, "--out", tmp_path / "run")
    assert (result.returncode, result.stdout) == (2, "")
    assert all(message in result.stderr for message in expected_messages), result.stderr
    assert "Traceback" not in result.stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_model_that_cannot_be_fetched_exits_2(tmp_path):
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    result = spanloom("predict", "google-t5/t5-small", input="x", env=offline)
    assert result.returncode == 2 and "the hub can't be reached" in result.stderr


@pytest.mark.slow
def test_a_terminal_gets_a_bar_and_ctrl_c_exits_75(recipe, tmp_path):
    reader_fd, terminal_fd = pty.openpty()
    arguments = ["run", recipe, "train.steps=20000", "checkpoints.every=20000", "--out", tmp_path / "run"]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    child = subprocess.Popen([*COMMAND, *map(str, arguments)], stderr=terminal_fd, env=environment)
    os.close(terminal_fd)
    screen = b""
    interrupted = False
    with suppress(OSError):  # Reading fails once the child has exited.
        while chunk := os.read(reader_fd, 4096):
            screen += chunk
            if b"tokens/s" in screen and not interrupted:
                child.send_signal(signal.SIGINT)
                interrupted = True
    os.close(reader_fd)
    assert child.wait() == 75
    assert "━".encode() in screen and b"left" in screen and b"The same command resumes" in screen
    assert len(list(Path(tmp_path, "run", "checkpoints").iterdir())) == 1


@pytest.mark.slow
def test_tasks_recipes_data_and_init(recipe, data, tmp_path):
    write_files(data, {"superglue/RTE/val.jsonl": [{"premise": "P\x1b[2J", "hypothesis": "H", "label": "entailment"}]})
    assert re.search(r"superglue/rte +\(train\) validation \(test\) +accuracy", spanloom("tasks").stdout)
    description = spanloom("tasks", "super_glue_rte_v102").stdout
    assert (
        "rte hypothesis: {hypothesis}" in description
        and "validation: 1 rows" in description
        and "RTE.zip" in description
    )
    assert "premise: P\\x1b[2J" in description
    # Each listing is wrapped in a JSON object, which can gain fields later, unlike a list.
    for command in (["recipes"], ["data", "list"], ["jobs", "list"]):
        assert list(json.loads(spanloom(*command, "--json").stdout)) == command[:1]
    assert json.loads(spanloom("tasks", "kinds", "--recipe", recipe, "--json").stdout)["splits"]["test"]["rows"] == 15

    assert "circa-mixture" in spanloom("recipes").stdout and "t5-large" in spanloom("recipes", "circa-mixture").stdout
    assert "val.jsonl" in spanloom("data", "get", "superglue/rte", "--split", "validation").stdout
    result = spanloom("data", "get", "squad")
    assert result.returncode == 2 and f"{data}/squad/train-v1.1.json" in result.stderr and "dev-v1.1" in result.stderr

    assert spanloom("init", "rows.csv", "--out", "new.yaml", cwd=tmp_path).stdout == (tmp_path / "new.yaml").read_text()
    original = recipe.read_text()
    result = spanloom("init", "rows.csv", cwd=tmp_path)
    assert result.returncode == 2 and "exists already" in result.stderr and recipe.read_text() == original
