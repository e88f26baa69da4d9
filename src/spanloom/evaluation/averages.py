"""Lists scores together with the averages of the mixtures that they complete."""

from collections.abc import Mapping, Sequence
from typing import Any

from spanloom.runs.averages import AVERAGE as AVERAGE
from spanloom.runs.averages import average_entry
from spanloom.runs.scores import Score
from spanloom.tasks.mixture_settings import MixtureSettings


def score_entries(scores: Sequence[Score], mixtures: Mapping[str, MixtureSettings]) -> list[dict[str, Any]]:
    """Return the `scores` list of results.json: for each split and step, its scores and then every complete average."""
    entries: list[dict[str, Any]] = []
    for split, step in dict.fromkeys((score.split, score.step) for score in scores):
        matching = [score for score in scores if score.split == split and score.step == step]
        entries += [entry for score in matching for entry in score.entries()]
        averages = [average_entry(name, mix.average, matching) for name, mix in mixtures.items() if mix.average]
        entries += filter(None, averages)
    return entries
