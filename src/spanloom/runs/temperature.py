"""Finds the temperature that calibrates a model. It is fitted after the model's checkpoint is written."""

from collections.abc import Mapping
from typing import Any

from spanloom.runs.folder import RunFolder
from spanloom.runs.provenance import Provenance


def with_temperature(provenance: Provenance, calibration: Mapping[str, Any] | None) -> Provenance:
    return provenance.model_copy(update={"temperature": calibration["temperature"]}) if calibration else provenance


def with_run_temperature(provenance: Provenance, run: RunFolder | None) -> Provenance:
    """Add the temperature in the run's results, if the model is the checkpoint that they are of."""
    results = run.read_results() if run else None
    is_selected = results and results["best_step"] == provenance.step
    return with_temperature(provenance, results.get("calibration") if results and is_selected else None)
