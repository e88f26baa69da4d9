"""Finds the thresholds that were tuned for a model, for no answer or for labels. They are not in its checkpoint."""

from collections.abc import Iterable, Mapping
from typing import Any

from spanloom.runs.folder import RunFolder
from spanloom.runs.provenance import Provenance
from spanloom.runs.scores import ScoreFiles

THRESHOLD = "no_answer_threshold"  # the key in a task, and in a score
TUNED_KEYS = (THRESHOLD, "label_thresholds")


def with_thresholds(provenance: Provenance, scores: Iterable[Mapping[str, Any]]) -> Provenance:
    """Add the thresholds in the model's validation scores, which are entries of results.json, to its prompts."""
    tasks = dict(provenance.tasks)
    for score in scores:
        is_own = score["split"] == "validation" and score["step"] == provenance.step and score["task"] in tasks
        if is_own and (thresholds := {key: score[key] for key in TUNED_KEYS if key in score}):
            task = tasks[score["task"]]
            prompt = task.prompt.model_copy(update=thresholds)
            tasks[score["task"]] = task.model_copy(update={"prompt": prompt})
    return provenance.model_copy(update={"tasks": tasks})


def with_run_thresholds(provenance: Provenance, run: RunFolder | None) -> Provenance:
    """Like `with_thresholds`, with the scores that the model's run holds."""
    prompts = [task.prompt for task in provenance.tasks.values()]
    if run is None or not any(prompt.output.may_abstain or prompt.output.target_is_list for prompt in prompts):
        return provenance
    scores = (ScoreFiles(run.path).read_score(task, "validation", provenance.step) for task in provenance.tasks)
    results = run.read_results()
    entries = [entry for score in scores if score for entry in score.entries()]
    return with_thresholds(provenance, [*(results["scores"] if results else ()), *entries])
