"""Freezes a recipe, so that it means the same on another machine and on another day."""

import logging
import os
from collections.abc import Iterator
from typing import Any

from spanloom.metrics.custom import IMPORT_PATH
from spanloom.models.released import hub_name
from spanloom.planning.plan import Plan
from spanloom.recipe.document import Document
from spanloom.recipe.loading import resolve_values
from spanloom.recipe.schema import Recipe
from spanloom.storage.hub import HubModel
from spanloom.storage.stores import is_url
from spanloom.tasks.settings import SPLITS

log = logging.getLogger(__name__)


def freeze_recipe(document: Document, plan: Plan | None, devices: int) -> dict[str, Any]:
    """Return the recipe's values for `devices` devices. With a plan, fill in defaults and pin hub models to commits."""
    values = plan.recipe.as_written() if plan and plan.steps else resolve_values(document)
    model = values.get("model")
    model = dict(model) if isinstance(model, dict) else {"from": model}
    for key in ("from", "tokenizer"):
        name = hub_name(str(model.get(key) or ""))
        if plan and name and not is_url(name) and not os.path.isabs(name):  # noqa: PTH117
            model[key] = HubModel(name).pinned_name
    hardware = dict(values.get("hardware") or {})
    if hardware.get("devices", 1) not in (1, devices):
        log.warning("hardware.devices is %s, but the cluster file gives the job %d.", hardware["devices"], devices)
    return values | {"model": model, "hardware": hardware | {"devices": devices}}


def local_inputs(recipe: Recipe) -> list[str]:
    """Return the local files, globs and folders that the recipe reads."""
    return list(dict.fromkeys(path for path in _input_locations(recipe) if path.startswith("/")))


def _input_locations(recipe: Recipe) -> Iterator[str]:
    if recipe.model:
        yield from filter(None, (recipe.model.source, recipe.model.tokenizer))
    for task in (task.model_dump() for task in recipe.tasks.values()):
        for files in (task.get(key) for key in (*SPLITS, "corpus")):
            files = list(files.values()) if isinstance(files, dict) else files
            yield from map(str, files if isinstance(files, list) else [files])
        metrics = task.get("metrics") or []
        for metric in metrics.values() if isinstance(metrics, dict) else metrics:
            if match := IMPORT_PATH.fullmatch(metric):
                yield match["module"]
