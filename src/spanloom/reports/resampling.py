"""Rescores saved predictions on bootstrap resamples, which are the same for every run with the same examples."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

import numpy as np

from spanloom.metrics.catalogue import find_metric
from spanloom.metrics.intervals import bootstrap_weights
from spanloom.metrics.outcomes import parse_outcomes
from spanloom.metrics.pretraining import PRETRAINING_METRICS
from spanloom.metrics.seeds import RunScore
from spanloom.runs.scores import T5X_FEATURES, Score

_RESAMPLES = 1000


class Predictions:
    """One file of predictions, sorted by content so that two runs' examples line up.

    An example is identified by its cells and references, so the runs may differ in template, tokenizer and row order.
    """

    def __init__(self, score: Score, rows: Iterable[dict[str, Any]]) -> None:
        self.score = score
        self._is_corpus = "objective" in score.settings
        keyed_rows = sorted(((self._example_hash(row), _drop_unscored(row)) for row in rows), key=lambda pair: pair[0])
        self._rows = [row for _, row in keyed_rows]
        # Rows of one group, such as the answers to one question, are resampled together. Number the groups in order.
        group_ids: dict[int, int] = {}
        for index, row in enumerate(self._rows):
            row["group"] = group_ids.setdefault(row.get("group", index), len(group_ids))
        self._groups = np.array([row["group"] for row in self._rows], np.int64)
        self.examples_hash = hashlib.sha256(b"".join(key for key, _ in keyed_rows) + self._groups.tobytes()).hexdigest()
        self._cache: dict[str, RunScore] = {}

    def resample(self, metric: str) -> RunScore | None:
        """Return the metric on each resample, or None for a user's function, which a comparison never runs."""
        settings = self.score.settings
        kind = next(kind for name, kind, _ in settings["metrics"] if name == metric)
        if kind != "own" and metric not in self._cache:  # "own" is the stored kind of a user's function.
            if self._is_corpus:
                statistic = PRETRAINING_METRICS[kind].statistic(self._rows)
            else:
                definition = find_metric(kind, settings["labels"], settings["predicts"])
                statistic = definition.statistic(parse_outcomes(self._rows, settings))
            seed = int(self.examples_hash[:15], 16)
            values = [statistic(resample) for resample in bootstrap_weights(self._groups, _RESAMPLES, seed)]
            self._cache[metric] = RunScore(self.score.metrics[metric]["value"], np.array(values))
        return self._cache.get(metric)

    def disagreeing_groups(self, other: "Predictions") -> set[int]:
        """Return the groups of rows on which the two runs' outputs differ."""
        keys = ("prediction", "explanations", "loss")
        row_pairs = zip(self._rows, other._rows, strict=True)
        return {a["group"] for a, b in row_pairs if any(a.get(key) != b.get(key) for key in keys)}

    def _example_hash(self, row: dict[str, Any]) -> bytes:
        if self._is_corpus:  # The settings determine both the text and its masking.
            identity = [{key: value for key, value in self.score.settings.items() if key != "metrics"}, row["row"]]
        else:
            cells = sorted(str(cell) for column, cell in row["input"].items() if column not in T5X_FEATURES)
            identity = [cells, row.get("references", [row["target"]])]
        return hashlib.blake2b(json.dumps(identity, sort_keys=True).encode(), digest_size=12).digest()


def _drop_unscored(row: dict[str, Any]) -> dict[str, Any]:
    """Drop the large fields that no metric reads, to save memory."""
    return {key: value for key, value in row.items() if key not in ("input", "output", "probabilities")}
