"""A recipe that means the same on another machine and on another day."""

import logging
import os
from collections.abc import Iterator
from typing import Any

from spanloom.metrics.custom import IMPORT_PATH
from spanloom.models.released import hub_name
from spanloom.planning.plan import Plan
from spanloom.recipe.document import Document
from spanloom.recipe.loading import parse_recipe, resolve_values
from spanloom.recipe.schema import Recipe
from spanloom.storage.hub import HubModel
from spanloom.storage.stores import is_url
from spanloom.tasks.settings import SPLITS

log = logging.getLogger(__name__)


def frozen(document: Document, plan: Plan | None, devices: int) -> dict[str, Any]:
    """With the `plan`, every default is filled in and each hub model is named by its commit."""
    values = plan.recipe.as_written() if plan and plan.steps else resolve_values(document)
    model = values.get("model")
    model = values["model"] = dict(model) if isinstance(model, dict) else {"from": model}
    for key in ("from", "tokenizer"):
        name = hub_name(str(model.get(key) or ""))
        if plan and name and not is_url(name) and not os.path.isabs(name):  # noqa: PTH117
            model[key] = HubModel(name).pinned_name
    hardware = dict(values.get("hardware") or {})
    if hardware.get("devices", 1) not in (1, devices):
        log.warning("hardware.devices is %s, but the cluster's file gives the job %d.", hardware["devices"], devices)
    return values | {"hardware": hardware | {"devices": devices}}


def local_inputs(document: Document) -> list[str]:
    """The files, globs and folders that it names on this machine."""
    return list(dict.fromkeys(path for path in _named(parse_recipe(document)) if path.startswith("/")))


def _named(recipe: Recipe) -> Iterator[str]:
    if recipe.model:
        yield from filter(None, (recipe.model.source, recipe.model.tokenizer))
    for task in (task.model_dump() for task in recipe.tasks.values()):
        for files in (task.get(key) for key in (*SPLITS, "corpus")):
            yield from map(
                str, files.values() if isinstance(files, dict) else files if isinstance(files, list) else [files]
            )
        metrics = task.get("metrics") or []
        for metric in metrics.values() if isinstance(metrics, dict) else metrics:
            yield parts["module"] if (parts := IMPORT_PATH.fullmatch(metric)) else ""
