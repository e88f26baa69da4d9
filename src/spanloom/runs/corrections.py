"""Corrects the results.json that an earlier version of the metrics wrote, without changing the folder."""

import logging
import math
from typing import Any

from spanloom.runs.averages import AVERAGE, average_entry
from spanloom.runs.folder import RunFolder
from spanloom.runs.rescoring import METRICS_VERSION
from spanloom.runs.results import Results
from spanloom.runs.scores import ScoreFiles

log = logging.getLogger(__name__)


def corrected_results(folder: RunFolder, results: Results) -> Results:
    """Return the results with today's values and intervals, and warn of each value that was stored wrong."""
    entries = _current_entries(folder, results)
    for stored, entry in zip(results["scores"], entries, strict=True):
        if _differ(stored, entry):
            name = "{task}/{metric} ({split})".format(**entry)
            message = "%s: an earlier version stored %s as %.2f. By its predictions it is %.2f, which is used."
            log.warning(message, folder.address, name, stored["value"], entry["value"])
    return results | {"scores": entries}


def has_wrong_scores(folder: RunFolder) -> bool:
    """Return whether results.json holds a value that today's metrics don't give."""
    results = folder.read_results()
    return results is not None and any(map(_differ, results["scores"], _current_entries(folder, results)))


def _differ(stored: dict[str, Any], current: dict[str, Any]) -> bool:
    return not math.isclose(stored["value"], current["value"], abs_tol=1e-9)


def _current_entries(folder: RunFolder, results: Results) -> list[dict[str, Any]]:
    if all(entry["settings"].get("version", 1) >= METRICS_VERSION for entry in results["scores"]):
        return list(results["scores"])
    files = ScoreFiles(folder.path)
    entries = [(entry, _current_entry(files, entry)) for entry in results["scores"]]
    if unchecked := dict.fromkeys(stored["task"] for stored, current in entries if current is None):
        message = "%s: an earlier version stored the scores of %s, and without the predictions they can't be checked."
        log.warning(message, folder.address, ", ".join(unchecked))
    return [current or stored for stored, current in entries]


def _current_entry(files: ScoreFiles, entry: dict[str, Any]) -> dict[str, Any] | None:
    """Return the entry as its score files give it, or None if they are missing."""
    if entry["metric"] == AVERAGE and (groups := entry["settings"].get("tasks")):
        scores = [files.read_score(task, entry["split"], entry["step"]) for group in groups for task in group]
        return average_entry(entry["task"], groups, filter(None, scores))
    score = files.read_score(entry["task"], entry["split"], entry["step"])
    return next((other for other in score.entries() if other["metric"] == entry["metric"]), None) if score else None
