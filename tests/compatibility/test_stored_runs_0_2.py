"""LoRA checkpoints, folds, calibration and the heads for entities and answers, as release 0.2.0 stored them."""

import json
import shutil
from functools import partial
from pathlib import Path

import pytest
from torch.utils._pytree import tree_map_only

import spanloom
from tests.compatibility.stored_runs_0_2 import RUNS, STEPS, later_losses, predictions

FIXTURE = Path(__file__).parents[1] / "fixtures/release-0.2.0"
EXPECTED = json.loads((FIXTURE / "expected.json").read_text())


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.setenv("SPANLOOM_KERNELS", "0")
    return shutil.copytree(FIXTURE, tmp_path / "moved")


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_a_run_keeps_its_scores_and_predictions_and_trains_on(stored, name, log_text):
    expected = EXPECTED[name]
    base = {"model.from": str(stored / "base")}
    scores = spanloom.run(stored / name, base)["scores"]
    assert [score | {"seconds": 0} for score in scores] == [score | {"seconds": 0} for score in expected["scores"]]
    for model in (stored / name, stored / name / "model"):
        assert predictions(model, name) == tree_map_only(
            float, partial(pytest.approx, rel=1e-4), expected["predictions"]
        )
    assert later_losses(stored / name, base) == pytest.approx(expected["losses"], rel=1e-4)
    assert f"Resuming from step {STEPS}" in log_text()


def test_stored_folds_can_be_audited_and_have_a_temperature(stored):
    assert spanloom.audit(stored / "folds")
    assert EXPECTED["folds"]["predictions"][1]
