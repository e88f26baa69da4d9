"""A change to the code must not change a loss, a prediction or a score of release 0.1.0."""

import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

import spanloom
from tests.compatibility import pinned_runs
from tests.compatibility.pinned_runs import HALFWAY, KERNELS, RUNS, STEPS, json_lines, outcome, predictions
from tests.conftest import require_program
from tests.helpers import sentences, weights_bytes, write_csv

ROOT = Path(__file__).parents[2]
PINNED = json.loads((ROOT / "tests/fixtures/pinned-0.1.0.json").read_text())
RELEASE = "14a4f4d"


@pytest.fixture(params=KERNELS)
def path(request, monkeypatch):
    """Run on the C kernels, or without them. The two draw different dropout masks."""
    if request.param == "kernels":
        require_program("gcc")
    monkeypatch.setenv("SPANLOOM_KERNELS", KERNELS[request.param])
    return request.param


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pinned")
    pinned_runs.write_data(folder)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_losses_scores_and_predictions_are_those_of_the_release(name, path, inputs, tmp_path):
    spanloom.run(pinned_runs.recipe_for(name, inputs), out=tmp_path)
    if path == "kernels" and not json.loads((tmp_path / "run.json").read_text())["hardware"]["kernels"]:
        pytest.skip("needs an x86 processor under Linux")
    actual = outcome(name, tmp_path)
    expected = PINNED[f"{name} {path}"]
    assert actual.keys() == expected.keys()
    assert actual.get("outputs") == expected.get("outputs")
    assert actual["losses"] == pytest.approx(expected["losses"], rel=1e-4)  # The last bits depend on the processor.
    assert actual["scores"] == pytest.approx(expected["scores"], rel=1e-3)
    assert actual.get("numbers", []) == pytest.approx(expected.get("numbers", []), rel=1e-3)


@pytest.fixture(scope="module")
def released_runs(tmp_path_factory):
    """The pinned runs, trained on this machine by the source of the release. Returns their folder and outcomes."""
    folder = tmp_path_factory.mktemp("release")
    archive = folder / "source.tar"
    if subprocess.run(["git", "archive", "-o", archive, RELEASE, "src"], cwd=ROOT, capture_output=True).returncode:
        pytest.skip(f"needs commit {RELEASE} in the git history")
    with tarfile.open(archive) as source:
        source.extractall(folder, filter="data")
    environment = os.environ | {"PYTHONPATH": str(folder / "src")}
    check = [sys.executable, "-c", "import spanloom; print(spanloom.__file__)"]
    assert subprocess.check_output(check, env=environment, text=True).startswith(str(folder))
    printed = subprocess.check_output([sys.executable, pinned_runs.__file__, folder], env=environment)
    return folder, json.loads(printed)


def exported_files(folder):
    """The content of each file. The order of a JSON object's keys means nothing."""
    return {
        file.name: json.loads(file.read_text()) if file.suffix == ".json" else file.read_bytes()
        for file in folder.iterdir()
        if file.name != "README.md"
    }


def without_intervals(results):
    """The release's intervals were too narrow in some cases, and it did not number its metrics."""
    scores = [
        score | {"value": round(score["value"], 9), "low": 0, "high": 0, "settings": score["settings"] | {"version": 0}}
        for score in results["scores"]
    ]
    return results | {"scores": scores}


def assert_same(actual, expected):
    """Bit for bit, but for probabilities and scores, whose float64 sums are now in another order."""
    for key, value in actual.items():
        assert value == (pytest.approx(expected[key], rel=1e-12) if key in ("numbers", "scores") else expected[key]), (
            key
        )


@pytest.mark.slow
def test_runs_of_the_release_open_resume_to_the_same_bits_predict_and_export(released_runs, monkeypatch, log_text):
    folder, outcomes = released_runs
    for path, switch in KERNELS.items():
        monkeypatch.setenv("SPANLOOM_KERNELS", switch)
        for name in RUNS:
            runs = folder / path / name
            expected = outcomes[f"{name} {path}"]
            results = json.loads((runs / "finished/results.json").read_text())
            reopened = spanloom.run(runs / "finished")
            assert without_intervals(reopened) == without_intervals(results)
            assert_same(predictions(name, runs / "finished"), expected)
            assert exported_files(spanloom.export(runs / "finished", out=runs / "again")) == exported_files(
                runs / "export"
            )

            assert json_lines(runs / "halfway/train.jsonl")[-1]["step"] == HALFWAY
            spanloom.run(runs / "halfway")
            assert_same(outcome(name, runs / "halfway"), expected)
            for part in ("weights", "optimizer"):
                file = f"checkpoints/{STEPS}/{part}/rank-0.safetensors"
                assert (runs / "halfway" / file).read_bytes() == (runs / "finished" / file).read_bytes(), name
    assert log_text().count(f"Resuming from step {HALFWAY} of {STEPS}") == len(KERNELS) * len(RUNS)
    assert "could not be checked" not in log_text()
    assert "not bit for bit" not in log_text()


@pytest.mark.slow
def test_runs_of_the_release_keep_reading_their_files_as_they_did(released_runs, tiny_model, tiny_bert, tmp_path):
    rows = [(f"{text} </s>", kind.title() if n % 4 else kind) for n, (text, kind) in enumerate(sentences(60))]
    rows += [(f"the{' ' * 5000}old fox", "animal</s>")]
    task = {"train": str(write_csv(tmp_path / "rows.csv", ["text", "kind"], rows)), "validation": 0.3}
    task |= {"input": "{text}", "target": "{kind}", "input_length": 32, "allow_unknown": True}
    train = {"steps": 2, "learning_rate": 3e-3}
    sections = {"tasks": {"t": task}, "train": train, "hardware": {"precision": "fp32"}}
    recipes = [{"model": str(model), **sections} for model in (tiny_model, tiny_bert)]
    script = f"""import spanloom
for index, recipe in enumerate({recipes}):
    for steps in (2, 4):
        spanloom.run(recipe, {{"train.steps": steps, "checkpoints.every": 2}}, out=f"{{index}}-{{steps}}")
"""
    environment = os.environ | {"PYTHONPATH": str(released_runs[0] / "src")}
    subprocess.run([sys.executable, "-c", script], env=environment, cwd=tmp_path, check=True)
    for index in range(2):
        for steps in (3, 4):  # The second resume starts from a checkpoint of this version.
            spanloom.run(tmp_path / f"{index}-2", {"train.steps": steps})
        assert weights_bytes(tmp_path / f"{index}-2", 4) == weights_bytes(tmp_path / f"{index}-4", 4)
        (stored,) = json.loads((tmp_path / f"{index}-4/results.json").read_text())["scores"]
        (score,) = spanloom.evaluate(tmp_path / f"{index}-4")["scores"]
        assert (score["value"], score["examples"]) == (stored["value"], stored["examples"]) and not score.get("note")


@pytest.mark.slow
def test_a_bf16_run_of_the_release_resumes_with_nearly_the_same_losses(released_runs, recipe, tmp_path):
    """The kernel that rounds to bf16 is newer than the release, and keeps its results in fp32."""
    script = """import spanloom
for steps in (4, 12):
    spanloom.run("recipe.yaml", {"train.steps": steps, "hardware.precision": "bf16", "log.every": 1}, out=str(steps))
"""
    environment = os.environ | {"PYTHONPATH": str(released_runs[0] / "src")}
    subprocess.run([sys.executable, "-c", script], env=environment, cwd=tmp_path, check=True)
    spanloom.run(tmp_path / "4", {"train.steps": 12})
    resumed, expected = ([line["loss"] for line in json_lines(tmp_path / run / "train.jsonl")] for run in ("4", "12"))
    assert len(resumed) == 12
    assert resumed == pytest.approx(expected, rel=0.03)
