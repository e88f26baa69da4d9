"""The data and the recipe of a simulator, which is an ordinary run that learns another model's predictions."""

import logging
import math
import random
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from spanloom.errors import InputError
from spanloom.metrics.simulatability import Guesses
from spanloom.models.released import FAST_ENGLISH_ENCODER, STARTER_MODEL
from spanloom.runs.scores import ScoreFiles
from spanloom.tasks.split_names import SPLITS

log = logging.getLogger(__name__)
Row = dict[str, Any]
_EXPLANATION = "My commonsense tells me {explanation}"
# What the simulator sees in each of its three tasks, and the task's share of a batch, as in Hase et al. (2020).
_VIEWS = {"xe": (["{input}", _EXPLANATION], 0.4), "x": ("{input}", 0.4), "e": (_EXPLANATION, 0.2)}
_BATCH_SIZE = 64
_EPOCHS = 3
_ENCODER_RATE = {"schedule": "linear", "peak": 1e-5, "warmup": 0.01}


def simulator_rows(lines: Iterable[dict[str, Any]], labels: Sequence[str], split: str, shuffle: bool) -> list[Row]:
    """Turn a split's saved predictions into the simulator's rows. A prediction that is not a label is left out."""
    rows = [
        {
            "number": number,
            "input": line["input"]["inputs_pretokenized"],
            "explanation": " ".join(line["explanations"]),
            "prediction": line["prediction"],
            "target": line["target"],
        }
        for number, line in enumerate(lines)
    ]
    valid = [row for row in rows if row["prediction"] and (not labels or row["prediction"] in labels)]
    explained = sum(bool(row["explanation"]) for row in valid)
    if not explained:
        raise InputError(
            f"None of the model's {len(rows):,} outputs for the {split} split has a label and an explanation."
        )
    log.info(
        "%s: %d of %d predictions are usable, and %d of those have an explanation.",
        split,
        len(valid),
        len(rows),
        explained,
    )
    if shuffle:
        shuffled = random.Random(0).sample([row["explanation"] for row in valid], len(valid))
        for row, explanation in zip(valid, shuffled, strict=True):
            row["explanation"] = explanation
    return valid


def simulator_recipe(files: Mapping[str, Path], training_rows: int, labels: Sequence[str]) -> dict[str, Any]:
    """Return the recipe for the rows in `files`, by split. Without `labels`, the simulator writes its guess as text."""
    paths = {split: str(path.absolute()) for split, path in files.items()}
    test_sets = {split.partition("-")[2]: paths.pop(split) for split in files if split not in SPLITS}
    task = paths | {"test_sets": test_sets or None, "target": "{prediction}"}
    keys = {"metrics": ["accuracy"]} | ({"labels": list(labels)} if labels else {})
    steps = math.ceil(training_rows / _BATCH_SIZE)
    train = {"task": "views", "steps": _EPOCHS * steps, "batch_size": _BATCH_SIZE}
    return {
        "model": FAST_ENGLISH_ENCODER if labels else STARTER_MODEL,
        "tasks": {name: task | keys | {"input": template} for name, (template, _) in _VIEWS.items()},
        "mixtures": {"views": {"rates": {name: share for name, (_, share) in _VIEWS.items()}}},
        "train": train | ({"learning_rate": _ENCODER_RATE} if labels else {}),
        "evaluate": {"every": steps, "select": "xe/accuracy"},
    }


def saved_guesses(simulator: Path, step: int, split: str, rows: Sequence[Row]) -> list[Guesses]:
    """Return the guesses of a finished simulator for those of a split's `rows` that it was scored on."""
    files = ScoreFiles(simulator)
    guesses = {
        view: {int(line["input"]["number"]): line["prediction"] for line in files.read_predictions(view, split, step)}
        for view in _VIEWS
    }
    scored = (row for row in rows if all(row["number"] in guesses[view] for view in _VIEWS))
    return [
        Guesses(row["prediction"], target=row["target"], **{view: guesses[view][row["number"]] for view in _VIEWS})
        for row in scored
    ]
