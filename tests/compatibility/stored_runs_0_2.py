"""Wrote tests/fixtures/release-0.2.0: a run for each thing that this release was the first to store.

python -m tests.compatibility.stored_runs_0_2 FOLDER
"""

import json
import os
import shutil
import sys
from pathlib import Path

import spanloom
from tests.helpers import json_lines, sentences, write_files

ROW = {"text": "the old tiger is here", "kind": "animal"}
STEPS = 4
MORE_STEPS = {"train.steps": STEPS + 2}
TASK = {"train": "rows.jsonl", "validation": 0.25, "input": "{text}", "target": "{kind}", "input_length": 24}
RUNS = {  # name: (the keys that it adds to the task, and to the recipe)
    "lora": ({}, {"model": {"from": "base", "lora": 2}}),
    "folds": ({"validation": None}, {"folds": 2}),
    "entities": ({"target": "{entities}", "predicts": "entities"}, {}),
    "span": ({"input": ["{kind}", "{text}"], "target": "{answers}", "predicts": "span"}, {}),
}


def predictions(model, name):
    """Return what the model of the run `name` says of ROW, and for folds its calibrated probabilities."""
    predictor = spanloom.load(model)
    return [predictor.predict(ROW), predictor.probabilities(ROW, calibrated=True) if name == "folds" else None]


def later_losses(run, overrides):
    spanloom.run(run, MORE_STEPS | overrides)
    return [line["loss"] for line in json_lines(Path(run, "train.jsonl"))]


def write_runs():
    rows = []
    for text, kind in sentences(24):
        first_word = text.split()[0]
        rows.append({"text": text, "kind": kind, "entities": [[0, len(first_word), kind]], "answers": [first_word]})
    write_files(Path(), {"rows.jsonl": rows})
    common = {
        "train": {"steps": STEPS, "batch_size": 4, "learning_rate": 1e-2},
        "checkpoints": {"every": STEPS},
        "log": {"every": 1},
        "hardware": {"device": "cpu", "precision": "fp32"},
    }
    spanloom.export(Path(__file__).parents[1] / "fixtures/format-1/bert/checkpoints/3", out="base")
    expected = {}
    for name, (task, sections) in RUNS.items():
        results = spanloom.run({"model": "base", "tasks": {"task": TASK | task}} | common | sections, out=name)
        Path(name, "report.html").unlink()
        shutil.copytree(name, "scratch")
        losses = later_losses("scratch", {})
        shutil.rmtree("scratch")
        expected[name] = {"scores": results["scores"], "predictions": predictions(name, name), "losses": losses}
    Path("expected.json").write_text(json.dumps(expected, indent=1))


if __name__ == "__main__":
    os.environ["SPANLOOM_KERNELS"] = "0"  # Then the dropout masks are the same on every machine.
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    write_runs()
